package mirror

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// write is a request that storage has ended, with what is still to be queued of its range.
type write struct {
	request *block.Request
	rest    extent
}

type queue struct {
	*Mirror
	below block.Queue
	wait  *blockio.Wait

	held  fifo.Queue[write]
	ready fifo.Queue[*block.Request]
}

// OpenQueue returns the layer's part of a worker's queue.
func (m *Mirror) OpenQueue(below block.Queue, w block.Waiter) block.Queue {
	return &queue{Mirror: m, below: below, wait: m.workers.Join(w)}
}

func (q *queue) Submit(reqs []*block.Request) {
	q.Pacer.NoteGuest()
	q.below.Submit(reqs)
}

func (q *queue) Poll(done []*block.Request) int {
	for _, r := range done[:q.below.Poll(done)] {
		// One that failed or was canceled may have changed the disk too.
		if !r.Op.Modifies() {
			q.ready.Push(r)
			continue
		}
		q.wait.Begin()
		q.held.Push(write{r, extent{r.Offset &^ (q.align - 1), min((r.Offset+r.Length+q.align-1)&^(q.align-1), q.Destination.Size)}})
	}
	if q.held.Len() > 0 {
		q.advance()
	}
	return q.ready.Drain(done)
}

func (q *queue) advance() {
	if q.wait.Stalled(Patience) {
		q.stalledAt.Store(q.workers.Steps() + 1)
	}
	// The writes take turns, so that a small one does not wait for a large discard.
	for q.held.Len() > 0 {
		w := q.held.At(0)
		if !q.enqueue(&w.rest) {
			break
		}
		if q.held.Drop(1); w.rest.from < w.rest.to {
			q.held.Push(w)
		} else {
			q.ready.Push(w.request)
		}
	}
	if q.held.Len() == 0 || q.stalledAt.Load() == q.workers.Steps()+1 || q.ctx.Err() != nil {
		q.Drain()
	}
}

// enqueue queues the first piece of a range, unless the bulk copy will bring that. It
// returns false if there is no room.
func (q *queue) enqueue(rest *extent) bool {
	e := extent{rest.from, min(rest.from&^(piece-1)+piece, rest.to)}
	if e.from < e.to && !q.todo.Has(e.from) {
		q.open.Add(1)
		select {
		case q.pieces <- e:
		default:
			q.endPiece()
			return false
		}
	}
	rest.from = e.to
	return true
}

// Drain implements [block.Drainer].
func (q *queue) Drain() {
	for q.held.Len() > 0 {
		w := q.held.Pop()
		q.putBack(w.rest)
		q.ready.Push(w.request)
	}
	q.wait.End()
}

func (q *queue) Arm() time.Duration {
	if q.ready.Len() > 0 {
		return 0
	}
	return min(q.wait.Arm(Patience), q.below.Arm())
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	q.Drain()
	q.below.Cancel(match)
}

func (q *queue) Close() error {
	q.wait.Leave()
	return nil
}
