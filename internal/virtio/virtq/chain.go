package virtq

import (
	"errors"
	"fmt"
	"math"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

const (
	descNext     = 1
	descWrite    = 2
	descIndirect = 4

	// maxTable is the most descriptors in an indirect table, as in QEMU. Windows
	// uses 515 whatever the ring's size.
	maxTable = 1024
	// maxBuffers leaves room for a full table whose buffers cross regions.
	maxBuffers = 2 * maxTable
)

// ErrTooLarge is the fault of a chain beyond 4 GiB, or in too many pieces.
var ErrTooLarge = errors.New("request too large")

// Chain is a request's buffers: two streams of bytes, one that the device reads
// and one that it writes. One Chain serves any number of walks.
type Chain struct {
	Buffers    []block.Segment // the readable ones, then the writable ones
	Readable   int             // how many of Buffers
	ReadBytes  uint64
	WriteBytes uint64
	// Fault is ErrUnmapped or ErrTooLarge if the request cannot be carried out.
	// Buffers then holds only the last writable byte, if that exists.
	Fault error

	table []byte // the copy of an indirect table that crosses regions
}

// descriptor is an entry of a table.
type descriptor [descSize]byte

// descRest is the half of a descriptor that follows its address.
type descRest uint64

func (d *descriptor) read() (guestmem.GuestAddr, descRest) {
	return guestmem.GuestAddr(le.Uint64(d[:])), descRest(le.Uint64(d[8:]))
}

func (d descRest) size() uint64  { return uint64(uint32(d)) }
func (d descRest) flags() uint16 { return uint16(d >> 32) }
func (d descRest) next() uint64  { return uint64(d >> 48) }

// is compares all but the next descriptor.
func (d descRest) is(size uint32, flags uint16) bool {
	return d<<16 == (descRest(flags)<<32|descRest(size))<<16
}

// Walk reads the chain that starts at head. An error has ErrCorrupt in it. After WalkFrame
// it starts afresh, so that nothing rests on two readings of one descriptor.
func (r *Ring) Walk(head uint16, c *Chain) error {
	c.Buffers, c.Readable, c.ReadBytes, c.WriteBytes, c.Fault = c.Buffers[:0], 0, 0, 0, nil
	var lastAddr guestmem.GuestAddr
	var lastSize uint64
	table, indirect := r.desc, false
	for at, left := int(head), len(table)/descSize; ; left-- {
		if at >= len(table)/descSize {
			return fmt.Errorf("%w: chain %d names descriptor %d of %d", ErrCorrupt, head, at, len(table)/descSize)
		}
		if left == 0 {
			return fmt.Errorf("%w: chain %d loops", ErrCorrupt, head)
		}
		addr, rest := descriptors(table)[at].read()
		size, flags := rest.size(), rest.flags()
		if flags&descIndirect != 0 {
			if indirect || flags&descNext != 0 {
				return fmt.Errorf("%w: chain %d nests or continues an indirect table", ErrCorrupt, head)
			}
			var err error
			if region := r.mem.Guess(addr); region != nil && validTable(size) && size <= region.Size-uint64(addr-region.Guest) {
				table = region.Bytes()[addr-region.Guest:][:size]
			} else if table, err = c.indirectTable(r.mem, addr, size); err != nil {
				return fmt.Errorf("%w: chain %d, indirect table of %d bytes at %#x: %w", ErrCorrupt, head, size, addr, err)
			}
			at, left, indirect = 0, len(table)/descSize+1, true
			continue
		}

		if size != 0 {
			c.addPieces(r.mem, addr, size)
			switch {
			case flags&descWrite != 0:
				c.WriteBytes += size
				lastAddr, lastSize = addr, size
			case c.WriteBytes != 0:
				return fmt.Errorf("%w: chain %d has a readable buffer after a writable one", ErrCorrupt, head)
			default:
				c.ReadBytes += size
				c.Readable = len(c.Buffers)
			}
		}
		if flags&descNext == 0 {
			break
		}
		at = int(rest.next())
	}
	if c.ReadBytes+c.WriteBytes > math.MaxUint32 || len(c.Buffers) > maxBuffers {
		c.Fault = ErrTooLarge
	}
	if c.Fault != nil {
		c.keepLastByte(r.mem, lastAddr, lastSize)
	}
	return nil
}

func (c *Chain) add(region *guestmem.Region, at, size uint64) {
	c.Buffers = AppendSegment(c.Buffers, region.Bytes()[at:at+size], region, at)
}

// AppendSegment is append, field by field. A struct literal would be built on the
// stack in narrow stores and copied in wide loads, and the processor's stall on
// that costs more than all the rest of a descriptor.
func AppendSegment(list []block.Segment, data []byte, region *guestmem.Region, offset uint64) []block.Segment {
	if len(list) == cap(list) {
		list = append(list, block.Segment{})
	} else {
		list = list[:len(list)+1]
	}
	s := &list[len(list)-1]
	s.Data, s.Region, s.Offset = data, region, offset
	return list
}

// addPieces adds a buffer that may cross regions, or leave them.
func (c *Chain) addPieces(mem *guestmem.Map, addr guestmem.GuestAddr, size uint64) {
	if wraps(addr, size) {
		c.Fault = ErrUnmapped
		return
	}
	for size > 0 && len(c.Buffers) <= maxBuffers {
		region := mem.Find(addr)
		if region == nil {
			c.Fault = ErrUnmapped
			return
		}
		at := uint64(addr - region.Guest)
		n := min(size, region.Size-at)
		c.add(region, at, n)
		addr, size = addr+guestmem.GuestAddr(n), size-n
	}
}

func wraps(addr guestmem.GuestAddr, size uint64) bool { return size-1 > math.MaxUint64-uint64(addr) }

// keepLastByte reduces the chain to the place where a device reports failure.
func (c *Chain) keepLastByte(mem *guestmem.Map, addr guestmem.GuestAddr, size uint64) {
	c.Buffers, c.Readable = c.Buffers[:0], 0
	if size == 0 || wraps(addr, size) {
		return
	}
	last := addr + guestmem.GuestAddr(size-1)
	if region := mem.Find(last); region != nil {
		c.add(region, uint64(last-region.Guest), 1)
	}
}

var errTableSize = fmt.Errorf("not 1 to %d whole descriptors", maxTable)

func validTable(size uint64) bool { return size-1 < maxTable*descSize && size%descSize == 0 }

// indirectTable copies a table that may cross regions.
func (c *Chain) indirectTable(mem *guestmem.Map, addr guestmem.GuestAddr, size uint64) ([]byte, error) {
	if !validTable(size) {
		return nil, errTableSize
	}
	if wraps(addr, size) {
		return nil, ErrUnmapped
	}
	c.table = c.table[:0]
	for left := size; left > 0; {
		region := mem.Find(addr)
		if region == nil {
			return nil, ErrUnmapped
		}
		piece := region.Bytes()[addr-region.Guest:]
		piece = piece[:min(left, uint64(len(piece)))]
		c.table = append(c.table, piece...)
		addr, left = addr+guestmem.GuestAddr(len(piece)), left-uint64(len(piece))
	}
	return c.table, nil
}
