package sector512

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

func wrap(b *below) *disk.Disk { return disk.New(b, New(uint32(b.blockSize))) }

func openQueue(t *testing.T, dev block.Device) block.Queue {
	t.Helper()
	q, err := dev.OpenQueue(nil)
	if err != nil {
		t.Fatal(err)
	}
	return q
}

func request(op block.Op, flags block.Flags, sector, count int) *block.Request {
	r := &block.Request{Op: op, Flags: flags, Offset: uint64(sector * sectorSize), Length: uint64(count * sectorSize)}
	if op == block.OpRead || op == block.OpWrite {
		r.Segments = []block.Segment{{Data: make([]byte, r.Length)}}
	}
	return r
}

// settle runs the queue until nothing is open.
func settle(q block.Queue, b *below) {
	var done [8]*block.Request
	for q.Poll(done[:]) > 0 || len(b.open) > 0 {
		if len(b.open) > 0 {
			b.complete(0, nil)
		}
	}
}

// history is what a guest knows of a change.
type history struct {
	value      uint64 // in every word that it writes
	began, end int    // in steps; end is 0 while it is open
	certain    bool   // it succeeded, and was no discard
}

// guest makes overlapping requests, and holds every sector to what a disk with
// true 512-byte sectors could give.
type guest struct {
	t       *testing.T
	rng     *rand.Rand
	step    int
	changes [][]*history // by sector
	open    map[*block.Request]*pending
}

type pending struct {
	history
	data []byte
}

func (g *guest) draw() *block.Request {
	g.step++
	count := 1 + g.rng.IntN(1<<g.rng.IntN(6))
	sector := g.rng.IntN(len(g.changes) - count + 1)
	if g.rng.IntN(3) == 0 {
		sector, count = sector&^7, min((count+7)&^7, len(g.changes)-sector&^7)
	}
	op := []block.Op{block.OpRead, block.OpRead, block.OpWrite, block.OpWrite, block.OpWrite, block.OpWriteZeroes, block.OpDiscard, block.OpFlush}[g.rng.IntN(8)]
	if op == block.OpFlush {
		sector, count = 0, 0
	}
	r, p := request(op, 0, sector, count), &pending{history: history{began: g.step}}
	if r.Segments != nil {
		p.value = uint64(g.step)
		p.data = bytes.Repeat(binary.LittleEndian.AppendUint64(nil, p.value), count*sectorSize/8)
		cut := 1 + g.rng.IntN(len(p.data)-1)
		r.Segments = []block.Segment{{Data: p.data[:cut]}, {Data: p.data[cut:]}}
	}
	for i := sector; i < sector+count && op.Modifies(); i++ {
		g.changes[i] = append(g.changes[i], &p.history)
	}
	g.open[r] = p
	return r
}

// poll returns how long the worker may then sleep.
func (g *guest) poll(q block.Queue) time.Duration {
	done := make([]*block.Request, 1+g.rng.IntN(4))
	for _, r := range done[:q.Poll(done)] {
		p := g.open[r]
		if p == nil {
			g.t.Fatalf("a %v completed twice", r.Op)
		}
		delete(g.open, r)
		g.step++
		p.end, p.certain = g.step, r.Err == nil && r.Op != block.OpDiscard
		if r.Op == block.OpRead && r.Err == nil {
			g.check(p.data, int(r.Offset/sectorSize), p.began)
		}
	}
	return q.Arm()
}

// check accepts the value of any change that no later one had surely replaced by
// the time that the read began.
func (g *guest) check(data []byte, sector, began int) {
	for got := range slices.Chunk(data, sectorSize) {
		value, replacedBefore := binary.LittleEndian.Uint64(got), 0
		for _, c := range g.changes[sector] {
			if c.certain && c.end < began {
				replacedBefore = max(replacedBefore, c.began)
			}
		}
		possible := func(c *history) bool { return c.value == value && (c.end == 0 || c.end >= replacedBefore) }
		if !slices.ContainsFunc(g.changes[sector], possible) || !bytes.Equal(got[8:], got[:sectorSize-8]) {
			g.t.Fatalf("step %d: sector %d holds the data of step %d, which step %d or a later one replaced", g.step, sector, value, replacedBefore)
		}
		sector++
	}
}

// worker polls only when it has been given a reason to.
type worker struct {
	block.Waiter
	queue  block.Queue
	below  *below
	asleep bool
}

