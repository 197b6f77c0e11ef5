package reactor

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// pacer decides whether an idle worker polls before it sleeps. Polling pays when
// work arrives within a limit, and is pure waste otherwise, so it polls only while
// most recent waits were that short.
type pacer struct {
	least, most    time.Duration // the range of the limit
	guest, storage int           // the scores of waits on each

	// The current wait.
	passes       uint
	score        *int
	since, limit time.Duration
	over         bool
}

// A short wait adds one to a score, so polling goes on while three in four are short.
const (
	longWaitPenalty = 3
	pollingScore    = 4
	topScore        = 12
)

const (
	// clockEvery is the number of empty passes between two looks at the clock.
	clockEvery = 16

	// By default the limit is at most pollSleeps times what a sleep costs. Past
	// that, sleeping adds only a few percent to the wait.
	pollSleeps   = 32
	shortestPoll = 100 * time.Microsecond
	longestPoll  = 4 * time.Millisecond
)

// newPacer takes [Options.Poll].
func newPacer(poll time.Duration, sleepCost func() time.Duration) pacer {
	if poll != 0 {
		return pacer{least: poll, most: poll}
	}
	return pacer{least: shortestPoll, most: min(max(pollSleeps*sleepCost(), shortestPoll), longestPoll)}
}

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// spin is called after a pass that found nothing, and tells whether to try again.
func (p *pacer) spin(open int, now func() time.Duration) bool {
	if p.over || p.most <= 0 {
		return false
	}
	if p.most == PollAlways {
		return true
	}
	if p.passes++; p.passes == 1 {
		p.begin(open)
		p.since, p.over = now(), *p.score < pollingScore
	} else if p.passes%clockEvery == 0 {
		p.over = now()-p.since >= p.limit
	}
	return !p.over
}

// begin gives the longest limit to a guest that has one request open, and sends the
// next as soon as that is back: every wake-up slows it down. With more open, storage
// has other work meanwhile.
func (p *pacer) begin(open int) {
	switch {
	case open == 0:
		p.score, p.limit = &p.guest, p.most/2
	case p.guest >= pollingScore:
		p.score, p.limit = &p.storage, p.most/time.Duration(open)
	default:
		p.score, p.limit = &p.storage, 0
	}
	p.limit = max(p.limit, p.least)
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

// sleepCost is the CPU time that a sleep and its wake-up take on this machine. It
// is several times higher in a VM than on bare metal, and again under emulation.
var sleepCost = sync.OnceValue(func() time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	used := func() time.Duration {
		var t unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t)
		return time.Duration(t.Nano())
	}
	var costs [15]time.Duration
	for i := range costs {
		before := used()
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil)
		costs[i] = used() - before
	}
	slices.Sort(costs[:])
	return costs[len(costs)/2]
})
