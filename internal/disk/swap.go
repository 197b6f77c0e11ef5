package disk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// swap is one change of layers.
type swap struct {
	drained chan struct{} // gets a value from each queue that has no request below
	ended   atomic.Bool
}

// Swap changes the layers. It holds new requests back until the open ones have ended, so
// every request sees either the old layers or the new. If ctx ends first, the old ones
// stay. While a VM uses the disk, the new layers must describe it in the same way.
func (d *Disk) Swap(ctx context.Context, layers ...Layer) error {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	queues, s, err := d.beginSwap(layers)
	if err != nil {
		return err
	}
	defer func() {
		s.ended.Store(true)
		for _, q := range queues {
			q.waiter.Wake()
		}
	}()
	for range queues {
		select {
		case <-s.drained:
		case <-ctx.Done():
			return fmt.Errorf("wait for the disk's open requests: %w", ctx.Err())
		}
	}
	if hidReplay(d.Layers()) {
		d.hidReplay.Store(true)
	}
	d.layers.Store(&layers)
	return nil
}

// beginSwap has every queue hold its new requests back.
func (d *Disk) beginSwap(layers []Layer) ([]*queue, *swap, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.queues) > 0 {
		if info := d.storage.Info(); describe(info, layers) != describe(info, d.Layers()) {
			return nil, nil, errors.New("the disk would look different to the VM that is using it; stop the VM first")
		}
	}
	s := &swap{drained: make(chan struct{}, len(d.queues))}
	for _, q := range d.queues {
		q.swap.Store(s)
		q.waiter.Wake()
	}
	return slices.Clone(d.queues), s, nil
}

// followSwap is the worker's part of a swap.
func (q *queue) followSwap(s *swap) {
	if !s.ended.Load() {
		if q.open == 0 {
			q.reportDrained(s)
		}
		return
	}
	// The layers can differ only if this queue has reported, and so has nothing open.
	if layers := q.disk.layers.Load(); layers != q.layers {
		q.closeLayers()
		q.openLayers(layers)
	}
	// If another swap has begun by now, it waits for these too.
	q.swap.CompareAndSwap(s, nil)
	q.open += len(q.held)
	q.top.Submit(q.held)
	q.held = nil
}

func (q *queue) reportDrained(s *swap) {
	if q.drained != s {
		q.drained = s
		s.drained <- struct{}{}
	}
}

func (q *queue) hold(reqs []*block.Request) {
	for _, r := range reqs {
		if r.Flags&block.Replay != 0 && r.Op.Modifies() {
			q.disk.hidReplay.Store(true)
		}
	}
	q.held = append(q.held, reqs...)
}

// cancelHeld ends the held requests that match.
func (q *queue) cancelHeld(match func(*block.Request) bool) {
	q.held = slices.DeleteFunc(q.held, func(r *block.Request) bool {
		if !match(r) {
			return false
		}
		r.Err = block.ErrCanceled
		q.canceled.Push(r)
		return true
	})
}
