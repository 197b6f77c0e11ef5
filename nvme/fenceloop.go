package nvme

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// A fence ends in one of three ways.
//
// Where Preempt and Abort drains, the host connects again under a new ID, and the claim
// loop preempts the old one. When that has succeeded, none of its writes can land.
//
// Linux's target tells when it has freed the lost controller: see watch.go. While it
// does not say, the timer decides.
//
// Elsewhere the fence has a timer, which relies on the target's keep-alive timeout. A
// stalled disk keeps no such promise. So the disk is probed for as long as the fence
// stands: it must answer after the promised time, and a stall starts the timer anew.

const (
	probePeriod = time.Second
	// A probe that takes this long has met a stall.
	slowProbe = time.Second
	// The disk must have been answering for backlogTime, since it may be working off a
	// stall that ended before the first probe.
	backlogTime = 2 * time.Second
)

// prober is what the fence loop knows of the target's disk.
type prober struct {
	timeouts       int     // in a row
	started, ended instant // the last probe
	answering      instant // since when the disk has been; never after a failure
	stalled        bool    // a probe has met a stall, and none has been answered since
}

// fenceLoop starts drains, probes the target's disk, and keeps the record up to date.
func (h *Host) fenceLoop(s sleeper) {
	p := prober{answering: never}
	for {
		var c *controller
		var probe fence
		var closing, stale bool
		_ = h.waitOn(context.Background(), s, func() (due instant) {
			if h.sys.Now() >= h.drainAt {
				h.changeHostID(ownID)
			}
			closing, stale = h.closing, h.recordStale
			c, probe, due = h.nextProbe(&p)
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
			h.probe(&p, c, probe.offset)
		}
	}
}

// confirmAt is the earliest probe that can confirm a fence. The margin is left for what
// a stall that was too short to notice has held up.
func (h *Host) confirmAt(f *fence) instant { return f.promised - min(fenceMargin, h.fenceTime/2) }

// nextProbe needs h.mu.
func (h *Host) nextProbe(p *prober) (best *controller, first fence, due instant) {
	due = never
	for i := range h.fences {
		if f := &h.fences[i]; f.unconfirmed && f.drain == 0 {
			first, due = *f, min(due, p.ended+min(probePeriod, max(h.fenceTime/4, leastRecheck)))
			if at := h.confirmAt(f); at > p.started {
				due = min(due, at)
			}
		}
	}
	for _, p := range h.paths {
		if c := p.controller; c != nil && c.usable() && (best == nil || c.rank() < best.rank()) {
			best = c
		}
	}
	if best == nil || due == never {
		return nil, first, never
	}
	return best, first, due
}

func (h *Host) probe(p *prober, c *controller, offset uint64) {
	if p.started = h.sys.Now(); p.started > p.ended+2*probePeriod {
		p.answering = never
	}
	limit := h.doubledTimeout(p.timeouts)
	err := h.probeDisk(c, limit, offset)
	if p.ended = h.sys.Now(); p.ended-p.started >= limit {
		p.timeouts++
	} else if err == nil && p.ended-p.started < slowProbe {
		p.timeouts = 0
	}
	p.stalled = p.stalled || p.ended-p.started >= slowProbe
	var status spec.Status
	if err != nil && (!errors.As(err, &status) || status.PathRelated() || status.Code() == spec.StatusInvalidNamespace) {
		p.answering = never
		return
	}
	p.answering = min(p.answering, p.ended)

	h.mu.Lock()
	defer h.mu.Unlock()
	steady := p.ended-p.answering >= min(backlogTime, h.fenceTime/2)
	h.editFences(func(f *fence) {
		if f.unconfirmed && f.drain == 0 {
			if f.stalled || p.stalled {
				f.until, f.stalled = max(f.until, p.ended+h.fenceTime), false
			}
			f.unconfirmed = f.watch.lingers() || !steady || p.started < h.confirmAt(f)
		}
	})
	p.stalled = false
}

// probeDisk succeeds at once where the target has refused every way to a control queue.
func (h *Host) probeDisk(c *controller, limit time.Duration, offset uint64) error {
	if c.control == nil {
		return nil
	}
	if c.identity.VolatileCache {
		// A read alone may be served from the cache.
		if err := h.runControl(c, limit, spec.Admin(spec.IOFlush, c.ns.id), nil); optional(err) != nil {
			return err
		}
	}
	read := spec.Admin(spec.IORead, c.ns.id)
	read.SetRange(offset/uint64(c.ns.BlockSize), 1, 0)
	return h.runControl(c, limit, read, make([]byte, c.ns.BlockSize))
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
			f.drain = 0
		}
	})
}
