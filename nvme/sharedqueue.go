package nvme

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// shareQueues gives every worker an I/O queue on a controller that granted fewer I/O queues
// than the one that the disk was opened with.
func (c *controller) shareQueues(workers int) error {
	granted := len(c.ioQueues)
	if granted >= workers {
		return nil
	}
	ioQueues := make([]*ioQueue, workers)
	for i, whole := range c.ioQueues {
		sharers := (workers - i + granted - 1) / granted
		q := &sharedQueue{conn: whole.conn, ids: whole.ids, slotsEach: len(whole.commands) / sharers, watched: map[int]bool{}}
		if q.slotsEach == 0 {
			return fmt.Errorf("the target grants %d I/O queues of %d commands here, too few for %d workers; raise its limits, or restart with --workers %[1]d",
				granted, len(whole.commands), workers)
		}
		q.completions = make([]Completion, len(whole.commands))
		for n := range sharers {
			share := &queueShare{sharedQueue: q, received: make([]Completion, 0, q.slotsEach)}
			q.shares = append(q.shares, share)
			ioQueues[i+n*granted] = newIOQueue(c, share, n*q.slotsEach, q.slotsEach)
		}
	}
	c.ioQueues = ioQueues
	c.path.log.Warn("the target grants too few I/O queues here, so workers share them, which is slower; raise its limit, or lower --workers",
		zap.Int("queues", granted), zap.Int("workers", workers))
	return nil
}

// sharedQueue is one I/O queue that several workers use, each with its own range of
// command slots. It is the one place where a request meets a lock. Whoever polls takes
// the completions of all, and wakes their workers.
type sharedQueue struct {
	conn      Conn
	ids       commandIDs
	slotsEach int
	shares    []*queueShare

	mu          sync.Mutex
	attached    int
	watched     map[int]bool // conn's descriptors, and whether it waits to write them
	completions []Completion
	err         error
}

// queueShare is a worker's [Conn].
type queueShare struct {
	*sharedQueue
	waiter   atomic.Pointer[block.Waiter] // nil while detached
	received []Completion
	armed    bool // the worker may be asleep
	// refused is set when conn was short of something, and mayRetry once another worker
	// has polled since. Both last until this worker polls.
	refused, mayRetry bool
}

// sharedWaiter is the [block.Waiter] of a shared queue's conn.
type sharedWaiter struct{ *sharedQueue }

func (q sharedWaiter) Watch(fd int, writable bool) (err error) {
	q.watched[fd] = writable
	q.eachWaiter(func(w block.Waiter) { err = cmp.Or(err, w.Watch(fd, writable)) })
	return err
}

func (q sharedWaiter) Unwatch(fd int) {
	delete(q.watched, fd)
	q.eachWaiter(func(w block.Waiter) { w.Unwatch(fd) })
}

func (q sharedWaiter) Wake() { q.eachWaiter(block.Waiter.Wake) }

func (q *sharedQueue) eachWaiter(f func(block.Waiter)) {
	for _, s := range q.shares {
		if w := s.waiter.Load(); w != nil {
			f(*w)
		}
	}
}

func (s *queueShare) Limits() Limits { return s.conn.Limits() }

func (s *queueShare) Attach(w block.Waiter) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiter.Store(&w)
	for fd, writable := range s.watched {
		err = cmp.Or(err, w.Watch(fd, writable))
	}
	if s.attached == 0 {
		err = s.conn.Attach(sharedWaiter{s.sharedQueue})
	}
	if err != nil {
		s.forgetWaiter()
		return err
	}
	s.attached++
	return nil
}

func (s *queueShare) Detach() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetWaiter()
	if s.attached--; s.attached == 0 {
		s.conn.Detach()
	}
}

func (s *queueShare) forgetWaiter() {
	w := *s.waiter.Swap(nil)
	for fd := range s.watched {
		w.Unwatch(fd)
	}
	s.armed = false
}

func (s *queueShare) Resolve(dst []Piece, segs []block.Segment, toTarget bool) ([]Piece, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn.Resolve(dst, segs, toTarget)
}

func (s *queueShare) Release(pieces []Piece) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conn.Release(pieces)
}

func (s *queueShare) Submit(c *Command) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	ok := s.conn.Submit(c)
	s.refused = s.refused || !ok
	return ok
}

func (s *queueShare) Flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conn.Flush()
}

func (s *queueShare) Poll(done []Completion) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasRefused := s.refused
	s.armed, s.refused, s.mayRetry = false, false, false
	if s.err == nil {
		s.distribute(wasRefused)
	}
	n := copy(done, s.received)
	s.received = s.received[:copy(s.received, s.received[n:])]
	return n, s.err
}

// distribute polls for all, which may use up the notification of a worker that is asleep.
// It may also free what another was refused, even if no command ends. Workers that were
// both refused wake each other only for a completion, or they would never sleep.
func (q *sharedQueue) distribute(pollerWasRefused bool) {
	var n int
	n, q.err = q.conn.Poll(q.completions)
	for _, done := range q.completions[:n] {
		owner := q.shares[min(q.ids.slot((*spec.CQE)(&done.Entry).ID())/q.slotsEach, len(q.shares)-1)]
		owner.received = append(owner.received, done)
	}
	for _, s := range q.shares {
		s.mayRetry = s.mayRetry || s.refused && (n > 0 || !pollerWasRefused)
		if s.armed && (n > 0 || s.mayRetry || q.err != nil || !q.conn.Arm()) {
			s.armed = false
			(*s.waiter.Load()).Wake()
		}
	}
}

func (s *queueShare) Arm() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.armed = len(s.received) == 0 && !s.mayRetry && s.err == nil && s.conn.Arm()
	return s.armed
}

// Close is called on every share, once all are detached.
func (s *queueShare) Close() error {
	if s != s.shares[0] {
		return nil
	}
	return s.conn.Close()
}
