package rdmaclient

import (
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Poll implements nvme.Conn.
func (q *conn) Poll(done []nvme.Completion) (int, error) {
	// Read first, so that responses which came before the failure still count.
	err := q.err()
	q.reap()
	n := min(len(done), q.ready.Len())
	for i := range done[:n] {
		s := q.ready.Pop()
		done[i].Entry, done[i].Err = s.response, s.err
	}
	switch {
	case q.ready.Len() > 0:
		return n, nil
	case q.broken:
		return n, q.err()
	}
	return n, err
}

// Arm implements nvme.Conn.
func (q *conn) Arm() bool {
	if q.ready.Len() > 0 || q.failure.Load() != nil {
		return false
	}
	if err := q.qp.Arm(); err != nil {
		q.fail(err)
	}
	// Even a completion that ends no command may have made room for one.
	return q.reap() == 0 && q.failure.Load() == nil
}

// reap handles what the completion queue holds, and returns how much that was.
// It ends even against a hostile target, which has no receives to use until the
// next Flush.
func (q *conn) reap() (total int) {
	for n := len(q.polled); n == len(q.polled) && !q.broken; total += n {
		var err error
		n, err = q.qp.Poll(q.polled[:])
		for i := 0; i < n && err == nil; i++ {
			err = q.handle(&q.polled[i])
		}
		if err != nil {
			q.broken = true
			q.fail(err)
		}
	}
	if total > 0 && len(q.sends) > 0 {
		q.Flush() // revocations
	}
	return total
}

func (q *conn) handle(c *verbs.Completion) error {
	if c.Status != 0 {
		return c.Err()
	}
	if c.ID&idReceive != 0 {
		return q.respond(c)
	}
	for q.retired = c.ID; q.awaited.Len() > 0 && q.awaited.At(0).number <= q.retired; {
		s := q.awaited.Pop().slot
		if s.awaited--; s.awaited == 0 && s.answered {
			q.finish(s)
		}
	}
	return nil
}

// respond takes a message from the target.
func (q *conn) respond(c *verbs.Completion) error {
	if int(c.Length) != responseBytes {
		return fmt.Errorf("the target sent a response of %d bytes, not %d", c.Length, responseBytes)
	}
	in := &q.recvSlots[c.ID&idIndex]
	response := *in.response
	id := response.ID()
	s := q.awaiting(id)
	if s == nil {
		return fmt.Errorf("the target answered command %d, which is not outstanding", id)
	}
	q.expect(in)
	bound := s.windows
	if c.Flags&(verbs.FlagInvalidated|q.domain.profile.revokedFlag) != 0 {
		if len(bound) == 0 || bound[0].Key != c.Invalidated {
			return fmt.Errorf("the target revoked key %#x, which is not that of command %d", c.Invalidated, id)
		}
		bound = bound[1:]
	}
	s.response, s.answered = response, true
	q.promised -= len(s.windows)
	for i, window := range bound {
		w := q.work(verbs.OpInvalidate)
		if w.Key = window.Key; i == len(bound)-1 {
			q.await(w, s)
		}
	}
	if s.awaited == 0 {
		q.finish(s)
	}
	return nil
}

// awaiting returns the slot of a command that was sent and has no response yet, or nil.
func (q *conn) awaiting(id uint16) *slot {
	index := int(id & q.slotMask)
	if index >= len(q.slots) {
		return nil
	}
	s := &q.slots[index]
	if s.cmd == nil || s.answered || s.number > q.flushed || (*nvmespec.SQE)(&s.cmd.Entry).ID() != id {
		return nil
	}
	return s
}

// finish ends a command that has its response, and that the NIC is done with.
func (q *conn) finish(s *slot) {
	if s.bounce != nil {
		if !s.cmd.ToTarget && s.response.Status().Code() == nvmespec.StatusOK {
			s.err = scatter(s.cmd.Pieces, s.bounce)
		}
		s.pool.put(s.bounce)
		s.bounce = nil
	}
	if s.list != nil {
		q.lists.Push(s.listKey())
		s.list = nil
	} else {
		for _, w := range s.windows {
			q.windows.Push(w)
		}
	}
	q.dropHold(s)
	s.cmd, s.windows = nil, s.windows[:0]
	q.ready.Push(s)
}

func (s *slot) listKey() verbs.ListKey { return verbs.ListKey{Window: s.windows[0], Entries: s.list} }

func (q *conn) dropHold(s *slot) {
	if s.held != nil {
		q.unref(s.held.id)
		s.held = nil
	}
}
