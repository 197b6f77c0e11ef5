package bench

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

const (
	// batch is the most completions that are replaced before the backend hears
	// of it. Less than a full ring lets both sides work at the same time.
	batch = 16
	// checkInterval is how often a thread looks at anything but its queues.
	checkInterval = 50 * time.Millisecond
	yieldInterval = time.Millisecond
)

// lane is one queue with its requests.
type lane struct {
	queue  *frontend.Queue
	idle   fifo.Queue[*frontend.Request]
	sent   []time.Duration // by tag
	cursor uint64          // the next block in sequence
}

// thread drives some queues. Its times count from the start of a run. It reads
// the clock once for each batch, and does not allocate.
type thread struct {
	vm      *frontend.VM
	options Options
	lanes   []*lane
	blocks  uint64
	rng     rand.PCG
	// inBackend says that this is the backend's process. Only then is cpu counted, over all runs.
	inBackend bool
	cpu       time.Duration

	start    time.Time
	open     int
	turn     int     // the lane that gets the next paced request
	interval float64 // between paced requests, in nanoseconds
	issued   uint64

	latency  histogram
	failures uint64
	idle     time.Duration // spent waiting for the backend or the pace
}

func (t *thread) run(ctx context.Context, duration time.Duration) error {
	queues := make([]*frontend.Queue, len(t.lanes))
	for i, l := range t.lanes {
		queues[i] = l.queue
	}
	waiter, err := frontend.NewWaiter(queues...)
	if err != nil {
		return err
	}
	defer waiter.Close()
	defer poller.Reserve()()
	if t.inBackend {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		before := clock(unix.CLOCK_THREAD_CPUTIME_ID)
		defer func() { t.cpu += clock(unix.CLOCK_THREAD_CPUTIME_ID) - before }()
	}
	waiter.Naps = true
	if t.options.Rate > 0 {
		t.interval = float64(time.Second) / float64(t.options.Rate) * float64(t.options.Queues) / float64(len(t.lanes))
	}
	t.latency, t.failures, t.idle, t.issued, t.start = histogram{}, 0, 0, 0, time.Now()

	var now, progress, nextYield, nextCheck time.Duration
	for now < duration || t.open > 0 {
		before := now
		completed, err := t.round(&now, duration)
		if err != nil {
			return err
		}
		if completed > 0 || t.open == 0 {
			progress = now
		}
		if completed == 0 {
			if !t.options.Poll {
				waiter.Wait(t.sleep(now, duration))
			}
			now = time.Since(t.start)
			t.idle += now - before
		}
		if now >= nextYield && !t.inBackend {
			nextYield = now + yieldInterval
			poller.Yield()
		}
		if now >= nextCheck {
			nextCheck = now + checkInterval
			if ctx.Err() != nil {
				duration = min(duration, now)
			}
			if err := t.checkBackend(now - progress); err != nil {
				return err
			}
		}
	}
	return nil
}

// round takes each queue's completions, and fills it up again.
func (t *thread) round(now *time.Duration, duration time.Duration) (completed int, err error) {
	var done [batch]*frontend.Request
	for _, l := range t.lanes {
		n, err := l.queue.Poll(done[:])
		if err != nil {
			return 0, err
		}
		if n > 0 {
			*now = time.Since(t.start)
			for _, r := range done[:n] {
				if r.Status == frontend.StatusOK {
					t.latency.add(*now - l.sent[r.Tag])
				} else {
					t.failures++
				}
			}
			l.idle.PushAll(done[:n])
			t.open -= n
			completed += n
		}
		if t.interval == 0 && *now < duration {
			if err := t.submit(l, t.options.Depth-l.queue.Open(), *now); err != nil {
				return 0, err
			}
		}
	}
	for t.interval > 0 && *now < duration && t.due() <= *now && t.hasRoom() {
		l := t.lanes[t.turn]
		t.turn = (t.turn + 1) % len(t.lanes)
		*now = time.Since(t.start)
		if err := t.submit(l, min(t.options.Depth-l.queue.Open(), 1), *now); err != nil {
			return 0, err
		}
	}
	return completed, nil
}

func (t *thread) due() time.Duration { return time.Duration(float64(t.issued) * t.interval) }

func (t *thread) hasRoom() bool { return t.open < t.options.Depth*len(t.lanes) }

// sleep is how long the thread may wait for an interrupt.
func (t *thread) sleep(now, duration time.Duration) time.Duration {
	switch {
	case now >= duration && t.open == 0:
		return 0
	case now < duration && t.hasRoom():
		return min(t.due()-now, duration-now, checkInterval)
	default:
		return 2 * checkInterval // long enough to need no timer
	}
}

func (t *thread) submit(l *lane, count int, now time.Duration) error {
	err := t.fill(l, count, now)
	l.queue.Kick()
	return err
}

// fill adds requests to a ring, without showing them to the backend.
func (t *thread) fill(l *lane, count int, now time.Duration) error {
	o := &t.options
	for range count {
		r := l.idle.Pop()
		block, rest := bits.Mul64(t.rng.Uint64(), t.blocks)
		if o.Sequential {
			block = l.cursor
			if l.cursor++; l.cursor == t.blocks {
				l.cursor = 0
			}
		}
		r.Type, r.Offset, l.sent[r.Tag] = frontend.TypeRead, o.Offset+block*o.BlockSize, now
		if percent, _ := bits.Mul64(rest, 100); percent < uint64(o.WritePercent) {
			r.Type = frontend.TypeWrite
		}
		if err := l.queue.Submit(r); err != nil {
			return fmt.Errorf("%w, because the backend takes no indirect descriptors: lower --depth", err)
		}
	}
	t.open += count
	t.issued += uint64(count)
	return nil
}

func (t *thread) checkBackend(silence time.Duration) error {
	switch {
	case silence < checkInterval:
		return nil
	case !t.vm.Connected():
		return errors.New("the backend closed the connection: see its log")
	case silence > t.options.Timeout:
		return fmt.Errorf("none of %d requests completed within %v: see the backend's log, or raise --timeout", t.open, t.options.Timeout)
	}
	return nil
}
