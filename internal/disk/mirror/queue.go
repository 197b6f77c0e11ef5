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

	held  []write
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
		q.held = append(q.held, write{r, extent{r.Offset &^ (q.align - 1), min((r.Offset+r.Length+q.align-1)&^(q.align-1), q.Destination.Size)}})
	}
	if len(q.held) > 0 {
		q.advance()
	}
	return q.ready.Drain(done)
}

func (q *queue) advance() {
	if q.wait.Stalled(Patience) {
		q.stalledAt.Store(q.workers.Steps() + 1)
	}
	n := 0
	for n < len(q.held) && q.enqueue(&q.held[n].rest) {
		q.ready.Push(q.held[n].request)
		n++
	}
	q.held = q.held[:copy(q.held, q.held[n:])]
	if len(q.held) == 0 || q.stalledAt.Load() == q.workers.Steps()+1 || q.ctx.Err() != nil {
		q.Drain()
	}
}

// enqueue tells whether the queue had room for all that the bulk copy will not bring.
func (q *queue) enqueue(rest *extent) bool {
	for rest.from < rest.to {
		e := extent{rest.from, min(rest.from&^(piece-1)+piece, rest.to)}
		if !q.todo.Has(e.from) {
			q.open.Add(1)
			select {
			case q.pieces <- e:
			default:
				q.endPiece()
				return false
			}
		}
		rest.from = e.to
	}
	return true
}

// Drain implements [block.Drainer].
func (q *queue) Drain() {
	for _, w := range q.held {
		q.putBack(w.rest)
		q.ready.Push(w.request)
	}
	q.held = q.held[:0]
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
