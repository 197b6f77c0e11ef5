package vhostuser

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// fakeDisk is a disk in memory that completes requests out of order, can hold them
// back, and checks that the server keeps the contract of package block.
type fakeDisk struct {
	t       testing.TB
	run     uint64
	resized chan struct{}

	mu       sync.Mutex
	info     block.Info
	data     []byte
	hold     func(*block.Request) bool
	fenced   chan struct{} // Settle waits for it, if it is set
	startErr error
	queues   []*fakeQueue
	regions  map[*guestmem.Region]bool
	started  bool
	drains   int
	slow     map[string]chan struct{} // by method: see stall
	events   []string                 // all but fresh requests

	client *block.Client // while one is attached
	calls  []string      // that decide who may write
}

func newFakeDisk(t testing.TB) *fakeDisk {
	const size = 4 << 20
	return &fakeDisk{
		t: t, run: 1, resized: make(chan struct{}, 1), data: make([]byte, size), regions: map[*guestmem.Region]bool{},
		slow: map[string]chan struct{}{},
		info: block.Info{Identity: "fake", Size: size, BlockSize: 512, PhysicalBlockSize: 512, MaxDiscard: size, MaxWriteZeroes: size},
	}
}

func (d *fakeDisk) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *fakeDisk) note(format string, args ...any) {
	d.events = append(d.events, fmt.Sprintf(format, args...))
}

// history returns and forgets the events so far.
func (d *fakeDisk) history() (events []string) {
	d.locked(func() { events, d.events = d.events, nil })
	return events
}

func (d *fakeDisk) holdAll() { d.holdIf(func(*block.Request) bool { return true }) }

// holdIf holds the requests that match from now on, and lets the others go.
func (d *fakeDisk) holdIf(match func(*block.Request) bool) {
	d.locked(func() {
		d.hold = match
		for _, q := range d.queues {
			q.waiter.Wake()
		}
	})
}

func (d *fakeDisk) open() (all []*block.Request) {
	for _, q := range d.queues {
		all = append(all, q.open...)
	}
	return all
}

func (d *fakeDisk) waitOpen(n int) {
	d.t.Helper()
	eventually(d.t, fmt.Sprint(n, " open requests"), func() (ok bool) {
		d.locked(func() { ok = len(d.open()) == n })
		return ok
	})
}

// stall keeps the caller of a method there, until proceed. Cause must lead to a call.
func (d *fakeDisk) stall(method string, cause func()) (proceed func()) {
	gate := make(chan struct{})
	d.locked(func() { d.slow[method] = gate })
	cause()
	gate <- struct{}{}
	return func() { close(gate) }
}

func (d *fakeDisk) mayStall(method string) {
	var gate chan struct{}
	if d.locked(func() { gate = d.slow[method] }); gate != nil {
		<-gate
		<-gate
	}
}

func (d *fakeDisk) grow() {
	d.locked(func() {
		d.data = append(d.data, make([]byte, len(d.data))...)
		d.info.Size *= 2
	})
	select {
	case d.resized <- struct{}{}:
	default:
	}
}

func (d *fakeDisk) Info() (info block.Info) {
	d.mayStall("Info")
	d.locked(func() { info = d.info })
	return info
}

func (d *fakeDisk) Close() error             { return nil }
func (d *fakeDisk) Resized() <-chan struct{} { return d.resized }
func (d *fakeDisk) Run() uint64              { return d.run }
func (d *fakeDisk) Recovered(run uint64)     { d.locked(func() { d.note("recovered %d", run) }) }

