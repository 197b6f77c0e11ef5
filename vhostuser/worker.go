package vhostuser

import (
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtioblk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtq"
)

// worker runs rings on a goroutine of its own. The session calls do, wait and close;
// all other methods run on the worker.
type worker struct {
	queue    block.Queue
	poller   *poller.Poller
	log      *zap.Logger
	counters *counters

	called   atomic.Bool
	call     func(*worker) // the session's until called is set, and after answered
	answered chan struct{}
	drained  chan struct{}
	unjam    func()
	release  func()
	quit     bool

	conn   *net.UnixConn // the front end's, only to see it hang up
	connFD int32         // its name among the poller's events
	hungUp bool

	disk   virtioblk.Disk
	dirty  *guestmem.DirtyLog
	inFlux bool

	rings   []*ring
	byKick  map[eventFD]*ring
	hot     []*ring // polled in every pass; the others are armed
	turn    int     // the next of those
	touched []*ring // with something to publish
	current *ring   // the one to blame for a memory fault
	passes  uint
	pacer   pacer
	naps    int // left
	thread  thread

	slots    []*slot // by tag
	free     []*slot // the last one freed is the next one used: it is in the cache
	awaited  int
	draining bool // the session waits for drained
	tally    [opCount]OpStats

	heads    [fetchBatch]uint16
	chain    virtq.Chain
	batch    []*block.Request
	done     [pollBatch]*block.Request
	finished []*block.Request // the part of done that is still to be handled
}

func (s *session) startWorker(index int) (*worker, error) {
	p, err := poller.New()
	if err != nil {
		return nil, err
	}
	connFD := -1
	withFD(s.conn, func(fd int) { connFD, err = fd, p.Watch(fd, false) })
	if err != nil {
		_ = p.Close()
		return nil, err
	}
	queue, err := s.server.dev.OpenQueue(p)
	if err != nil {
		_ = p.Close()
		return nil, fmt.Errorf("open a queue: %w", err)
	}
	o := &s.server.options
	w := &worker{
		queue: queue, poller: p, log: s.log, counters: s.server.countersOf(index),
		answered: make(chan struct{}, 1), drained: make(chan struct{}, 1), unjam: s.unjam,
		disk: s.disk(), dirty: s.activeLog(), inFlux: s.inFlux != nil,
		byKick: map[eventFD]*ring{}, pacer: s.server.pacer, conn: s.conn, connFD: int32(connFD),
	}
	cpus := o.CPUs
	if len(cpus) == o.Workers {
		cpus = cpus[index : index+1]
	}
	w.release = poller.Reserve()
	go w.run(cpus)
	return w, nil
}

func (w *worker) run(cpus []int) {
	if len(cpus) > 0 {
		if err := w.thread.confine(cpus); err != nil {
			w.log.Warn("cannot confine a worker to its CPUs", zap.Ints("cpus", cpus), zap.Error(err))
		}
	}
	debug.SetPanicOnFault(true)
	for {
		if w.called.Load() {
			w.called.Store(false)
			w.call(w)
			w.answered <- struct{}{}
			if w.quit {
				return
			}
		}
		switch {
		case w.step():
			w.pacer.worked(now)
			w.naps = idleAfter
		case !w.pacer.spin(w.open(), now):
			w.sleep()
		}
		if w.passes%yieldEvery == 0 {
			w.thread.yield()
		}
	}
}

// do runs f on the worker, between two batches, and waits for it.
func (w *worker) do(f func(*worker)) {
	w.call = f
	w.called.Store(true)
	w.poller.Wake()
	w.wait(w.answered, nil)
}

// wait reports whether the worker's signal came before the other one.
func (w *worker) wait(signal, other <-chan struct{}) bool {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-signal:
			return true
		case <-other:
			return false
		case <-tick.C:
			w.unjam()
		}
	}
}

// close ends a worker that has no open request.
func (w *worker) close() error {
	w.do(func(w *worker) { w.quit = true })
	w.release()
	w.counters.broken.Store(0)
	return errors.Join(w.queue.Close(), w.poller.Close())
}

