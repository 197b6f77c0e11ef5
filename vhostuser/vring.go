package vhostuser

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// vring is what the front end has said about a ring. It runs from the moment that
// it has a kick descriptor and is enabled, until GET_VRING_BASE.
type vring struct {
	index  int
	layout virtq.Layout
	base   uint16
	ringLog
	enabled bool
	ringEvents

	failure string // why its last start failed, until it runs or is stopped

	held      bool   // it would run but for a hold, and has been neither run nor stopped since
	startedAt uint16 // its available index when it was first ready to run

	ring    *ring // while it runs; the worker's to touch
	ringSet *ringSet
}

// ringLog says whether and where a used ring is logged.
type ringLog struct {
	logged  bool
	logAddr guestmem.GuestAddr
}

type ringEvents struct{ kick, call, fault eventFD }

var errRunning = errors.New("the ring is running")

func (s *session) vring(index uint32) (*vring, error) {
	if index >= maxRings {
		return nil, fmt.Errorf("there is no ring %d: the most is %d queues", index, maxRings)
	}
	if s.vrings[index] == nil {
		s.namedRing = true
		s.vrings[index] = &vring{index: int(index), ringEvents: ringEvents{noEvent, noEvent, noEvent}}
	}
	return s.vrings[index], nil
}

// vringState decodes the payload that names a ring and a number.
func (s *session) vringState(m *message) (*vring, uint32, error) {
	var state vringState
	if err := m.decode(&state); err != nil {
		return nil, 0, err
	}
	v, err := s.vring(state.Index)
	return v, state.Num, err
}

// vringEvent decodes the payload that names a ring and may have a descriptor.
func (s *session) vringEvent(m *message) (*vring, eventFD, error) {
	var word uint64
	if err := m.decode(&word); err != nil {
		return nil, noEvent, err
	}
	v, err := s.vring(uint32(word & ringIndexMask))
	if err != nil || word&ringNoFD != 0 {
		return v, noEvent, err
	}
	fd, err := m.takeFD()
	if err != nil {
		return nil, noEvent, err
	}
	event, err := newEventFD(fd)
	return v, event, err
}

func (s *session) setVringNum(m *message) error {
	v, size, err := s.vringState(m)
	if err != nil {
		return err
	}
	if v.ring != nil {
		return errRunning
	}
	if err := virtq.CheckSize(size); err != nil {
		return err
	}
	v.layout.Size = size
	return nil
}

func (s *session) setVringBase(m *message) error {
	v, base, err := s.vringState(m)
	switch {
	case err != nil:
		return err
	case v.ring != nil:
		return errRunning
	case base > math.MaxUint16:
		return fmt.Errorf("%d is no index of a split ring", base)
	}
	v.base = uint16(base)
	return nil
}

func (s *session) setVringAddr(m *message) error {
	var a vringAddr
	if err := m.decode(&a); err != nil {
		return err
	}
	v, err := s.vring(a.Index)
	if err != nil {
		return err
	}
	layout := virtq.Layout{Size: v.layout.Size, Desc: a.Desc, Avail: a.Avail, Used: a.Used}
	if v.ring != nil && layout != v.layout {
		return errRunning
	}
	v.layout, v.ringLog = layout, ringLog{a.Flags&ringFlagLog != 0, a.Log}
	if v.ring != nil { // a migration begins or ends
		v.ringSet.do(func(set *ringSet) {
			v.ring.ringLog = v.ringLog
			v.ring.setLog(set.dirty)
		})
	}
	return nil
}

func (s *session) setVringKick(m *message) error {
	v, kick, err := s.vringEvent(m)
	if err != nil {
		return err
	}
	if kick == noEvent {
		return errors.New("a ring needs a kick descriptor")
	}
	if v.ring != nil {
		v.ringSet.do(func(set *ringSet) { err = set.watch(v.ring, kick) })
		if err != nil {
			kick.replace(noEvent)
			return err
		}
	}
	v.kick.replace(kick)
	if s.features&featureProtocol == 0 {
		return s.enableRing(v, true) // such a front end has no SET_VRING_ENABLE
	}
	return s.startRing(v)
}

func (s *session) setVringCall(m *message) error {
	v, call, err := s.vringEvent(m)
	if err != nil {
		return err
	}
	if v.ring != nil {
		v.ringSet.do(func(set *ringSet) {
			v.ring.call = call
			set.interrupt(v.ring) // the last one may have gone to the old descriptor
		})
	}
	v.call.replace(call)
	return nil
}

func (s *session) setVringErr(m *message) error {
	v, fault, err := s.vringEvent(m)
	if err != nil {
		return err
	}
	if v.ring != nil {
		v.ringSet.do(func(*ringSet) { v.ring.fault = fault })
	}
	v.fault.replace(fault)
	return nil
}

func (s *session) setVringEnable(m *message) error {
	v, enable, err := s.vringState(m)
	if err != nil {
		return err
	}
	if enable > 1 {
		return fmt.Errorf("%d is neither on nor off", enable)
	}
	// A front end that awaits our answer has not let the guest run yet, so the kicks so
	// far are its own. QEMU 11.1 sends two, and checkShared allows for one.
	if enable == 1 && m.Flags&flagNeedReply != 0 && v.ring == nil && v.kick != noEvent {
		v.kick.collapse()
	}
	return s.enableRing(v, enable == 1)
}

func (s *session) enableRing(v *vring, enable bool) error {
	v.enabled = enable
	if v.ring == nil {
		return s.startRing(v)
	}
	if !enable {
		return s.pauseRing(v)
	}
	s.lastStop = time.Time{}
	v.ringSet.do(func(set *ringSet) { set.resume(v.ring, haltDisabled) })
	return nil
}

func (s *session) getVringBase(m *message) error {
	v, _, err := s.vringState(m)
	if err != nil {
		return err
	}
	if !s.greeted && s.features == 0 && !s.refused {
		// This QEMU 7.2 started the ring with an earlier process, so any number
		// would be a lie. An empty reply makes it go by the used index.
		s.log.Warn("the front end stops a ring that it never started here: resume the VM before it is saved or migrated")
		return nil
	}
	if err := s.stopRing(v); err != nil {
		return err
	}
	return m.answer(vringState{uint32(v.index), uint32(v.base)})
}
