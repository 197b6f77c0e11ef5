package meter

import (
	"errors"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// SlowTime makes a request slow. Only the model changes it.
var SlowTime = 100 * time.Millisecond

const (
	mostIncidents = 32
	// An incident takes in the like requests that end within incidentTime of its first,
	// so that one stall does not push all others out.
	incidentTime = 10 * time.Second
)

// Incident is the slowest of some requests that were slow for one reason, or failed
// with one error.
type Incident struct {
	Requests uint64
	began    time.Time

	Ended          time.Time
	Op             block.Op
	Offset, Length uint64
	Took           time.Duration
	Waits          block.Waits
	Err            error
}

// Storage is the time that no wait explains.
func (i *Incident) Storage() time.Duration {
	rest := i.Took
	for kind := range i.Waits {
		rest -= i.Waits.Of(block.Wait(kind))
	}
	return max(rest, 0)
}

// LongestWait returns false if storage took longer than any.
func (i *Incident) LongestWait() (kind block.Wait, longest bool) {
	kind = block.Wait(slices.Index(i.Waits[:], slices.Max(i.Waits[:])))
	return kind, i.Waits.Of(kind) > i.Storage()
}

func (i *Incident) like(other *Incident) bool {
	if i.Err != nil || other.Err != nil {
		return errors.Is(i.Err, other.Err) || i.Err != nil && other.Err != nil && i.Err.Error() == other.Err.Error()
	}
	a, aWaited := i.LongestWait()
	b, bWaited := other.LongestWait()
	return aWaited == bWaited && (!aWaited || a == b)
}

// note takes a lock, since only requests that were slow or failed come here.
func (l *Layer) note(r *block.Request, took time.Duration) {
	if took < SlowTime && errors.Is(r.Err, block.ErrCanceled) {
		return
	}
	now := time.Now()
	fresh := Incident{Requests: 1, began: now, Ended: now, Op: r.Op, Offset: r.Offset, Length: r.Length, Took: took, Waits: r.Waits, Err: r.Err}
	l.mu.Lock()
	defer l.mu.Unlock()
	if took >= SlowTime {
		l.slow++
	}
	for i := len(l.incidents) - 1; i >= 0 && now.Sub(l.incidents[i].began) < incidentTime; i-- {
		if old := &l.incidents[i]; old.like(&fresh) {
			fresh.Requests, fresh.began = old.Requests+1, old.began
			if old.Requests++; took > old.Took {
				*old = fresh
			}
			return
		}
	}
	if len(l.incidents) == mostIncidents {
		// The slowest stays, or a steady trickle would push out the night's one stall.
		oldest := 0
		if !slices.ContainsFunc(l.incidents[1:], func(i Incident) bool { return i.Took >= l.incidents[0].Took }) {
			oldest = 1
		}
		l.incidents = slices.Delete(l.incidents, oldest, oldest+1)
	}
	l.incidents = append(l.incidents, fresh)
}

// Incidents returns the latest, oldest first, and the number of all slow requests. Any
// goroutine may call it.
func (l *Layer) Incidents() (latest []Incident, slow uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.incidents), l.slow
}
