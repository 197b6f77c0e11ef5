package rdmaclient

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// domain is the registrations that the queues of one device share. A path whose
// MTU changes the self-test's verdicts gets another.
type domain struct {
	client  *Client
	dev     *device
	profile profile
	regions atomic.Pointer[regionViews]

	paging sync.Mutex // held while an on-demand key is made; taken before Client.mu

	// The rest is guarded by Client.mu.
	mode      Mode // the first that the device and the limits allow
	path      verbs.Path
	views     map[*file]*view
	onDemand  map[paging]*registration
	hugeODP   *bool // passed the self-test; guarded by paging
	conns     []*conn
	idleSince time.Time
}

// regionViews is replaced, never changed, so that workers read it freely.
type regionViews map[*guestmem.Region]*view

// domainFor returns the domain for a new queue.
func (c *Client) domainFor(dev *device, p profile, path verbs.Path) (*domain, error) {
	if dev.gone || c.closed {
		return nil, errDeviceGone
	}
	for _, d := range c.domains {
		if d.dev == dev && d.profile.plan == p.plan {
			d.path, d.idleSince = path, time.Now()
			return d, nil
		}
	}
	if err := p.usable(c.opts.Protect); err != nil {
		return nil, fmt.Errorf("RDMA device %s: %w", dev.id.Name, err)
	}
	// Domains without queues would hold budget that this one needs.
	c.dropDomains(func(d *domain) bool { return len(d.conns) == 0 && (d.dev == dev || !c.roomForAll()) })

	d := &domain{client: c, dev: dev, profile: p, path: path, idleSince: time.Now()}
	d.views, d.onDemand = map[*file]*view{}, map[paging]*registration{}
	d.regions.Store(&regionViews{})
	c.domains = append(c.domains, d)
	if err := d.start(); err != nil {
		c.dropDomains(func(other *domain) bool { return other == d })
		return nil, err
	}
	return d, nil
}

// roomForAll tells whether one more device could pin all guest memory.
func (c *Client) roomForAll() bool { return c.guestBytes() <= c.budget-c.committed }

func (d *domain) start() error {
	c, p := d.client, d.profile
	first, err := d.choose(0, nil)
	if err != nil {
		return err
	}
	d.mode = c.modes[first]
	name := zap.String("device", d.dev.id.Name)
	if !p.windows && c.opts.Protect == ProtectAuto {
		c.sayOnce(c.log.Warn, "no memory windows: the target gets lasting keys to guest memory", name,
			zap.String("reason", p.window.Detail))
	}
	if !p.lists && !c.opts.NoListKeys && d.dev.info.MaxListWork > 0 {
		c.sayOnce(c.log.Warn, "no list keys: scattered requests are split or copied", name, zap.String("reason", p.list.Detail))
	}
	c.log.Info("RDMA device ready", name, zap.Int("port", d.path.Port), zap.Int("path_mtu", d.path.MTU),
		zap.String("reg_mode", string(d.mode)), zap.String("protection", string(p.protection())), zap.Bool("list_keys", p.lists))
	for r, f := range c.regions {
		if _, err := d.attach(r, f); err != nil {
			return err
		}
	}
	return nil
}

// choose returns the index of the first mode, from the given one on, that suits
// the device and the file, if there is one. It logs those that it passes over.
func (d *domain) choose(from int, f *file) (int, error) {
	c := d.client
	var reasons []string
	for i := from; i < len(c.modes); i++ {
		err := d.objection(c.modes[i])
		if err == nil && f != nil {
			err = d.fileObjection(c.modes[i], f)
		}
		if err == nil {
			for j, reason := range reasons {
				c.sayOnce(c.log.Info, "registration mode passed over", zap.String("device", d.dev.id.Name),
					zap.String("mode", string(c.modes[from+j])), zap.String("reason", reason))
			}
			return i, nil
		}
		reasons = append(reasons, err.Error())
	}
	for j := range reasons {
		reasons[j] = fmt.Sprintf("%s: %s", c.modes[from+j], reasons[j])
	}
	return 0, fmt.Errorf("no registration mode works on %s (%s): add bounce to --reg-modes, or mend one of these",
		d.dev.id.Name, strings.Join(reasons, "; "))
}

