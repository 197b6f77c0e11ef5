// Package vhostuser serves a [block.Device] to virtual machines as a
// vhost-user-blk disk.
//
// A [Server] has one front end at a time. Its session runs on one goroutine,
// which answers messages, maps memory and does all else that can block. Workers
// run the rings, and servers can share them as a [Group]. Each has a set of the
// disk's rings and one [block.Queue], and carries requests from ring to completion
// with no lock and no allocation. The session changes a set only by sending its
// worker a function, which runs between two batches.
//
//	front end ──messages──▶ session ──functions──▶ worker ◀──rings──▶ guest
//	                                                  │
//	                                             block.Queue
//
// Neither guest nor front end is trusted. A bad request gets an error status, a
// corrupt ring halts, and a bad message ends the session.
package vhostuser

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/reactor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/logsample"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtioblk"
)

// The ends of the range of [Options.Poll].
const (
	PollNever  time.Duration = reactor.PollNever
	PollAlways               = reactor.PollAlways
)

// DefaultStopTimeout is what an [Options.StopTimeout] of 0 means.
const DefaultStopTimeout = 30 * time.Second

// Options configure a [Server]. The zero value is a good one.
type Options struct {
	Logger   *zap.Logger
	Serial   string // at most 20 bytes
	ReadOnly bool

	// Workers is the most threads that run rings; there are never more than
	// rings. 0 means one for every four CPUs, and at most four.
	Workers int
	// CPUs confines the workers. If there are as many as Workers, each worker
	// gets one of its own.
	CPUs []int
	// Poll is the longest that a worker looks for work before it sleeps. It looks
	// only while that has been paying off. 0 chooses a limit from the speed of
	// the machine.
	Poll time.Duration
	// Group, if set, has the workers, and Workers, CPUs and Poll do not count.
	Group *Group

	// StopTimeout is how long open requests get when a ring stops, memory is
	// removed or the server ends, before they are canceled.
	StopTimeout time.Duration
	// NoMemorySlots makes front ends send their memory as one table, which QEMU
	// limits to 8 regions and libblkio cannot do. In return QEMU 7.2 sends it
	// to a server that was restarted while the VM was paused.
	NoMemorySlots bool
	// PeerFile is where the server records which process is attached, if it is set.
	// The next server that is given the same path reports a VM that does not
	// reconnect, in [Stats.Problem].
	PeerFile string
}

// Server serves one disk. It uses the device's optional interfaces:
// [block.MemoryUser], [block.Starter], [block.Resizer], [block.Fencer] and
// [block.Exclusive]. It raises GOMAXPROCS to two more than the workers, if it is lower.
type Server struct {
	dev     block.Device
	options Options
	log     *zap.Logger

	connections atomic.Uint64
	absent      atomic.Pointer[absence]

	mu       sync.Mutex
	current  *session
	view     Stats
	counters []*counters // by worker; they outlive sessions
}

// NewServer checks the options. The caller closes dev, after serving has ended.
func NewServer(dev block.Device, o Options) (*Server, error) {
	if err := virtioblk.CheckSerial(o.Serial); err != nil {
		return nil, err
	}
	if o.StopTimeout < 0 {
		return nil, fmt.Errorf("the stop timeout %v is negative", o.StopTimeout)
	}
	o.StopTimeout = cmp.Or(o.StopTimeout, DefaultStopTimeout)
	if o.Group == nil {
		var err error
		if o.Group, err = NewGroup(o); err != nil {
			return nil, err
		}
	}
	// Guest and front end can make us log at will.
	log := logsample.First(cmp.Or(o.Logger, zap.NewNop()), 5, 10*time.Second)
	return &Server{dev: dev, options: o, log: log, view: Stats{State: StateWaiting}}, nil
}

// Serve serves the front ends that connect to a Unix socket, one after the other.
// When ctx ends, it closes the listener, gives open requests the stop timeout to
// finish, leaves the rest in the inflight area for the next process, and
// returns nil.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	var sessions sync.WaitGroup
	defer sessions.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer l.Close()
	context.AfterFunc(ctx, func() { _ = l.Close() })
	s.expectLastVM()

	for {
		conn, err := l.Accept()
		switch {
		case err == nil:
			// Admitted here, so that front ends keep their order.
			if session, _ := s.admit(ctx, conn); session != nil {
				sessions.Go(func() { _ = session.serve(ctx) })
			}
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOBUFS):
			s.log.Warn("cannot accept a front end for now", zap.Error(err))
			time.Sleep(100 * time.Millisecond)
		default:
			return fmt.Errorf("accept a front end: %w", err)
		}
	}
}

// ServeConn is Serve for one front end that is connected already. It closes conn,
// and returns nil if the front end left in good order or ctx ended.
func (s *Server) ServeConn(ctx context.Context, conn net.Conn) error {
	session, err := s.admit(ctx, conn)
	if session == nil {
		return err
	}
	return session.serve(ctx)
}

var errBusy = errors.New("another front end is attached, and a disk serves one at a time")

// admit makes conn the current session. It waits for one that is on its way out.
func (s *Server) admit(ctx context.Context, conn net.Conn) (*session, error) {
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		_ = conn.Close()
		return nil, fmt.Errorf("vhost-user needs a Unix socket, not %T", conn)
	}
	next := newSession(s, socket)
	for ctx.Err() == nil {
		s.mu.Lock()
		current := s.current
		if current == nil {
			s.current = next
		}
		s.mu.Unlock()
		if current == nil {
			s.announce(true)
			return next, nil
		}
		if !hungUp(current.conn) {
			if !hungUp(socket) { // not just a look at whether we are alive
				s.log.Warn("refused a front end: "+errBusy.Error(), zap.Int32("pid", next.peer.Pid), zap.Int32("attached_pid", current.peer.Pid))
			}
			_ = conn.Close()
			return nil, errBusy
		}
		select {
		case <-current.gone:
		case <-ctx.Done():
		}
	}
	_ = conn.Close()
	return nil, nil
}

// announce tells a device that cares whether a front end is connected. A paused VM that has
// reconnected is not attached until it resumes.
func (s *Server) announce(connected bool) {
	if dev, ok := s.dev.(interface{ Announce(present, writes bool) }); ok {
		dev.Announce(connected, !s.options.ReadOnly)
	}
}

// release makes way for the next front end.
func (s *Server) release(current *session) {
	s.announce(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current, s.view = nil, Stats{State: StateWaiting}
	close(current.gone)
}

// countersOf returns the counters of the worker with an index.
func (s *Server) countersOf(index int) *counters {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.counters) <= index {
		s.counters = append(s.counters, new(counters))
	}
	return s.counters[index]
}

// withFD runs f with the socket's descriptor, unless the socket is closed.
func withFD(conn *net.UnixConn, f func(fd int)) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}
