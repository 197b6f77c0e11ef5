package rdmaclient

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// registration is one key of one device.
type registration struct {
	verbs.Region
	id         uint32          // small, and unique among those alive
	watch      *guestmem.Watch // over the chunk; nil if its pages cannot go stale
	wholePages bool

	users    atomic.Int32  // chunks and queues; at 0 it is gone for good
	lastUse  atomic.Uint64 // by Client.clock
	reserved atomic.Int64  // until when a waiting request keeps it from eviction

	dev    *device
	mode   Mode
	file   *file  // nil unless it pins
	chunk  *chunk // likewise
	length uint64 // pinned, or for ODP registered
}

func (reg *registration) acquire() bool {
	for {
		n := reg.users.Load()
		if n == 0 || reg.users.CompareAndSwap(n, n+1) {
			return n != 0
		}
	}
}

// reservation is ample time for a woken worker to claim what it waited for.
const reservation = time.Second

var epoch = time.Now()

func (reg *registration) reserve() { reg.reserved.Store(int64(time.Since(epoch) + reservation)) }

func (c *Client) registrations() int { return int(c.nextID) - len(c.freeIDs) }

// adopt starts the life of a registration, with one user.
func (c *Client) adopt(reg *registration) {
	if n := len(c.freeIDs); n > 0 {
		reg.id, c.freeIDs = c.freeIDs[n-1], c.freeIDs[:n-1]
	} else {
		reg.id = c.nextID
		c.nextID++
	}
	reg.users.Store(1)
	reg.lastUse.Store(c.clock.Add(1))
	reg.dev.users++
	if reg.file != nil {
		reg.file.users++
	}
	c.counts.registrations++
}

// release ends one use. The caller holds mu.
func (c *Client) release(reg *registration) {
	if reg.users.Add(-1) == 0 {
		c.destroy(reg)
	}
}

func (c *Client) destroy(reg *registration) {
	if reg.file != nil {
		c.unpinning += reg.length
	}
	c.addChore(func() {
		c.complain(reg.dev.Deregister(reg.Region))
		if reg.watch != nil {
			c.complain(reg.watch.Close())
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.freeIDs = append(c.freeIDs, reg.id)
		if reg.file != nil {
			c.pinned -= reg.length
			c.unpinning -= reg.length
			c.releaseFile(reg.file)
		}
		c.releaseDevice(reg.dev)
		c.releaseSpace()
	})
}

// unlocked runs f without mu, which the caller holds.
func (c *Client) unlocked(f func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	f()
}

// pin registers one chunk. It returns nil if there is no room for it now.
func (c *Client) pin(ch *chunk, mode Mode) (reg *registration, err error) {
	d, f := ch.view.domain, ch.view.file
	if !c.makeRoom(ch.size()) {
		return nil, nil
	}
	c.pinned += ch.size()
	reg = &registration{dev: d.dev, mode: mode, file: f, chunk: ch, length: ch.size()}
	c.unlocked(func() {
		if !c.opts.NeverDiscarded {
			if reg.watch, err = guestmem.NewWatch(f.fd, ch.offset, ch.size(), f.pageSize); err != nil {
				return
			}
		}
		reg.Region, err = d.dev.Register(ch.memory(), d.profile.access())
		switch {
		case reg.watch == nil:
		case err != nil:
			_ = reg.watch.Close()
		case reg.watch.Intact(0, ch.size()):
			ch.spoiled = 0
		default:
			ch.spoiled++
		}
		// A balloon at work spoils a pin or two. After more, a request might wait
		// for ever.
		ch.refused.Store(ch.spoiled > 3)
	})
	if err != nil {
		c.pinned -= ch.size()
		return nil, explainPin(err, c.pinned+f.size)
	}
	c.adopt(reg)
	return reg, nil
}

func explainPin(err error, wanted uint64) error {
	switch {
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EPERM):
		return fmt.Errorf("%w: if the locked-memory limit is the cause, %s", err, raiseLimit(wanted))
	case errors.Is(err, unix.EFAULT), errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w: put guest memory on memfd, tmpfs, or hugetlbfs with enough pages", err)
	}
	return err
}

