package vhostuser

import (
	"errors"

	"golang.org/x/sys/unix"
)

// eventFD is one of the front end's event descriptors. It may be blocking, and
// must stay so: the front end shares its flags.
type eventFD int

const noEvent eventFD = -1

func newEventFD(fd int) (eventFD, error) {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil || fs.Type != unix.ANON_INODE_FS_MAGIC {
		_ = unix.Close(fd)
		return noEvent, errors.New("its descriptor is not an eventfd")
	}
	return eventFD(fd), nil
}

var eventOne = wire.AppendUint64(nil, 1)

func (e eventFD) signal() {
	if e != noEvent {
		_, _ = unix.Write(int(e), eventOne)
	}
}

// take resets the counter and returns what it was, without blocking.
func (e eventFD) take() uint64 {
	var count [8]byte
	_, _ = unix.Preadv2(int(e), [][]byte{count[:]}, -1, unix.RWF_NOWAIT)
	return wire.Uint64(count[:])
}

// collapse leaves at most one signal pending.
func (e eventFD) collapse() {
	if e.take() > 0 {
		e.signalSoon()
	}
}

// unjam frees a worker that hangs in signal because the front end has filled the
// counter to the top.
func (e eventFD) unjam() {
	if e == noEvent {
		return
	}
	if n, err := unix.Poll([]unix.PollFd{{Fd: int32(e), Events: unix.POLLOUT}}, 0); n == 0 && err == nil {
		e.take()
	}
}

func (e *eventFD) replace(with eventFD) {
	if *e != noEvent {
		_ = unix.Close(int(*e))
	}
	*e = with
}

// signalSoon is signal for the session, which nobody could unjam.
func (e eventFD) signalSoon() {
	if e == noEvent {
		return
	}
	if fd, err := unix.FcntlInt(uintptr(e), unix.F_DUPFD_CLOEXEC, 0); err == nil {
		go func(own eventFD) {
			own.unjam()
			own.signal()
			own.replace(noEvent)
		}(eventFD(fd))
	}
}
