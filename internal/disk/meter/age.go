package meter

import (
	"sort"
	"sync/atomic"
	"time"
)

const (
	// cohortTime is the most by which the age of a request is overstated.
	cohortTime = 250 * time.Millisecond
	// idlePolls pass before a worker that spins says that it has nothing open.
	idlePolls = 1024
)

// cohort counts the open requests that were submitted at about the same time.
type cohort struct {
	start int64 // like their stamps
	open  int
}

// ages follows a queue's oldest open request. It only counts, and tells other
// goroutines when a cohort begins or empties.
type ages struct {
	newest cohort
	until  int64    // the end of its time; 0 while the queue is known to be idle
	older  []cohort // oldest first, and none empty
	idle   int      // polls

	oldest atomic.Int64 // the start of the first cohort, plus 1; 0 if there is none
}

func (a *ages) begin(now int64, n int) {
	if now >= a.until {
		a.roll(now)
	}
	a.newest.open += n
}

func (a *ages) roll(now int64) {
	if a.newest.open > 0 {
		a.older = append(a.older, a.newest)
	}
	a.newest, a.until = cohort{start: now}, now+int64(cohortTime)
	a.publish()
}

func (a *ages) end(stamp int64, n int) {
	if a.idle = 0; stamp >= a.newest.start {
		a.newest.open -= n
	} else {
		a.endOlder(stamp, n)
	}
}

func (a *ages) endOlder(stamp int64, n int) {
	i := sort.Search(len(a.older), func(i int) bool { return a.older[i].start > stamp }) - 1
	if a.older[i].open -= n; a.older[i].open == 0 {
		a.older = append(a.older[:i], a.older[i+1:]...)
		a.publish()
	}
}

func (a *ages) publish() {
	first := a.newest
	if len(a.older) > 0 {
		first = a.older[0]
	}
	a.oldest.Store(first.start + 1)
}

// rest is for a worker that may have nothing to do for a while.
func (a *ages) rest() {
	if a.idle = 0; a.until != 0 && a.newest.open == 0 && len(a.older) == 0 {
		a.until = 0
		a.oldest.Store(0)
	}
}

// Oldest is for how long the oldest request has been open, or 0 if none is. It does not
// depend on the workers, so it grows while they hang. Any goroutine may call it.
func (l *Layer) Oldest() (age time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for q := range l.open {
		if start := q.ages.oldest.Load(); start != 0 {
			age = max(age, time.Since(l.epoch)-time.Duration(start-1))
		}
	}
	return age
}
