package faketarget

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"testing"
)

// Framing is how a server cuts data into PDUs. The zero value is Linux's way.
type Framing struct {
	MaxH2CData int  // bytes that it takes in one PDU; 0 for 4 MiB
	R2TBytes   int  // bytes that it asks for at a time; 0 for all
	C2HBytes   int  // bytes that it sends in one PDU; 0 for all
	Alignment  int  // that it demands of data, and pads its own to; 0 for 4
	NoResponse bool // a read's last data PDU stands for its response
	NoDigests  bool
}

// Server serves a subsystem over NVMe/TCP until its test ends. A host that breaks
// the protocol fails the test. Once it runs, touch the subsystem only in Do.
type Server struct {
	t       testing.TB
	framing Framing
	running sync.WaitGroup

	mu          sync.Mutex
	subsystem   *Subsystem
	listeners   []*Listener
	connections map[*connection]bool
	hook        func(*Call) bool
}

// Serve returns a server without listeners.
func Serve(t testing.TB, subsystem *Subsystem, framing Framing) *Server {
	framing.MaxH2CData = cmp.Or(framing.MaxH2CData, 4<<20)
	framing.Alignment = cmp.Or(framing.Alignment, 4)
	s := &Server{t: t, framing: framing, subsystem: subsystem, connections: map[*connection]bool{}}
	t.Cleanup(func() {
		for _, l := range s.listeners {
			_ = l.socket.Close()
			l.Down()
		}
		s.running.Wait()
	})
	return s
}

// Do runs f between commands, and then tells hosts what it changed.
func (s *Server) Do(f func(*Subsystem)) {
	s.mu.Lock()
	f(s.subsystem)
	events := map[*connection][]byte{}
	for c := range s.connections {
		if c.queue.Dead() {
			c.reset()
		}
		for cqe, ok := c.queue.TakeEvent(); ok; cqe, ok = c.queue.TakeEvent() {
			events[c] = append(events[c], c.responsePDU(cqe)...)
		}
	}
	s.mu.Unlock()
	for c, pdus := range events {
		c.send(pdus)
	}
}

// Restart loses power: the volatile cache and all connections are gone.
func (s *Server) Restart() { s.Do((*Subsystem).PowerLoss) }

// Listener is a port of the subsystem, on loopback.
type Listener struct {
	Host   string
	Number uint16

	server *Server
	port   *Port
	socket *net.TCPListener
	down   bool
}

// Listen adds a port.
func (s *Server) Listen() *Listener {
	s.t.Helper()
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		s.t.Fatal(err)
	}
	number := socket.Addr().(*net.TCPAddr).Port
	l := &Listener{Host: "127.0.0.1", Number: uint16(number), server: s, socket: socket}
	s.Do(func(subsystem *Subsystem) {
		l.port = subsystem.AddPort("tcp", l.Host, strconv.Itoa(number))
		s.listeners = append(s.listeners, l)
	})
	s.running.Go(l.accept)
	return l
}

func (l *Listener) accept() {
	s := l.server
	for {
		socket, err := l.socket.AcceptTCP()
		if err != nil {
			return
		}
		c := &connection{listener: l, socket: socket, writes: map[uint16]*transfer{}}
		s.Do(func(subsystem *Subsystem) {
			c.queue = subsystem.NewQueue(l.port)
			s.connections[c] = true
			if l.down {
				c.reset()
			}
		})
		s.running.Go(func() {
			c.serve()
			s.Do(func(*Subsystem) {
				c.queue.Disconnect()
				c.reset()
				delete(s.connections, c)
			})
		})
	}
}

// Address is the host and port.
func (l *Listener) Address() string { return l.socket.Addr().String() }

// URL names the subsystem behind this port, without a namespace.
func (l *Listener) URL() string {
	return fmt.Sprintf("nvme+tcp://%s/%s", l.Address(), l.server.subsystem.NQN)
}

// Cut resets the port's connections.
func (l *Listener) Cut() {
	l.server.Do(func(*Subsystem) {
		for c := range l.server.connections {
			if c.listener == l {
				c.queue.Disconnect()
			}
		}
	})
}

// Down resets the port's connections, and new ones until Up. The port stays bound,
// so that nobody else takes its number.
func (l *Listener) Down() {
	l.server.Do(func(*Subsystem) { l.down = true })
	l.Cut()
}

// Up undoes Down.
func (l *Listener) Up() { l.server.Do(func(*Subsystem) { l.down = false }) }

// SetState changes the port's ANA state.
func (l *Listener) SetState(state ANAState) {
	l.server.Do(func(*Subsystem) { l.port.SetState(state) })
}

// Intercept shows each command to hook once its data is in, on its connection's
// goroutine. If hook returns true the command is its own, to answer or not. It
// replaces the previous hook, and may be nil.
func (s *Server) Intercept(hook func(*Call) bool) {
	s.Do(func(*Subsystem) { s.hook = hook })
}

// Held is a set of commands that the target sits on.
type Held struct {
	mu       sync.Mutex
	calls    []*Call
	released bool
}

// Hold intercepts the commands that match. Calls of match do not overlap.
func (s *Server) Hold(match func(*Call) bool) *Held {
	h := new(Held)
	s.Intercept(func(c *Call) bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.released || !match(c) {
			return false
		}
		h.calls = append(h.calls, c)
		return true
	})
	return h
}

// Calls returns the commands held so far.
func (h *Held) Calls() []*Call {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.calls)
}

// Release executes the held commands, even those whose connection is gone, and
// holds no more.
func (h *Held) Release() {
	h.mu.Lock()
	calls := h.calls
	h.calls, h.released = nil, true
	h.mu.Unlock()
	for _, c := range calls {
		c.Finish()
	}
}
