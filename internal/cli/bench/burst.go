package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// Burst shows a backend full rings all at once, and then only watches. The
// backend never waits for the generator, so the time that it takes is its own.
type Burst struct{ disks []*thread }

// NewBurst attaches to the backend at each socket. A burst has Depth requests on each queue.
func NewBurst(ctx context.Context, o Options, sockets ...string) (*Burst, error) {
	o.Threads = 1
	b := new(Burst)
	for _, socket := range sockets {
		_, threads, err := attach(dialSocket(ctx, socket), o)
		if err != nil {
			return nil, errors.Join(err, b.Close())
		}
		b.disks = append(b.disks, threads[0])
	}
	return b, nil
}

// Requests is the number in one burst.
func (b *Burst) Requests() int {
	return len(b.disks) * b.disks[0].options.Depth * len(b.disks[0].lanes)
}

// Open is the number of a running burst's requests that the backend has yet to complete.
func (b *Burst) Open() (n int) {
	for _, t := range b.disks {
		for _, l := range t.lanes {
			n += int(l.queue.AvailIndex() - l.queue.UsedIndex())
		}
	}
	return n
}

// Run sends one burst, and returns the time from the first kick to the last
// completion. It calls meanwhile over and over until then.
func (b *Burst) Run(meanwhile func() error) (time.Duration, error) {
	var queues []*frontend.Queue
	for _, t := range b.disks {
		for _, l := range t.lanes {
			if err := t.fill(l, t.options.Depth, 0); err != nil {
				return 0, err
			}
			queues = append(queues, l.queue)
		}
	}
	start := time.Now()
	for _, q := range queues {
		q.Kick()
	}
	// From the last, which keeps our loads off the rings that are being written.
	for _, q := range slices.Backward(queues) {
		for q.UsedIndex() != q.AvailIndex() {
			if err := meanwhile(); err != nil {
				return 0, err
			}
			if time.Since(start) > b.disks[0].options.Timeout {
				return 0, errors.New("a burst did not complete in time: see the backend's log")
			}
		}
	}
	elapsed := time.Since(start)
	for _, t := range b.disks {
		for now := time.Duration(0); t.open > 0; {
			if _, err := t.round(&now, 0); err != nil {
				return 0, err
			}
		}
		if t.failures > 0 {
			return 0, fmt.Errorf("%d requests failed: see the backend's log", t.failures)
		}
	}
	return elapsed, nil
}

// Close stops the rings and leaves.
func (b *Burst) Close() (err error) {
	for _, t := range b.disks {
		err = errors.Join(err, t.vm.Stop())
		t.vm.Close()
	}
	return err
}
