package rdmaclient

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// holdKeys keeps closed queues' keys from being freed, until the result is called or the test ends.
func (f *fixture) holdKeys() (resume func()) {
	ctx, resume := context.WithCancel(f.Context())
	f.nic.OnFreeKeys = func() { <-ctx.Done() }
	return resume
}

// The fixture checks that no region went while a window was bound to it.
func TestFailoverDoesNotWaitForWindows(t *testing.T) {
	f := newFixture(t).with(withWindows).start(avoid)
	l, r := f.dial(), f.addMemory(2*mib, 0)
	pieces := l.resolve(segment(r, 0, page))
	l.send(command(0, nvme.Direct, false, pieces))
	l.send(command(1, nvme.Copy, false, []nvme.Piece{{Data: make([]byte, page)}}))
	resume := f.holdKeys()
	l.hangUp()
	l.Release(pieces)

	f.punchPage(r, 0)
	f.dial().read(segment(r, 0, page), 'a')
	if s := f.client.Status(); s.PinnedBytes != 4*mib {
		t.Errorf("the old pin went before its window: %+v", s)
	}
	resume()
	if s := f.settle(); s.PinnedBytes != 2*mib {
		t.Errorf("status %+v", s)
	}
}

func TestCloseWaitsUntilTheDeviceHasStoppedTheQueuePair(t *testing.T) {
	f := newFixture(t)
	f.env.retry = time.Millisecond
	l := f.start(avoid).dial()
	var refusals atomic.Int32
	var reset, closed atomic.Bool
	f.nic.OnStop = func() error {
		if reset.Load() {
			return nil
		}
		refusals.Add(1)
		return unix.ETIMEDOUT
	}
	var closing sync.WaitGroup
	closing.Go(func() {
		l.hangUp()
		closed.Store(true)
	})
	f.eventually("three attempts", func() bool { return refusals.Load() >= 3 || closed.Load() })
	if closed.Load() || f.logged("I/O waits", "reset the adapter", "timed out") != 1 {
		t.Errorf("closed: %v; log %v", closed.Load(), f.logs.All())
	}
	reset.Store(true)
	closing.Wait()
}

func TestFailuresKeepTheirCause(t *testing.T) {
	f := newFixture(t)
	f.nic.VendorError = 0x81
	l := f.start(avoid).dial()
	for range ioQueue.Size + 1 { // the last finds no receive
		l.Submit(command(0, nvme.NoData, false, nil))
	}
	l.Flush()
	_, err := l.wait()
	f.wantError(err, "no receive buffer", "vendor error 0x81")

	l.far.Hangup(verbs.QueueError("refused the target access"))
	if f.logged("refused the target access", "192.0.2.1:4420") != 1 {
		t.Errorf("an event after the first failure is lost: %v", f.logs.All())
	}
}
