// Package disk is the block device that a VM is served: a stack of layers over storage.
//
//	meter → throttle → [512-byte sectors] → NVMe namespace | file | null
//
// A layer sees only requests. The disk itself takes every other call to whoever it
// concerns, and can change its layers while requests flow.
package disk

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Layer acts on the requests that pass it.
type Layer interface {
	// OpenQueue returns the layer's part of one worker's queue. The result passes
	// neither Close nor Drain on to below.
	OpenQueue(below block.Queue, w block.Waiter) block.Queue
}

// The optional interfaces of a layer.
type (
	// describer changes what the layers above it know of the disk.
	describer interface {
		Info(below block.Info) block.Info
	}
	// attacher wants to know of each VM.
	attacher interface{ Attach(block.Client) }
	// replayHider may keep storage from seeing a replay at once and in its true extent.
	replayHider interface{ HidReplay() bool }
)

// Disk is a [block.Device] with all of that package's optional interfaces. Where its
// storage lacks one, it acts as a disk that has no need of it.
type Disk struct {
	storage   block.Device
	layers    atomic.Pointer[[]Layer] // top first
	hidReplay atomic.Bool             // a swap has, or a layer that is gone

	swapping sync.Mutex // held for the whole of a swap; taken before mu
	mu       sync.Mutex
	queues   []*queue
}

var _ interface {
	block.MemoryUser
	block.Starter
	block.Resizer
	block.Fencer
	block.Exclusive
} = (*Disk)(nil)

// New stacks layers on storage, the first on top. Closing the disk closes storage.
func New(storage block.Device, layers ...Layer) *Disk {
	d := &Disk{storage: storage}
	d.layers.Store(&layers)
	return d
}

// Layers lists the layers, top first. The caller must not change the list.
func (d *Disk) Layers() []Layer { return *d.layers.Load() }

// Info implements [block.Device].
func (d *Disk) Info() block.Info { return describe(d.storage.Info(), d.Layers()) }

func describe(info block.Info, layers []Layer) block.Info {
	for i := len(layers) - 1; i >= 0; i-- {
		if l, ok := layers[i].(describer); ok {
			info = l.Info(info)
		}
	}
	return info
}

// Close implements [block.Device].
func (d *Disk) Close() error { return d.storage.Close() }

// AddMemory implements [block.MemoryUser].
func (d *Disk) AddMemory(r *guestmem.Region) error {
	if s, ok := d.storage.(block.MemoryUser); ok {
		return s.AddMemory(r)
	}
	return nil
}

// RemoveMemory implements [block.MemoryUser].
func (d *Disk) RemoveMemory(r *guestmem.Region) {
	if s, ok := d.storage.(block.MemoryUser); ok {
		s.RemoveMemory(r)
	}
}

// Start implements [block.Starter].
func (d *Disk) Start() error {
	if s, ok := d.storage.(block.Starter); ok {
		return s.Start()
	}
	return nil
}

// Stop implements [block.Starter].
func (d *Disk) Stop() {
	if s, ok := d.storage.(block.Starter); ok {
		s.Stop()
	}
}

// Resized implements [block.Resizer]. A nil channel never yields.
func (d *Disk) Resized() <-chan struct{} {
	if s, ok := d.storage.(block.Resizer); ok {
		return s.Resized()
	}
	return nil
}

// Run implements [block.Fencer]. A disk without fences has one endless run.
func (d *Disk) Run() uint64 {
	if s, ok := d.storage.(block.Fencer); ok {
		return s.Run()
	}
	return 1
}

// Recovered lets storage narrow its fence to the replays that it has seen. If it has
// missed one, its fence over the whole disk must run its course.
func (d *Disk) Recovered(run uint64) {
	// In this order, since a swap sets the flag before it drops a layer.
	if s, ok := d.storage.(block.Fencer); ok && !hidReplay(d.Layers()) && !d.hidReplay.Load() {
		s.Recovered(run)
	}
}

func hidReplay(layers []Layer) bool {
	for _, l := range layers {
		if l, ok := l.(replayHider); ok && l.HidReplay() {
			return true
		}
	}
	return false
}

// Settle implements [block.Fencer].
func (d *Disk) Settle(ctx context.Context) error {
	if s, ok := d.storage.(block.Fencer); ok {
		return s.Settle(ctx)
	}
	return nil
}

// Attach implements [block.Exclusive].
func (d *Disk) Attach(c block.Client) {
	for _, l := range d.Layers() {
		if l, ok := l.(attacher); ok {
			l.Attach(c)
		}
	}
	if s, ok := d.storage.(block.Exclusive); ok {
		s.Attach(c)
	}
}

// Detach implements [block.Exclusive].
func (d *Disk) Detach(restarting bool) {
	if s, ok := d.storage.(block.Exclusive); ok {
		s.Detach(restarting)
	}
}
