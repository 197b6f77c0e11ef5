package localdisk

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"
)

// lockWait is how long Start waits for the lock, with the VM frozen.
const lockWait = 3 * time.Second

// QEMU's image locks (block/file-posix.c) are shared locks on single bytes, held
// by the open file. Byte 100+n says "I use permission n", and byte 200+n says
// "nobody else may".
const (
	usesRead     = 100
	usesWrite    = 101
	forbidsRead  = 200
	forbidsWrite = 201
)

var (
	errLocked = errors.New("another process has locked it: stop the VM, sidecar or qemu-img that uses it")
	errBusy   = errors.New("the device is mounted or otherwise in use on this host: release it first")
)

func (d *disk) lock() error {
	for deadline := time.Now().Add(d.lockWait); ; {
		err := d.tryLock()
		if err == nil {
			return nil
		}
		d.unlock()
		if !errors.Is(err, errLocked) && !errors.Is(err, errBusy) || time.Now().After(deadline) {
			return err
		}
		// Two that try at the same moment both back off, and must not stay in step.
		time.Sleep(time.Millisecond + rand.N(10*time.Millisecond))
	}
}

// tryLock states our claims before it looks at those of others, so that of two
// rivals at least one sees the other.
func (d *disk) tryLock() error {
	ours, conflicts := []int64{usesRead}, []int64{forbidsRead}
	if !d.shared {
		ours, conflicts = append(ours, forbidsWrite), append(conflicts, usesWrite)
	}
	if !d.info.ReadOnly {
		ours, conflicts = append(ours, usesWrite), append(conflicts, forbidsWrite)
	}
	for _, at := range ours {
		if err := d.lockCall(unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: at, Len: 1}); err != nil {
			return err
		}
	}
	for _, at := range conflicts {
		probe := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
		if err := d.lockCall(unix.F_OFD_GETLK, &probe); err != nil {
			return err
		}
		if probe.Type != unix.F_UNLCK {
			return errLocked
		}
	}
	return d.claimDevice()
}

func (d *disk) lockCall(command int, lock *unix.Flock_t) error {
	switch err := unix.FcntlFlock(uintptr(d.fd), command, lock); {
	case err == nil:
		return nil
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EACCES):
		return errLocked
	default:
		return fmt.Errorf("lock it: %w: use a file system that supports locks", err)
	}
}

// claimDevice keeps the guest from writing under a file system that the host has
// mounted, and the host from mounting one under the guest.
func (d *disk) claimDevice() error {
	if !d.isDevice || d.info.ReadOnly || d.shared || d.claim >= 0 {
		return nil
	}
	fd, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", d.fd), unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EBUSY) {
		return errBusy
	}
	if err == nil {
		d.claim = fd
	}
	return nil // without /proc there is still the lock that QEMU is content with
}

func (d *disk) unlock() {
	if d.claim >= 0 {
		_ = unix.Close(d.claim)
		d.claim = -1
	}
	_ = d.lockCall(unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: usesRead, Len: forbidsWrite - usesRead + 1})
}
