// Package throttle limits the IOPS and bandwidth of a block device.
//
// Each virtqueue has a line of reads and a line of writes. Only the first request
// of a line has been charged and given its time, so lines take turns whichever
// worker has them, and a new limit takes hold at once. With no limit set, a batch
// costs one atomic load; with one, a clock reading and a short lock.
package throttle

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Layer is a layer of package disk. All its queues share its limits.
type Layer struct {
	now    func() time.Duration
	limits atomic.Pointer[Limits] // nil if none is set; a new pointer for each change

	mu     sync.Mutex
	gates  gates
	queues map[*queue]block.Waiter
	stats  Stats
}

// Stats tells what the limits have done.
type Stats struct {
	Delayed uint64 // requests that have had to wait
	Waiting uint64 // those that wait now
}

// New returns a layer with no limit yet.
func New() *Layer {
	epoch := time.Now()
	return &Layer{
		now:    func() time.Duration { return time.Since(epoch) },
		queues: map[*queue]block.Waiter{},
	}
}

// Limits returns the limits in force.
func (t *Layer) Limits() Limits {
	if l := t.limits.Load(); l != nil {
		return *l
	}
	return Limits{}
}

// SetLimits applies to waiting requests too. A limit that changes starts with
// full credit; the others keep what they have.
func (t *Layer) SetLimits(limits Limits) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := t.Limits()
	if limits == before {
		return
	}
	for k, l := range limits {
		if l != before[k] {
			t.gates[k] = newGate(l)
		}
	}
	if limits == (Limits{}) {
		t.limits.Store(nil)
	} else {
		t.limits.Store(&limits)
	}
	for _, w := range t.queues {
		w.Wake()
	}
}

// Attach gives a new VM full credit. One that has only connected again keeps its debt.
func (t *Layer) Attach(c block.Client) {
	if !c.Resumed {
		t.mu.Lock()
		for k, l := range t.Limits() {
			t.gates[k] = newGate(l)
		}
		t.mu.Unlock()
	}
}

// Stats may be called by any goroutine.
func (t *Layer) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stats
}

// OpenQueue returns the layer's part of a worker's queue.
func (t *Layer) OpenQueue(below block.Queue, w block.Waiter) block.Queue {
	q := &queue{below: below, layer: t}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queues[q] = w
	return q
}
