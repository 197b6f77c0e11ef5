package vhostuser

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

const (
	problemUnshared = "the VM's memory is not shared with this process: add -object memory-backend-memfd,id=mem,size=SIZE,share=on -machine memory-backend=mem to QEMU, " +
		"or <memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking> to the libvirt domain"
	problemNoHandshake = "QEMU did not notice that this process was restarted, as QEMU 7.2 does not while the disk is stopped, and has sent no memory: " +
		"save and restore or restart the VM; to avoid it, run as QEMU's user or with --no-memory-slots"

	// Rings whose stops follow each other this closely share one stop timeout.
	sameStop = 5 * time.Second
)

// startRings starts the rings that were waiting for their memory.
func (s *session) startRings() error {
	for _, v := range s.vrings {
		if v != nil {
			if err := s.startRing(v); err != nil {
				return err
			}
		}
	}
	return nil
}

// startRing runs a ring, if it has all that it needs and does not run yet.
func (s *session) startRing(v *vring) error {
	if v.ring != nil || v.kick == noEvent || !v.enabled || s.refused {
		return nil
	}
	if hungUp(s.conn) {
		return io.EOF // the message outlived its sender
	}
	record, err := s.inflight.record(v.index)
	if err != nil {
		return v.fail(err)
	}
	if s.holdRing(v) {
		s.noteStart(v)
		return nil
	}
	var vq *virtq.Ring
	var open []uint16
	if fault := guestmem.Guard(func() { vq, open, err = virtq.Start(v.layout, s.mem, s.features, v.base, record) }); fault != nil {
		err = fault
	}
	switch {
	case errors.Is(err, virtq.ErrUnmapped):
		v.failure = problemUnshared
		if !s.greeted && s.features&featureProtocol != 0 && s.inflight.area != nil {
			v.failure = problemNoHandshake
		}
		s.complain(v.failure)
		return nil
	case errors.Is(err, virtq.ErrCorrupt), errors.Is(err, guestmem.ErrFault):
		// The guest chooses the addresses, and must not cost QEMU its connection.
		s.log.Error("cannot start a ring", zap.Int("ring", v.index), zap.Error(err))
		v.failure = v.fail(err).Error() + ": reset the device or reboot the guest"
		v.fault.signalSoon()
		return nil
	case err != nil:
		return v.fail(err)
	}
	if err := s.runRing(v, vq, open); err != nil {
		return v.fail(err)
	}
	s.noteStart(v)
	s.lastStop = time.Time{}
	if s.running == 1 {
		// A guest that is past its first request may know the size from another
		// process or host.
		s.announceSize(v.base != 0)
		disk := s.disk()
		if err := disk.CheckDriver(); err != nil {
			s.log.Warn(err.Error(), zap.Int32("pid", s.peer.Pid))
		}
	}
	return nil
}

// runRing hands a ring to a worker, which first replays what was left open.
func (s *session) runRing(v *vring, vq *virtq.Ring, open []uint16) (err error) {
	s.attach()
	if starter, ok := s.server.dev.(block.Starter); ok && s.running == 0 {
		if err := starter.Start(); err != nil {
			return err
		}
	}
	defer func() {
		if s.running == 0 {
			s.stopDevice()
		}
	}()
	set, err := s.ringSetFor(v.index)
	if err != nil {
		return err
	}
	r := newRing(v, vq, open)
	if set.do(func(set *ringSet) { err = set.adopt(r, v.kick) }); err != nil {
		return err
	}
	v.ring, v.ringSet, v.held = r, set, false
	s.running++

	// The worker runs a batch between any two calls.
	var replayed bool
	set.do(func(*ringSet) { replayed = r.unreplayed == 0 })
	if len(open) > 0 {
		s.log.Info("replaying the requests that the last process left open", zap.Int("ring", v.index), zap.Int("requests", len(open)))
	}
	if replayed {
		s.inflight.replayed(s.server.dev, v.index)
	}
	return nil
}

