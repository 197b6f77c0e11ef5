package throttle

import (
	"container/heap"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

type queue struct {
	below block.Queue
	layer *Layer

	holding bool    // the lines or canceled may have requests
	lines   []*line // reads and writes for each source
	// A line with requests is in one of these, by whether its first is paid for.
	uncharged fifo.Queue[*line]
	charged   lineHeap
	limits    *Limits // under which the lines were charged

	waiting  int // requests in the lines
	counted  int // this queue's part of Stats.Waiting
	ready    []*block.Request
	canceled fifo.Queue[*block.Request]
}

func (q *queue) Submit(reqs []*block.Request) {
	if !q.holding && q.layer.limits.Load() == nil {
		q.below.Submit(reqs)
		return
	}
	q.admit(reqs)
}

func (q *queue) admit(reqs []*block.Request) {
	now := q.layer.now()
	for _, r := range reqs {
		if exempt(r) {
			q.ready = append(q.ready, r)
			continue
		}
		l := q.lineOf(r)
		if l.Push(entry{r, now}); l.Len() == 1 {
			q.uncharged.Push(l)
		}
		q.waiting++
	}
	q.release(now, now, reqs)
}

// exempt is true of a flush, which covers only writes that have ended, and of a
// replay, which must be below when Submit returns, since Fencer.Recovered follows.
func exempt(r *block.Request) bool { return r.Op == block.OpFlush || r.Flags&block.Replay != 0 }

func (q *queue) lineOf(r *block.Request) *line {
	i := 2 * int(r.Source)
	if r.Op.Modifies() {
		i++
	}
	for len(q.lines) <= i {
		q.lines = append(q.lines, new(line))
	}
	return q.lines[i]
}

// release submits the requests that are due by the horizon. arrived is the batch
// that has just joined the lines, if any.
func (q *queue) release(now, horizon time.Duration, arrived []*block.Request) {
	t := q.layer
	t.mu.Lock()
	if limits := t.limits.Load(); limits != q.limits {
		q.uncharged.PushAll(q.charged)
		q.limits, q.charged = limits, q.charged[:0]
	}
	for len(q.charged) > 0 && q.charged[0].due <= horizon {
		q.advance(heap.Pop(&q.charged).(*line), now)
	}
	for q.uncharged.Len() > 0 {
		l := q.uncharged.Pop()
		if l.due = t.gates.take(now, l.At(0).Request); l.due > horizon {
			heap.Push(&q.charged, l)
		} else {
			q.advance(l, now)
		}
	}
	t.stats.Delayed += q.countHeld(arrived)
	t.stats.Waiting += uint64(q.waiting - q.counted)
	t.mu.Unlock()

	q.counted, q.holding = q.waiting, q.waiting+q.canceled.Len() > 0
	if len(q.ready) > 0 {
		q.below.Submit(q.ready)
		clear(q.ready)
		q.ready = q.ready[:0]
	}
}

// advance moves a line's first request to ready. The next waits for the other
// lines to have their turns.
func (q *queue) advance(l *line, now time.Duration) {
	q.ready = append(q.ready, l.Pop().leave(now))
	if q.waiting--; l.Len() > 0 {
		q.uncharged.Push(l)
	}
}

// countHeld counts the requests of the last batch that are still in their lines.
func (q *queue) countHeld(batch []*block.Request) (held uint64) {
	if q.waiting == 0 {
		return 0
	}
	for _, r := range batch {
		if !exempt(r) {
			q.lineOf(r).arrived++
		}
	}
	for _, r := range batch {
		if !exempt(r) {
			l := q.lineOf(r)
			held, l.arrived = held+uint64(min(l.arrived, l.Len())), 0
		}
	}
	return held
}

// wait is how long release has nothing to do.
func (q *queue) wait(now time.Duration) time.Duration {
	switch {
	case q.canceled.Len() > 0 || q.layer.limits.Load() != q.limits:
		return 0
	case len(q.charged) == 0:
		return block.Forever
	}
	return max(q.charged[0].due-now, 0)
}

func (q *queue) Poll(done []*block.Request) int {
	if !q.holding {
		return q.below.Poll(done)
	}
	return q.pollHeld(done)
}

func (q *queue) pollHeld(done []*block.Request) int {
	now := q.layer.now()
	if q.wait(now) > 0 {
		return q.below.Poll(done)
	}
	n := q.canceled.Drain(done)
	q.release(now, now, nil)
	if n == len(done) {
		return n
	}
	return n + q.below.Poll(done[n:])
}

func (q *queue) Arm() time.Duration {
	if !q.holding {
		return q.below.Arm()
	}
	return min(q.below.Arm(), q.wait(q.layer.now()))
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	// An earlier Cancel may have left lines uncharged.
	for range q.uncharged.Len() {
		l := q.uncharged.Pop()
		if q.cancelIn(l, match); l.Len() > 0 {
			q.uncharged.Push(l)
		}
	}
	paid := q.charged[:0]
	for _, l := range q.charged {
		first := l.At(0)
		switch q.cancelIn(l, match); {
		case l.Len() == 0:
		case l.At(0) == first:
			paid = append(paid, l)
		default:
			q.uncharged.Push(l)
		}
	}
	q.charged = paid
	heap.Init(&q.charged)
	q.below.Cancel(match)
}

func (q *queue) cancelIn(l *line, match func(*block.Request) bool) {
	for range l.Len() {
		if r := l.Pop(); match(r.Request) {
			r.Err = block.ErrCanceled
			q.canceled.Push(r.leave(q.layer.now()))
			q.waiting--
		} else {
			l.Push(r)
		}
	}
}

// Drain implements [block.Drainer]. The requests are still charged, so a guest
// gains nothing by resetting its disk.
func (q *queue) Drain() {
	if q.holding {
		q.release(q.layer.now(), block.Forever, nil)
	}
}

func (q *queue) Close() error {
	q.layer.mu.Lock()
	delete(q.layer.queues, q)
	q.layer.mu.Unlock()
	return nil
}
