package nvme

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// durable tells whether a change must get past the target's cache.
func (c *controller) durable(req *block.Request) bool {
	return c.identity.VolatileCache && (!c.writeback || req.Flags&block.Durable != 0)
}

// needsFlush tells whether a request that succeeded is not durable yet, and has to be.
// Linux's target ignores FUA on a zeroing.
func (c *controller) needsFlush(req *block.Request) bool {
	return (req.Op == block.OpWrite && !c.trustFUA || req.Op == block.OpWriteZeroes) && c.durable(req)
}

// staysCached tells whether a change that succeeded leaves data in a volatile cache.
func (c *controller) staysCached(req *block.Request) bool {
	return c.writeback && req.Flags&block.Durable == 0
}

// markUnflushed spares the other workers a store, if it can.
func (c *controller) markUnflushed() {
	if !c.unflushed.Load() {
		c.hasCached.Store(true)
		c.unflushed.Store(true)
	}
}

// beginCleaning passes the unflushed mark to a flush, if it is set.
func (c *controller) beginCleaning() (cleans bool) {
	c.cleaning.Add(1)
	if cleans = c.unflushed.Swap(false); !cleans {
		c.cleaning.Add(-1)
	}
	return cleans
}

// dirty looks at the mark twice, since a flush may take it or give it back meanwhile.
func (c *controller) dirty() bool {
	return c.unflushed.Load() || c.cleaning.Load() > 0 || c.unflushed.Load()
}

func (c *controller) durability() string {
	switch {
	case !c.identity.VolatileCache:
		return DurabilityNoCache
	case c.writeback:
		return DurabilityWriteback
	case c.trustFUA:
		return DurabilityFUA
	}
	return DurabilityFlush
}

// flushDeadline is until when a flush waits for a controller that is connected but
// cannot reach the namespace: as long as an ANA transition may take. It needs Host.mu.
func (c *controller) flushDeadline() instant {
	return after(c.unusableSince, max(c.identity.ANAChangeTime, 2*drainTime))
}

// cachesReachable tells whether a flush can go ahead. Under writeback it has to wait
// for a controller that is out of use with writes in its cache.
func (q *queue) cachesReachable() bool {
	for _, s := range q.snapshot.sidelined {
		switch dirty := s.dirty(); {
		case (dirty || s.checking) && q.now < s.until:
			return false
		case dirty:
			q.host.change(func() { q.host.countUnflushed(s.controller) })
		}
	}
	return true
}

// countUnflushed gives up on flushing a controller. It needs h.mu.
func (h *Host) countUnflushed(c *controller) {
	if c.unflushed.Swap(false) {
		h.totals.UnflushedLosses++
		c.path.leftCached = true
		c.path.log.Warn("lost a controller with writes unflushed; they are gone if the target lost power (--cache writeback)")
	}
}

// flushCaches is for a hand-over, since the next host's flushes reach only its own
// controllers. Those that seem clean are flushed too: they may share a cache with one
// that was lost, or with a predecessor's.
func (h *Host) flushCaches(ctx context.Context, deadline instant) {
	flushes := map[*controller]*controlCommand{}
	var flushed []*controller
	_ = h.waitFor(ctx, func() instant {
		var due instant
		if !h.handOverFlush || h.exclusive() && !h.own.held {
			return due
		}
		for _, p := range h.paths {
			switch c := p.controller; {
			case c == nil || c.lost != nil || !c.writeback:
			case flushes[c] == nil && c.usable():
				flushes[c], flushed = h.post(c, h.IOTimeout, spec.Admin(spec.IOFlush, c.ns.id), nil), append(flushed, c)
				due = never
			case flushes[c] != nil && !flushes[c].done:
				due = never
			case flushes[c] == nil && c.unflushed.Load():
				due = max(due, c.flushDeadline())
			}
		}
		return min(due, deadline)
	})
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range flushed {
		if cmd := flushes[c]; cmd.done && cmd.err == nil {
			c.unflushed.Store(false)
			h.handOverFlush = false
		} else {
			c.path.log.Warn("the target did not confirm the flush before the hand-over", zap.Error(cmd.err))
		}
	}
	for _, p := range h.paths {
		// One that is being torn down may still be flushed.
		if c := p.controller; c != nil && c.lost == nil {
			h.countUnflushed(c)
		}
	}
}

// FlushCaches makes every write durable that has ended, without a queue. It sends nothing
// unless [Options.Writeback] leaves writes in a cache.
func (h *Host) FlushCaches(ctx context.Context) error {
	var flushes []*controlCommand
	var err error
	h.mu.Lock()
	for _, p := range h.paths {
		switch c := p.controller; {
		case c == nil || c.lost != nil || !c.writeback:
		case c.usable():
			flushes = append(flushes, h.post(c, h.IOTimeout, spec.Admin(spec.IOFlush, c.ns.id), nil))
		case c.dirty():
			err = errors.New("a path with unflushed writes is out of use")
		}
	}
	if h.Writeback && h.noPathSince != never {
		err = errors.New("no path is live")
	}
	h.mu.Unlock()
	for i := 0; err == nil && i < len(flushes); i++ {
		if err = h.waitFor(ctx, func() instant { return when(flushes[i].done) }); err == nil {
			err = flushes[i].err
		}
	}
	return err
}

// flushBeforeLeaving empties the cache behind a path that is being removed.
func (p *path) flushBeforeLeaving(aq *adminQueue, c *controller) {
	if !c.unflushed.Swap(false) {
		return
	}
	h := p.host
	h.mu.Lock()
	c.flushing = true
	cmd := h.post(c, h.IOTimeout, spec.Admin(spec.IOFlush, c.ns.id), nil)
	h.publish()
	h.mu.Unlock()
	if aq.await(time.Second, func() bool { return cmd.done }) != nil || cmd.err != nil {
		c.unflushed.Store(true)
	}
}

// flushBeforeClosing empties the cache behind a healthy controller that the workers
// have let go of.
func (c *controller) flushBeforeClosing(aq *adminQueue) {
	if !c.unflushed.Load() {
		return
	}
	h := c.path.host
	h.mu.Lock()
	cmd := c.control.post(h.IOTimeout, spec.Admin(spec.IOFlush, c.ns.id), nil)
	h.mu.Unlock()
	patience := time.Second
	if c.unanswered {
		patience = cancelTime / 4 // requests wait for the teardown
	}
	aq.interrupted = func() error { return nil }
	if aq.await(patience, func() bool { return cmd.done }) == nil && cmd.err == nil {
		c.unflushed.Store(false)
	}
}
