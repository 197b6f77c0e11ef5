package nvme

import (
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"
)

const maxPaths = 32

// AddPath starts connecting through another dialer. It also revives a path that
// was given up.
func (h *Host) AddPath(d Dialer) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.addPath(d)
}

// addPath needs h.mu.
func (h *Host) addPath(d Dialer) error {
	p := &path{host: h, dialer: d, downSince: h.sys.Now()}
	old := h.findPath(d.Transport(), d.Address())
	switch {
	case h.closing:
		return errors.New("the disk is closed")
	case old != nil && !old.failed:
		return fmt.Errorf("the path %v is there already; name each path once", p)
	case old == nil && len(h.paths) >= maxPaths:
		return fmt.Errorf("a disk has at most %d paths; remove one first", maxPaths)
	}
	var err error
	if p.sleeper, err = h.sys.NewSleeper(); err != nil {
		return err
	}
	p.log = h.Logger.With(zap.Stringer("path", p))
	h.paths = append(slices.DeleteFunc(h.paths, func(other *path) bool { return other == old }), p)
	h.loops++
	h.publish()
	h.sys.Go(p.run)
	return nil
}

// RemovePath takes a path out of use at once, and closes it soon after. The last
// path cannot be removed.
func (h *Host) RemovePath(transport, address string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.findPath(transport, address)
	switch {
	case p == nil:
		return fmt.Errorf("there is no path %s %s; status lists them", transport, address)
	case !slices.ContainsFunc(h.paths, func(other *path) bool { return other != p && !other.removed && !other.failed }):
		return fmt.Errorf("%v is the last path; add another first", p)
	case p.failed:
		h.paths = slices.DeleteFunc(h.paths, func(other *path) bool { return other == p })
	}
	p.removed = true
	p.log.Info("path removed")
	p.sleeper.Wake()
	h.publish()
	return nil
}

// findPath needs h.mu.
func (h *Host) findPath(transport, address string) *path {
	for _, p := range h.paths {
		if !p.removed && p.dialer.Transport() == transport && p.dialer.Address() == address {
			return p
		}
	}
	return nil
}

// wanted is the namespace and the number of workers' queues that a new controller needs.
func (h *Host) wanted() (want selector, queues int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if want = h.selector(); h.volume.Subsystem == h.Subsystem {
		want.last = h.volume
	}
	if h.ns == nil {
		return want, h.Queues
	}
	if h.met {
		want.nsid = h.ns.id
	}
	return want, h.info.MaxQueues
}

// admit makes a connected controller live, if it has our namespace. The first one
// defines the disk.
func (h *Host) admit(c *controller) (err error) {
	if err := h.vet(c); err != nil {
		return err
	}
	err = h.saveController()
	p := c.path
	h.change(func() {
		if p.joining = nil; c.initiator != h.initiator {
			err = errNewHostID
		}
		if err != nil {
			return
		}
		if p.connects > 0 {
			h.totals.Reconnects++
		}
		p.controller, p.problem, p.tried = c, nil, true
		p.connects++
		h.checkReservation(c)
		p.log.Info("connected", zap.Uint16("controller", c.number), zap.Uint32("namespace", c.ns.id),
			zap.Stringer("ana", c.ana), zap.Int("queues", h.info.MaxQueues), zap.Int("depth", len(c.ioQueues[0].commands)),
			zap.Stringer("host_id", c.hostID), zap.Bool("reservations", c.reserves), zap.String("durability", c.durability()))
	})
	return err
}

func (h *Host) vet(c *controller) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	anonymous := c.ns.volumeID() == ""
	switch {
	case h.SingleWriter == SingleWriterRequire && h.mayReserve() && !c.ns.ReadOnly && !c.reserves:
		return errNoReservations
	case anonymous && (h.ns == nil && len(h.paths) > 1 || h.ns != nil && h.ns.volumeID() == "" && h.ns.onlyAt != c.ns.onlyAt):
		// Servers share default serial numbers and NQNs, so those prove nothing.
		return fmt.Errorf("namespace %d has no UUID, NGUID or EUI-64, so nothing shows that two paths lead to one disk; give it an identifier on the target, or use one path", c.ns.id)
	case h.ns == nil:
		h.define(c)
	}
	if err := c.ns.mustBe(*h.ns); err != nil {
		return err
	}
	if err := c.shareQueues(h.info.MaxQueues); err != nil {
		return err
	}
	// Its cache may be that of a lost controller, or of a process that crashed.
	c.hasCached.Store(c.path.leftCached || h.cachedBefore)
	if c.watch != nil && c.id == h.doubled {
		c.watch.forgetPaths()
	}
	if !h.met {
		h.met, h.ns.id = true, c.ns.id
	}
	h.recallable = storedDisk{}
	h.volume.NamespaceID, h.fenceTime, c.path.joining = c.ns.id, max(h.fenceTime, c.fenceTime), c
	if watches, _ := h.watched(); len(watches) > 0 {
		h.noteSighting(watches, c.ref(), unknown) // or its number would not have been given again
	}
	return nil
}

// define makes the first controller's namespace the disk. It needs h.mu.
func (h *Host) define(c *controller) {
	ns, last := c.ns, h.volume
	h.ns, h.info = &ns, c.info(len(c.ioQueues))
	h.queues = make([]*queue, len(c.ioQueues))
	h.volume = storedVolume{h.Subsystem, ns.id, ns.volumeID()}
	if ns.volumeID() == "" {
		h.Logger.Warn("the namespace has no UUID, NGUID or EUI-64, so another disk in its place would go unnoticed; give it an identifier on the target")
	}
	if h.Volume == "" && last.Subsystem == h.Subsystem && last.NamespaceID == ns.id && last.ID != "" && !slices.Contains(ns.volumeIDs(), last.ID) {
		h.Logger.Warn("the volume under this namespace ID has changed since the disk was last served; to have that refused, name the volume in the URL, as 'discover --by-id' does",
			zap.Uint32("namespace", ns.id), zap.String("was", string(last.ID)), zap.String("is", string(ns.volumeID())))
	}
}

// lose starts a controller's teardown. Only the first cause counts.
func (h *Host) lose(c *controller, cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.loseLocked(c, cause)
}

func (h *Host) loseLocked(c *controller, cause error) {
	if c.lost != nil {
		return
	}
	p := c.path
	c.lost, p.problem, p.downSince = cause, cause, h.sys.Now()
	if errors.As(cause, new(commandTimeout)) {
		h.totals.Timeouts++
		c.stalled = true
		p.probation = after(p.downSince, min(h.IOTimeout, never/2)*2)
	}
	c.stalled = c.stalled || errors.Is(cause, errUnanswered)
	if !planned(cause) {
		p.log.Warn("connection lost", zap.Error(cause))
	}
	h.publish()
	p.sleeper.Wake()
}

func (h *Host) lossOf(c *controller) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return c.lost
}

// attached tells whether a worker still holds one of the controller's queues.
func (h *Host) attached(c *controller) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.ContainsFunc(c.ioQueues, func(l *ioQueue) bool { return l.attached })
}

func (h *Host) hasQueues() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.ContainsFunc(h.queues, func(q *queue) bool { return q != nil })
}
