package disk

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

var errBelow = errors.New("from below")

// full has every optional interface.
type full struct {
	block.Device
	calls   []string
	resized chan struct{}
}

func (f *full) AddMemory(*guestmem.Region) error { return errBelow }
func (f *full) RemoveMemory(*guestmem.Region)    { f.calls = append(f.calls, "remove") }
func (f *full) Start() error                     { return errBelow }
func (f *full) Stop()                            { f.calls = append(f.calls, "stop") }
func (f *full) Resized() <-chan struct{}         { return f.resized }
func (f *full) Run() uint64                      { return 7 }
func (f *full) Recovered(uint64)                 { f.calls = append(f.calls, "recovered") }
func (f *full) Settle(context.Context) error     { return errBelow }

func callAll(d *Disk) []error {
	d.RemoveMemory(nil)
	d.Stop()
	d.Recovered(1)
	return []error{d.AddMemory(nil), d.Start(), d.Settle(context.Background())}
}

func TestCallsPassThroughLayers(t *testing.T) {
	below := &full{resized: make(chan struct{})}
	d := New(below, meter.New(), throttle.New())
	if errs := callAll(d); !slices.Equal(errs, []error{errBelow, errBelow, errBelow}) {
		t.Errorf("errors: %v", errs)
	}
	if !slices.Equal(below.calls, []string{"remove", "stop", "recovered"}) || d.Run() != 7 {
		t.Errorf("calls %v, run %d", below.calls, d.Run())
	}
	defer d.Close()
	resized := d.Resized()
	below.resized <- struct{}{}
	<-resized
}

func TestPlainDeviceNeedsNothing(t *testing.T) {
	d := New(struct{ block.Device }{})
	if err := errors.Join(callAll(d)...); err != nil || d.Run() == 0 {
		t.Errorf("error %v, run %d", err, d.Run())
	}
}
