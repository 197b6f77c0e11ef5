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
	// The limits: for any wait, for storage under a guest that waits for it, and the same with one request open.
	quick, least, most time.Duration
	guest, storage     int           // the scores of waits on each
	open               int           // at the last wait
	served             time.Duration // the last wait on storage
	missed             int           // waits since the last trial that came close to their limit

	// The current wait.
	passes             uint
	score              *int
	since, limit, took time.Duration
	over, trial        bool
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

	// By default the limits are multiples of what a sleep costs. Past pollSleeps, sleeping
	// adds only a few percent to the wait.
	quickSleeps, pollSleeps = 2, 32
	// quickPoll lets a guest take an interrupt and send its next request.
	quickPoll    = 25 * time.Microsecond
	shortestPoll = 100 * time.Microsecond
	longestPoll  = 4 * time.Millisecond

	// A wake-up can make a short wait look long. So one in trialEvery of those that took
	// less than nearMiss times their limit is followed by polling.
	trialEvery, nearMiss = 32, 4
)

// newPacer takes [Options.Poll].
func newPacer(poll time.Duration, sleepCost func() time.Duration) pacer {
	if poll != 0 {
		return pacer{quick: poll, least: poll, most: poll}
	}
	return pacer{
		quick: min(max(quickSleeps*sleepCost(), quickPoll), longestPoll), least: shortestPoll,
		most: min(max(pollSleeps*sleepCost(), shortestPoll), longestPoll),
	}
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
		if p.trial = *p.score < pollingScore && p.missed >= trialEvery; p.trial {
			p.missed = 0
		}
		p.since, p.took, p.over = now(), 0, *p.score < pollingScore && !p.trial
	} else if p.passes%clockEvery == 0 {
		p.took = now() - p.since
		p.over = p.took >= p.limit
	}
	return !p.over
}

// begin expects the guest after requests have ended, and otherwise storage. It gives the longest
// limit to a guest that has one request open, and sends the next as soon as that is back:
// every wake-up slows it down. With more open, storage has other work meanwhile.
func (p *pacer) begin(open int) {
	switch {
	case open == 0: // it counts as quick if it waits for storage most of the time
		p.score, p.limit = &p.guest, max(p.quick, min(p.served, p.most/2))
	case open < p.open:
		p.score, p.limit = &p.guest, p.quick
	case p.guest >= pollingScore:
		p.score, p.limit = &p.storage, max(p.most/time.Duration(open), p.least, p.quick)
	default:
		p.score, p.limit = &p.storage, p.quick
	}
	p.open = open
}

// worked is called after a pass that found something.
func (p *pacer) worked(now func() time.Duration) {
	if p.passes == 0 {
		return
	}
	if p.over {
		p.took = now() - p.since
	}
	if p.score == &p.storage {
		p.served = p.took
	}
	switch {
	case p.took > p.limit:
		if *p.score = max(*p.score-longWaitPenalty, 0); p.took < nearMiss*p.limit {
			p.missed++
		}
	case p.trial:
		*p.score = pollingScore
	default:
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
