package nvme

import (
	"slices"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// comparePaths looks for our reservation through each other controller, once. Two
// servers may export one disk and each keep reservations of its own. Those protect
// nothing, and after a failover they would look like a takeover.
func (s *reservationStep) comparePaths() error {
	h := s.host
	h.mu.Lock()
	i := slices.IndexFunc(h.paths, func(p *path) bool {
		c := p.controller
		return c != nil && c != s.controller && !c.compared && c.reserves && c.usable() && !c.slow && c.initiator == s.controller.initiator
	})
	if i < 0 {
		h.mu.Unlock()
		return nil
	}
	other := h.paths[i].controller
	h.mu.Unlock()

	there, err := other.reservations(func(e spec.SQE, data []byte) error { return s.send(other, e, data) }).report()
	if err != nil {
		return nil // the next step tries again
	}
	if (registrants{Reservations: there}).has(s.controller.id) {
		h.mu.Lock()
		defer h.mu.Unlock()
		other.compared = true
		return nil
	}
	// We may have been preempted in between, or the target may have rebooted.
	here, err := s.client.report()
	self := sortRegistrants(here, s.controller.hostID).self
	if err != nil || self == nil || !self.Holder || key(self.Key).id() != s.controller.id {
		return err
	}
	if err := s.store(s.claim.restart(claimOwned)); err != nil {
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
