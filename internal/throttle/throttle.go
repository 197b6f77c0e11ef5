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
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/layer"
)

// Device is a block device with limits, which all its queues share.
type Device struct {
	layer.Device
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

// Wrap returns dev with no limit yet.
func Wrap(dev block.Device) *Device {
	epoch := time.Now()
	return &Device{
		Device: layer.Device{Device: dev},
		now:    func() time.Duration { return time.Since(epoch) },
		queues: map[*queue]block.Waiter{},
	}
}

// Limits returns the limits in force.
func (d *Device) Limits() Limits {
	if l := d.limits.Load(); l != nil {
		return *l
	}
	return Limits{}
}

// SetLimits applies to waiting requests too. A limit that changes starts with
// full credit; the others keep what they have.
func (d *Device) SetLimits(limits Limits) {
	d.mu.Lock()
	defer d.mu.Unlock()
	before := d.Limits()
	if limits == before {
		return
	}
	for k, l := range limits {
		if l != before[k] {
			d.gates[k] = newGate(l)
		}
	}
	if limits == (Limits{}) {
		d.limits.Store(nil)
	} else {
		d.limits.Store(&limits)
	}
	for _, w := range d.queues {
		w.Wake()
	}
}

// Attach implements [block.Exclusive]. A new VM starts with full credit, and one that
// has only connected again keeps its debt.
func (d *Device) Attach(c block.Client) {
	if !c.Resumed {
		d.mu.Lock()
		for k, l := range d.Limits() {
			d.gates[k] = newGate(l)
		}
		d.mu.Unlock()
	}
	d.Device.Attach(c)
}

// Stats may be called by any goroutine.
func (d *Device) Stats() Stats {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stats
}

// OpenQueue implements [block.Device].
func (d *Device) OpenQueue(w block.Waiter) (block.Queue, error) {
	below, err := d.Device.OpenQueue(w)
	if err != nil {
		return nil, err
	}
	q := &queue{below: below, dev: d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues[q] = w
	return q, nil
}
