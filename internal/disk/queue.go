package disk

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// stack is the queues of some layers, top first, and then the queue that they lie on.
type stack []block.Queue

func openStack(layers []Layer, bottom block.Queue, w block.Waiter) stack {
	s := stack{bottom}
	for _, l := range slices.Backward(layers) {
		s = slices.Insert(s, 0, l.OpenQueue(s[0], w))
	}
	return s
}

func (s stack) drain() {
	for _, q := range s {
		if drainer, ok := q.(block.Drainer); ok {
			drainer.Drain()
		}
	}
}

// closeLayers returns the bottom queue, which stays open.
func (s stack) closeLayers() block.Queue {
	for _, q := range s[:len(s)-1] {
		_ = q.Close()
	}
	return s[len(s)-1]
}

// queue is one worker's way through the disk: the fixed layers, on its gate.
type queue struct {
	block.Queue
	stack stack
}

// OpenQueue implements [block.Device]. It waits for a pause that is under way.
func (d *Disk) OpenQueue(w block.Waiter) (block.Queue, error) {
	defer d.lock()()
	g := &gate{disk: d, waiter: w, drained: d.sealed}
	if g.pause.Store(d.sealed); d.sealed == nil {
		if err := g.plug(d.graph.Load()); err != nil {
			return nil, err
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gates = append(d.gates, g)
	s := openStack(d.fixed, g, w)
	return &queue{s[0], s}, nil
}

// Queues is the number that are open.
func (d *Disk) Queues() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.gates)
}

// Drain implements [block.Drainer].
func (q *queue) Drain() { q.stack.drain() }

func (q *queue) Close() error { return q.stack.closeLayers().Close() }

// gate holds a worker's new requests back during a pause. From the moment that it
// reports its drain until the pause ends, top and below belong to the pause.
type gate struct {
	top   block.Queue
	open  int                   // requests below
	pause atomic.Pointer[Pause] // set by Disk.Pause, and cleared by the worker once that has ended

	held     []*block.Request
	canceled fifo.Queue[*block.Request] // of those
	drained  *Pause                     // the last that this gate has reported to

	disk    *Disk
	waiter  block.Waiter
	below   stack // nil while it is unplugged
	closing bool  // guarded by Disk.mu
}

// plug opens the graph's layers, and its storage unless that is open.
func (g *gate) plug(to *graph) (err error) {
	var storage block.Queue
	if g.below != nil {
		storage = g.below.closeLayers()
	} else if storage, err = to.storage.OpenQueue(g.waiter); err != nil {
		return err
	}
	g.below = openStack(to.layers, storage, g.waiter)
	g.top = g.below[0]
	return nil
}

func (g *gate) unplug() error {
	if g.below == nil {
		return nil
	}
	storage := g.below.closeLayers()
	g.top, g.below = nil, nil
	return storage.Close()
}

func (g *gate) Submit(reqs []*block.Request) {
	if g.pause.Load() != nil {
		g.hold(reqs)
		return
	}
	g.open += len(reqs)
	g.top.Submit(reqs)
}

func (g *gate) hold(reqs []*block.Request) {
	for _, r := range reqs {
		if r.Flags&block.Replay != 0 && r.Op.Modifies() {
			g.disk.hidReplay.Store(true)
		}
	}
	g.held = append(g.held, reqs...)
}

func (g *gate) Poll(done []*block.Request) (n int) {
	if p := g.pause.Load(); p != nil {
		g.follow(p)
	}
	if g.canceled.Len() > 0 {
		n = g.canceled.Drain(done)
	}
	if n == len(done) || g.drained != nil {
		return n
	}
	below := g.top.Poll(done[n:])
	g.open -= below
	return n + below
}

// follow is the worker's part of a pause.
func (g *gate) follow(p *Pause) {
	switch {
	case !p.ended.Load():
		if g.drained == nil {
			g.recall()
		}
		if g.open == 0 {
			g.reportDrained(p)
		}
	case g.pause.CompareAndSwap(p, nil): // otherwise the next pause has begun
		g.drained = nil
		g.open += len(g.held)
		g.top.Submit(g.held)
		g.held = nil
	}
}

// recall takes back the requests that a layer has not begun, so that the pause need not wait for them.
func (g *gate) recall() {
	for _, q := range g.below {
		if layer, ok := q.(interface{ Recall() []*block.Request }); ok {
			reqs := layer.Recall()
			g.held, g.open = slices.Insert(g.held, 0, reqs...), g.open-len(reqs)
		}
	}
}

func (g *gate) reportDrained(p *Pause) {
	if g.drained != p {
		g.drained = p
		p.drained <- struct{}{}
	}
}

func (g *gate) Arm() time.Duration {
	switch p := g.pause.Load(); {
	case g.canceled.Len() > 0, p != nil && (p.ended.Load() || g.open == 0 && g.drained != p):
		return 0
	case g.drained != nil:
		return block.Forever
	}
	return g.top.Arm()
}

func (g *gate) Cancel(match func(*block.Request) bool) {
	g.held = slices.DeleteFunc(g.held, func(r *block.Request) bool {
		if !match(r) {
			return false
		}
		r.Err = block.ErrCanceled
		g.canceled.Push(r)
		return true
	})
	if g.drained == nil {
		g.top.Cancel(match)
	}
}

func (g *gate) Drain() {
	if g.drained == nil {
		g.below.drain()
	}
}

func (g *gate) Close() error {
	d := g.disk
	// A pause that holds the lock may be waiting for this gate, which no worker polls any more.
	d.mu.Lock()
	if p := g.pause.Load(); p != nil {
		g.reportDrained(p)
	}
	g.closing = true
	d.mu.Unlock()
	defer d.lock()()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.gates = slices.DeleteFunc(d.gates, func(other *gate) bool { return other == g })
	return g.unplug()
}
