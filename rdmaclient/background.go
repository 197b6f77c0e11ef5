package rdmaclient

import (
	"runtime"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// Unless it says otherwise, everything here is called with Client.mu held.

// maxThreads leaves CPUs to the workers and the VM while memory is pinned.
var maxThreads = min(max(runtime.NumCPU()/2, 2), 8)

// addChore has f run in the background, without mu, ahead of any registering.
func (c *Client) addChore(f func()) {
	c.chores.Push(f)
	c.spawn()
}

func (c *Client) doChore() {
	c.unlocked(c.chores.Pop())
	c.changed.Broadcast()
}

// want asks for a chunk that a request needs.
func (c *Client) want(ch *chunk) {
	if ch.reg.Load() == nil && !ch.wanted.Swap(true) && !ch.busy {
		c.urgent.Push(ch)
		c.spawn()
	}
}

// spawn starts one more background thread, if there may be one.
func (c *Client) spawn() {
	if c.threads < maxThreads {
		c.threads++
		go c.work()
	}
}

// work is a background thread, which ends when nothing is left to do.
func (c *Client) work() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch {
		case c.chores.Len() > 0:
			c.doChore()
		case c.urgent.Len() > 0:
			c.register(c.urgent.Pop(), false)
		case c.later.Len() > 0:
			c.register(c.later.Pop(), true)
		default:
			c.threads--
			c.changed.Broadcast()
			return
		}
	}
}

// register gives a chunk a key if it can, and tells those who wait either way.
func (c *Client) register(ch *chunk, ahead bool) {
	if ch.busy {
		return
	}
	v := ch.view
	if !v.dropped && ch.reg.Load() == nil {
		ch.busy = true
		v.file.users++
		v.domain.dev.users++
		if !ahead || c.worthPreparing(ch) || ch.wanted.Load() {
			c.tryModes(ch)
		}
		ch.busy = false
		c.releaseFile(v.file)
		c.releaseDevice(v.domain.dev)
	}
	ch.wanted.Store(false)
	for _, q := range c.waiting {
		q.waiting.Store(false)
		q.wake()
	}
	clear(c.waiting)
	c.waiting = c.waiting[:0]
	c.changed.Broadcast()
}

// worthPreparing tells whether to register a chunk that no request has named.
// Pinning fills holes, which would make the VM take memory that it has not used.
func (c *Client) worthPreparing(ch *chunk) (yes bool) {
	f := ch.view.file
	if !slices.ContainsFunc(f.regions, func(r *guestmem.Region) bool {
		return r.Offset < ch.offset+ch.size() && ch.offset < r.Offset+r.Size
	}) {
		return false
	}
	if mode := ch.view.mode(); mode != Direct {
		return mode != Cache
	}
	c.unlocked(func() { yes = f.resident(ch.memory()) })
	return yes
}

func (c *Client) tryModes(ch *chunk) {
	for v := ch.view; v.mode() != Bounce; {
		mode, register := v.mode(), c.page
		if mode.pins() {
			register = c.pin
		}
		switch reg, err := register(ch, mode); {
		case err != nil:
			v.fallBack(mode, err)
			continue
		case reg == nil && v.mode() != mode:
			continue
		case reg == nil:
			ch.missed.Store(0)
			ch.refused.Store(true)
		case v.dropped:
			c.release(reg)
		default:
			if c.opts.Copy == CopyAvoid {
				reg.reserve()
			}
			ch.set(reg)
		}
		return
	}
}

// dropStale lets go of a pin that holds a page which the guest has discarded.
func (c *Client) dropStale(ch *chunk, reg *registration) {
	if ch.reg.Load() == reg {
		c.counts.stale++
		ch.set(nil)
	}
}

// The bytes of each view that one sweep looks at. An idle disk must stay near
// free, so it hurries only after the file's allocation has changed. A discard
// that a new page elsewhere has made up for is found at the slow pace.
const (
	slowSweep = 16 * units.MiB
	fastSweep = 4 * units.GiB
)

type sweepState struct {
	next   int   // chunk
	owed   int   // chunks to look at in a hurry
	blocks int64 // of the file, when last seen
}

func (c *Client) scheduleSweep() {
	if c.sweeps == nil && !c.closed && len(c.devices) > 0 {
		c.sweeps = time.AfterFunc(c.env.sweep, c.sweep)
	}
}

// sweep gives discarded memory back to the host, and closes devices that have
// long been unused. It takes mu itself.
func (c *Client) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropDomains(func(d *domain) bool { return len(d.conns) == 0 && time.Since(d.idleSince) > c.env.idle })
	for _, dev := range c.devices {
		if dev.users == 1 && time.Since(dev.lastDial) > c.env.idle &&
			!slices.ContainsFunc(c.domains, func(d *domain) bool { return d.dev == dev }) {
			c.dropDevice(dev)
		}
	}
	var views []*view
	for _, d := range c.domains {
		for _, v := range d.views {
			views = append(views, v)
		}
	}
	c.sweeping = true
	for _, v := range views {
		c.sweepView(v)
	}
	c.sweeping, c.sweeps = false, nil
	c.changed.Broadcast()
	c.scheduleSweep()
}

func (c *Client) sweepView(v *view) {
	if v.dropped || v.chunks == nil {
		return
	}
	s, pace := &v.sweep, int64(slowSweep)
	if blocks := v.file.stat().Blocks; blocks != s.blocks {
		s.blocks, s.owed = blocks, len(v.chunks)
	}
	if s.owed > 0 {
		pace = fastSweep
	}
	for range v.chunks {
		ch := v.chunks[s.next]
		s.next, s.owed = (s.next+1)%len(v.chunks), max(s.owed-1, 0)
		reg := ch.reg.Load()
		if reg == nil || reg.watch == nil || !reg.acquire() {
			continue
		}
		var intact bool
		c.unlocked(func() { intact = reg.watch.Intact(0, reg.length) })
		if !intact {
			c.dropStale(ch, reg)
		}
		c.release(reg)
		if pace -= int64(reg.length); pace <= 0 {
			return
		}
	}
}
