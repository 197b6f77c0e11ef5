package disk

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
)

// counter is a layer that fails the test if a request gets past it on only one of its two ways.
type counter struct {
	t    *testing.T
	seen atomic.Int64
}

type counterQueue struct {
	block.Queue
	*counter
	open map[*block.Request]bool
}

func (c *counter) OpenQueue(below block.Queue, _ block.Waiter) block.Queue {
	return &counterQueue{below, c, map[*block.Request]bool{}}
}

func (q *counterQueue) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		q.open[r] = true
	}
	q.seen.Add(int64(len(reqs)))
	q.Queue.Submit(reqs)
}

func (q *counterQueue) Poll(done []*block.Request) int {
	n := q.Queue.Poll(done)
	for _, r := range done[:n] {
		if !q.open[r] {
			q.t.Error("a layer got back a request that it never saw")
		}
		delete(q.open, r)
	}
	return n
}

func (q *counterQueue) Close() error {
	if len(q.open) > 0 {
		q.t.Errorf("a layer was dropped with %d requests open", len(q.open))
	}
	return nil
}

func TestLayersChangeUnderLoad(t *testing.T) {
	path := t.TempDir() + "/disk"
	if err := os.WriteFile(path, make([]byte, 4<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := localdisk.OpenFile(path, localdisk.Options{BlockSize: 4096})
	if err != nil {
		t.Fatal(err)
	}
	d, socket := New(file), servetest.Socket(t)
	t.Cleanup(func() { _, _ = d.Close(), file.Close() })
	if err := d.Replace(t.Context(), nil, sector512.New(4096)); err != nil {
		t.Fatal(err)
	}
	servetest.ServeDevice(t, d, socket)
	vm := servetest.Attach(t, socket)

	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	load.Go(func() {
		defer stop()
		if _, err := loadtest.Verify(ctx, vm, loadtest.Load{Seed: 1, Length: 256 << 10, MaxSize: 8 << 10}); err != nil {
			t.Error(err)
		}
	})
	defer load.Wait()
	defer stop()
	rng := rand.New(rand.NewPCG(1, 0))
	var last Layer
	for swaps := 0; swaps < 100 && ctx.Err() == nil; {
		// Some pauses give up, in the middle of their drain.
		limited, cancel := context.WithTimeout(ctx, []time.Duration{20 * time.Microsecond, time.Minute}[rng.IntN(2)])
		top := &counter{t: t}
		err := d.Replace(limited, last, top)
		if cancel(); err != nil {
			continue
		}
		last = top
		for swaps++; rng.IntN(2) == 0 && top.seen.Load() == 0 && ctx.Err() == nil; {
			time.Sleep(time.Millisecond)
		}
	}
}

// stalled is storage that ends a request only when the test says so.
type stalled struct {
	block.Device
	block.Fencer
	stalledQueue
	recovered bool
}

type stalledQueue struct {
	block.Queue
	open, ended []*block.Request
}

func (*stalled) Info() block.Info                              { return block.Info{} }
func (s *stalled) OpenQueue(block.Waiter) (block.Queue, error) { return &s.stalledQueue, nil }
func (*stalled) Run() uint64                                   { return 1 }
func (s *stalled) Recovered(uint64)                            { s.recovered = true }
func (q *stalledQueue) Submit(reqs []*block.Request)           { q.open = append(q.open, reqs...) }
func (*stalledQueue) Cancel(func(*block.Request) bool)         {}

func (q *stalledQueue) Poll(done []*block.Request) int {
	defer func() { q.ended = nil }()
	return copy(done, q.ended)
}

type wakeUps struct {
	block.Waiter
	woken chan struct{}
}

func (w wakeUps) Wake() { w.woken <- struct{}{} }

func TestAPauseThatCannotDrainLeavesTheDiskAsItWas(t *testing.T) {
	storage, w, unused := new(stalled), wakeUps{woken: make(chan struct{}, 2)}, &counter{t: t}
	d, done := New(storage), make([]*block.Request, 4)
	q, _ := d.OpenQueue(w)
	q.Submit([]*block.Request{{}})
	ctx, giveUp := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- d.Replace(ctx, nil, unused) }()
	<-w.woken

	replay, canceled := &block.Request{Op: block.OpWrite, Flags: block.Replay}, new(block.Request)
	q.Submit([]*block.Request{replay, canceled})
	q.Cancel(func(r *block.Request) bool { return r == canceled })
	if n := q.Poll(done); n != 1 || !errors.Is(canceled.Err, block.ErrCanceled) || len(storage.open) != 1 {
		t.Errorf("%d requests ended, and storage has %d", n, len(storage.open))
	}
	if d.Recovered(1); storage.recovered {
		t.Error("storage was told that it has every replay")
	}
	giveUp()
	err := <-result
	if q.Poll(done); err == nil || len(storage.open) != 2 || unused.seen.Load() != 0 || len(d.graph.Load().layers) != 0 {
		t.Errorf("the pause ended with %v, and storage has %d requests", err, len(storage.open))
	}
}
