// Package layer is the base of a block device that wraps another.
package layer

import (
	"context"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Device passes every call to the device below, those of the optional interfaces
// included. Where that device lacks one, Device acts as a disk that has no need
// of it. A wrapper embeds it and overrides what it changes.
type Device struct{ block.Device }

var _ interface {
	block.MemoryUser
	block.Starter
	block.Resizer
	block.Fencer
	block.Exclusive
} = Device{}

// AddMemory implements [block.MemoryUser].
func (d Device) AddMemory(r *guestmem.Region) error {
	if below, ok := d.Device.(block.MemoryUser); ok {
		return below.AddMemory(r)
	}
	return nil
}

// RemoveMemory implements [block.MemoryUser].
func (d Device) RemoveMemory(r *guestmem.Region) {
	if below, ok := d.Device.(block.MemoryUser); ok {
		below.RemoveMemory(r)
	}
}

// Start implements [block.Starter].
func (d Device) Start() error {
	if below, ok := d.Device.(block.Starter); ok {
		return below.Start()
	}
	return nil
}

// Stop implements [block.Starter].
func (d Device) Stop() {
	if below, ok := d.Device.(block.Starter); ok {
		below.Stop()
	}
}

// Resized implements [block.Resizer]. A nil channel never yields.
func (d Device) Resized() <-chan struct{} {
	if below, ok := d.Device.(block.Resizer); ok {
		return below.Resized()
	}
	return nil
}

// Run implements [block.Fencer]. A disk without fences has one endless run.
func (d Device) Run() uint64 {
	if below, ok := d.Device.(block.Fencer); ok {
		return below.Run()
	}
	return 1
}

// Recovered implements [block.Fencer].
func (d Device) Recovered(run uint64) {
	if below, ok := d.Device.(block.Fencer); ok {
		below.Recovered(run)
	}
}

// Settle implements [block.Fencer].
func (d Device) Settle(ctx context.Context) error {
	if below, ok := d.Device.(block.Fencer); ok {
		return below.Settle(ctx)
	}
	return nil
}

// Attach implements [block.Exclusive].
func (d Device) Attach(c block.Client) {
	if below, ok := d.Device.(block.Exclusive); ok {
		below.Attach(c)
	}
}

// Detach implements [block.Exclusive].
func (d Device) Detach(restarting bool) {
	if below, ok := d.Device.(block.Exclusive); ok {
		below.Detach(restarting)
	}
}
