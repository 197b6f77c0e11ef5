package rdmaclient

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// registration is one key of one device.
type registration struct {
	verbs.Region
	id         uint32          // small, and unique among those alive
	watch      *guestmem.Watch // over the chunks; nil if its pages cannot go stale
	offset     uint64          // of the watch, in the file
	wholePages bool

	users    atomic.Int32  // chunks and queues; at 0 it is gone for good
	lastUse  atomic.Uint64 // by Client.clock
	reserved atomic.Int64  // until when a waiting request keeps it from eviction

	dev    *device
	mode   Mode
	file   *file    // nil unless it pins
	chunks []*chunk // likewise
	length uint64   // pinned, or for ODP registered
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

// pin registers neighboring chunks under one key. It returns nil if there is no room for them now.
func (c *Client) pin(run []*chunk, mode Mode) (reg *registration, err error) {
	first, last := run[0], run[len(run)-1]
	d, f, size := first.view.domain, first.view.file, last.offset+last.size()-first.offset
	if !c.makeRoom(d.dev, size) {
		return nil, nil
	}
	c.pinned += size
	d.dev.promised++
	reg = &registration{dev: d.dev, mode: mode, file: f, chunks: run, offset: first.offset, length: size}
	start := time.Now()
	c.unlocked(func() {
		if !c.opts.NeverDiscarded {
			if reg.watch, err = guestmem.NewWatch(f.fd, reg.offset, size, f.pageSize); err != nil {
				return
			}
		}
		reg.Region, err = d.dev.Register(f.mem[reg.offset:][:size], d.profile.access())
		switch {
		case reg.watch == nil:
		case err != nil:
			_ = reg.watch.Close()
		case reg.watch.Intact(0, size):
			first.spoiled = 0
		default:
			first.spoiled++
		}
		// A balloon at work spoils a pin or two. After more, a request might wait
		// for ever.
		first.refused.Store(first.spoiled > 3)
	})
	if d.dev.promised--; err != nil {
		c.pinned -= size
		return nil, explainPin(err, c.pinned+f.size)
	}
	c.notePin(size, time.Since(start))
	c.adopt(reg)
	return reg, nil
}

// unpin takes a pin from all its chunks.
func (reg *registration) unpin() {
	for _, ch := range reg.chunks {
		ch.set(nil)
	}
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

// makeRoom evicts from the cache until size more bytes may be pinned, under one more MR.
func (c *Client) makeRoom(dev *device, size uint64) bool {
	for size > c.budget-c.pinned || !dev.hasRegions(1) {
		switch {
		case c.chores.Len() > 0:
			c.doChore()
		case c.unpinning > 0:
			c.changed.Wait()
		default:
			c.full.Store(true)
			if !dev.hasRegions(1) {
				c.sayOnce(c.log.Warn, "this VM has used its share of the device's memory regions; more memory is copied",
					zap.String("device", dev.id.Name), zap.Int("share", dev.share))
			}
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
