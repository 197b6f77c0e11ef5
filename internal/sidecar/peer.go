package sidecar

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/logsample"
)

// peerListener lets in only the process that a pid file names. Permission bits cannot tell
// one VM from another, since libvirt runs every QEMU as the same user.
type peerListener struct {
	net.Listener
	pidFile string
	log     *zap.Logger
}

// onlyPeer returns l itself if there is no pid file.
func onlyPeer(l net.Listener, pidFile string, log *zap.Logger) net.Listener {
	if pidFile == "" {
		return l
	}
	// Whoever may connect can make us log at will.
	return peerListener{l, pidFile, logsample.First(log, 5, 10*time.Second)}
}

func (l peerListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if err = l.check(conn.(*net.UnixConn)); err == nil {
			return conn, nil
		}
		l.log.Warn("refused a front end", zap.Error(err))
		_ = conn.Close()
	}
}

func (l peerListener) check(conn *net.UnixConn) error {
	text, err := patiently(func() ([]byte, error) { return os.ReadFile(l.pidFile) })
	if err != nil {
		return fmt.Errorf("%w; --peer-pidfile must name a file that this user can read", err)
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); failure != nil || err != nil {
		return errors.Join(failure, err)
	}
	// A process in another PID namespace shows as 0.
	if pid, _ := strconv.Atoi(string(bytes.TrimSpace(text))); pid <= 0 || pid != int(peer.Pid) {
		return fmt.Errorf("process %d is not the one in %s", peer.Pid, l.pidFile)
	}
	return nil
}
