package nvme

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"
)

// owner names a request that may pass a fence. Zero is nobody.
type owner uint64

// fence covers bytes on which a write of unknown fate may still land. It ends when the
// target has drained that write, or else by a timer. See fenceloop.go.
type fence struct {
	offset, length uint64
	until          instant
	owner          owner
	// run is set on a fence over the whole disk, which stands in for the writes
	// that a crashed process left open until their replays say where they were.
	run uint64
	// drain is set while preempting this registrant can still drain the write.
	drain registrantID
	// watch is set if the target tells when the write has ended.
	watch *watch

	// promised is when the target, by its keep-alive timeout, has stopped executing the
	// write. The fence is unconfirmed, and stays up, until the disk has answered after that.
	promised    instant
	unconfirmed bool
	// stalled starts the timer anew when the disk next answers.
	stalled bool
	// replaying is set while the owner's request is open.
	replaying bool
}

// mostReplayFences bounds the work that every write, and every change of the record, has
// with the fences of a crash.
const mostReplayFences = 4096

// anyRun is the run of a process that left no record.
const anyRun = math.MaxUint64

func wholeDisk(run uint64, until instant) fence {
	return fence{length: math.MaxInt64, until: until, promised: until, run: run, unconfirmed: true}
}

// end is when the fence falls, as far as is known now.
func (f *fence) end() instant {
	if f.unconfirmed || f.replaying {
		return never
	}
	return f.until
}

// fenceSet is shared with views, so it is replaced and never changed.
type fenceSet []fence

func (s fenceSet) standing(now instant) fenceSet {
	return slices.DeleteFunc(slices.Clone(s), func(f fence) bool { return f.end() <= now })
}

// holdsUntil is when the last fence over the range falls. A retried write names itself,
// and ignores the fence raised for its own first attempt unless it is merged.
func (s fenceSet) holdsUntil(offset, length uint64, self owner, merged bool) (until instant) {
	for i := range s {
		switch f := &s[i]; {
		case f.offset >= offset+length || offset >= f.offset+f.length:
		case self != 0 && f.owner == self && !merged:
		case self != 0 && !f.unconfirmed:
			until = max(until, f.until) // or two replays would wait for each other
		default:
			until = max(until, f.end())
		}
	}
	return until
}

func (s fenceSet) last() instant { return s.holdsUntil(0, math.MaxInt64, 0, false) }

// editFences needs h.mu.
func (h *Host) editFences(edit func(*fence)) {
	edited := slices.Clone(h.fences)
	for i := range edited {
		edit(&edited[i])
	}
	if !slices.Equal(edited, h.fences) {
		h.fences, h.recordStale = edited, true
		h.publish()
	}
}

// pruneFences drops those that have ended. It needs h.mu.
func (h *Host) pruneFences(now instant) {
	before := len(h.fences)
	h.fences = slices.DeleteFunc(h.fences.standing(now), func(f fence) bool {
		return f.watch.over() || f.drain != 0 && slices.Contains(h.drained, f.drain)
	})
	h.recordStale = h.recordStale || len(h.fences) < before
}

// Fenced tells whether a write of unknown fate may still land.
func (h *Host) Fenced() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.sys.Now()
	return slices.ContainsFunc(h.fences, func(f fence) bool { return f.unconfirmed || f.until > now })
}

// newOwner needs h.mu.
func (h *Host) newOwner() owner {
	h.owners++
	h.openOwners[h.owners] = true
	return h.owners
}

// replayResult is the end of a request that owns fences.
type replayResult struct {
	owner     owner
	succeeded bool
}

// endReplays is called before the guest learns of them. A replay that succeeded shows
// that the disk is working on those very blocks, so their fence's time starts then.
func (h *Host) endReplays(results []replayResult) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now, succeeded := h.sys.Now(), map[owner]bool{}
	for _, r := range results {
		succeeded[r.owner] = r.succeeded
		delete(h.openOwners, r.owner)
	}
	h.editFences(func(f *fence) {
		switch ok, ended := succeeded[f.owner]; {
		case ok:
			f.replaying, f.stalled, f.until = false, false, max(f.until, now+h.fenceTime)
		case ended:
			f.replaying = false
		}
	})
}

// raiseFences ends the loss of a controller whose queues are closed.
func (h *Host) raiseFences(c *controller) {
	now := h.sys.Now()
	h.mu.Lock()
	raised, drains := c.orphans, h.reserving && c.reserves && c.drains && h.hostIDMode == ownID && c.id == h.own.claim.Key
	for i := range raised {
		f := &raised[i]
		f.watch = c.watch
		f.until, f.promised, f.unconfirmed, f.stalled = now+c.fenceTime, now+c.fenceTime, true, c.stalled
		if drains {
			f.drain = c.id
		}
	}
	h.mu.Unlock()
	if len(raised) > 0 {
		c.path.log.Warn("writes of unknown fate: holding later writes to their blocks",
			zap.Int("writes", len(raised)), zap.Duration("for", c.fenceTime), zap.Bool("until_drained", drains || c.watch != nil))
		drains = h.addFences(raised, func(fence) bool { return false }) == nil && drains
	}
	h.change(func() {
		h.countUnflushed(c)
		if c.closed, c.path.controller = true, nil; c.control != nil {
			c.control.failAll()
		}
		if len(raised) > 0 && drains && c.initiator == h.initiator {
			h.scheduleDrain(c)
		}
	})
}

