package rdmaclient

import (
	"runtime"
	"slices"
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
func (c *Client) register(first *chunk, ahead bool) {
	if first.busy {
		return
	}
	if v := first.view; v.dropped || first.reg.Load() != nil || first.unplugged() {
		first.wanted.Store(false)
	} else {
		run := v.runFrom(first, ahead)
		for _, ch := range run {
			ch.busy = true
		}
		v.file.users++
		v.domain.dev.users++
		c.registerRun(run, ahead)
		for _, ch := range run {
			ch.busy = false
			ch.wanted.Store(false)
		}
		if !v.dropped && slices.ContainsFunc(run, (*chunk).unplugged) {
			c.tidyLater() // a long pin outlasts the tidying that followed its region's removal
		}
		c.releaseFile(v.file)
		c.releaseDevice(v.domain.dev)
	}
	for _, q := range c.waiting {
		q.waiting.Store(false)
		q.wake()
	}
	clear(c.waiting)
	c.waiting = c.waiting[:0]
	c.changed.Broadcast()
}

// registerRun leaves out the chunks that are not worth registering ahead of use.
func (c *Client) registerRun(run []*chunk, ahead bool) {
	for len(run) > 0 {
		n := slices.IndexFunc(run, func(ch *chunk) bool { return ahead && !c.worthPreparing(ch) && !ch.wanted.Load() })
		if n < 0 {
			n = len(run)
		}
		if n > 0 {
			c.pinOrSplit(run[:n])
		}
		run = run[min(n+1, len(run)):]
	}
}

// worthPreparing tells whether to register a chunk that no request has named.
// Pinning fills holes, which would make the VM take memory that it has not used.
func (c *Client) worthPreparing(ch *chunk) (yes bool) {
	if ch.unplugged() {
		return false
	}
	if mode := ch.view.mode(); mode != Direct && mode != Locked {
		return mode != Cache
	}
	c.unlocked(func() { yes = ch.view.file.resident(ch.memory()) })
	return yes
}

// pinOrSplit halves a run that cannot have one key, as on a device that limits an MR's size.
func (c *Client) pinOrSplit(run []*chunk) {
	if len(run) == 1 {
		c.tryModes(run)
		return
	}
	if mode := run[0].view.mode(); mode == Direct || mode == Locked {
		if reg, _ := c.pin(run, mode); reg != nil {
			c.publish(run, reg)
			return
		}
	}
	c.pinOrSplit(run[:len(run)/2])
	c.pinOrSplit(run[len(run)/2:])
}

// tryModes is for a run of one chunk.
func (c *Client) tryModes(run []*chunk) {
	ch := run[0]
	for v := ch.view; v.mode() != Bounce; {
		var reg *registration
		var err error
		mode := v.mode()
		if mode.pins() {
			reg, err = c.pin(run, mode)
		} else {
			reg, err = c.page(ch, mode)
		}
		switch {
		case err != nil:
			v.fallBack(mode, err)
			continue
		case reg == nil && v.mode() != mode:
			continue
		case reg == nil:
			ch.missed.Store(0)
			ch.refused.Store(true)
		default:
			c.publish(run, reg)
		}
		return
	}
}

// publish shows a new key to the workers, and ends the caller's use of it.
func (c *Client) publish(run []*chunk, reg *registration) {
	if c.opts.Copy == CopyAvoid {
		reg.reserve()
	}
	for _, ch := range run {
		if !ch.view.dropped {
			reg.users.Add(1)
			ch.set(reg)
		}
	}
	c.release(reg)
}

// dropStale lets go of a pin that holds a page which the guest has discarded.
func (c *Client) dropStale(reg *registration) {
	if first := reg.chunks[0]; first.reg.Load() == reg {
		c.counts.stale++
		first.view.discarded = true
		first.view.sweep.split = first.view.sweep.split || len(reg.chunks) > 1
		reg.unpin()
	}
}
