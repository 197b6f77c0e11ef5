package nvme

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// A fence ends in one of two ways.
//
// Where Preempt and Abort drains, the host connects again under a new ID, and the claim
// loop preempts the old one. When that has succeeded, none of its writes can land.
//
// Elsewhere the fence has a timer, which relies on the target's keep-alive timeout. A
// stalled disk keeps no such promise, so the timer cannot run out before the disk has
// answered again: to the write's replay, or to a probe.

const (
	// probeDelay leaves time for replays, which make a probe needless.
	probeDelay = 250 * time.Millisecond
	// A probe that takes this long has met a stall.
	slowProbe = time.Second
	// backlogTime follows any other probe, in case a stall ended just before it.
	backlogTime = 2 * time.Second
)

// fenceLoop starts drains, probes the target's disk, and keeps the record up to date.
func (h *Host) fenceLoop(s sleeper) {
	stalled := false
	for {
		var c *controller
		var probe fence
		var closing, stale bool
		_ = h.waitOn(context.Background(), s, func() (due instant) {
			if h.sys.Now() >= h.drainAt {
				h.changeHostID(ownID)
			}
			closing, stale = h.closing, h.recordStale
			c, probe, due = h.nextProbe()
			return min(due, h.drainAt, when(closing || stale))
		})
		switch {
		case stale:
			// Until then the record errs on the safe side.
			if err := h.save(func() {}); err != nil {
				h.Logger.Warn("the next process will hold writes for longer than it needs to", zap.Error(err))
			}
		case closing:
			return
		case c != nil:
			stalled = h.probe(c, probe, stalled)
		}
	}
}

// nextProbe needs h.mu.
func (h *Host) nextProbe() (best *controller, f fence, due instant) {
	i := slices.IndexFunc(h.fences, func(f fence) bool { return f.unconfirmed && f.drain == 0 })
	for _, p := range h.paths {
		if c := p.controller; i >= 0 && c != nil && c.usable() && (best == nil || c.rank() < best.rank()) {
			best = c
		}
	}
	if best == nil {
		return nil, f, never
	}
	return best, h.fences[i], max(h.fences[i].since, h.probedAt) + min(probeDelay, h.fenceTime)
}

// probe flushes, and reads the fence's first block. It returns whether the next probe
// must count as one that has met a stall.
func (h *Host) probe(c *controller, f fence, stalled bool) bool {
	start := h.sys.Now()
	err := h.probeDisk(c, f.offset)
	var status spec.Status
	answered := err == nil || errors.As(err, &status) && !status.PathRelated() && status.Code() != spec.StatusInvalidNamespace

	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.sys.Now()
	stalled = stalled || now-start >= slowProbe
	if h.probedAt = now; !answered {
		return stalled
	}
	h.editFences(func(f *fence) {
		if f.unconfirmed && f.drain == 0 && f.since <= start {
			f.unconfirmed, f.until = false, max(f.until, now+min(backlogTime, h.fenceTime))
			if f.stalled || stalled {
				f.until = max(f.until, now+h.fenceTime)
			}
		}
	})
	return false
}

// probeDisk succeeds at once on a controller that had no queue to spare.
func (h *Host) probeDisk(c *controller, offset uint64) error {
	if c.control == nil {
		return nil
	}
	if c.identity.VolatileCache {
		// A read alone may be served from the cache.
		if err := h.runControl(context.Background(), c, spec.Admin(spec.IOFlush, c.ns.id), nil); optional(err) != nil {
			return err
		}
	}
	read := spec.Admin(spec.IORead, c.ns.id)
	read.SetRange(offset/uint64(c.ns.BlockSize), 1, 0)
	return h.runControl(context.Background(), c, read, make([]byte, c.ns.BlockSize))
}

// scheduleDrain follows the loss of a controller with writes open. A new host ID costs
// every path its connection, and the target first has to notice a dead link. So where
// another path carries on, that waits as long as a timer would have. It needs h.mu.
func (h *Host) scheduleDrain(lost *controller) {
	carriesOn := slices.ContainsFunc(h.paths, func(p *path) bool { return p.controller != nil && p.controller.usable() })
	if carriesOn && !lost.stalled && h.own.running {
		h.drainAt = min(h.drainAt, h.sys.Now()+lost.fenceTime)
	} else {
		h.changeHostID(ownID)
	}
}

// hurryDrain is for a VM that waits to hand the volume over. It needs h.mu.
func (h *Host) hurryDrain() {
	if h.drainAt != never {
		h.changeHostID(ownID)
	}
}

// noteDrained ends the fences of a registrant, those that are being raised included.
func (h *Host) noteDrained(id registrantID) {
	const remembered = 8
	h.change(func() { h.drained = append(h.drained[max(len(h.drained)+1-remembered, 0):], id) })
}

// forgetDrained is for a registrant that may write again. It needs h.mu.
func (h *Host) forgetDrained(id registrantID) {
	h.drained = slices.DeleteFunc(h.drained, func(other registrantID) bool { return other == id })
}

// giveUpDrains leaves the fences of some registrants to their timers.
func (h *Host) giveUpDrains(hopeless func(registrantID) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.editFences(func(f *fence) {
		if f.drain != 0 && hopeless(f.drain) {
			f.drain, f.unconfirmed, f.since = 0, true, h.sys.Now()
		}
	})
}
