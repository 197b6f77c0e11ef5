package nvme

import (
	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// noteServer tells the watches whether this is the server that we have been using.
func (s *reservationStep) noteServer() error {
	h := s.host
	switch id := s.controller.id; {
	case s.key.id() == id:
		s.registered = id
	case s.claim.Key != 0 && !s.has(s.claim.Key), s.key == 0 && len(s.former) == 0:
		return h.noteKeyMissing(s.controller, s.registered == id)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.noteKeyShown(s.controller)
	return nil
}

// uncompared returns a controller that has not shown our key yet, if there is one.
func (s *reservationStep) uncompared() *controller {
	h := s.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, p := range h.paths {
		if c := p.controller; c != nil && c != s.controller && !c.showedKey && c.reserves && c.usable() && !c.slow && c.initiator == s.controller.initiator {
			return c
		}
	}
	return nil
}

// compare looks for our reservation through another controller. Two servers may export
// one disk and each keep reservations of its own. Those protect nothing, and after a
// failover they would look like a takeover.
func (s *reservationStep) compare(other *controller) error {
	h := s.host
	there, err := other.reservations(func(e spec.SQE, data []byte) error { return s.send(other, e, data) }).report()
	if err != nil {
		return nil // the next step tries again
	}
	if (registrants{Reservations: there}).has(s.controller.id) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.noteKeyShown(other)
		return nil
	}
	// We may have been preempted in between, or the target may have rebooted.
	here, err := s.client.report()
	self := sortRegistrants(here, s.controller.hostID).self
	if err != nil || self == nil || !self.Holder || key(self.Key).id() != s.controller.id {
		return err
	}
	keyless := s.claim
	keyless.Key, keyless.Persistent = 0, false
	if err := s.store(keyless); err != nil {
		return err
	}
	if err := s.client.unregister(key(self.Key)); err != nil {
		return err
	}
	s.log.Warn("two paths show different reservations, so the target's servers do not share them, and nothing keeps other hosts from writing",
		zap.Stringer("path", s.controller.path), zap.Stringer("other_path", other.path))
	h.change(func() { h.unshared = true })
	return nil
}
