// Package nvmetcp is the NVMe/TCP transport.
//
// A queue is one non-blocking socket that its worker drives: a batch of commands
// leaves in one sendmsg, gathered from guest memory, and data comes back
// scattered into it. Bytes pass through a buffer of ours in three cases: a digest
// must cover bytes that the guest cannot change, one system call for many small
// reads costs less than one for each, or the operator asked.
package nvmetcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Options apply to every queue of a dialer.
type Options struct {
	HeaderDigest, DataDigest bool
	// CopyAlways moves all data through our own buffers.
	CopyAlways bool
	// AvoidCopies receives even small reads straight into guest memory.
	AvoidCopies bool
	// SourceAddress is the local IP address; empty lets the routes choose.
	SourceAddress string
}

// dialTimeout covers the name lookup, the connection and the handshake.
const dialTimeout = 4500 * time.Millisecond

// Dialer implements [nvme.Dialer].
type Dialer struct {
	address string
	options Options
	// controller is where the last admin queue went. A name may stand for
	// several machines, and I/O queues must reach the same one.
	controller atomic.Pointer[string]
}

// New returns a dialer for a host name or IP address.
func New(host string, port uint16, options Options) *Dialer {
	return &Dialer{address: net.JoinHostPort(host, strconv.Itoa(int(port))), options: options}
}

// Transport is "tcp".
func (*Dialer) Transport() string { return "tcp" }

// Address is the target's host and port.
func (d *Dialer) Address() string { return d.address }

// Dial connects one queue, and agrees on digests.
func (d *Dialer) Dial(ctx context.Context, spec nvme.QueueSpec) (nvme.Conn, error) {
	c, err := d.dial(ctx, spec)
	if err != nil {
		if errors.Is(ctx.Err(), context.Canceled) {
			err = ctx.Err()
		}
		return nil, fmt.Errorf("connect to %s over TCP: %w", d.address, err)
	}
	return c, nil
}

func (d *Dialer) dial(ctx context.Context, spec nvme.QueueSpec) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	socket, err := d.connect(ctx, spec.ID == 0)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	// Closing now discards unsent data. The option is set this early so that a
	// killed process leaves no write behind for the kernel to deliver later.
	if err := socket.SetLinger(0); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })()
	agreed, err := handshake(socket, d.options.digests())
	if err != nil {
		return nil, err
	}
	fd, err := takeDescriptor(socket)
	if err != nil {
		return nil, err
	}
	return newConn(fd, agreed, spec, d.options)
}

func (d *Dialer) connect(ctx context.Context, admin bool) (*net.TCPConn, error) {
	var dialer net.Dialer
	if source := d.options.SourceAddress; source != "" {
		ip, err := netip.ParseAddr(source)
		if err != nil {
			return nil, fmt.Errorf("the source address %q is not an IP address", source)
		}
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))
	}
	address := d.address
	if known := d.controller.Load(); known != nil && !admin {
		address = *known
	}
	socket, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, d.explain(err)
	}
	if admin {
		d.controller.Store(new(socket.RemoteAddr().String()))
	}
	return socket.(*net.TCPConn), nil
}

func (d *Dialer) explain(err error) error {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return fmt.Errorf("cannot resolve the name (%s): check its spelling, or give an IP address", dns.Err)
	}
	if source := d.options.SourceAddress; source != "" {
		if _, ok := errors.AsType[*net.AddrError](err); ok {
			return fmt.Errorf("the source address %s is of another IP version: give one that matches the target's", source)
		}
		if errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("the source address %s is not this machine's: pick one from `ip address`", source)
		}
	}
	errno, _ := errors.AsType[unix.Errno](err)
	switch {
	case errno == unix.ECONNREFUSED:
		return fmt.Errorf("%w: check that the target is running and has a TCP port at this address", errno)
	case errno == unix.ENETUNREACH, errno == unix.EHOSTUNREACH:
		return fmt.Errorf("%w: check the address, the link and the routes", errno)
	case errno == unix.EMFILE:
		return fmt.Errorf("%w: raise the limit (ulimit -n, or LimitNOFILE= in the unit)", errno)
	case os.IsTimeout(err):
		return errors.New("no answer: check the address, and that no firewall drops this port")
	}
	return err
}

func handshake(socket io.ReadWriter, digests uint8) (terms, error) {
	response := make(header, initialBytes)
	_, err := socket.Write(initialRequest(digests))
	if err == nil {
		_, err = io.ReadFull(socket, response[:commonBytes])
	}
	if err == nil {
		if err := checkInitialHeader(response); err != nil {
			return terms{}, err
		}
		_, err = io.ReadFull(socket, response[commonBytes:])
	}
	switch {
	case os.IsTimeout(err):
		return terms{}, errors.New("no answer to the NVMe/TCP handshake: check the port (usually 4420), and the target's health")
	case err != nil:
		return terms{}, errors.New("it hung up during the NVMe/TCP handshake: check the port (usually 4420), and that the target does not require TLS")
	}
	return parseInitialResponse(response, digests)
}

// takeDescriptor returns a descriptor for the socket that Go's own poller does
// not watch. It is non-blocking already.
func takeDescriptor(socket *net.TCPConn) (fd int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(controlErr, err)
}