// objection is why a mode cannot be used on this device, for any memory.
func (d *domain) objection(m Mode) error {
	c, v := d.client, d.profile.verdict(m)
	switch {
	case m == Bounce:
		return nil
	case m == ImplicitODP && v.Result != Unsupported && !d.profile.windows:
		return errors.New("its key opens the whole process, and is only used through windows: use --protect window, or odp")
	case m == ImplicitODP && v.Result != Unsupported && !d.profile.bounded:
		return errors.New("this device's windows would open the whole process: use odp")
	case v.Result == WholePages && len(c.opts.Modes) == 0:
		return fmt.Errorf("%s: name it in --reg-modes to use it for whole pages", v.Detail)
	case v.Result == Broken:
		return fmt.Errorf("%s: update the device's driver and firmware", v.Detail)
	case v.Result == Unsupported:
		return fmt.Errorf("%s: leave it out of --reg-modes", v.Detail)
	case !m.pins():
		return nil
	case c.budget == 0:
		limit, _ := c.env.limit()
		return fmt.Errorf("the locked-memory limit of %s leaves nothing for guest memory: raise it to the VM's size plus %s with LimitMEMLOCK= or ulimit -l",
			units.FormatSize(limit), units.FormatSize(reserve))
	case c.opts.NeverDiscarded:
		return nil
	}
	if _, err := c.env.detector(); err != nil {
		return fmt.Errorf("%w: allow either, or pass --assume-no-discard if the VM has no balloon and no virtio-mem", err)
	}
	return nil
}

// minCache is the least default budget with which a cache beats bouncing: below
// it, a guest's page cache drives every chunk out before its second use.
const minCache = 64 * units.MiB

// fileObjection is why a mode cannot be used for f. It maps f where it may be.
func (d *domain) fileObjection(m Mode, f *file) error {
	c := d.client
	room := c.budget - c.committed
	switch m {
	case Bounce:
		return nil
	case Direct, Locked:
		if f.size > room {
			return c.overBudget(units.FormatSize(f.size)+" of guest memory", f.size)
		}
	case Cache:
		least := uint64(2) << d.chunkShift(f)
		if c.opts.PinBudget == 0 {
			least = max(least, minCache)
		}
		if least = min(least, f.size); least > room {
			return c.overBudget("a useful cache", least)
		}
	}
	if err := c.mapFile(f); err != nil {
		return err
	}
	if m == ODP && c.opts.ODPMaxSize > 0 && f.at+f.size > roundUp(c.opts.ODPMaxSize, minChunk)+max(f.pageSize, minChunk) {
		return fmt.Errorf("guest memory does not fit --odp-max-size %v: raise that to %s", units.Size(c.opts.ODPMaxSize), wholeMiB(f.at+f.size))
	}
	return nil
}

// attach starts to register r, and shows it to the workers.
func (d *domain) attach(r *guestmem.Region, f *file) (*view, error) {
	v := d.views[f]
	if v == nil {
		index, err := d.choose(0, f)
		if err != nil {
			return nil, err
		}
		v = newView(d, f, index)
		d.views[f] = v
	}
	v.prepare(r)
	d.publish(r, v)
	return v, nil
}

func (d *domain) publish(r *guestmem.Region, v *view) {
	next := maps.Clone(*d.regions.Load())
	if next[r] = v; v == nil {
		delete(next, r)
	}
	d.regions.Store(&next)
}

// detach lets go of a file's registrations.
func (d *domain) detach(f *file) {
	if v := d.views[f]; v != nil {
		delete(d.views, f)
		v.drop()
	}
	if len(d.views) == 0 {
		for m, reg := range d.onDemand {
			delete(d.onDemand, m)
			d.client.release(reg)
		}
	}
}

// access is the rights with which data buffers are registered.
func (p plan) access() verbs.Access {
	if p.windows {
		return verbs.LocalWrite | verbs.RelaxedOrdering | verbs.BindWindows
	}
	return verbs.LocalWrite | verbs.RelaxedOrdering | verbs.RemoteRead | verbs.RemoteWrite
}
