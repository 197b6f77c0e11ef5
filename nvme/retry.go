package nvme

import (
	"cmp"
	"errors"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// How long a request is tried again while the target refuses it without Do Not Retry.
// Time without a usable path does not count. Other errors get one I/O timeout.
const (
	temporaryErrorTime = 10 * time.Minute
	mediaErrorTime     = 2 * time.Second
)

const (
	mostRetryDelay = time.Second
	// mostDoublings is how often a request's timeout doubles.
	mostDoublings = 5
)

// retryState is what a request keeps from one attempt to the next.
type retryState struct {
	refusals   int
	refusal    spec.Status // that ended the last attempt, if one did
	refusedFor time.Duration
	timeouts   int
	progress   uint64  // bytes at its start that need not be sent again
	avoid      *path   // where the last attempt failed
	notBefore  instant // of the next attempt
}

// timeout is that of the task's commands. It grows, so that slow storage finishes.
func (q *queue) timeout(t *task) time.Duration { return q.host.doubledTimeout(t.timeouts) }

func (s *settings) doubledTimeout(timeouts int) time.Duration {
	return min(s.IOTimeout, never>>mostDoublings) << min(timeouts, mostDoublings)
}

func (q *queue) retry(t *task) {
	var delay time.Duration
	status, answered := t.failure.(spec.Status) //nolint:errorlint // reap stores it bare
	switch {
	case answered:
		var again bool
		if delay, again = q.classifyStatus(t, status); !again {
			q.finish(t, status)
			return
		}
	case t.failure != nil && !errors.Is(t.failure, errLost):
		q.finish(t, t.failure)
		return
	case t.failedOn != nil && t.failedOn.stalled:
		t.timeouts++
	}
	if t.failedOn != nil {
		t.avoid = t.failedOn.path
	}
	t.progress = t.lastingProgress()
	t.attempt, t.notBefore, t.since, t.refusal = attempt{}, q.now+delay, q.now, status
	q.tally.retries.Add(1)
	q.waiting.Push(t)
}

// lastingProgress is how much of a request a failed attempt has done for good. What
// only reached a cache may be gone with the controller.
func (t *task) lastingProgress() uint64 {
	if t.failure == nil || t.flushing || t.flushed {
		return 0
	}
	if t.failedOn == nil || hasStatus(t.failure, spec.StatusInvalidNamespace) {
		return t.progress // the namespace is in doubt
	}
	if c := t.ioQueue.controller; t.req.Op.Modifies() && t.req.Op != block.OpDiscard && (c.needsFlush(t.req) || c.staysCached(t.req)) {
		return t.progress
	}
	done := t.issued
	if t.anyFailed {
		done = min(done, t.firstFailed)
	}
	return done
}

// classifyStatus tells whether a status is worth another attempt, and after how long.
func (q *queue) classifyStatus(t *task, status spec.Status) (delay time.Duration, again bool) {
	h, c := q.host, t.failedOn
	limit, temporary := h.IOTimeout, cmp.Or(h.FailTimeout, temporaryErrorTime)
	t.refusals++
	delay = min(5*time.Millisecond<<min(t.refusals, 8), mostRetryDelay)
	switch code := status.Code(); {
	case code == spec.StatusInvalidNamespace, status.PathRelated() && !status.Final(), code == spec.StatusReserved && q.snapshot.reserved:
		// The control loops find out whether the namespace is gone for good, or taken.
		if h.revalidate(c); t.refusals == 1 {
			delay = 0
		}
		limit = temporary
	case code == spec.StatusSequenceError, code == spec.StatusAuthRequired:
		// The target has disabled the controller, or wants proof of a key. A new one mends both.
		// The cause is no status, or the control loop would take it for its own command's.
		h.lose(c, errors.New(status.Error()))
		limit = temporary
	case code == spec.StatusCapacityExceeded && h.WaitForSpace:
		h.noteFull()
		return mostRetryDelay, true
	case status.MayBlameSGL() && q.stopLists(t, status):
		return 0, true
	case status.Final():
		return 0, false
	case status.Temporary():
		limit = temporary
	case status.MediaError():
		limit = mediaErrorTime
	}
	if i := status.RetryDelay(); i > 0 {
		delay = max(delay, c.identity.RetryDelays[i-1])
	}
	t.refusedFor += q.now - t.began
	again = t.refusals == 1 || t.refusedFor < limit
	t.refusedFor += delay
	return delay, again
}

// noteFull logs the start of a wait for space.
func (h *Host) noteFull() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.full() {
		h.Logger.Error("the target has no space left, so writes wait; grow its pool, or free space in it")
	}
	h.fullUntil = h.sys.Now() + 3*mostRetryDelay
}

// full tells whether requests are waiting for space. It needs h.mu.
func (h *Host) full() bool { return h.sys.Now() < h.fullUntil }
