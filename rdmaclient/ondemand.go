package rdmaclient

import (
	"context"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// paging names one of a domain's on-demand keys. Files on huge pages have their own, through
// which the device faults in a whole huge page at a time.
type paging struct {
	mode Mode
	huge bool
}

// page returns the domain's on-demand key, with one more use. It makes the key,
// or a longer one when memory has been added beyond it.
func (c *Client) page(ch *chunk, mode Mode) (reg *registration, err error) {
	d, f := ch.view.domain, ch.view.file
	c.unlocked(d.paging.Lock)
	key := paging{mode, mode == ODP && d.faultsHugePages(f)}
	reg = d.onDemand[key]
	if reg == nil || mode == ODP && reg.length < f.at+f.size {
		reg, err = d.registerOnDemand(ch.view, key)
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

func (d *domain) registerOnDemand(v *view, key paging) (reg *registration, err error) {
	c, mode, access := d.client, key.mode, d.profile.access()|verbs.OnDemand
	if key.huge {
		access |= verbs.HugePages
	}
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
	c.unlocked(func() { reg.Region, err = d.dev.Register(mem, access) })
	if err != nil {
		return nil, err
	}
	c.adopt(reg)
	if v.dropped {
		c.release(reg)
		return nil, nil
	}
	if old := d.onDemand[key]; old != nil {
		d.replace(old, reg)
	}
	d.onDemand[key] = reg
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

// faultsHugePages tells whether f may have a key for huge pages. The test needs a spare one,
// so it runs only once such memory is in use. The caller holds paging and mu.
func (d *domain) faultsHugePages(f *file) bool {
	if f.pageSize != hugePage || d.profile.odp.Result != Works {
		return false
	}
	if c := d.client; d.hugeODP == nil {
		t := tester{ctx: context.Background(), dev: d.dev, path: d.path, profile: d.profile, huge: true}
		var v Verdict
		c.unlocked(func() {
			if v = t.moveData(ODP); v.Result == Works && t.lists {
				if err := t.listTest(ODP, (*listbed).exchange); err != nil {
					v = t.broken(err)
				}
			}
		})
		if d.hugeODP = new(v.Result == Works); !*d.hugeODP {
			c.sayOnce(c.log.Info, "the device will fault huge pages in 4 KiB at a time", zap.String("device", d.dev.id.Name), zap.String("reason", v.Detail))
		}
	}
	return *d.hugeODP
}