func (w *worker) Wake() { w.asleep = false }

func TestOverlappingRequestsBehaveAsOnTrueSectors(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			blockSize := []int{4096, 4096, 1024, 16384}[seed%4]
			b := newBelow(t, blockSize, 32<<10/blockSize)
			g := &guest{t: t, rng: rng, step: 1, changes: make([][]*history, len(b.data)/sectorSize), open: map[*block.Request]*pending{}}
			for i := range g.changes {
				g.changes[i] = []*history{{end: 1}} // the zeroes that it begins with
			}
			// One to three workers, whose queues reach the same blocks.
			layer, depth := New(uint32(blockSize)), 2+rng.IntN(12)
			workers := make([]*worker, 1+seed%3)
			for i := range workers {
				w := &worker{below: &below{t: t, blockSize: blockSize, data: b.data}}
				w.queue, workers[i] = layer.OpenQueue(w.below, w), w
			}
			for round := 0; round < 600 || len(g.open) > 0; round++ {
				w := workers[rng.IntN(len(workers))]
				switch action := rng.IntN(100); {
				case round > 10000:
					t.Fatalf("%d requests never completed", len(g.open))
				case action < 30 && round < 600 && len(g.open) < depth:
					w.queue.Submit([]*block.Request{g.draw(), g.draw()})
				case action == 99:
					w.queue.Cancel(func(*block.Request) bool { return rng.IntN(2) == 0 })
				case w.asleep && len(w.below.open) == 0:
					continue
				default:
					w.below.completeOne(rng, 50)
				}
				w.asleep = g.poll(w.queue) > 0
			}
			g.check(b.data, 0, g.step+1)
			whole := &rangelock.Range{To: uint64(len(b.data)), Exclusive: true}
			if layer.ranges.NewClient(nil).Acquire([]*rangelock.Range{whole}); whole.Waited() {
				t.Error("the idle queues hold a range")
			}
			for _, w := range workers {
				if inner := w.queue.(*queue); len(inner.spareJobs) != len(inner.jobs) {
					t.Errorf("%d of an idle queue's %d jobs are spare", len(inner.spareJobs), len(inner.jobs))
				}
			}
		})
	}
}