// maxPins stays well below vm.max_map_count, at which Go's runtime would die.
const maxPins = 32768

// makeRoom evicts from the cache until size more bytes may be pinned.
func (c *Client) makeRoom(size uint64) bool {
	for size > c.budget-c.pinned || c.registrations() >= maxPins {
		switch {
		case c.chores.Len() > 0:
			c.doChore()
		case c.unpinning > 0:
			c.changed.Wait()
		default:
			c.full.Store(true)
			if !c.evict() {
				return false
			}
		}
	}
	return true
}

// evict unpins the cached chunk that has been unused for longest.
func (c *Client) evict() bool {
	var victim *chunk
	var oldest uint64
	now := int64(time.Since(epoch))
	for _, d := range c.domains {
		for _, v := range d.views {
			for _, ch := range v.chunks {
				reg := ch.reg.Load()
				if reg == nil || reg.mode != Cache || reg.users.Load() > 1 || reg.reserved.Load() > now {
					continue
				}
				if used := reg.lastUse.Load(); victim == nil || used < oldest {
					victim, oldest = ch, used
				}
			}
		}
	}
	if victim == nil {
		return false
	}
	c.counts.evictions++
	victim.set(nil)
	return true
}

// page returns the domain's on-demand key, with one more use. It makes the key,
// or a longer one when memory has been added beyond it.
func (c *Client) page(ch *chunk, mode Mode) (reg *registration, err error) {
	d, f := ch.view.domain, ch.view.file
	c.unlocked(d.paging.Lock)
	reg = d.onDemand[mode]
	if reg == nil || mode == ODP && reg.length < f.at+f.size {
		reg, err = d.registerOnDemand(ch.view, mode)
	}
	d.paging.Unlock()
	if reg == nil {
		return nil, err
	}
	reg.users.Add(1)
	if c.opts.ODPPrefetch {
		c.unlocked(func() {
			if f.resident(ch.memory()) {
				err = d.dev.Prefetch(reg.Region, ch.memory())
			}
		})
		if err != nil {
			c.sayOnce(c.log.Warn, "--odp-prefetch has no effect", zap.String("reason", err.Error()))
		}
	}
	return reg, nil
}

func (d *domain) registerOnDemand(v *view, mode Mode) (reg *registration, err error) {
	c := d.client
	if v.mode() != mode {
		return nil, nil // another thread has just failed at this
	}
	var mem []byte
	if mode == ODP {
		// With some room to spare, so that small additions need no new key.
		length := roundUp(c.space.extent()+64*units.MiB, 256*units.MiB)
		if c.opts.ODPMaxSize > 0 {
			length = max(min(length, c.opts.ODPMaxSize), v.file.at+v.file.size)
		}
		mem = c.space.mem[:min(length, uint64(len(c.space.mem)))]
	}
	reg = &registration{dev: d.dev, mode: mode, length: uint64(len(mem)), wholePages: d.profile.verdict(mode).Result == WholePages}
	c.unlocked(func() { reg.Region, err = d.dev.Register(mem, d.profile.access()|verbs.OnDemand) })
	if err != nil {
		return nil, err
	}
	c.adopt(reg)
	if v.dropped {
		c.release(reg)
		return nil, nil
	}
	if old := d.onDemand[mode]; old != nil {
		d.replace(old, reg)
	}
	d.onDemand[mode] = reg
	return reg, nil
}

// replace moves all chunks from one on-demand key to another.
func (d *domain) replace(old, reg *registration) {
	for _, v := range d.views {
		for _, ch := range v.chunks {
			if ch.reg.Load() == old {
				reg.users.Add(1)
				ch.set(reg)
			}
		}
	}
	d.client.release(old)
}
