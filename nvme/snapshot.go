package nvme

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

var errNoPath = errors.New("no path to the target is up")

// snapshot is what the workers know of the disk. It never changes: Host.publish
// replaces it.
type snapshot struct {
	usable    []*controller // best first
	best      int           // how many share the first rank
	size      uint64        // the namespace's, which may have shrunk
	fences    fenceSet
	fencesEnd instant // when the last one falls
	sidelined []sidelined
	reserved  bool // writes rely on our reservation
	unclaimed bool // nobody has asked for the right to write yet
	readOnly  bool
	gone      func() bool // see [block.Client.Gone]
	// Without a usable controller, requests fail from failAt on.
	failAt  instant
	failure error
}

// sidelined is a controller under writeback that is connected, but out of use.
type sidelined struct {
	*controller
	checking bool    // only until it has been checked or flushed
	until    instant // flushes wait for it
}

// usable and rank need Host.mu.
func (c *controller) usable() bool {
	return c.lost == nil && c.absent == nil && !c.unvalidated && !c.path.removed && c.ana.Accessible()
}

// rank is lower for a better path, and below ranks.
func (c *controller) rank() int {
	return rankBy(c.path.probation != 0, c.ana != spec.ANAOptimized, c.path.dialer.Transport() != "rdma")
}

const ranks = 8

// rankBy takes drawbacks, the worst first.
func rankBy(drawbacks ...bool) (rank int) {
	for _, worse := range drawbacks {
		if rank *= 2; worse {
			rank++
		}
	}
	return rank
}

// change runs f under the lock, and tells everybody.
func (h *Host) change(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
	h.publish()
}

// publish makes a snapshot of the present state, and wakes all who wait for one. It
// needs h.mu.
func (h *Host) publish() {
	now, old := h.sys.Now(), h.snapshot.Load()
	h.followControllers(now)
	h.followWatches()
	h.pruneFences(now)
	v := &snapshot{
		fences: h.fences, fencesEnd: h.fences.last(), gone: h.own.client.Gone, readOnly: h.ReadOnly || h.own.client.ReadOnly,
		reserved: h.reserving && h.exclusive(), unclaimed: !h.own.running && h.exclusive(),
	}
	if v.unclaimed {
		v.fencesEnd = never // closes the fast path
	}
	if h.own.hungUp || !h.own.attached {
		v.gone = nil
	}
	for _, p := range h.paths {
		c := p.controller
		if c == nil || c.lost != nil {
			continue
		}
		// The largest, since another path may not have heard of growth yet.
		v.size = max(v.size, c.size)
		if c.usable() && h.admitsIO(c) {
			v.usable = append(v.usable, c)
		} else if c.writeback {
			v.sidelined = append(v.sidelined, sidelined{c, c.unvalidated || c.flushing || c.usable(), c.flushDeadline()})
		}
	}
	slices.SortStableFunc(v.usable, func(a, b *controller) int { return cmp.Compare(a.rank(), b.rank()) })
	for v.best < len(v.usable) && v.usable[v.best].rank() == v.usable[0].rank() {
		v.best++
	}
	if v.size = cmp.Or(v.size, old.size); v.size != old.size {
		h.resize(v.size)
	}
	if len(v.usable) > 0 {
		h.noPathSince, h.failing = never, false
	} else {
		h.noPathSince = min(h.noPathSince, now)
		v.failAt, v.failure = h.failureTime()
	}
	h.snapshot.Store(v)
	for _, q := range h.queues {
		if q != nil {
			q.waiter.Wake()
		}
	}
	h.wakeWatchers()
}

// wakeWatchers needs h.mu.
func (h *Host) wakeWatchers() {
	for _, s := range h.watchers {
		s.Wake()
	}
}

// followControllers updates what the host derives from its live controllers.
func (h *Host) followControllers(now instant) {
	var live, reachable, reserves bool
	for _, p := range h.paths {
		c := p.controller
		if c == nil || c.lost != nil {
			continue
		}
		live, reachable, reserves = true, reachable || c.usable(), reserves || c.reserves && !h.unshared
		if c.unusableSince = min(c.unusableSince, now); c.usable() {
			c.unusableSince = never
		}
	}
	if reachable && h.unreachableSince != never {
		h.noPathSince = never // a wait for the volume is timed afresh
	}
	if h.unreachableSince = min(h.unreachableSince, now); reachable {
		h.unreachableSince = never
	}
	if live && reserves != h.reserving {
		if h.reserving = reserves; !reserves && !h.unshared {
			h.Logger.Warn("the namespace no longer offers reservations, so nothing keeps other hosts from writing; turn them on again at the target")
		}
		h.own.held = false
		h.own.requested++
	}
}

func (h *Host) resize(size uint64) {
	switch {
	case size < h.info.Size:
		h.Logger.Error("the namespace has shrunk; requests past its end fail until it grows back",
			zap.Uint64("bytes", size), zap.Uint64("disk_bytes", h.info.Size))
	case size > h.info.Size:
		h.Logger.Info("the namespace has grown", zap.Uint64("bytes", size))
		h.info.Size = size
		select {
		case h.resized <- struct{}{}:
		default:
		}
	}
}

// failureTime is when waiting for a path stops making sense: when each path has
// been given up or has lost the namespace, or when the operator says so. A missing
// namespace gets as long as a command does, since a target that is being
// reconfigured looks the same.
func (h *Host) failureTime() (instant, error) {
	hopeless, cause := instant(0), errNoPath
	for _, p := range h.paths {
		switch c := p.controller; {
		case p.removed:
		case c == nil || c.lost != nil:
			hopeless = max(hopeless, p.giveUpAt())
		case c.absent != nil:
			hopeless, cause = max(hopeless, after(c.since, h.IOTimeout)), c.absent
		default:
			hopeless = never
		}
	}
	if h.FailTimeout != 0 && after(h.noPathSince, h.FailTimeout) < hopeless {
		if cause = errNoPath; h.own.running && !h.own.held && h.unreachableSince == never {
			cause = errors.New("this VM does not have the volume")
		}
		return after(h.noPathSince, h.FailTimeout), fmt.Errorf("%w (--fast-io-fail-tmo)", cause)
	}
	return hopeless, cause
}

// reportFailing logs the first request that fails for want of a path.
func (h *Host) reportFailing(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.failing {
		h.failing = true
		h.Logger.Error("failing requests until a path is back", zap.Error(cause))
	}
}
