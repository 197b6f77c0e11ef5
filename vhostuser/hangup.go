package vhostuser

import (
	"errors"
	"fmt"
	"net"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// A VM that has hung up may be running elsewhere already, and a write sent for it
// now could land on newer data. The session and each worker notice a hang-up by
// themselves, because either may be the first to run after the process was frozen.

// hungUp tells whether either end has closed the socket.
func hungUp(conn *net.UnixConn) bool {
	closed := true
	withFD(conn, func(fd int) { closed = peerClosed(fd) })
	return closed
}

func peerClosed(fd int) bool {
	fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
	for _, err := unix.Poll(fds, 0); errors.Is(err, unix.EINTR); {
		_, err = unix.Poll(fds, 0)
	}
	return fds[0].Revents != 0
}

// onHangUp calls f when the peer hangs up, even with messages unread, or at stop.
// The socket stays open until then.
func onHangUp(conn *net.UnixConn, f func()) (stop func(), err error) {
	// The runtime lets one goroutine at a time wait to read a descriptor.
	duplicate, err := conn.File()
	if err != nil {
		return nil, fmt.Errorf("watch the socket: %w", err)
	}
	go func() {
		if raw, err := duplicate.SyscallConn(); err == nil {
			_ = raw.Read(func(fd uintptr) bool { return peerClosed(int(fd)) })
		}
		f()
	}()
	return func() { _ = duplicate.Close() }, nil
}

// checkHangUp halts the worker's rings for good and cancels its requests, if the
// front end has hung up. They stay marked in the inflight area, for a front end
// that comes back.
func (set *ringSet) checkHangUp() {
	if !hungUp(set.conn) {
		return
	}
	if set.haltAll(haltHungUp); set.hungUp {
		return
	}
	set.hungUp = true
	if set.markAwaited(anySlot); set.awaited > 0 {
		set.log.Warn("the front end has hung up: canceling its requests", zap.Int("requests", set.awaited))
		set.queue.Cancel(func(*block.Request) bool { return true })
	}
}
