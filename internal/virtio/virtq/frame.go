package virtq

import (
	"math"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// HeaderSize is the length of a [Frame]'s first buffer.
const HeaderSize = 16

// Frame is the usual chain: a header that the device reads, data buffers of one direction,
// and one byte that it writes. Each part lies in one region.
type Frame struct {
	Header *[HeaderSize]byte
	Status
	Bytes uint64 // of the data
	Fills bool   // the device writes the data
}

// Status is a byte of guest memory.
type Status struct {
	Byte   *byte
	Region *guestmem.Region
	Offset uint64
}

// WalkFrame is a short cut for [Ring.Walk], which puts the data buffers straight where a
// request needs them, and returns their number. It returns 0 for any other chain, and for
// one that data has no room for. With no call in its loop, it runs from registers.
func (r *Ring) WalkFrame(head uint16, f *Frame, data []block.Segment) int {
	mem, table, at := r.mem, descriptors(r.desc), uint64(head)
	if at >= uint64(len(table)) {
		return 0
	}
	addr, rest := table[at].read()
	if rest.flags()&(descIndirect|descNext) == descIndirect {
		size := rest.size()
		region := mem.Guess(addr)
		if region == nil || !validTable(size) || size > region.Size-uint64(addr-region.Guest) {
			return 0
		}
		table = descriptors(within(region, uint64(addr-region.Guest), size))
		addr, rest = table[0].read()
	}
	region := mem.Guess(addr)
	if region == nil || !rest.is(HeaderSize, descNext) || region.Size-uint64(addr-region.Guest) < HeaderSize {
		return 0
	}
	f.Header = (*[HeaderSize]byte)(within(region, uint64(addr-region.Guest), HeaderSize))

	// A loop in the chain ends with the room.
	var bytes uint64
	var all, some descRest = math.MaxUint64, 0 // of the flags
	for n := 0; ; n++ {
		if at = rest.next(); at >= uint64(len(table)) {
			return 0
		}
		addr, rest = table[at].read()
		if region = mem.Guess(addr); region == nil {
			return 0
		}
		offset, size := uint64(addr-region.Guest), rest.size()
		if rest.flags()&descNext == 0 {
			if !rest.is(1, descWrite) || (all^some).flags()&descWrite != 0 || some.flags()&descIndirect != 0 || bytes > math.MaxUint32-HeaderSize-1 || n > maxTable {
				return 0
			}
			f.Byte, f.Region, f.Offset = &within(region, offset, 1)[0], region, offset
			f.Bytes, f.Fills = bytes, some.flags()&descWrite != 0
			return n
		}
		if n >= len(data) || size-1 >= region.Size-offset {
			return 0
		}
		s := &data[n]
		s.Offset, s.Region, s.Data = offset, region, within(region, offset, size)
		bytes, all, some = bytes+size, all&rest, some|rest
	}
}