// await has drained signalled once the open requests that match are back.
func (w *worker) await(match func(*slot) bool) {
	w.checkHangUp()
	w.markAwaited(match)
	if w.draining = w.awaited > 0; !w.draining {
		w.drained <- struct{}{}
	} else if drainer, ok := w.queue.(block.Drainer); ok && !w.hungUp {
		drainer.Drain()
	}
}

func (w *worker) markAwaited(match func(*slot) bool) {
	for _, s := range w.slots {
		if s.ring != nil && !s.awaited && match(s) {
			s.awaited = true
			w.awaited++
		}
	}
}

func anySlot(*slot) bool { return true }

// cancel cuts the awaited requests short.
func (w *worker) cancel() {
	if w.checkHangUp(); w.awaited > 0 && !w.hungUp {
		w.log.Warn("storage did not finish in time: canceling requests", zap.Int("requests", w.awaited))
		w.queue.Cancel(func(r *block.Request) bool { return w.slots[r.Tag].awaited })
	}
}

// adopt starts to run a ring.
func (w *worker) adopt(r *ring, kick eventFD) error {
	if err := w.watch(r, kick); err != nil {
		return err
	}
	r.setLog(w.dirty)
	w.rings = append(w.rings, r)
	w.turn = slices.Index(w.hot, r) // its replays go out in the next pass
	w.interrupt(r)                  // the last process may have died before it could
	w.checkHangUp()                 // the device may have been slow to start
	return nil
}

// watch gives a ring a new kick descriptor, and has it polled, since a kick may
// have gone elsewhere.
func (w *worker) watch(r *ring, kick eventFD) error {
	if err := w.poller.Watch(int(kick), false); err != nil {
		return err
	}
	w.unwatch(r)
	r.kick, w.byKick[kick] = kick, r
	w.heat(r)
	return nil
}

func (w *worker) unwatch(r *ring) {
	if r.kick != noEvent {
		w.poller.Unwatch(int(r.kick))
		delete(w.byKick, r.kick)
	}
}

// catchUp takes the requests that wait in a ring, up to a ringful. A front end
// that never asks for the ring's position assumes that none is left.
func (w *worker) catchUp(r *ring, size int) {
	w.checkHangUp()
	w.heat(r)
	for taken := 0; r.halted == 0 && taken < size; taken += fetchBatch {
		before, again := r.vq.Base(), len(r.again)
		w.turn = slices.Index(w.hot, r)
		if w.step(); r.vq.Base() == before && len(r.again) == again {
			return
		}
	}
}

// retire lets go of a ring that has no request with the device.
func (w *worker) retire(r *ring) {
	if r.halted&haltUnmapped == 0 {
		if err := guestmem.Guard(func() { w.requeue(r) }); err != nil {
			w.breakRing(r, err)
		}
		w.publish()
		_ = guestmem.Guard(r.vq.Stop)
	}
	if r.halted&haltBroken != 0 {
		w.counters.broken.Add(-1)
	}
	w.unwatch(r)
	same := func(other *ring) bool { return other == r }
	w.rings, w.hot = slices.DeleteFunc(w.rings, same), slices.DeleteFunc(w.hot, same)
	w.touched = slices.DeleteFunc(w.touched, same)
}

// requeue puts a ring's canceled requests back into it.
func (w *worker) requeue(r *ring) {
	if len(r.again) > 0 {
		w.log.Warn("stopping a ring with requests unfinished: they run again when the VM does",
			zap.Int("ring", r.index), zap.Int("requests", len(r.again)))
		r.vq.Requeue(r.again)
	}
}

// remap moves the rings to a new memory map.
func (w *worker) remap(mem *guestmem.Map, inFlux bool) {
	w.inFlux = inFlux
	for _, r := range w.rings {
		r.halted |= haltUnmapped
		if r.vq.Remap(mem) == nil {
			w.resume(r, haltUnmapped|haltMemory)
		}
	}
}
