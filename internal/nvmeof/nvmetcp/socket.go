package nvmetcp

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// maxVectors is the kernel's limit for one system call.
const maxVectors = 1024

// vector is the buffers of one system call.
type vector struct {
	parts [maxVectors]unix.Iovec
	count int
	bytes int
}

func (v *vector) reset() { v.count, v.bytes = 0, 0 }

// add returns false if the vector is full.
func (v *vector) add(b []byte) bool {
	if len(b) == 0 {
		return true
	}
	if v.count == maxVectors {
		return false
	}
	v.parts[v.count].Base = &b[0]
	v.parts[v.count].SetLen(len(b))
	v.count++
	v.bytes += len(b)
	return true
}

// addRange adds the bytes [from, to) of pieces, or as many as fit.
func (v *vector) addRange(pieces []nvme.Piece, from, to int) bool {
	for i := 0; max(from, 0) < to; i++ {
		data := pieces[i].Data
		if from < len(data) && !v.add(data[max(from, 0):min(to, len(data))]) {
			return false
		}
		from, to = from-len(data), to-len(data)
	}
	return true
}

// transfer calls sendmsg or recvmsg. Neither blocks, so the scheduler need not
// hear of it. Memory that is gone gives EFAULT here, never a signal.
func (v *vector) transfer(call uintptr, fd int) (int, unix.Errno) {
	msg := unix.Msghdr{Iov: &v.parts[0]}
	msg.SetIovlen(v.count)
	n, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	return int(n), errno
}

// readable tells whether the socket has data, an error or its end to report.
func readable(fd int) bool {
	watched, now := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}, unix.Timespec{}
	n, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&watched)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return n != 0
}

var errHungUp = errors.New("the target closed the connection")

func lost(errno unix.Errno) error { return fmt.Errorf("the connection to the target broke: %w", errno) }
