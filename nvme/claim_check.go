package nvme

import (
	"cmp"
	"slices"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// How long each party leaves a target alone that has forgotten its reservations. An
// owner that was cut off may have been taken over meanwhile, so its successor comes first.
const (
	successorHoldBack = challengeTime / 2
	ownerHoldBack     = challengeTime
	waiterHoldBack    = 2*ownerHoldBack + challengeTime // allows for one restart of the owner's sidecar
)

// holdBack orders the claims on a target that has forgotten its reservations, so that
// the VM that had the volume last comes first.
func (s *reservationStep) holdBack() {
	uptime := s.host.sys.Uptime()
	away := uptime - s.lastSeen
	if s.lastSeen == 0 {
		away = never
	}
	s.lastSeen = uptime
	switch {
	case !s.reset():
		s.notBefore = 0
		s.sawOwner = slices.ContainsFunc(s.rivals, mayBeRunning) || s.stranger != nil || s.sawOwner && s.yields()
	case s.sawOwner:
		// The target has rebooted under the VM that we are waiting for. That VM holds back
		// anew after another long outage, which may look shorter from here, so we do too.
		if away > challengeTime/2 || s.notBefore == 0 {
			s.notBefore = s.now + waiterHoldBack
		}
	case away <= challengeTime || s.claim.Key == 0 || s.claimStands():
		// Nobody can have taken us over unnoticed.
	case s.claim.TookOver:
		s.notBefore = s.now + successorHoldBack
	default:
		s.notBefore = s.now + ownerHoldBack
	}
}

// checkClaim finds out whether anybody else may have written since the VM did.
func (s *reservationStep) checkClaim() error {
	var grant key
	if holder := s.holder(); holder != nil && key(holder.Key).grants(s.host.HostNQN) {
		grant = key(holder.Key)
	}
	c := s.claim
	switch {
	case c.State == claimLost && s.running && grant != 0 && grant != c.Grant:
		return cmp.Or(s.acceptGrant(), errOutdated)
	case c.State != claimOwned && c.State != claimResumed:
		return nil
	case s.displaced():
		if !s.held {
			grant = 0
		}
		return cmp.Or(s.lose(s.taker(), grant), errOutdated)
	case c.Key == 0:
		return nil
	case !s.claimStands():
		c.Key, c.Reset = s.controller.id, true
	case s.key.id() == s.controller.id && s.key.role() != roleWaiting:
		// The new key has been seen beside the old one, so it can take its place.
		c.Key, c.Reset = s.controller.id, false
	default:
		c.Reset = false
	}
	if c.Key == s.claim.Key && c.Reset == s.claim.Reset {
		return nil
	}
	return s.store(c)
}

// displaced tells whether the report leaves room for another writer since our VM.
func (s *reservationStep) displaced() bool {
	switch c := s.claim; {
	case s.stranger != nil && s.Type != 0:
		return true
	case c.Key == 0:
		return slices.ContainsFunc(s.rivals, func(r spec.Registrant) bool { return r.Holder || c.State == claimOwned && mayHaveWritten(r) })
	case c.Reset || !s.claimStands():
		return c.Persistent || !s.reset() || slices.ContainsFunc(s.rivals, mayHaveWritten)
	}
	return false
}

// claimStands tells whether the key that the VM wrote under is still there. A key is
// always registered as waiting, so a Register that ran late cannot pass for it.
func (s *reservationStep) claimStands() bool {
	if s.shared && s.key.role() != roleWaiting {
		return true // a predecessor's key is replaced, not removed
	}
	return slices.ContainsFunc(keysOf(s.Registrants), func(k key) bool { return k.id() == s.claim.Key && k.role() != roleWaiting })
}

// taker describes who has displaced the VM.
func (s *reservationStep) taker() string {
	if holder := s.holder(); holder != nil {
		return describeRegistrant(*holder)
	}
	if i := slices.IndexFunc(s.rivals, mayHaveWritten); i >= 0 {
		return describeRegistrant(s.rivals[i])
	}
	return "another writer, which has left again"
}

func mayHaveWritten(r spec.Registrant) bool { return key(r.Key).role() != roleWaiting }
