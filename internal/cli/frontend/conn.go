package frontend

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	defaultTimeout = time.Minute
	headerSize     = 12
	maxReplySize   = 4096
)

var (
	// ErrDisconnected means that the backend has closed the connection.
	ErrDisconnected = errors.New("the backend closed the connection")
	// ErrRefused means that the backend acknowledged a message with a failure.
	ErrRefused = errors.New("the backend refused it")
	// ErrTimeout means that the backend did not answer within the time limit.
	ErrTimeout = errors.New("the backend did not answer")
)

// Message is one vhost-user message. Its receiver closes the descriptors.
type Message struct {
	Type    MessageType
	Flags   uint32 // Send adds the version
	Payload []byte
	FDs     []int
}

// Conn is a vhost-user socket. It knows the framing and nothing of the order.
type Conn struct {
	// Timeout limits each send and receive.
	Timeout time.Duration
	// ReplyAck makes Set ask for an acknowledgement.
	ReplyAck bool

	socket *net.UnixConn
}

// DialConn connects to a backend and sends nothing.
func DialConn(path string) (*Conn, error) {
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return nil, fmt.Errorf("socket path %q is longer than %d bytes: use a shorter one", path, limit)
	}
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path, Net: "unix"})
	var errno unix.Errno
	switch {
	case err == nil:
		return NewConn(socket), nil
	case !errors.As(err, &errno):
		return nil, err
	case errno == unix.EACCES:
		return nil, fmt.Errorf("connect to %q: %w: run as the socket's owner or in its group", path, errno)
	default:
		return nil, fmt.Errorf("connect to %q: %w: check the path, and that the backend is running", path, errno)
	}
}

// NewConn takes over a connected socket.
func NewConn(socket *net.UnixConn) *Conn {
	return &Conn{Timeout: defaultTimeout, socket: socket}
}

// Send writes one message.
func (c *Conn) Send(m Message) error {
	return c.SendRaw(Payload(m.Type, m.Flags|FlagVersion, uint32(len(m.Payload)), m.Payload), m.FDs...)
}

// SendRaw writes any bytes, with descriptors attached to the first.
func (c *Conn) SendRaw(b []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_ = c.socket.SetWriteDeadline(time.Now().Add(c.Timeout)) // a closed socket fails the write too
	n, _, err := c.socket.WriteMsgUnix(b, rights, nil)
	if err == nil && n < len(b) {
		_, err = c.socket.Write(b[n:])
	}
	return c.explain(err)
}

// Receive reads one message.
func (c *Conn) Receive() (Message, error) {
	_ = c.socket.SetReadDeadline(time.Now().Add(c.Timeout))
	header, control := make([]byte, headerSize), make([]byte, unix.CmsgSpace(4*MaxTableRegions))
	n, controlSize, _, _, err := c.socket.ReadMsgUnix(header, control)
	if err != nil {
		return Message{}, c.explain(err)
	}
	m := Message{FDs: parseRights(control[:controlSize])}
	if _, err = io.ReadFull(c.socket, header[n:]); err == nil {
		m.Type, m.Flags = MessageType(le.Uint32(header)), le.Uint32(header[4:])
		if size := le.Uint32(header[8:]); size > maxReplySize {
			err = fmt.Errorf("a reply of %d bytes is not vhost-user: check the socket path", size)
		} else {
			m.Payload = make([]byte, size)
			_, err = io.ReadFull(c.socket, m.Payload)
		}
	}
	if err != nil {
		closeFDs(m.FDs...)
		return Message{}, c.explain(err)
	}
	return m, nil
}

func parseRights(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for i := range messages {
		rights, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, rights...)
	}
	return fds
}

func (c *Conn) explain(err error) error {
	for _, hangUp := range []error{io.EOF, io.ErrUnexpectedEOF, unix.EPIPE, unix.ECONNRESET, net.ErrClosed} {
		if errors.Is(err, hangUp) {
			return ErrDisconnected
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("%w within %v", ErrTimeout, c.Timeout)
	}
	return err
}

// Call sends a message that always has a reply, and returns that.
func (c *Conn) Call(t MessageType, payload []byte, fds ...int) (Message, error) {
	return c.exchange(Message{Type: t, Payload: payload, FDs: fds})
}

func (c *Conn) exchange(m Message) (Message, error) {
	if err := c.Send(m); err != nil {
		return Message{}, fmt.Errorf("%v: %w", m.Type, err)
	}
	reply, err := c.Receive()
	if err != nil {
		return Message{}, fmt.Errorf("%v: %w", m.Type, err)
	}
	// QEMU is as strict about the flags.
	if reply.Type != m.Type || reply.Flags != FlagVersion|FlagReply {
		closeFDs(reply.FDs...)
		return Message{}, fmt.Errorf("%v: the reply is %v with flags %#x", m.Type, reply.Type, reply.Flags)
	}
	return reply, nil
}

// Get sends a message with no payload, and returns the number in its reply.
func (c *Conn) Get(t MessageType) (uint64, error) {
	return c.number(Message{Type: t})
}

func (c *Conn) number(m Message) (uint64, error) {
	reply, err := c.exchange(m)
	if err != nil {
		return 0, err
	}
	closeFDs(reply.FDs...)
	if len(reply.Payload) != 8 {
		return 0, fmt.Errorf("%v: the reply has %d bytes, not 8", m.Type, len(reply.Payload))
	}
	return le.Uint64(reply.Payload), nil
}

// Set sends a message that has no reply of its own. With ReplyAck it waits for
// the acknowledgement.
func (c *Conn) Set(t MessageType, payload []byte, fds ...int) error {
	m := Message{Type: t, Payload: payload, FDs: fds}
	if !c.ReplyAck {
		if err := c.Send(m); err != nil {
			return fmt.Errorf("%v: %w", t, err)
		}
		return nil
	}
	m.Flags = FlagNeedReply
	result, err := c.number(m)
	if err == nil && result != 0 {
		return fmt.Errorf("%v: %w", t, ErrRefused)
	}
	return err
}

// WaitHangUp tells whether either side ends the connection within limit.
func (c *Conn) WaitHangUp(limit time.Duration) bool {
	raw, err := c.socket.SyscallConn()
	hungUp := false
	if err == nil {
		err = raw.Control(func(fd uintptr) { hungUp = waitFor(int(fd), unix.POLLRDHUP, limit) })
	}
	return hungUp || err != nil
}

// PeerPID is the process that listened on the socket, or 0 if it is hidden.
func (c *Conn) PeerPID() (pid int) {
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(peer.Pid)
			}
		})
	}
	return pid
}

// Close ends the connection. It interrupts calls on other goroutines.
func (c *Conn) Close() error {
	_ = c.socket.CloseRead() // ends a WaitHangUp, for which Close would wait
	return c.socket.Close()
}

// waitFor tells whether fd shows one of the events within limit.
func waitFor(fd int, events int16, limit time.Duration) bool {
	for deadline := time.Now().Add(limit); ; {
		left := unix.NsecToTimespec(max(time.Until(deadline), 0).Nanoseconds())
		n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: events}}, &left, nil)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

func closeFDs(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

// script sends a series of messages, and keeps the first error.
type script struct {
	conn *Conn
	err  error
}

func (s *script) set(t MessageType, payload []byte, fds ...int) {
	if s.err == nil {
		s.err = s.conn.Set(t, payload, fds...)
	}
}

func (s *script) get(t MessageType) (value uint64) {
	if s.err == nil {
		value, s.err = s.conn.Get(t)
	}
	return value
}

// do runs a step that is more than one message.
func (s *script) do(step func() error) {
	if s.err == nil {
		s.err = step()
	}
}
