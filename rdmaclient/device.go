package rdmaclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// device is an open NIC.
type device struct {
	verbs.Device
	id   verbs.DeviceID
	info verbs.Info

	share   int          // of the device's MRs, which other VMs need too
	regions atomic.Int32 // MRs that we have
	// noListKeys is set once they have failed the self-test, so that new queues have no room for them.
	noListKeys atomic.Bool

	testing  chan struct{} // a lock that a dial can give up on; guards profiles
	profiles map[profileKey]profile

	// The rest is guarded by Client.mu.
	users    int // the client's list, dials, queues, registrations and jobs
	promised int // MRs that are being made
	gone     bool
	lastDial time.Time
}

// regionShare is how many of a device's MRs one sidecar takes at most. It stays well below
// vm.max_map_count too: each pin has a mapping, and Go's runtime dies without one.
func regionShare(maxRegions int) int {
	const sidecars, useful, mappings = 32, 256, 32768
	if maxRegions <= 0 {
		return mappings
	}
	return min(max(maxRegions/sidecars, min(maxRegions/2, useful)), mappings)
}

// hasRegions tells whether guest memory or a pool may have n more MRs. The last quarter of
// the share is for queues that are yet to connect.
func (dev *device) hasRegions(n int) bool {
	return int(dev.regions.Load())+dev.promised+n <= dev.share*3/4
}

func (dev *device) Register(mem []byte, access verbs.Access) (verbs.Region, error) {
	r, err := dev.Device.Register(mem, access)
	if err == nil {
		dev.regions.Add(1)
	}
	return r, err
}

func (dev *device) Deregister(r verbs.Region) error {
	defer dev.regions.Add(-1)
	return dev.Device.Deregister(r)
}

type profileKey struct{ port, mtu int }

var errDeviceGone = errors.New("the RDMA device was removed or has failed")

// openDevice returns the endpoint's device, which the caller releases.
func (c *Client) openDevice(e verbs.Endpoint) (*device, error) {
	c.opening.Lock()
	defer c.opening.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	id := e.Device()
	dev := c.devices[id]
	if dev == nil {
		dev = &device{id: id, testing: make(chan struct{}, 1), profiles: map[profileKey]profile{}}
		c.mu.Unlock()
		opened, err := e.OpenDevice(func(event verbs.Event) { c.handle(dev, event) })
		c.mu.Lock()
		if err != nil {
			return nil, fmt.Errorf("RDMA device %s: %w", id.Name, err)
		}
		dev.Device, dev.info = opened, opened.Info()
		dev.share = regionShare(dev.info.MaxRegions)
		if !dev.gone && !c.closed {
			dev.users++
			c.devices[id] = dev
			c.scheduleSweep()
		}
	}
	dev.users++
	dev.lastDial = time.Now()
	return dev, nil
}

func (c *Client) releaseDevice(dev *device) {
	if dev.users--; dev.users == 0 {
		c.addChore(func() { c.complain(dev.Close()) })
	}
}

// complain logs a failure to clean up, about which nothing can be done.
func (c *Client) complain(err error) {
	if err != nil {
		c.log.Warn("RDMA clean-up failed", zap.Error(err))
	}
}

// dropDevice lets go of a device as soon as its queues have been closed. The
// kernel may hold its removal up until then.
func (c *Client) dropDevice(dev *device) {
	dev.gone = true
	if c.devices[dev.id] != dev {
		return
	}
	delete(c.devices, dev.id)
	c.dropDomains(func(d *domain) bool { return d.dev == dev })
	c.releaseDevice(dev)
}

func (c *Client) dropDomains(match func(*domain) bool) {
	c.domains = slices.DeleteFunc(c.domains, func(d *domain) bool {
		if !match(d) {
			return false
		}
		for _, q := range d.conns {
			q.fail(errDeviceGone)
		}
		d.regions.Store(&regionViews{})
		for f := range d.views {
			d.detach(f)
		}
		return true
	})
}

// handle takes an asynchronous event.
func (c *Client) handle(dev *device, event verbs.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	log := c.log.With(zap.String("device", dev.id.Name))
	switch {
	case dev.gone:
	case event.Kind == verbs.PortUp:
		log.Info("RDMA port is up", zap.Int("port", event.Port))
	case event.Kind == verbs.PortDown:
		log.Warn("RDMA port is down", zap.Int("port", event.Port))
		// Retransmission would take seconds to find that out.
		for _, d := range c.domains {
			for _, q := range d.conns {
				if d.dev == dev && q.path.Port == event.Port {
					q.fail(fmt.Errorf("port %d of %s went down", event.Port, dev.id.Name))
				}
			}
		}
	default:
		log.Warn(errDeviceGone.Error())
		c.dropDevice(dev)
	}
}

// retestAfter is how long a self-test stands in which an operation failed. That
// may have been the link's fault; wrong bytes never are.
const retestAfter = time.Minute

// profileOf runs the self-test for a path, unless it has run for its port and MTU.
func (c *Client) profileOf(ctx context.Context, dev *device, path verbs.Path) (profile, error) {
	select {
	case dev.testing <- struct{}{}:
		defer func() { <-dev.testing }()
	case <-ctx.Done():
		return profile{}, ctx.Err()
	}
	key := profileKey{path.Port, path.MTU}
	p, known := dev.profiles[key]
	if known && (p.cause == nil || !errors.Is(p.cause, unix.ENOMEM) && time.Since(p.tested) < retestAfter) {
		return p, nil
	}
	p = selfTest(ctx, dev, path, c.modes, c.opts.Protect, !c.opts.NoListKeys)
	if err := ctx.Err(); err != nil {
		return p, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.failure == nil {
		c.testable[dev.id.Name] = true
	} else if c.testable[dev.id.Name] {
		// It ran before, so the link is at fault. Going on would cost this
		// connection its mode and its windows for as long as it lives.
		return p, fmt.Errorf("RDMA device %s: %w", dev.id.Name, p.failure)
	}
	dev.profiles[key] = p
	dev.noListKeys.Store(!p.lists)
	return p, nil
}
