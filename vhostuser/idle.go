package vhostuser

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/poller"
)

const (
	// Armed rings are looked at once in sweepEvery passes. A busy worker so hears
	// of them without a system call, and idle ones cost it next to nothing.
	sweepEvery = 16
	// coolAfter is the number of sweeps after which a ring with no request is armed.
	coolAfter = 1024
	// clockEvery is the number of empty passes between two looks at the clock.
	clockEvery = 16
	// yieldEvery is the number of passes between two calls of yield.
	yieldEvery = 256
	// idleAfter is the number of naps with no news after which a worker sleeps in
	// a way that costs more to wake from, and nothing while it lasts.
	idleAfter = 2
)

// sweep moves rings between hot and armed, for a worker that is not sleeping.
func (w *worker) sweep() {
	if len(w.rings) == 1 && len(w.hot) == 1 {
		return
	}
	if w.pacer.limit != PollAlways {
		w.cool(coolAfter)
	}
	for _, r := range w.rings {
		if w.current = r; !r.hot && r.halted == 0 && r.vq.Ready() {
			w.heat(r)
		}
	}
}

// cool arms the hot rings that have been quiet for so many sweeps. It reports
// false if one of those turned out to have a request.
func (w *worker) cool(after int) bool {
	cooled := true
	for i := len(w.hot) - 1; i >= 0; i-- {
		r := w.hot[i]
		if r.quiet++; r.quiet <= after || r.halted == 0 && w.full(r) {
			continue
		}
		if w.current = r; r.halted == 0 && !r.vq.Arm() {
			cooled = false
			continue
		}
		r.hot = false
		w.hot[i] = w.hot[len(w.hot)-1]
		w.hot = w.hot[:len(w.hot)-1]
	}
	return cooled
}

func (w *worker) armRings() (armed bool) {
	defer w.catch()
	return w.cool(0)
}

// sleep waits for a kick, the device or the session.
func (w *worker) sleep() {
	w.yield()
	if !w.armRings() {
		return
	}
	limit := w.queue.Arm()
	if limit <= 0 {
		return
	}
	wait := w.poller.Wait
	if w.naps > 0 {
		wait = w.poller.Nap
	}
	events := wait(limit)
	if len(events) == 0 && w.naps > 0 {
		w.naps--
	}
	for _, event := range events {
		if r := w.byKick[eventFD(event.Fd)]; r != nil {
			w.heat(r)
			if r.virgin && r.halted == 0 {
				w.checkShared(r)
			}
		}
	}
}

// yield keeps the runtime from preempting a busy worker.
func (w *worker) yield() {
	if !w.locked {
		poller.Yield()
	}
}

// checkShared notices a QEMU that has mapped its memory file privately: we then
// see zeroes where the guest sees its ring. QEMU kicks once by itself.
func (w *worker) checkShared(r *ring) {
	defer w.catch()
	w.current = r
	if r.emptyKicks += r.kick.take(); r.emptyKicks > 1 && !r.vq.Ready() {
		r.virgin = false
		w.log.Warn("the guest announces requests that are not there, so it seems that " + problemUnshared)
	}
}

// pacer decides whether an idle worker polls before it sleeps. Polling pays when
// work arrives within the limit, and is pure waste otherwise, so it polls only while
// most recent waits were that short. It keeps one score for waits on storage and
// one for waits on the guest.
type pacer struct {
	limit  time.Duration
	scores [2]int

	// The current wait.
	passes uint
	score  *int
	since  time.Duration
	over   bool
}

// A short wait adds one to a score, so polling goes on while three in four are short.
const (
	longWaitPenalty = 3
	pollingScore    = 4
	topScore        = 12
)

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// spin is called after a pass that found nothing, and tells whether to try again.
func (p *pacer) spin(forStorage bool, now func() time.Duration) bool {
	if p.over || p.limit <= 0 {
		return false
	}
	if p.limit == PollAlways {
		return true
	}
	if p.passes++; p.passes == 1 {
		p.score = &p.scores[0]
		if forStorage {
			p.score = &p.scores[1]
		}
		p.since = now()
		p.over = *p.score < pollingScore
	} else if p.passes%clockEvery == 0 {
		p.over = now()-p.since >= p.limit
	}
	return !p.over
}

// worked is called after a pass that found something.
func (p *pacer) worked(now func() time.Duration) {
	if p.passes == 0 {
		return
	}
	if p.over && now()-p.since > p.limit {
		*p.score = max(*p.score-longWaitPenalty, 0)
	} else {
		*p.score = min(*p.score+1, topScore)
	}
	p.passes, p.over = 0, false
}

// defaultPoll is a few times what a sleep and its wake-up cost. That is hard to
// measure but goes with the cost of a system call, which is many times higher under
// emulation, where storage is slower by as much.
var defaultPoll = sync.OnceValue(func() time.Duration {
	const calls = 32
	best := time.Hour
	for range 8 {
		start := now()
		for range calls {
			unix.Getppid()
		}
		best = min(best, (now()-start)/calls)
	}
	return min(max(512*best, 100*time.Microsecond), time.Millisecond)
})
