package nvme

import (
	"errors"

	"github.com/google/uuid"
	"go.uber.org/zap"
)

// A target knows registrants by their host ID. So where there are reservations, each
// process takes an ID of its own: the target can then tell it from another on the same
// host, and from its own predecessor. It changes that ID to have the commands that it
// sent under the old one drained.

// errNewHostID ends a controller, or an attempt to connect, that has an outdated ID.
var errNewHostID = errors.New("reconnecting under a new host ID")

// hostIDMode says which ID the host connects with.
type hostIDMode uint8

const (
	machineID hostIDMode = iota // until a namespace turns out to have reservations
	trialID                     // its own, which the target has not accepted yet
	ownID
	sharedID // the machine's for good: the operator or the target insists on it
)

// initiator is who a controller is to the target.
type initiator struct {
	hostID uuid.UUID
	id     registrantID // in its key
}

// changeHostID drops every controller, and makes the paths connect again. It needs h.mu.
func (h *Host) changeHostID(mode hostIDMode) {
	if mode == ownID {
		h.initiator.id = h.initiator.id.next()
		h.forgetDrained(h.initiator.id)
	}
	h.hostIDMode, h.initiator.hostID = mode, h.initiator.id.hostID()
	if mode == sharedID {
		h.initiator.hostID = h.hostID
	}
	h.own.held, h.drainAt = false, never
	h.own.requested++
	for _, p := range h.paths {
		if p.controller != nil {
			h.loseLocked(p.controller, errNewHostID)
		}
	}
	h.publish()
}

// checkHostID refuses a controller that is being connected under the wrong ID.
func (h *Host) checkHostID(c *controller) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.hostIDMode == machineID && c.reserves:
		h.changeHostID(trialID)
	case h.hostIDMode == trialID && c.initiator == h.initiator:
		h.hostIDMode = ownID
	}
	if c.initiator != h.initiator {
		return errNewHostID
	}
	return nil
}

// hostIDRefused falls back to the machine's ID, if the target took that a moment ago
// and has now refused an admin queue. It tells whether to try again.
func (h *Host) hostIDRefused(aq *adminQueue, cause error) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.hostIDMode == trialID && aq.initiator == h.initiator {
		h.Logger.Warn("the target accepts only this machine's host ID, so late writes are held off by timers instead of being drained", zap.Error(cause))
		h.changeHostID(sharedID)
	}
	return aq.initiator != h.initiator
}