func TestWhatGoesDown(t *testing.T) {
	const durable, merged = block.Durable, block.Durable | block.Merged
	type part struct {
		op            block.Op
		flags         block.Flags
		block, blocks uint64
	}
	read := func(at, n uint64) part { return part{block.OpRead, 0, at, n} }
	for name, c := range map[string]struct {
		request *block.Request
		want    []part
	}{
		"aligned write":  {request(block.OpWrite, durable, 8, 16), []part{{block.OpWrite, durable, 1, 2}}},
		"partial read":   {request(block.OpRead, 0, 7, 2), []part{read(0, 2)}},
		"within a block": {request(block.OpWrite, durable, 9, 2), []part{read(1, 1), {block.OpWrite, merged, 1, 1}}},
		"both ends":      {request(block.OpWrite, durable, 7, 10), []part{read(0, 1), read(2, 1), {block.OpWrite, merged, 0, 3}}},
		"only the tail":  {request(block.OpWrite, durable, 8, 9), []part{read(2, 1), {block.OpWrite, merged, 1, 2}}},
		"small discard":  {request(block.OpDiscard, 0, 1, 14), nil},
		"discard":        {request(block.OpDiscard, 0, 1, 16), []part{{block.OpDiscard, 0, 1, 1}}},
		"zeroes": {request(block.OpWriteZeroes, durable|block.Unmap, 7, 10), []part{
			read(0, 1), read(2, 1), {block.OpWrite, merged, 0, 1}, {block.OpWrite, merged, 2, 1}, {block.OpWriteZeroes, durable | block.Unmap, 1, 1},
		}},
	} {
		b := newBelow(t, 4096, 4)
		q := openQueue(t, wrap(b))
		q.Submit([]*block.Request{c.request})
		settle(q, b)
		var got []part
		for _, r := range b.seen {
			got = append(got, part{r.Op, r.Flags, r.Offset / 4096, r.Length / 4096})
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
		for _, own := range c.request.Segments {
			if !slices.ContainsFunc(b.seen[len(b.seen)-1].Segments, func(s block.Segment) bool { return &s.Data[0] == &own.Data[0] }) {
				t.Errorf("%s: the request's buffer did not go down", name)
			}
		}
	}
}

func TestRequestsKeepTheirOrderAroundAMerge(t *testing.T) {
	b := newBelow(t, 4096, 4)
	q := openQueue(t, wrap(b))
	reqs := []*block.Request{
		request(block.OpRead, 0, 0, 8), request(block.OpWrite, 0, 1, 1), request(block.OpWrite, 0, 0, 16),
		request(block.OpRead, 0, 8, 8), // overlaps only the write that waits
	}
	q.Submit(append(reqs[:4:4], request(block.OpWrite, 0, 16, 8)))
	if len(b.open) != 2 {
		t.Fatalf("%d requests went down, want the first and the one that overlaps none", len(b.open))
	}
	b.complete(1, nil)
	done := make([]*block.Request, 8)
	n := q.Poll(done)
	for len(b.open) > 0 {
		b.complete(len(b.open)-1, nil) // the newest first, if there were a choice
		n += q.Poll(done[n:])
	}
	if !slices.Equal(done[1:n], reqs) {
		t.Errorf("completed %v, want %v", done[1:n], reqs)
	}
}

func TestCancelDoesNotWaitForOthers(t *testing.T) {
	b := newBelow(t, 4096, 1)
	q := openQueue(t, wrap(b))
	stuck, waiting := request(block.OpWrite, 0, 0, 1), request(block.OpWrite, 0, 1, 1)
	q.Submit([]*block.Request{stuck, waiting})
	for _, victim := range []*block.Request{waiting, stuck} {
		q.Cancel(func(r *block.Request) bool { return r == victim })
		var done [2]*block.Request
		if n := q.Poll(done[:]); n != 1 || done[0] != victim || !errors.Is(victim.Err, block.ErrCanceled) {
			t.Fatalf("%d completed, and the victim with %v", n, victim.Err)
		}
	}
	if len(b.seen) != 1 {
		t.Errorf("%d requests went down, want only the first read", len(b.seen))
	}
}

func TestRecoveredNeedsEveryReplayInItsTrueExtent(t *testing.T) {
	replay := func(op block.Op, sector, count int) *block.Request { return request(op, block.Replay, sector, count) }
	for name, c := range map[string]struct {
		requests []*block.Request
		passed   bool
	}{
		"none":          {nil, true},
		"aligned":       {[]*block.Request{replay(block.OpWrite, 0, 8), replay(block.OpWrite, 0, 16), replay(block.OpRead, 1, 1)}, true},
		"partial":       {[]*block.Request{replay(block.OpWrite, 1, 1)}, false},
		"partial zeros": {[]*block.Request{replay(block.OpWriteZeroes, 0, 9)}, false},
		"held back":     {[]*block.Request{request(block.OpWrite, 0, 1, 1), replay(block.OpWrite, 0, 8)}, false},
	} {
		b := newBelow(t, 4096, 4)
		dev := wrap(b)
		q := openQueue(t, dev)
		q.Submit(c.requests)
		dev.Recovered(7)
		settle(q, b)
		dev.Recovered(7)
		if (len(b.recovered) > 0) != c.passed {
			t.Errorf("%s: the device below heard of runs %v", name, b.recovered)
		}
		if last := len(b.seen) - 1; last >= 0 && b.seen[last].Flags&block.Replay == 0 {
			t.Errorf("%s: the Replay flag was lost", name)
		}
	}
}

func TestDevice(t *testing.T) {
	dev := wrap(newBelow(t, 4096, 4))
	if i := dev.Info(); i.BlockSize != 512 || i.PhysicalBlockSize != 4096 || i.DiscardAlignment != 4096 || i.MaxQueues != 0 || i.Identity == "below" {
		t.Errorf("got %+v", i)
	}
}

func TestNoAllocations(t *testing.T) {
	b := newBelow(t, 4096, 4)
	q := openQueue(t, wrap(b))
	reqs := []*block.Request{request(block.OpWrite, 0, 0, 8), request(block.OpWrite, 0, 7, 2), request(block.OpRead, 0, 9, 1)}
	round := func() { b.seen = b.seen[:0]; q.Submit(reqs); settle(q, b) }
	for range 10 {
		round()
	}
	if n := testing.AllocsPerRun(100, round); n > 1 { // the 1 is settle's
		t.Errorf("%v allocations for three requests", n)
	}
}