// addFences stores new fences in place of some old ones, and only then lets the
// workers see them. A replay that passed its fence before that could complete, and
// leave the next process no trace of the write that may still land.
func (h *Host) addFences(raised []fence, replaces func(fence) bool) error {
	next := func() fenceSet {
		for i := range raised {
			raised[i].replaying = h.openOwners[raised[i].owner]
			raised[i].unconfirmed = raised[i].unconfirmed || raised[i].watch.lingers()
		}
		return append(slices.DeleteFunc(slices.Clone(h.fences), replaces), raised...)
	}
	h.storing.Lock()
	defer h.storing.Unlock()
	h.mu.Lock()
	r := h.buildRecord(next())
	h.mu.Unlock()
	err := h.store(r)
	if err != nil {
		h.Logger.Error("cannot store fences, so replays wait them out too", zap.Error(err))
		for i := range raised {
			raised[i].owner, raised[i].drain = 0, 0
		}
	}
	h.change(func() {
		h.fences = next()
		h.totals.FencesRaised += uint64(len(raised))
	})
	return err
}

// fenceWholeDisk covers the unknown writes of another VM's sidecar, which may have sent
// them until the given time. drain is its registrant, if that is about to be preempted.
func (h *Host) fenceWholeDisk(since instant, itsFenceTime time.Duration, drain registrantID) error {
	h.mu.Lock()
	f := wholeDisk(0, since+max(itsFenceTime, h.fenceTime))
	f.drain = drain
	h.forgetDrained(drain)
	h.mu.Unlock()
	// A takeover may need many attempts.
	return h.addFences([]fence{f}, func(old fence) bool {
		return old.length == f.length && old.run == 0 && old.drain == drain && old.until <= f.until
	})
}

// noteReplay records a write that an earlier process may have sent, and returns
// the owner of the fence that it will get.
func (h *Host) noteReplay(offset, length uint64) owner {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.sys.Now()
	if !slices.ContainsFunc(h.fences, func(f fence) bool { return f.run != 0 && f.end() > now }) {
		if h.inherited {
			return 0
		}
		h.fences = append(slices.Clone(h.fences), wholeDisk(anyRun, h.started+h.fenceTime))
		h.publish()
	}
	if len(h.replays) > mostReplayFences {
		return 0
	}
	self := h.newOwner()
	h.replays = append(h.replays, fence{offset: offset, length: length, owner: self})
	return self
}

// Run implements [block.Fencer].
func (h *Host) Run() uint64 { return h.run }

// Recovered implements [block.Fencer]. It narrows the fence over the whole disk to
// the writes that were replayed.
func (h *Host) Recovered(run uint64) {
	crashed := func(f fence) bool { return f.run != 0 && f.run == run || f.run == anyRun }
	h.mu.Lock()
	now, replays := h.sys.Now(), h.replays
	h.replays = nil
	whole := slices.DeleteFunc(h.fences.standing(now), func(f fence) bool { return !crashed(f) })
	h.mu.Unlock()
	if len(whole) == 0 {
		return
	}
	if len(replays) > mostReplayFences {
		h.Logger.Warn("recovered from a crash with too many open writes to fence each: holding all writes until the fence has ended")
		return
	}
	f := slices.MaxFunc(whole, func(a, b fence) int { return cmp.Compare(a.until, b.until) })
	for i, r := range replays {
		f.offset, f.length, f.owner, f.run = r.offset, r.length, r.owner, 0
		replays[i] = f
	}
	_ = h.addFences(replays, crashed)
	h.Logger.Info("recovered from a crash: holding only writes to the blocks of those replayed",
		zap.Int("writes", len(replays)), zap.Duration("for", max(f.until-now, 0).Round(time.Millisecond)))
}

// Settle implements [block.Fencer]. It also empties the target's cache.
func (h *Host) Settle(ctx context.Context) error {
	h.request(func(*ownership) {
		h.attachUnknown()
		h.hurryDrain()
	})
	h.flushCaches(ctx, never)
	return h.waitFor(ctx, h.settledAt)
}

// settledAt is when another VM may have the volume. It needs h.mu.
func (h *Host) settledAt() (at instant) {
	for _, f := range h.fences {
		switch {
		case f.drain != 0 || f.end() != never:
			// Until a write is drained the reservation stays, and keeps others off.
			at = max(at, f.until)
		default:
			// A target that cannot be reached has only its promise to go by.
			at = max(at, f.until, after(h.unreachableSince, h.fenceTime))
		}
	}
	return at
}
