package blockio

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Workers tells those that hold a guest's request for a job of the job's progress. The
// zero value is ready.
type Workers struct {
	steps atomic.Uint64
	mu    sync.Mutex
	waits []*Wait
}

// Progress is for the job, whenever a held request may be able to go on.
func (ws *Workers) Progress() {
	ws.steps.Add(1)
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, w := range ws.waits {
		if w.asleep.Swap(false) {
			w.waiter.Wake()
		}
	}
}

// Steps is the number of calls of Progress.
func (ws *Workers) Steps() uint64 { return ws.steps.Load() }

// Wait is one worker's side of [Workers]. In each Poll the worker calls Stalled, and then
// looks at what it holds.
type Wait struct {
	workers *Workers
	waiter  block.Waiter
	asleep  atomic.Bool
	seen    uint64
	since   time.Time // of the last progress; zero while nothing is held
}

// Join adds a worker.
func (ws *Workers) Join(waiter block.Waiter) *Wait {
	w := &Wait{workers: ws, waiter: waiter}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.waits = append(ws.waits, w)
	return w
}

// Leave undoes Join.
func (w *Wait) Leave() {
	ws := w.workers
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.waits = slices.DeleteFunc(ws.waits, func(other *Wait) bool { return other == w })
}

// Begin says that the worker holds a request.
func (w *Wait) Begin() {
	if w.since.IsZero() {
		w.seen, w.since = w.workers.Steps(), time.Now()
	}
}

// End says that it holds none.
func (w *Wait) End() { w.since = time.Time{} }

// Stalled tells whether it has been holding for so long with no progress.
func (w *Wait) Stalled(patience time.Duration) bool {
	if steps := w.workers.Steps(); steps != w.seen {
		w.seen, w.since = steps, time.Now()
		return false
	}
	return time.Since(w.since) >= patience
}

// Arm is as in [block.Queue].
func (w *Wait) Arm(patience time.Duration) time.Duration {
	if w.since.IsZero() {
		return block.Forever
	}
	if w.asleep.Store(true); w.workers.Steps() != w.seen {
		return 0
	}
	return max(patience-time.Since(w.since), 0)
}
