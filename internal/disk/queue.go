package disk

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// queue is one worker's way through the layers. During a swap it holds new requests back.
type queue struct {
	top  block.Queue
	open int                  // requests below
	swap atomic.Pointer[swap] // set by Swap, and cleared by the worker once that has ended

	held     []*block.Request
	canceled fifo.Queue[*block.Request] // of those
	drained  *swap                      // the last that this queue has reported to

	disk    *Disk
	waiter  block.Waiter
	storage block.Queue
	layers  *[]Layer
	stack   []block.Queue // of those, top first
}

// OpenQueue implements [block.Device]. It waits for a swap that is under way.
func (d *Disk) OpenQueue(w block.Waiter) (block.Queue, error) {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	storage, err := d.storage.OpenQueue(w)
	if err != nil {
		return nil, err
	}
	q := &queue{disk: d, waiter: w, storage: storage}
	q.openLayers(d.layers.Load())
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queues = append(d.queues, q)
	return q, nil
}

func (q *queue) openLayers(layers *[]Layer) {
	q.layers, q.top, q.stack = layers, q.storage, make([]block.Queue, len(*layers))
	for i, l := range slices.Backward(*layers) {
		q.top = l.OpenQueue(q.top, q.waiter)
		q.stack[i] = q.top
	}
}

func (q *queue) closeLayers() {
	for _, layer := range q.stack {
		_ = layer.Close()
	}
}

func (q *queue) Submit(reqs []*block.Request) {
	if q.swap.Load() != nil {
		q.hold(reqs)
		return
	}
	q.open += len(reqs)
	q.top.Submit(reqs)
}

func (q *queue) Poll(done []*block.Request) (n int) {
	if s := q.swap.Load(); s != nil {
		q.followSwap(s)
	}
	if q.canceled.Len() > 0 {
		if n = q.canceled.Drain(done); n == len(done) {
			return n
		}
	}
	below := q.top.Poll(done[n:])
	q.open -= below
	return n + below
}

func (q *queue) Arm() time.Duration {
	if s := q.swap.Load(); q.canceled.Len() > 0 || s != nil && q.open == 0 && q.drained != s {
		return 0
	}
	return q.top.Arm()
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	q.cancelHeld(match)
	q.top.Cancel(match)
}

// Drain implements [block.Drainer].
func (q *queue) Drain() {
	for _, part := range append(slices.Clone(q.stack), q.storage) {
		if drainer, ok := part.(block.Drainer); ok {
			drainer.Drain()
		}
	}
}

func (q *queue) Close() error {
	d := q.disk
	d.mu.Lock()
	d.queues = slices.DeleteFunc(d.queues, func(other *queue) bool { return other == q })
	d.mu.Unlock()
	if s := q.swap.Load(); s != nil {
		q.reportDrained(s)
	}
	q.closeLayers()
	return q.storage.Close()
}
