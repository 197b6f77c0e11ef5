package localdisk

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// MaxThreads is the most system calls that one queue has under way.
const MaxThreads = 32

// queue hands requests to threads, which it starts as it needs them. Threads
// work where io_uring is forbidden, and unlike its requests they end with the
// process.
type queue struct {
	waiter block.Waiter
	own    executor
	cached fifo.Queue[*block.Request] // reads that the worker has served itself
	slow   []*block.Request           // scratch

	news    atomic.Bool // finished is not empty; spares a polling worker the lock
	running sync.WaitGroup

	mu                sync.Mutex
	work              sync.Cond
	waiting, finished fifo.Queue[*block.Request]
	threads, busy     int
	asleep, closed    bool
}

func (d *disk) OpenQueue(w block.Waiter) (block.Queue, error) {
	q := &queue{waiter: w, own: executor{disk: d}}
	q.work.L = &q.mu
	return q, nil
}

func (q *queue) Submit(reqs []*block.Request) {
	q.slow = q.slow[:0]
	for _, r := range reqs {
		if q.own.readCached(r) {
			r.Err = nil
			q.cached.Push(r)
		} else {
			q.slow = append(q.slow, r)
		}
	}
	if len(q.slow) == 0 {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting.PushAll(q.slow)
	for ; q.threads < min(q.busy+q.waiting.Len(), q.own.threads); q.threads++ {
		q.running.Go(q.serve)
	}
	for range min(len(q.slow), q.threads) {
		q.work.Signal()
	}
}

func (q *queue) serve() {
	e := executor{disk: q.own.disk}
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed {
		if q.waiting.Len() == 0 {
			q.work.Wait()
			continue
		}
		r := q.waiting.Pop()
		q.busy++
		q.mu.Unlock()
		err := e.execute(r)
		q.mu.Lock()
		q.busy--
		q.finish(r, err)
	}
}

// finish is called with the lock held.
func (q *queue) finish(r *block.Request, err error) {
	r.Err = err
	q.finished.Push(r)
	q.news.Store(true)
	if q.asleep {
		q.asleep = false
		q.waiter.Wake()
	}
}

func (q *queue) Poll(done []*block.Request) int {
	n := 0
	if q.news.Load() {
		q.mu.Lock()
		n = q.finished.Drain(done)
		q.news.Store(q.finished.Len() > 0)
		q.mu.Unlock()
	}
	return n + q.cached.Drain(done[n:])
}

func (q *queue) Arm() time.Duration {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cached.Len()+q.finished.Len() > 0 {
		return 0
	}
	q.asleep = true
	return block.Forever
}

// Cancel ends the requests that no thread has taken. A system call that is under
// way cannot be cut short.
func (q *queue) Cancel(match func(*block.Request) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for range q.waiting.Len() {
		if r := q.waiting.Pop(); match(r) {
			q.finish(r, block.ErrCanceled)
		} else {
			q.waiting.Push(r)
		}
	}
}

func (q *queue) Close() error {
	q.mu.Lock()
	q.closed = true
	q.work.Broadcast()
	q.mu.Unlock()
	q.running.Wait()
	return nil
}
