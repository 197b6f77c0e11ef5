package vhostuser

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// A stopped disk has no state beyond its rings. DEVICE_STATE is offered all the
// same, because only then does cloud-hypervisor stop the rings for a snapshot or a
// migration, and carry their positions over.

func (s *session) setDeviceStateFD(m *message) error {
	var t stateTransfer
	if err := m.decode(&t); err != nil {
		return err
	}
	fd, err := m.takeFD()
	if err != nil {
		return err
	}
	_ = s.transferResult()
	switch t {
	case stateTransfer{transferSave, phaseStopped}:
		_ = unix.Close(fd)
	case stateTransfer{transferLoad, phaseStopped}:
		// The front end writes only after our reply.
		result := make(chan error, 1)
		go func() { result <- loadEmptyState(fd) }()
		s.transfer = result
	default:
		_ = unix.Close(fd)
		return m.answer(uint64(transferNoFD | transferFailed))
	}
	return m.answer(uint64(transferNoFD))
}

func (s *session) checkDeviceState(m *message) error {
	if err := s.transferResult(); err != nil {
		s.log.Error("cannot restore the disk: " + err.Error())
		return m.answer(uint64(transferFailed))
	}
	return m.answer(uint64(0))
}

// transferResult waits for the load that is under way, if there is one.
func (s *session) transferResult() (err error) {
	if s.transfer != nil {
		err, s.transfer = <-s.transfer, nil
	}
	return err
}

// loadEmptyState waits for the end of a pipe or socket, and closes it. It does not
// read, which could block.
func loadEmptyState(fd int) error {
	defer unix.Close(fd)
	fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	for deadline := time.Now().Add(replyTimeout); fds[0].Revents == 0; {
		left := time.Until(deadline)
		if left <= 0 {
			return errors.New("the front end did not finish sending the saved state: restore the VM again")
		}
		_, _ = unix.Poll(fds, int(left.Milliseconds())+1)
	}
	if unread, err := unix.IoctlGetInt(fd, unix.TIOCINQ); err == nil && unread > 0 {
		return errors.New("its state was saved by another kind of backend: restore the VM with that one")
	}
	return nil
}
