package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// Burst shows a backend full rings all at once, and then only watches. The
// backend never waits for the generator, so the time that it takes is its own.
type Burst struct {
	vm     *frontend.VM
	thread *thread
}

// NewBurst attaches to the backend at socket. A burst has Depth requests on each queue.
func NewBurst(ctx context.Context, socket string, o Options) (*Burst, error) {
	o.Threads = 1
	vm, threads, err := attach(dialSocket(ctx, socket), o)
	if err != nil {
		return nil, err
	}
	return &Burst{vm, threads[0]}, nil
}

// Requests is the number in one burst.
func (b *Burst) Requests() int { return b.thread.options.Depth * len(b.thread.lanes) }

// Open is the number of a running burst's requests that the backend has yet to complete.
func (b *Burst) Open() (n int) {
	for _, l := range b.thread.lanes {
		n += int(l.queue.AvailIndex() - l.queue.UsedIndex())
	}
	return n
}

// Run sends one burst, and returns the time from the first kick to the last
// completion. It calls meanwhile over and over until then.
func (b *Burst) Run(meanwhile func() error) (time.Duration, error) {
	t := b.thread
	for _, l := range t.lanes {
		if err := t.fill(l, t.options.Depth, 0); err != nil {
			return 0, err
		}
	}
	start := time.Now()
	for _, l := range t.lanes {
		l.queue.Kick()
	}
	// From the last, which keeps our loads off the rings that are being written.
	for i := len(t.lanes) - 1; i >= 0; i-- {
		for q := t.lanes[i].queue; q.UsedIndex() != q.AvailIndex(); {
			if err := meanwhile(); err != nil {
				return 0, err
			}
			if time.Since(start) > t.options.Timeout {
				return 0, errors.New("a burst did not complete in time: see the backend's log")
			}
		}
	}
	elapsed := time.Since(start)
	for now := time.Duration(0); t.open > 0; {
		if _, err := t.round(&now, 0); err != nil {
			return 0, err
		}
	}
	if t.failures > 0 {
		return 0, fmt.Errorf("%d requests failed: see the backend's log", t.failures)
	}
	return elapsed, nil
}

// Close stops the rings and leaves.
func (b *Burst) Close() error {
	defer b.vm.Close()
	return b.vm.Stop()
}
