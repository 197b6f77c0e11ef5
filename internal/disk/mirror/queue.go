package mirror

import (
	"math"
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

	waiting  fifo.Queue[*block.Request] // writes that the window has no room for
	admitted uint64                     // bytes of the writes that are below or held
	batch    []*block.Request

	held  fifo.Queue[write]
	ready fifo.Queue[*block.Request]
}

// OpenQueue returns the layer's part of a worker's queue.
func (m *Mirror) OpenQueue(below block.Queue, w block.Waiter) block.Queue {
	return &queue{Mirror: m, below: below, wait: m.workers.Join(w)}
}

func (q *queue) Submit(reqs []*block.Request) {
	q.Pacer.NoteGuest()
	for _, r := range reqs {
		if r.Op.Modifies() && r.Flags&block.Replay == 0 {
			q.waiting.Push(r)
		} else {
			q.add(r)
		}
	}
	q.admit(window)
}

func (q *queue) add(r *block.Request) {
	if q.batch = append(q.batch, r); r.Op.Modifies() {
		q.admitted += r.Length
	}
}

// admit submits the batch, and the writes that fit below a limit.
func (q *queue) admit(limit uint64) {
	for q.waiting.Len() > 0 && (q.admitted < limit || q.ctx.Err() != nil) {
		q.add(q.waiting.Pop())
	}
	if len(q.batch) > 0 {
		q.below.Submit(q.batch)
		q.batch = q.batch[:0]
	}
}

// Recall gives a pause the writes that have not begun.
func (q *queue) Recall() []*block.Request {
	reqs := make([]*block.Request, q.waiting.Len())
	q.waiting.Drain(reqs)
	return reqs
}

func (q *queue) finish(w write) {
	q.admitted -= w.request.Length
	q.ready.Push(w.request)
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
		q.admit(window)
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
			q.finish(w)
		}
	}
	if q.held.Len() == 0 || q.stalledAt.Load() == q.workers.Steps()+1 || q.ctx.Err() != nil {
		q.giveUp()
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
	q.giveUp()
	q.admit(math.MaxUint64)
}

// giveUp leaves the held writes to the bulk copy.
func (q *queue) giveUp() {
	for q.held.Len() > 0 {
		w := q.held.Pop()
		q.putBack(w.rest)
		q.finish(w)
	}
	q.wait.End()
}

func (q *queue) Arm() time.Duration {
	if q.ready.Len() > 0 {
		return 0
	}
	return min(q.wait.Arm(Patience), q.below.Arm())
}

// Cancel sends none of the writes that match, since their VM may have gone.
func (q *queue) Cancel(match func(*block.Request) bool) {
	for range q.waiting.Len() {
		if r := q.waiting.Pop(); match(r) {
			r.Err = block.ErrCanceled
			q.ready.Push(r)
		} else {
			q.waiting.Push(r)
		}
	}
	q.Drain()
	q.below.Cancel(match)
}

func (q *queue) Close() error {
	q.wait.Leave()
	return nil
}
