package job

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/snapshot"
)

const guestDepth = 48 // on each of two workers, which together can fill a mirror's queue

// operation is a request of the guest's, which outlives a process.
type operation struct {
	block.Request
	data   []byte // that a change leaves
	worker int
}

// guest makes durable writes and checked reads that never overlap. The world's lock guards it.
type guest struct {
	model   []byte // as of the writes that have ended
	open    []*operation
	serial  uint64
	pause   time.Duration // between requests
	areaRun uint64
}

func (w *world) newOperation(worker int) *operation {
	op := &operation{worker: worker}
	op.Op = []block.Op{block.OpWrite, block.OpWrite, block.OpWrite, block.OpRead, block.OpWriteZeroes}[w.IntN(5)]
	op.Flags, op.Length = block.Durable, sector<<w.IntN(4)<<(w.IntN(40)/39*6)
	if op.Offset = w.Uint64N((simSize-op.Length)/sector+1) * sector; w.oneIn(60) {
		op.Offset = 0
	}
	if slices.ContainsFunc(w.open, func(o *operation) bool { return o.Offset < op.Offset+op.Length && op.Offset < o.Offset+o.Length }) {
		return nil
	}
	op.data = make([]byte, op.Length)
	for i := 0; op.Op == block.OpWrite && i < len(op.data); i += sector {
		w.serial++
		binary.BigEndian.PutUint64(op.data[i:], w.serial)
	}
	if op.Op != block.OpWriteZeroes {
		op.Segments = []block.Segment{{Data: op.data}}
	}
	w.open = append(w.open, op)
	return op
}

type waiter struct {
	block.Waiter
	woken chan struct{}
}

func (w waiter) Wake() {
	select {
	case w.woken <- struct{}{}:
	default:
	}
}

// work is a worker, until stop is closed. It leaves what is open then for the next.
func (p *process) work(worker int, stop <-chan struct{}) {
	w := waiter{woken: make(chan struct{}, 1)}
	q, err := p.disk.OpenQueue(w)
	if err != nil {
		p.t.Error(err)
		return
	}
	defer q.Close()
	type sent struct {
		*operation
		at time.Time
	}
	open := map[*block.Request]sent{}
	submit := func(ops []*operation) {
		var requests []*block.Request
		for _, op := range ops {
			r := op.Request
			requests, open[&r] = append(requests, &r), sent{op, time.Now()}
		}
		q.Submit(requests)
	}
	p.mu.Lock()
	replays := slices.DeleteFunc(slices.Clone(p.open), func(op *operation) bool { return op.worker != worker })
	p.mu.Unlock()
	submit(replays)

	var done [16]*block.Request
	for next := time.Now(); stop != nil || len(open) > 0; {
		if stop != nil && !time.Now().Before(next) {
			var ops []*operation
			ops, next = p.fetch(worker, len(open))
			submit(ops)
		}
		n := q.Poll(done[:])
		for _, r := range done[:n] {
			p.finish(open[r].operation, r.Err, time.Since(open[r].at))
			delete(open, r)
		}
		if n > 0 || stop == nil && len(open) == 0 {
			continue
		}
		wait := min(q.Arm(), time.Hour)
		if stop != nil {
			wait = min(wait, time.Until(next))
		}
		select {
		case <-w.woken:
		case <-time.After(wait):
		case <-stop:
			stop = nil
			q.Cancel(func(*block.Request) bool { return true })
		}
	}
}

func (p *process) fetch(worker, open int) (ops []*operation, next time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for n := min(1+p.IntN(guestDepth)>>p.IntN(6), guestDepth-open); n > 0 && !p.dead; n-- {
		if op := p.newOperation(worker); op != nil {
			ops = append(ops, op)
		}
	}
	// Long waits would otherwise cost thousands of requests.
	return ops, time.Now().Add(max(p.upTo(p.pause), time.Since(p.actBegan)/20))
}

func (p *process) finish(op *operation, err error, took time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch expected := p.model[op.Offset:][:op.Length]; {
	case p.dead || errors.Is(err, block.ErrCanceled):
		return
	case err != nil:
		p.t.Errorf("the guest's %v at %d failed: %v", op.Op, op.Offset, err)
	case took > max(snapshot.Patience, mostPatience)+markPatience+2*time.Second:
		p.t.Errorf("the guest's %v took %v", op.Op, took)
	case op.Op != block.OpRead:
		copy(expected, op.data)
	case !bytes.Equal(op.data, expected):
		p.t.Errorf("the guest read wrong data at %d", op.Offset)
	}
	p.open = slices.DeleteFunc(p.open, func(other *operation) bool { return other == op })
}
