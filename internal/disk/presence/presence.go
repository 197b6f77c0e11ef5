// Package presence shows which volumes the VMs of this host have attached. A paused VM does
// not hold its volume, and one that only reads never does, but a job must not overwrite it.
//
// The sign is a shared lock on one byte of a file, so it ends with its process.
package presence

import "golang.org/x/sys/unix"

// These bytes lie clear of those that QEMU locks.
const readerByte, writerByte = 300, 301

// Announce lasts until Withdraw, or until the open file is closed.
func Announce(fd int, writes bool) {
	lock := unix.Flock_t{Type: unix.F_RDLCK, Start: readerByte, Len: 1}
	if writes {
		lock.Start = writerByte
	}
	_ = unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &lock)
}

// Withdraw undoes Announce.
func Withdraw(fd int) {
	_ = unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: readerByte, Len: 2})
}

// Others tells what has been announced through other open files.
func Others(fd int) (readers, writers bool) {
	locked := func(at int64) bool {
		probe := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
		return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &probe) == nil && probe.Type != unix.F_UNLCK
	}
	return locked(readerByte), locked(writerByte)
}
