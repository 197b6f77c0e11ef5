// Package mirror makes a second volume equal to a disk while the guest writes.
//
// A bulk copy works through a map of the chunks that are still to be copied. When a write
// ends on a chunk that is off that map, the layer queues the write's range, and a goroutine
// copies it again, from the source. So the mirror never touches guest memory, and the last
// copy of any byte has its last value.
//
// The queue is short. While it is full, the guest's writes end only as fast as it drains,
// so the mirror converges under any load. If it does not drain at all, the writes go back
// onto the map, and the guest goes on.
package mirror

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/bitmap"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

const (
	chunk, bulkCopiers  = 512 << 10, 4
	piece, writeCopiers = 128 << 10, 16 // a guest's write is copied in pieces
	backlog             = 64            // pieces
	// window bounds a worker's open writes, and so what a switch-over must wait for.
	window = 4 << 20

	// Patience is how long a guest's write waits while no piece gets copied.
	Patience = time.Second
)

// Options describe the two sides. The destination is at least as large as the source, and
// its tail becomes zeroes.
type Options struct {
	Source, Destination *blockio.Volume
	// Blank says that the destination reads as zeroes, apart from Mark.
	Blank bool
	// Mark stands in for the start of the disk on the destination, until Unmark.
	Mark  []byte
	Pacer *blockio.Pacer
}

// Mirror is a layer of package disk.
type Mirror struct {
	Options
	ctx     context.Context
	fail    context.CancelCauseFunc
	align   uint64
	buffers [2]*blockio.Pool // for chunks, and for pieces
	running sync.WaitGroup
	ranges  rangelock.Lock // copies that overlap take turns

	todo    bitmap.Map // a chunk is cleared before it is read
	written bitmap.Map // the destination may not be blank there
	left    atomic.Int64

	pieces    chan extent
	open      atomic.Int64  // pieces that are queued or being copied
	idle      chan struct{} // gets a value when that falls to 0
	workers   blockio.Workers
	stalledAt atomic.Uint64 // one more than the workers' steps, when a write last gave up
}

type extent struct{ from, to uint64 }

// New returns a mirror that works until ctx ends. It ends ctx itself, with fail.
func New(ctx context.Context, fail context.CancelCauseFunc, o Options) (m *Mirror, err error) {
	size := o.Destination.Size
	m = &Mirror{
		Options: o, ctx: ctx, fail: fail, align: uint64(max(o.Source.BlockSize, o.Destination.BlockSize)),
		todo: bitmap.New(size, chunk), written: bitmap.New(size, chunk), pieces: make(chan extent, backlog), idle: make(chan struct{}, 1),
	}
	if m.buffers[0], err = blockio.NewPool(bulkCopiers, chunk, o.Source, o.Destination); err != nil {
		return nil, err
	}
	if m.buffers[1], err = blockio.NewPool(writeCopiers, piece, o.Source, o.Destination); err != nil {
		m.buffers[0].Close()
		return nil, err
	}
	m.todo.Set(0, size)
	m.left.Store(int64((size + chunk - 1) / chunk))
	if m.written.Set(0, 1); !o.Blank {
		m.written.Set(0, size)
	}
	context.AfterFunc(ctx, m.workers.Progress)
	for range writeCopiers {
		m.running.Go(m.copyPieces)
	}
	return m, nil
}

// Close waits for the copiers, once the context has ended and no other call is under way.
func (m *Mirror) Close() {
	m.running.Wait()
	for _, pool := range m.buffers {
		pool.Close()
	}
}

// Left is the number of bytes on the map.
func (m *Mirror) Left() uint64 { return min(uint64(max(m.left.Load(), 0))*chunk, m.Destination.Size) }

// CopyAll makes one pass over the map. The layer must be in place.
func (m *Mirror) CopyAll() error {
	var cursor atomic.Uint64
	var copying sync.WaitGroup
	for range bulkCopiers {
		copying.Go(func() {
			c := m.newCopier(m.buffers[0])
			defer m.buffers[0].Put(c.buffer)
			for m.ctx.Err() == nil {
				from := cursor.Add(chunk) - chunk
				if from >= m.Destination.Size {
					return
				}
				if m.todo.Has(from) {
					m.check(c.copyChunk(extent{from, min(from+chunk, m.Destination.Size)}))
				}
			}
		})
	}
	copying.Wait()
	return context.Cause(m.ctx)
}

