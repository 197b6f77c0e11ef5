package nbd

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	sendBufferSize = 1 << 20
	// The kernel wakes a writer only when much of the send buffer is free. Trying again
	// this often tells a slow client from one that has stopped.
	stallPollInterval = time.Second
)

var errStalled = fmt.Errorf("the client has taken no data for %v", StallTimeout)

// sender writes a connection's replies. The caller of any method holds the lock.
type sender struct {
	mutex
	socket  net.Conn
	stalled func()
	err     error // sticky: after half a reply, the client would take any bytes for the rest

	headerSpace [32]byte
	vector      [2][]byte
	unsent      net.Buffers
}

func newSender(socket net.Conn, stalled func()) *sender {
	if local, ok := socket.(*net.UnixConn); ok { // TCP tunes its own buffer
		growSendBuffer(local)
	}
	return &sender{mutex: newMutex(), socket: socket, stalled: stalled}
}

// growSendBuffer lets a whole chunk be sent without waiting for the client. A failure
// only costs speed.
func growSendBuffer(socket *net.UnixConn) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		// Only the first can pass net.core.wmem_max, and it needs CAP_NET_ADMIN.
		if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBufferSize) != nil {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, sendBufferSize)
		}
	})
}

// header returns empty space for the header of the next send.
func (s *sender) header() []byte { return s.headerSpace[:0] }

// send writes both parts with one writev. Either may be empty.
func (s *sender) send(header, data []byte) error {
	s.unsent = s.vector[:0]
	for _, part := range [...][]byte{header, data} {
		if len(part) > 0 {
			s.unsent = append(s.unsent, part)
		}
	}
	if s.err == nil {
		s.err = s.writeUnsent()
	}
	return s.err
}

func (s *sender) writeUnsent() error {
	now := time.Now()
	for progressed := now; now.Sub(progressed) < StallTimeout; {
		if err := s.socket.SetWriteDeadline(now.Add(stallPollInterval)); err != nil {
			return err
		}
		n, err := s.unsent.WriteTo(s.socket)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if now = time.Now(); n > 0 {
			progressed = now
		}
	}
	if s.stalled != nil {
		s.stalled()
	}
	return errStalled
}

// poison makes every later send fail with err.
func (s *sender) poison(err error) error {
	s.err = err
	return err
}
