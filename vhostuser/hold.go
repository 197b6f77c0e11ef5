package vhostuser

import (
	"fmt"
	"io"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// QEMU 10 starts the rings when it reconnects, even if the VM has migrated away.
// The requests in them have been served on the destination by then, and serving
// them again would put old data over new. QEMU leaves dirty logging on until such
// a VM is resumed, so a connection that begins with it is held until something
// shows that the VM is still here.
//
// That QEMU clears our marks in the dirty log does not show it: calc-dirty-rate does
// so too, on a VM that has left. Nor does our predecessor's reservation: a VM that
// waits paused on the destination has not asked for the volume yet.

const problemHeld = "its rings are held, because it connected with dirty logging on and may have migrated away: " +
	"if it has, end its QEMU on this host; if not, I/O goes on when the guest sends another request, " +
	"or when the migration is finished or canceled and the VM runs"

// holdInterval is the time between two looks at the available indices of held rings.
const holdInterval = 10 * time.Millisecond

// logGap is how long logging must stay off to show that the VM runs. On a VM that
// has left, calc-dirty-rate turns it off and at once on again.
const logGap = time.Second

// hold keeps rings from starting. A held ring has no worker, and the device knows
// nothing of it. The zero hold is over, or has not begun.
type hold struct {
	ticks     <-chan time.Time
	logEnded  <-chan time.Time // while logging is off
	stopTicks func()
}

func (h *hold) active() bool { return h.ticks != nil }

func (h *hold) noteLogging(on bool) {
	if on {
		h.logEnded = nil
	} else if h.active() && h.logEnded == nil {
		h.logEnded = time.After(logGap)
	}
}

func (h *hold) end() {
	if h.active() {
		h.stopTicks()
		*h = hold{}
	}
}

// beginHold is called when a connection's first ring is ready, with logging on.
func (s *session) beginHold() {
	s.log.Warn("restarted during a migration, or after one: holding the rings until it is clear that the VM is on this host, "+
		"and marking all memory as changed", zap.Int32("pid", s.peer.Pid))
	s.logLost = true
	s.markAllDirty()

	ticker := time.NewTicker(holdInterval)
	s.hold = hold{ticks: ticker.C, stopTicks: ticker.Stop}
}

// holdRing tells whether a ring that is ready has to wait.
func (s *session) holdRing(v *vring) bool {
	if v.held {
		return s.hold.active()
	}
	index, ok := s.availIndex(v)
	if !ok {
		return false // it cannot start either, and the attempt says why
	}
	v.startedAt = index
	if !s.sawRing && s.features&featureLogAll != 0 {
		s.beginHold()
	}
	if s.sawRing = true; !s.hold.active() {
		return false
	}
	v.held = true
	v.call.signalSoon() // the last process may have died before it could
	return true
}

func (s *session) availIndex(v *vring) (index uint16, ok bool) {
	var err error
	fault := guestmem.Guard(func() { index, err = virtq.AvailIndex(v.layout, s.mem) })
	return index, fault == nil && err == nil
}

func (s *session) anyHeld() bool {
	return slices.ContainsFunc(s.vrings[:], func(v *vring) bool { return v != nil && v.held })
}

// checkHeldRings ends the hold if the guest has posted a request since it began.
func (s *session) checkHeldRings() error {
	for _, v := range s.vrings {
		if v != nil && v.held {
			if index, ok := s.availIndex(v); ok && index != v.startedAt {
				return s.releaseHold("the guest has sent a request")
			}
		}
	}
	return nil
}

func (s *session) releaseHold(proof string) error {
	s.hold.end()
	s.log.Info("the VM is on this host, so its rings run: " + proof)
	return s.startRings()
}

// stopHeldRing puts all that the last process left open back into the ring, for
// whichever host runs it next. A stop does not show that the VM is here: the QEMU
// that it has left stops the rings, too, when it ends.
func (s *session) stopHeldRing(v *vring) error {
	if hungUp(s.conn) {
		return io.EOF
	}
	s.attach()
	v.held = false
	s.inflight.lastRun = 0 // its requests will not be replayed as such

	record, err := s.inflight.record(v.index)
	if err != nil {
		return fmt.Errorf("ring %d: %w", v.index, err)
	}
	if fault := guestmem.Guard(func() { err = s.putBack(v, record) }); fault != nil {
		err = fault
	}
	if err != nil {
		s.log.Error("cannot put a held ring's requests back", zap.Int("ring", v.index), zap.Error(err))
	}
	if s.running > 0 || s.anyHeld() {
		return nil
	}
	s.show(true)
	return s.settle()
}

func (s *session) putBack(v *vring, record virtq.Record) error {
	vq, open, err := virtq.Start(v.layout, s.mem, s.features, v.base, record)
	if err != nil {
		return err
	}
	if v.logged {
		vq.SetLog(s.activeLog(), v.logAddr)
	}
	vq.Requeue(open)
	vq.Stop()
	v.base = vq.Base()
	return nil
}