func (d *fakeDisk) Settle(ctx context.Context) error {
	var fenced chan struct{}
	d.locked(func() { fenced = d.fenced; d.callAttached("settle") })
	if fenced == nil {
		return nil
	}
	select {
	case <-fenced:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (d *fakeDisk) Start() (err error) {
	d.mayStall("Start")
	d.locked(func() {
		if d.started {
			d.t.Error("started twice")
		}
		d.callAttached("start")
		err = d.startErr
		d.started = err == nil
	})
	return err
}

func (d *fakeDisk) Stop() {
	d.locked(func() {
		if !d.started || len(d.open()) > 0 {
			d.t.Errorf("stopped with %d requests open; started: %v", len(d.open()), d.started)
		}
		d.calls = append(d.calls, "stop")
		d.started = false
	})
}

func (d *fakeDisk) callAttached(name string) {
	if d.calls = append(d.calls, name); d.client == nil {
		d.t.Errorf("%s without an attachment", name)
	}
}

func (d *fakeDisk) Attach(c block.Client) {
	d.locked(func() {
		if d.client != nil {
			d.t.Error("attached twice")
		}
		d.client = &c
		d.callAttached(fmt.Sprintf("attach resumed=%v run=%d", c.Resumed, c.Run))
	})
}

func (d *fakeDisk) Detach(restarting bool) {
	d.locked(func() {
		if len(d.open()) > 0 {
			d.t.Errorf("detached with %d requests open", len(d.open()))
		}
		d.callAttached(fmt.Sprint("detach restarting=", restarting))
		d.client = nil
	})
}

func (d *fakeDisk) AddMemory(r *guestmem.Region) error {
	d.mayStall("AddMemory")
	d.locked(func() { d.regions[r] = true; d.note("add") })
	return nil
}

func (d *fakeDisk) RemoveMemory(r *guestmem.Region) {
	d.locked(func() {
		for _, req := range d.open() {
			if slices.ContainsFunc(req.Segments, func(s block.Segment) bool { return s.Region == r }) {
				d.t.Error("removed a region that an open request names")
			}
		}
		if !d.regions[r] {
			d.t.Error("removed a region that was not added")
		}
		delete(d.regions, r)
		d.note("remove")
	})
}

func (d *fakeDisk) OpenQueue(w block.Waiter) (block.Queue, error) {
	q := &fakeQueue{fakeDisk: d, waiter: w}
	d.locked(func() {
		if d.queues = append(d.queues, q); d.info.MaxQueues > 0 && len(d.queues) > d.info.MaxQueues {
			d.t.Error("too many queues")
		}
	})
	return q, nil
}

type fakeQueue struct {
	*fakeDisk
	waiter block.Waiter
	open   []*block.Request
}

func (q *fakeQueue) Submit(reqs []*block.Request) {
	q.locked(func() {
		for _, r := range reqs {
			var sum uint64
			for _, s := range r.Segments {
				if sum += uint64(len(s.Data)); !q.regions[s.Region] {
					q.t.Error("a request names a region that was not added")
				}
			}
			if !q.started || (r.Length == 0) != (r.Op == block.OpFlush) || r.Op <= block.OpWrite && sum != r.Length {
				q.t.Errorf("started %v, submitted %+v", q.started, r)
			}
			if r.Flags&block.Replay != 0 {
				q.note("replay %d", r.Offset)
			}
			r.Err = nil
		}
		q.open = append(q.open, reqs...)
	})
}

func (q *fakeQueue) ready(r *block.Request) bool { return r.Err != nil || q.hold == nil || !q.hold(r) }

func (q *fakeQueue) Poll(done []*block.Request) (n int) {
	q.locked(func() {
		q.open = slices.DeleteFunc(q.open, func(r *block.Request) bool {
			if n == len(done) || !q.ready(r) || rand.IntN(2) == 0 {
				return false
			}
			if r.Err == nil {
				r.Err = q.execute(r)
			}
			done[n] = r
			n++
			return true
		})
	})
	return n
}

func (q *fakeQueue) execute(r *block.Request) error {
	place := q.data[r.Offset:][:r.Length]
	if r.Op > block.OpWrite {
		clear(place)
	}
	for _, s := range r.Segments {
		dst, src := s.Data, place
		if r.Op == block.OpWrite {
			dst, src = src, dst
		}
		if err := guestmem.Copy(dst, src); err != nil {
			return err
		}
		place = place[len(s.Data):]
	}
	return nil
}

func (q *fakeQueue) Arm() time.Duration {
	q.mayStall("Arm")
	limit := block.Forever
	q.locked(func() {
		if slices.ContainsFunc(q.open, q.ready) {
			limit = 0
		}
	})
	return limit
}

func (q *fakeQueue) Cancel(match func(*block.Request) bool) {
	q.locked(func() {
		for _, r := range q.open {
			if match(r) {
				r.Err = block.ErrCanceled
				q.note("cancel %d", r.Offset)
			}
		}
	})
}

func (q *fakeQueue) Drain() { q.locked(func() { q.drains++ }) }

func (q *fakeQueue) Close() error {
	q.locked(func() {
		if len(q.open) > 0 {
			q.t.Error("closed a queue with requests open")
		}
		q.queues = slices.DeleteFunc(q.queues, func(other *fakeQueue) bool { return other == q })
	})
	return nil
}
