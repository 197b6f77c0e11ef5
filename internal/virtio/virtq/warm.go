package virtq

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/prefetch"
)

// A new request lies in the cache of the guest's core, in lines of which each names
// the next: ring entry, descriptor, indirect table, first buffer. Waiting for those
// one after the other takes longer than all our work on it. Nothing here is trusted:
// Walk reads it all again.

// warm loads the lines of a batch, one step for all requests at a time.
func (r *Ring) warm(heads []uint16) {
	var sink byte
	for _, head := range heads {
		sink += r.descOf(head)[0]
	}
	var tables [MaxPeek]*[descSize]byte
	n := 0
	for _, head := range heads {
		desc := r.descOf(head)
		if target := r.follow(desc); len(target) >= descSize {
			if sink += target[0]; desc[descFlagsAt]&descIndirect != 0 {
				tables[n] = (*[descSize]byte)(target)
				n++
			}
		}
	}
	for _, table := range tables[:n] {
		if first := r.follow(table); len(first) > 0 {
			prefetch.Write(prefetch.At(&first[0]))
		}
	}
	r.sink = sink
}

const descFlagsAt = 12

func (r *Ring) descOf(head uint16) *[descSize]byte {
	return (*[descSize]byte)(r.desc[int(head&r.mask)*descSize:])
}

// follow returns the memory from a descriptor's address on, if that is easy to find.
func (r *Ring) follow(desc *[descSize]byte) []byte {
	addr := guestmem.GuestAddr(le.Uint64(desc[:]))
	if region := r.mem.Guess(addr); region != nil {
		return region.Bytes()[addr-region.Guest:]
	}
	return nil
}

// WarmAvail starts to load what Peek reads first.
func (r *Ring) WarmAvail() {
	prefetch.Read(prefetch.At(&r.avail[0]))
	prefetch.Read(prefetch.At(&r.avail[ringHeader+2*int(r.nextAvail&r.mask)]))
}

// WarmUsed starts to load what Publish needs, if anything was pushed.
func (r *Ring) WarmUsed() {
	if len(r.pushed) == 0 {
		return
	}
	prefetch.Write(prefetch.At(&r.used[0]))
	prefetch.Read(prefetch.At(&r.avail[len(r.avail)-1]))
}

// trail is the lines of the last request that came alone. A driver with one request
// at a time puts the next in the same places, since its allocators hand out what was
// freed last. The first buffer is fetched for writing, as drivers keep the status
// beside the header.
type trail struct{ desc, table, first prefetch.Line }

// warmOne loads all lines of a lone request at once, if it follows the trail.
func (r *Ring) warmOne() {
	prefetch.Read(r.trail.desc)
	prefetch.Read(r.trail.table)
	prefetch.Write(r.trail.first)
	prefetch.Write(prefetch.At(&r.used[r.nextUsedAt()]))
}

func (r *Ring) noteTrail(head uint16) {
	desc := r.descOf(head)
	target := r.follow(desc)
	r.trail.desc, r.trail.table = prefetch.At(&desc[0]), prefetch.At(&desc[0])
	if desc[descFlagsAt]&descIndirect != 0 && len(target) >= descSize {
		r.trail.table = prefetch.At(&target[0])
		target = r.follow((*[descSize]byte)(target))
	}
	if len(target) > 0 {
		r.trail.first = prefetch.At(&target[0])
	}
}
