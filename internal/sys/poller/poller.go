// Package poller is the epoll set in which a worker or a control loop sleeps.
package poller

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Poller implements block.Waiter. One goroutine waits; any may wake it.
type Poller struct {
	epoll  int
	events [64]unix.EpollEvent

	mu   sync.RWMutex // keeps a late Wake off a reused descriptor
	wake int
}

// New returns a poller that watches nothing.
func New() (*Poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll set: %w", err)
	}
	p := &Poller{epoll: epoll}
	if p.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err == nil {
		err = p.Watch(p.wake, false)
	}
	if err != nil {
		_ = p.Close()
		return nil, fmt.Errorf("create a wake-up event: %w", err)
	}
	return p, nil
}

// Watch adds fd, edge-triggered. An eventfd so watched need never be read: each
// write to it is a new edge.
func (p *Poller) Watch(fd int, writable bool) error {
	ev := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLET, Fd: int32(fd)}
	if writable {
		ev.Events |= unix.EPOLLOUT
	}
	if err := unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &ev); err != nil {
		return fmt.Errorf("watch descriptor %d: %w", fd, err)
	}
	return nil
}

// Unwatch removes fd.
func (p *Poller) Unwatch(fd int) {
	_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, fd, nil)
}

// Wake ends the current or the next Wait. After Close it does nothing.
func (p *Poller) Wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.wake >= 0 {
		_, _ = unix.Write(p.wake, one[:])
	}
}

// Wait sleeps until there is news, or for the given time rounded up to a
// millisecond. It may return early. The events are valid until the next call.
func (p *Poller) Wait(limit time.Duration) []unix.EpollEvent {
	n, err := unix.EpollWait(p.epoll, p.events[:], milliseconds(limit))
	if err != nil {
		return nil
	}
	return p.events[:n]
}

// longestNap bounds the delay to a garbage collection if preemption signals are off.
const longestNap = 50 * time.Millisecond

// Nap is Wait for a sleep that is likely to be short. It keeps the goroutine's P,
// which takes a [Reserve]. Giving the P up and getting it back wakes the runtime's
// own threads, which costs more than the sleep itself. The runtime ends a nap 10 to
// 20 ms after the last [Yield].
func (p *Poller) Nap(limit time.Duration) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events)),
		uintptr(len(p.events)), uintptr(milliseconds(min(limit, longestNap))), 0, 0)
	if errno != 0 {
		return nil
	}
	return p.events[:n]
}

func milliseconds(limit time.Duration) int {
	if limit >= math.MaxInt32*time.Millisecond {
		return -1
	}
	return int((max(limit, 0) + time.Millisecond - 1) / time.Millisecond)
}

// Close releases the poller, once nobody waits in it.
func (p *Poller) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := unix.Close(p.epoll)
	if p.wake >= 0 {
		err = errors.Join(err, unix.Close(p.wake))
	}
	p.epoll, p.wake = -1, -1
	return err
}
