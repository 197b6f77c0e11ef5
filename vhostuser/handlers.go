package vhostuser

import (
	"errors"
	"fmt"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

type handler struct {
	name    string
	handle  func(*session, *message) error
	replies bool // with a payload of its own, asked or not
}

// No handler depends on an earlier negotiation, because QEMU 7.2 skips that for a
// process that was restarted while the device was stopped.
var handlers = map[request]handler{
	getFeatures:         {"GET_FEATURES", (*session).getFeatures, true},
	setFeatures:         {"SET_FEATURES", (*session).setFeatures, false},
	setOwner:            {"SET_OWNER", ignore, false},
	resetOwner:          {"RESET_OWNER", (*session).resetOwner, false},
	getProtocolFeatures: {"GET_PROTOCOL_FEATURES", (*session).getProtocolFeatures, true},
	setProtocolFeatures: {"SET_PROTOCOL_FEATURES", (*session).setProtocolFeatures, false},
	getQueueNum:         {"GET_QUEUE_NUM", constant(maxRings), true},
	setBackendReqFD:     {"SET_BACKEND_REQ_FD", (*session).setBackendReqFD, false},
	iotlbMessage:        {"IOTLB_MSG", (*session).iotlbMessage, false},
	getConfig:           {"GET_CONFIG", (*session).getConfig, true},
	setConfig:           {"SET_CONFIG", (*session).setConfig, false},

	getMaxMemSlots: {"GET_MAX_MEM_SLOTS", constant(virtq.MaxRegions), true},
	setMemTable:    {"SET_MEM_TABLE", (*session).setMemTable, false},
	addMemReg:      {"ADD_MEM_REG", (*session).addMemReg, false},
	remMemReg:      {"REM_MEM_REG", (*session).remMemReg, false},
	setLogBase:     {"SET_LOG_BASE", (*session).setLogBase, true},
	setLogFD:       {"SET_LOG_FD", ignore, false},

	setDeviceStateFD: {"SET_DEVICE_STATE_FD", (*session).setDeviceStateFD, true},
	checkDeviceState: {"CHECK_DEVICE_STATE", (*session).checkDeviceState, true},

	getInflightFD: {"GET_INFLIGHT_FD", (*session).getInflightFD, true},
	setInflightFD: {"SET_INFLIGHT_FD", (*session).setInflightFD, false},

	setVringNum:    {"SET_VRING_NUM", (*session).setVringNum, false},
	setVringBase:   {"SET_VRING_BASE", (*session).setVringBase, false},
	setVringAddr:   {"SET_VRING_ADDR", (*session).setVringAddr, false},
	setVringKick:   {"SET_VRING_KICK", (*session).setVringKick, false},
	setVringCall:   {"SET_VRING_CALL", (*session).setVringCall, false},
	setVringErr:    {"SET_VRING_ERR", (*session).setVringErr, false},
	setVringEnable: {"SET_VRING_ENABLE", (*session).setVringEnable, false},
	getVringBase:   {"GET_VRING_BASE", (*session).getVringBase, true},
}

func ignore(*session, *message) error { return nil }

func constant(n uint64) func(*session, *message) error {
	return func(_ *session, m *message) error { return m.answer(n) }
}

func (s *session) getFeatures(m *message) error {
	disk := s.disk()
	return m.answer(disk.Features() | transportFeatures)
}

func (s *session) setFeatures(m *message) error {
	var features uint64
	if err := m.decode(&features); err != nil {
		return err
	}
	// The low bits are the disk's, and a VM may know them from a process with
	// other settings. The high ones change the meaning of rings and addresses.
	if unknown := features >> 32 << 32 &^ transportFeatures; unknown != 0 {
		return fmt.Errorf("features %#x were not offered: turn off packed rings and other ring options", unknown)
	}
	if features&featureAccessPlatform != 0 {
		return s.refuseIOMMU()
	}
	if features&^s.features&featureLogAll != 0 {
		s.warnIfMaybePaused()
	}
	s.features = features
	s.refreshDisk()
	s.installLog()
	s.hold.noteLogging(features&featureLogAll != 0)
	return nil
}

func (s *session) resetOwner(*message) error {
	for _, v := range s.vrings {
		if v != nil {
			if err := s.stopRing(v); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) offeredProtocol() uint64 {
	if s.server.options.NoMemorySlots {
		return protocolFeatures &^ protocolMemSlots
	}
	return protocolFeatures
}

func (s *session) getProtocolFeatures(m *message) error { return m.answer(s.offeredProtocol()) }

func (s *session) setProtocolFeatures(m *message) error {
	var features uint64
	if err := m.decode(&features); err != nil {
		return err
	}
	if unknown := features &^ s.offeredProtocol(); unknown != 0 {
		return fmt.Errorf("protocol features %#x were not offered", unknown)
	}
	s.greeted = true
	return nil
}

func (s *session) setBackendReqFD(m *message) error {
	fd, err := m.takeFD()
	if err != nil {
		return err
	}
	if s.channel >= 0 {
		_ = unix.Close(s.channel)
	}
	s.channel = fd
	return nil
}

func (s *session) getConfig(m *message) error {
	var h configHeader
	if err := m.decode(&h); err != nil {
		return err
	}
	offset := h.Offset
	if offset == mmioConfigOffset {
		offset = 0
	}
	if offset > maxConfig || h.Size > maxConfig-offset {
		s.log.Warn(fmt.Sprintf("refused GET_CONFIG for %d bytes at offset %d, since the configuration ends at %d: update the front end",
			h.Size, h.Offset, maxConfig), zap.Int32("pid", s.peer.Pid))
		return nil // an empty reply is the protocol's way to say no
	}
	// The workers learn a new size no later than the guest.
	size := s.server.dev.Info().Size
	disk := s.disk()
	s.refreshDisk()
	if offset == 0 && h.Size >= capacitySize {
		s.toldSize = size
	}
	var space [maxConfig]byte
	copy(space[:], disk.Config(maxRings))
	return m.answer(h, space[offset:][:h.Size])
}

func (s *session) setConfig(m *message) error {
	// A guest can write to the field even though it was not offered, and QEMU
	// passes that on. It must not cost the connection.
	if m.Flags&flagNeedReply == 0 {
		return nil
	}
	return errors.New("the configuration has no writable field")
}
