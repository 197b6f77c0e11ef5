package rdmaclient

import (
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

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
	least  int64 // since pinAhead last looked
	split  bool  // a run of chunks has lost its key since then
}

func (c *Client) scheduleSweep() {
	if c.sweeps == nil && !c.closed && len(c.devices) > 0 {
		c.sweeps = time.AfterFunc(c.env.sweep, c.sweep)
	}
}

// sweep gives discarded memory back to the host, pins new memory, and closes devices that have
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
	blocks := v.file.stat().Blocks
	if v.pinAhead(blocks); blocks != s.blocks {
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
		c.unlocked(func() { intact = reg.watch.Intact(ch.offset-reg.offset, ch.size()) })
		if !intact {
			c.dropStale(reg)
		}
		c.release(reg)
		if pace -= int64(ch.size()); pace <= 0 {
			return
		}
	}
}
