package nvme

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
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
func (p *path) monitor(s *session, c *controller) error {
	h := p.host
	s.interrupted = func() error {
		if lost := h.lossOf(c); lost != nil {
			return lost
		}
		return p.leaving()
	}
	event := &s.calls[callEvent]
	listening := c.identity.Events&(spec.EventNamespace|spec.EventANA) != 0
	for changingSince := never; ; {
		if listening && event.conn == nil {
			s.start(callEvent, s.admin, spec.Admin(spec.AdminAsyncEvent, 0), nil)
		}
		err := s.await(h.recheckTime(c), func() bool { return event.over || h.isDoubted(c) })
		if err != nil && (s.broken != nil || !errors.As(err, new(silence))) {
			return err
		}
		if event.over {
			if listening, err = p.takeEvent(s, c); err != nil {
				return err
			}
		}
		ana, err := p.recheck(s, c)
		if err != nil {
			return err
		}
		if ana != spec.ANAChanging {
			changingSince = never
		} else if changingSince = min(changingSince, h.sys.Now()); h.sys.Now()-changingSince > 2*max(c.identity.ANAChangeTime, time.Second) {
			return errors.New("its ANA state has been changing for twice as long as it promised")
		}
		if err := s.pause(leastRecheck); err != nil {
			return err
		}
	}
}

// takeEvent acts on a completed event request, and tells whether to send another.
func (p *path) takeEvent(s *session, c *controller) (again bool, err error) {
	result, err := s.finish(callEvent)
	if err != nil {
		return false, optional(err)
	}
	const notice, namespaceChanged = 2, 0
	if result&7 == notice && result>>8&0xff == namespaceChanged {
		// Another disk may have taken this one's number.
		p.host.doubt(c)
		_, err = s.readLog(spec.LogChangedNamespaces, 0, 0, spec.ChangedNamespacesBytes)
	}
	return true, optional(err)
}

// recheck reads the namespace and its ANA state again.
func (p *path) recheck(s *session, c *controller) (spec.ANAState, error) {
	ns, absent := s.findNamespace(c.ns.id)
	if absent == nil {
		absent = ns.mustBe(c.ns)
	}
	if absent != nil && !errors.As(absent, new(unusable)) {
		return 0, absent
	}
	if absent != nil {
		ns = c.ns
	}
	ana, err := s.readANA(ns.ANAGroup)
	if err != nil {
		return 0, fmt.Errorf("read the ANA state: %w", err)
	}
	h := p.host
	h.mu.Lock()
	defer h.mu.Unlock()
	changed := c.doubted || c.ana != ana || absent == nil && c.size != ns.Size
	if c.ana != ana {
		p.log.Info("ANA state changed", zap.Stringer("state", ana))
	}
	switch {
	case absent != nil && c.absent == nil:
		p.log.Error("the namespace is gone", zap.Error(absent))
		c.since, changed = h.sys.Now(), true
	case absent == nil && c.absent != nil:
		p.log.Info("the namespace is back")
		changed = true
	}
	if p.probation != 0 && h.sys.Now() >= p.probation {
		p.probation, changed = 0, true
	}
	if c.doubted, c.ana, c.absent = false, ana, absent; absent == nil {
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

func (h *Host) isDoubted(c *controller) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return c.doubted
}

// doubt takes a controller out of use until its control loop has checked it.
func (h *Host) doubt(c *controller) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !c.doubted && c.lost == nil {
		c.doubted = true
		h.publish()
		c.path.sleeper.Wake()
	}
}
