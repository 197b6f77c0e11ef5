package localdisk

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// MaxThreads is the most blocking calls that one queue has under way.
const MaxThreads = 32

// Executor serves the requests of one thread, and blocks meanwhile.
type Executor func(r *block.Request) error

// queue hands requests to threads, which it starts as it needs them. It serves
// what a [ringQueue] does not, and everything where io_uring is forbidden.
type queue struct {
	waiter      block.Waiter
	maxThreads  int
	newExecutor func(*Thread) Executor
	readCached  func(*block.Request) bool // serves a read if that takes no waiting

	cached fifo.Queue[*block.Request] // reads that the worker has served itself
	slow   []*block.Request           // scratch

	news    atomic.Bool // finished is not empty; spares a polling worker the lock
	running sync.WaitGroup

	mu                sync.Mutex
	work              sync.Cond
	waiting, finished fifo.Queue[*block.Request]
	threads           []*Thread
	busy              int
	asleep, closed    bool
}

// Thread is one of a queue's threads. The queue's lock guards its fields.
type Thread struct {
	queue       *queue
	request     *block.Request // nil if it has none, or has lost it to Cancel
	canceled    bool
	abandonable bool
}

// NewQueue returns a queue with up to [MaxThreads] threads, each with an executor of its own.
func NewQueue(w block.Waiter, newExecutor func(*Thread) Executor) block.Queue {
	return newQueue(w, MaxThreads, newExecutor, readsNothing)
}

func readsNothing(*block.Request) bool { return false }

func newQueue(w block.Waiter, maxThreads int, newExecutor func(*Thread) Executor, readCached func(*block.Request) bool) *queue {
	q := &queue{waiter: w, maxThreads: maxThreads, newExecutor: newExecutor, readCached: readCached}
	q.work.L = &q.mu
	return q
}

func (q *queue) Submit(reqs []*block.Request) {
	q.slow = q.slow[:0]
	for _, r := range reqs {
		if q.readCached(r) {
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
	for len(q.threads) < min(q.busy+q.waiting.Len(), q.maxThreads) {
		t := &Thread{queue: q}
		q.threads = append(q.threads, t)
		q.running.Go(t.serve)
	}
	for range min(len(q.slow), len(q.threads)) {
		q.work.Signal()
	}
}

func (t *Thread) serve() {
	q := t.queue
	execute := q.newExecutor(t)
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed {
		if q.waiting.Len() == 0 {
			q.work.Wait()
			continue
		}
		r := q.waiting.Pop()
		t.request, t.canceled = r, false
		q.busy++
		q.mu.Unlock()
		err := execute(r)
		q.mu.Lock()
		q.busy--
		t.finish(err)
	}
}

// Abandonable runs f, for which a canceled request need not wait. So f must touch
// neither the request nor its memory, and must not change the disk. If the result
// is false the request has ended, and the executor must not touch it again.
func (t *Thread) Abandonable(f func()) (open bool) {
	t.setAbandonable(true)
	f()
	return t.setAbandonable(false)
}

func (t *Thread) setAbandonable(abandonable bool) (open bool) {
	t.queue.mu.Lock()
	defer t.queue.mu.Unlock()
	t.abandonable = abandonable
	t.abandonIfCanceled()
	return t.request != nil
}

// abandonIfCanceled is called with the lock held.
func (t *Thread) abandonIfCanceled() {
	if t.canceled && t.abandonable {
		t.finish(block.ErrCanceled)
	}
}

// finish is called with the lock held.
func (t *Thread) finish(err error) {
	if t.request != nil {
		t.queue.finish(t.request, err)
		t.request = nil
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

// Cancel ends the requests that no thread has taken, and those that a thread can
// abandon. Any other call that is under way cannot be cut short.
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
	for _, t := range q.threads {
		if t.request != nil && match(t.request) {
			t.canceled = true
			t.abandonIfCanceled()
		}
	}
}

func (q *queue) Close() error {
	q.mu.Lock()
	q.closed = true
	q.work.Broadcast()
	idle := q.busy == 0 // otherwise a thread is in an abandoned call, which may never return
	q.mu.Unlock()
	if idle {
		q.running.Wait()
	}
	return nil
}
