package rdmaclient

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// This file is the transport's half of package nvme's fast path.

// place is where the NIC finds a segment.
type place struct {
	reg  *registration // held
	addr uint64
}

// SubmitWhole implements nvme.Batcher.
func (q *conn) SubmitWhole(batch []nvme.Whole) int {
	n := q.locate(batch[:min(len(batch), q.room())])
	intact := guestmem.CountIntact(q.pages[:n])
	for _, p := range q.places[intact:n] {
		q.unref(p.reg.id)
	}
	for i, p := range q.places[:intact] {
		cmd := batch[i].Command
		s := &q.slots[(*nvmespec.SQE)(&cmd.Entry).ID()&q.slotMask]
		sgl := s.begin(cmd)
		if s.held = p.reg; cmd.Transfer == nvme.Capsule {
			w := q.sendWithData(s, sgl)
			w.SGEs[1], w.Count = verbs.SGE{Addr: p.addr, Length: uint32(cmd.Length), Key: p.reg.LocalKey}, 2
			q.await(w, s)
		} else {
			q.expose(s, sgl, &p.reg.Region, p.addr, cmd.Length, true)
			q.send(s, commandBytes)
		}
	}
	return intact
}

// room is the number of commands, of one key each, that can surely be queued.
func (q *conn) room() int {
	if !q.domain.profile.windows {
		return q.sendRoom()
	}
	return min(q.sendRoom()/workPerKeyedCommand, q.windows.Len())
}

// locate fills in places and pages, up to the first segment that does not lie
// within one key. Resolve knows what to do about that one.
func (q *conn) locate(batch []nvme.Whole) int {
	q.refreshViews()
	places, pages := q.places[:len(batch)], q.pages[:len(batch)]
	for i := range batch {
		seg := batch[i].Segment
		v := q.viewOf(seg.Region)
		if v == nil || v.chunks == nil {
			return i
		}
		at, length := seg.Region.Offset+seg.Offset, uint64(len(seg.Data))
		ch := v.chunkAt(at)
		reg := ch.reg.Load()
		if reg == nil || reg.wholePages || at&q.alignMask != 0 || at+length > ch.offset+v.chunkSize() || !q.hold(reg) {
			return i
		}
		page, intact := reg.pageToCheck(at, length)
		if !intact {
			q.unref(reg.id)
			return i
		}
		if reg.mode == Cache {
			q.client.touch(reg)
		}
		places[i].reg, places[i].addr, pages[i] = reg, v.base+at, page
	}
	return len(batch)
}
