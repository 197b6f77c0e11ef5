package throttle

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// instant is a disk whose requests end at the next Poll.
type instant struct {
	submitted int
}

type instantQueue struct {
	disk *instant
	open fifo.Queue[*block.Request]
}

func (q *instantQueue) Submit(reqs []*block.Request) {
	q.disk.submitted += len(reqs)
	q.open.PushAll(reqs)
}
func (q *instantQueue) Poll(done []*block.Request) int   { return q.open.Drain(done) }
func (q *instantQueue) Arm() time.Duration               { return block.Forever }
func (q *instantQueue) Cancel(func(*block.Request) bool) {}
func (q *instantQueue) Close() error                     { return nil }

// bench is a limited disk on a fake clock.
type bench struct {
	*Layer
	t       *testing.T
	below   *instant
	clock   time.Duration
	workers []*worker
}

func newBench(t *testing.T, limits map[Kind]string) *bench {
	b := &bench{t: t, below: &instant{}}
	b.Layer = New()
	b.now = func() time.Duration { return b.clock }
	b.set(limits)
	return b
}

func (b *bench) set(texts map[Kind]string) {
	var limits Limits
	for kind, text := range texts {
		if err := limits.Set(kind.String(), text); err != nil {
			b.t.Fatal(err)
		}
	}
	b.SetLimits(limits)
}

// worker submits each request again as soon as it has ended.
type worker struct {
	block.Waiter
	block.Queue
	wakeAt   time.Duration
	late     time.Duration // added to each sleep
	ended    [5]float64    // by operation
	bySource [4]float64
}

func (w *worker) Wake() { w.wakeAt = 0 }

func (b *bench) worker(reqs ...*block.Request) *worker {
	w := &worker{}
	w.Queue = b.OpenQueue(&instantQueue{disk: b.below}, w)
	w.Submit(reqs)
	b.workers = append(b.workers, w)
	return w
}

func requests(n int, op block.Op, length uint64) (reqs []*block.Request) {
	for i := range n {
		reqs = append(reqs, &block.Request{Op: op, Length: length, Tag: uint32(i)})
	}
	return reqs
}

func from(source uint16, reqs []*block.Request) []*block.Request {
	for _, r := range reqs {
		r.Source = source
	}
	return reqs
}

// run lets time pass, and counts afresh. Workers sleep in whole milliseconds, as
// real ones do, and only Arm or Wake gets them up.
func (b *bench) run(d time.Duration) {
	var done [16]*block.Request
	for _, w := range b.workers {
		clear(w.ended[:])
		clear(w.bySource[:])
	}
	for end := b.clock + d; b.clock < end; b.clock += time.Millisecond {
		for _, w := range b.workers {
			if w.wakeAt > b.clock {
				continue
			}
			// The disk below does 512,000 requests per second for each worker.
			n := 1
			for round := 0; n > 0 && round < 32; round++ {
				n = w.Poll(done[:])
				for _, r := range done[:n] {
					w.ended[r.Op]++
					w.bySource[r.Source]++
				}
				w.Submit(done[:n])
			}
			if n == 0 {
				w.wakeAt = b.clock + min(w.Arm(), time.Hour) + w.late
			}
		}
	}
}

func (b *bench) ended(op block.Op) (n float64) {
	for _, w := range b.workers {
		n += w.ended[op]
	}
	return n
}

func near(t *testing.T, what string, got, want float64) {
	t.Helper()
	t.Logf("%s: %.0f for %.0f (%+.2f%%)", what, got, want, 100*(got/want-1))
	if got < 0.95*want || got > 1.05*want {
		t.Errorf("%s: got %.0f, want %.0f within 5%%", what, got, want)
	}
}
