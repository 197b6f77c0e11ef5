package nvme

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const (
	// Linux's target notices that a namespace has grown only when asked about it.
	recheckEvery = 10 * time.Second
	// A controller that can't do I/O is asked sooner, in case an event is missed.
	recheckUnusable = time.Second
	// leastRecheck keeps a target that raises events without end from taking a core.
	leastRecheck = 10 * time.Millisecond
)

// monitor follows a live controller's events, and returns why it ended.
func (p *path) monitor(aq *adminQueue, c *controller) error {
	h := p.host
	aq.interrupted = func() error {
		if lost := h.lossOf(c); lost != nil {
			return lost
		}
		return p.leaving()
	}
	event := &aq.calls[callEvent]
	listening := c.identity.Events&(spec.EventNamespace|spec.EventANA) != 0
	var events eventState
	for changingSince, checked := never, h.sys.Now(); ; {
		if listening && event.conn == nil {
			aq.start(callEvent, aq.admin, spec.Admin(spec.AdminAsyncEvent, 0), nil)
		}
		due := checked + h.recheckTime(c)
		err := aq.await(max(due-h.sys.Now(), 0), func() bool { return event.over || events.logUnread || h.needsRevalidation(c) })
		if err != nil && (aq.broken != nil || !errors.As(err, new(silence))) {
			return err
		}
		dismissed, err := p.takeEvent(aq, c, &events, h.sys.Now() < due)
		if dismissed {
			// A check now would leave I/O flowing with no event request outstanding.
			err = aq.pause(leastRecheck)
		}
		if err != nil {
			return err
		} else if dismissed {
			continue
		}
		ana, err := p.recheck(aq, c)
		if err != nil {
			return err
		}
		if ana != spec.ANAChanging {
			changingSince = never
		} else if changingSince = min(changingSince, h.sys.Now()); h.sys.Now()-changingSince > 2*max(c.identity.ANAChangeTime, time.Second) {
			return errors.New("its ANA state has been changing for twice as long as it promised")
		}
		if err := aq.pause(min(leastRecheck<<min(events.refusals, 8), recheckUnusable)); err != nil {
			return err
		}
		checked = h.sys.Now()
	}
}

// eventState is what a control loop still owes its controller's events. A refused
// command is repeated for as long as it takes, and the namespace is checked each time.
type eventState struct {
	logUnread bool // the target raises no namespace event until that log has been read
	refusals  int  // in a row
}

// takeEvent acts on a completed event request, if there is one. It dismisses another
// namespace's event, if it may: the controller is then back in use without a check.
func (p *path) takeEvent(aq *adminQueue, c *controller, events *eventState, mayDismiss bool) (dismissed bool, err error) {
	mayDismiss = mayDismiss && !events.logUnread && listsEveryChange(c.identity)
	if event := &aq.calls[callEvent]; event.over {
		const notice, namespaceChanged = 2, 0
		var result uint64
		if result, err = event.finish(); err == nil && result&7 == notice && result>>8&0xff == namespaceChanged {
			// Another disk may have taken this one's number.
			p.host.revalidateForEvent(c)
			events.logUnread = true
		}
	} else if !events.logUnread {
		return false, nil
	}
	if err == nil && events.logUnread {
		var changed []byte
		changed, err = aq.readLog(spec.LogChangedNamespaces, 0, 0, spec.ChangedNamespacesBytes)
		events.logUnread = err != nil
		dismissed = mayDismiss && spec.ListsOnlyOthers(changed, c.ns.id) && p.host.dismissEvent(c)
	}
	if !refused(err) {
		events.refusals = 0
		return dismissed, err
	}
	if events.refusals++; events.refusals == 1 {
		p.log.Warn("the target refused a command for its events; trying again, and checking the namespace meanwhile", zap.Error(err))
	}
	return false, nil
}

// recheck reads the namespace and its ANA state again.
func (p *path) recheck(aq *adminQueue, c *controller) (spec.ANAState, error) {
	h := p.host
	h.mu.Lock()
	revalidations := c.revalidations
	h.mu.Unlock()
	ns, absent := aq.selectNamespace(selector{volume: aq.Volume, nsid: c.ns.id, last: storedVolume{NamespaceID: c.ns.id}})
	if absent == nil {
		absent = ns.mustBe(c.ns)
	}
	switch {
	case absent == nil && ns.id != c.ns.id:
		h.change(func() { h.revalidateOthers(p) })
		return 0, fmt.Errorf("the volume has moved from namespace ID %d to %d", c.ns.id, ns.id)
	case absent == nil && ns.WriteExclusive != c.ns.WriteExclusive && aq.mayReserve():
		return 0, errors.New("the namespace's reservations were turned on or off")
	}
	if absent != nil && !errors.As(absent, new(unusable)) {
		return 0, absent
	}
	if absent != nil {
		ns = c.ns
	}
	ana, err := aq.readANA(ns.ANAGroup)
	if err != nil {
		return 0, fmt.Errorf("read the ANA state: %w", err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	suspect := c.unvalidated || c.ana != ana || h.unconfirmed()
	if suspect || absent == nil && c.absent != nil {
		h.checkReservation(c)
	}
	changed := suspect || absent == nil && c.size != ns.Size
	if c.ana != ana {
		p.log.Info("ANA state changed", zap.Stringer("state", ana))
	}
	switch {
	case absent != nil && c.absent == nil:
		p.log.Error("the namespace is gone", zap.Error(absent))
		c.since, changed = h.sys.Now(), true
		h.revalidateOthers(p)
	case absent == nil && c.absent != nil:
		p.log.Info("the namespace is back")
		changed = true
	}
	if p.probation != 0 && h.sys.Now() >= p.probation {
		p.probation, changed = 0, true
	}
	if c.unvalidated, c.ana, c.absent = c.revalidations != revalidations, ana, absent; absent == nil {
		c.size = ns.Size
	}
	if changed {
		h.publish()
	}
	return ana, nil
}

func (h *Host) recheckTime(c *controller) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	if c.usable() && c.path.probation == 0 {
		return recheckEvery
	}
	return recheckUnusable
}

func (h *Host) needsRevalidation(c *controller) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return c.unvalidated
}

// revalidate takes a controller out of use until its control loop has checked it.
func (h *Host) revalidate(c *controller) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if c.eventOnly = false; !c.unvalidated && c.lost == nil {
		c.revalidate()
		h.publish()
	}
}

// revalidateForEvent is revalidate for a namespace event. dismissEvent can undo it.
func (h *Host) revalidateForEvent(c *controller) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if c.eventOnly = false; !c.unvalidated && c.lost == nil {
		c.revalidate()
		c.eventOnly = true
		h.publish()
	}
}

// dismissEvent puts a controller back in use, unless there is another reason to check it.
func (h *Host) dismissEvent(c *controller) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !c.eventOnly {
		return false
	}
	c.unvalidated, c.eventOnly = false, false
	h.publish()
	return true
}

// revalidate needs Host.mu. A check that is under way does not count.
func (c *controller) revalidate() {
	c.unvalidated, c.eventOnly = true, false
	c.revalidations++
	c.path.sleeper.Wake()
}

// revalidateOthers is for a path that has found the namespace missing or replaced. The
// others may not have heard. It needs h.mu.
func (h *Host) revalidateOthers(p *path) {
	for _, other := range h.paths {
		if c := other.controller; other != p && c != nil && c.lost == nil {
			c.revalidate()
		}
	}
}
