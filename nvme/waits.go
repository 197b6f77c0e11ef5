package nvme

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// The values of [WaitStatus.Cause].
const (
	WaitTarget  = "target"  // it has the command, and has not answered
	WaitRefused = "refused" // the target answers with a temporary error
	WaitSpace   = "space"   // see [Options.WaitForSpace]
	WaitFence   = "fence"
	WaitCredit  = "credit"
	WaitPath    = "path"
	WaitOwner   = "owner" // the VM does not have the volume
)

// surveyPeriod is how often a busy worker tells what its oldest request waits for.
const surveyPeriod = time.Second

// WaitStatus describes the oldest open request, once that is a second old.
type WaitStatus struct {
	Cause   string  `json:"cause"` // empty if there is none
	Seconds float64 `json:"seconds"`
	// Detail is the path that has the command, or the error that it was refused with.
	Detail string `json:"detail"`
}

// survey is a worker's oldest request at one moment.
type survey struct {
	at, arrived instant
	cause       string
	path        *path
	refusal     spec.Status
}

// take removes the first task that waits for a path or for credit.
func (q *queue) take() *task {
	t := q.waiting.Pop()
	q.charge(t, q.waitingFor())
	return t
}

func (q *queue) waitingFor() block.Wait {
	if len(q.usable) == 0 {
		return block.WaitPath
	}
	return block.WaitCredit
}

// charge books the time since the task last moved.
func (q *queue) charge(t *task, to block.Wait) {
	if q.now > t.since {
		t.req.Waits.Add(to, q.now-t.since)
		t.since = q.now
	}
}

// chargeWaiting comes before the usable I/O queues change.
func (q *queue) chargeWaiting() {
	for i := range q.waiting.Len() {
		q.charge(q.waiting.At(i), q.waitingFor())
	}
}

func (q *queue) takeSurvey() {
	q.nextSurvey = q.now + surveyPeriod
	s := survey{at: q.now, arrived: q.now - surveyPeriod}
	for _, t := range q.tasks {
		if t.req != nil && t.group == nil && t.arrived <= s.arrived {
			s.arrived, s.refusal = t.arrived, t.refusal
			s.cause, s.path = q.obstacle(t)
		}
	}
	if s.cause != "" {
		q.tally.survey.Store(new(s))
	} else if q.tally.survey.Load() != nil {
		q.tally.survey.Store(nil)
	}
}

// obstacle says what a task waits for. A command that timed out stays the target's fault
// while its path reconnects.
func (q *queue) obstacle(t *task) (cause string, at *path) {
	switch {
	case t.open > 0 && t.ioQueue != nil && q.now >= t.began+surveyPeriod:
		return WaitTarget, t.ioQueue.controller.path
	case t.open > 0 && q.now >= t.began+surveyPeriod:
		return WaitTarget, nil
	case len(q.usable) == 0 && t.timeouts == 0:
		return WaitPath, nil
	case t.refusal.Code() == spec.StatusCapacityExceeded:
		return WaitSpace, nil
	case t.refusal != spec.StatusOK:
		return WaitRefused, nil
	case t.behind && len(q.usable) > 0:
		return WaitFence, nil
	case t.open > 0 || t.timeouts > 0 || t.ioQueue != nil && t.issued == t.req.Length:
		return WaitTarget, t.avoid
	case t.req.Op == block.OpFlush && len(q.snapshot.sidelined) > 0:
		return WaitPath, nil
	}
	return WaitCredit, nil
}

// waitStatus needs h.mu.
func (h *Host) waitStatus() (w WaitStatus) {
	now := h.sys.Now()
	for i := range h.tallies {
		// A worker that has become idle leaves its last survey behind.
		s := h.tallies[i].survey.Load()
		if s == nil || now > s.at+2*surveyPeriod || (now-s.arrived).Seconds() <= w.Seconds {
			continue
		}
		w = WaitStatus{Cause: s.cause, Seconds: (now - s.arrived).Seconds()}
		switch {
		case h.unreachableSince != never && now > h.unreachableSince+2*surveyPeriod:
			w.Cause = WaitPath
		case h.own.running && h.exclusive() && !h.own.held && h.own.problem != "":
			w.Cause = WaitOwner
		case s.cause == WaitRefused:
			w.Detail = s.refusal.Error()
		case s.path != nil:
			w.Detail = s.path.String()
		}
	}
	return w
}