func (m *Mirror) check(err error) {
	if err != nil {
		m.fail(err)
	}
}

func (m *Mirror) copyPieces() {
	c := m.newCopier(m.buffers[1])
	defer m.buffers[1].Put(c.buffer)
	for {
		select {
		case e := <-m.pieces:
			m.workers.Progress()
			m.check(c.copy(e, false, m.Mark))
			m.endPiece()
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Mirror) endPiece() {
	if m.open.Add(-1) == 0 {
		select {
		case m.idle <- struct{}{}:
		default:
		}
	}
}

// CatchUp waits for the queue, while no write is open and CopyAll does not run. It tells
// whether the two sides are equal then, but for the mark.
func (m *Mirror) CatchUp(ctx context.Context) (equal bool, err error) {
	for m.open.Load() > 0 {
		select {
		case <-m.idle:
		case <-ctx.Done():
			return false, context.Cause(ctx)
		}
	}
	return m.left.Load() == 0, context.Cause(m.ctx)
}

// Unmark puts the disk's true first block on the destination, and returns it. It follows
// CatchUp. If the guest then goes on, the next CopyAll brings the mark back.
func (m *Mirror) Unmark() (first blockio.Buffer, err error) {
	c := m.copierWith(blockio.Buffer{Data: make([]byte, m.align)})
	defer m.putBack(extent{0, 1})
	return c.buffer.Slice(0, int(m.Source.BlockSize)), c.copy(extent{0, m.align}, false, nil)
}

// putBack leaves a range to the bulk copy.
func (m *Mirror) putBack(e extent) {
	for at := e.from &^ (chunk - 1); at < e.to; at += chunk {
		if !m.todo.Swap(at, true) {
			m.left.Add(1)
		}
	}
}

// copier is one goroutine's means of copying.
type copier struct {
	*Mirror
	buffer blockio.Buffer
	lock   *rangelock.Client
	woken  wakeUp
}

// wakeUp is the [block.Waiter] of a goroutine that watches no descriptor.
type wakeUp struct {
	block.Waiter
	c chan struct{}
}

func (w wakeUp) Wake() { w.c <- struct{}{} }

func (m *Mirror) newCopier(pool *blockio.Pool) *copier {
	buffer, _ := pool.Get(context.Background()) // there is one for each
	return m.copierWith(buffer)
}

func (m *Mirror) copierWith(buffer blockio.Buffer) *copier {
	woken := wakeUp{c: make(chan struct{}, 1)}
	return &copier{m, buffer, m.ranges.NewClient(woken), woken}
}

func (c *copier) copyChunk(e extent) error {
	charge := e.to - e.from
	if c.isHole(e) {
		charge = 0
	}
	return c.Pacer.Do(c.ctx, charge, func() error {
		c.todo.Swap(e.from, false)
		defer c.left.Add(-1)
		return c.copy(e, charge == 0, c.Mark)
	})
}

func (c *copier) isHole(e extent) bool {
	return e.from >= c.Source.Size || c.Source.IsHole(e.from, min(e.to, c.Source.Size)-e.from)
}

// copy takes an aligned range within one chunk. wasHole says that a look may spare the read.
func (c *copier) copy(e extent, wasHole bool, mark []byte) error {
	claim := []*rangelock.Range{{From: e.from, To: e.to, Exclusive: true}}
	if c.lock.Acquire(claim); claim[0].Waited() {
		<-c.woken.c
		c.lock.Granted(nil)
	}
	defer c.lock.Release(claim)

	blank := !c.written.Has(e.from)
	if wasHole && e.from > 0 && c.isHole(e) {
		if blank {
			return nil
		}
		return blame("destination", c.Destination.WriteZeroes(c.ctx, e.from, e.to-e.from))
	}
	b, have := c.buffer.Slice(0, int(e.to-e.from)), int(min(e.to, max(c.Source.Size, e.from))-e.from)
	if clear(b.Data[have:]); have > 0 {
		if err := c.Source.Read(c.ctx, e.from, b.Slice(0, have)); err != nil {
			return blame("source", err)
		}
	}
	if e.from == 0 {
		copy(b.Data, mark)
	}
	c.written.Set(e.from, 1)
	return blame("destination", c.Destination.WriteSparse(c.ctx, e.from, b, blank))
}

func blame(side string, err error) error {
	if err != nil {
		return fmt.Errorf("the %s failed: %w", side, err)
	}
	return nil
}