func (s *session) stopDevice() {
	if starter, ok := s.server.dev.(block.Starter); ok {
		starter.Stop()
	}
}

// pauseRing brings a running ring to rest, so that nothing touches its memory
// afterwards: cloud-hypervisor pauses a VM with SET_VRING_ENABLE alone. What has not
// finished by the stop timeout stays open in the ring and the inflight area.
func (s *session) pauseRing(v *vring) error {
	r := v.ring
	if time.Since(s.lastStop) > sameStop {
		s.stopBy = time.Now().Add(s.server.options.StopTimeout)
	}
	defer func() { s.lastStop = time.Now() }()

	v.ringSet.do(func(set *ringSet) {
		set.catchUp(r, int(v.layout.Size))
		r.halted |= haltDisabled
	})
	s.drain(s.stopBy, func(sl *slot) bool { return sl.ring == r })
	v.ringSet.do(func(*ringSet) {}) // the pass that ended the drain has published
	if hungUp(s.conn) {
		return io.EOF // what was canceled stays marked, and none of it fails
	}
	return nil
}

// stopRing ends a ring's I/O. What has not finished by the stop timeout goes back
// into the ring. After the last ring, another host may use the disk.
func (s *session) stopRing(v *vring) error {
	defer v.kick.replace(noEvent)
	v.failure, s.sawStop = "", true
	if v.held {
		return s.stopHeldRing(v)
	}
	r := v.ring
	if r == nil {
		return nil
	}
	if err := s.pauseRing(v); err != nil {
		return err
	}
	v.ringSet.do(func(set *ringSet) { set.retire(r) })
	v.base, v.ring, v.ringSet = r.vq.Base(), nil, nil
	if s.running--; s.running > 0 {
		return nil
	}
	defer s.stopDevice()
	return s.settle()
}

// settle waits until another host may use the disk.
func (s *session) settle() error {
	fencer, ok := s.server.dev.(block.Fencer)
	if !ok {
		return nil
	}
	switch err := fencer.Settle(s.final); {
	case err == nil:
		return nil
	case hungUp(s.conn):
		return io.EOF
	default:
		return fmt.Errorf("wait until no earlier write can land: %w", err)
	}
}

// drain waits for the open requests that match, and cancels them at the deadline
// or a hang-up. Canceled ones stay open in their rings. The caller has halted the
// rings that could add to them.
func (s *session) drain(deadline time.Time, match func(*slot) bool) {
	s.show(true)
	ctx, cancel := context.WithDeadline(s.final, deadline)
	defer cancel()
	s.onRingSets(func(set *ringSet) { set.await(match) })
	var late []*ringSet
	for _, set := range s.sets {
		if !set.wait(set.drained, ctx.Done()) {
			late = append(late, set)
		}
	}
	if len(late) > 0 {
		s.onRingSets((*ringSet).cancel)
	}
	for _, set := range late {
		set.wait(set.drained, nil)
	}
}

// ringSetFor returns the set for the ring with an index, and adds it if need be.
func (s *session) ringSetFor(index int) (*ringSet, error) {
	if most := s.server.dev.Info().MaxQueues; most > 0 {
		s.maxSets = min(s.maxSets, most)
	}
	for len(s.sets) <= index%s.maxSets {
		set, err := s.addRingSet()
		if err == nil {
			s.sets = append(s.sets, set)
			continue
		}
		if len(s.sets) == 0 {
			return nil, err
		}
		s.log.Warn("cannot start another worker", zap.Int("workers", len(s.sets)), zap.Error(err))
		s.maxSets = len(s.sets)
	}
	return s.sets[index%s.maxSets], nil
}

func (s *session) onRingSets(f func(*ringSet)) {
	for _, set := range s.sets {
		set.do(f)
	}
}

// unjam is called by a session that has waited a while for a worker.
func (s *session) unjam() {
	for _, v := range s.vrings {
		if v != nil {
			v.call.unjam()
			v.fault.unjam()
		}
	}
}
