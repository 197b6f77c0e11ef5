package fakeverbs

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// remote marks the context of a queue pair that plays a connection to another host.
type remote struct{}

// Adapter is a device of a Machine: a NIC, or a real one.
type Adapter struct {
	Name string
	Open func() (verbs.Device, error)
	Path verbs.Path
}

// Adapter plugs the NIC into a Machine.
func (n *NIC) Adapter() Adapter {
	gids := n.Ports[0].GIDs
	return Adapter{n.Info.Name, n.Open, verbs.Path{Port: 1, GIDIndex: gids[len(gids)-1].Index, MTU: n.Ports[0].MTU}}
}

// Peer is the far end of a connection.
type Peer struct {
	Device    verbs.Device
	QueuePair verbs.QueuePair
	Request   []byte      // the private data
	Hangup    func(error) // tells the near end that the connection is over
}

// Machine is a verbs.Provider whose connections loop back to the test. Set its
// fields while nothing is connecting.
type Machine struct {
	Adapters []Adapter
	NoCM     bool
	// Route picks an adapter, by default the first.
	Route func(verbs.Route) (adapter int, err error)
	// Accept answers a connection request. stop is called before the peer's queue
	// pair is closed.
	Accept func(context.Context, Peer) (private []byte, stop func(), err error)
	// Wrap, if set, stands in for the near end of each accepted connection.
	Wrap func(near verbs.QueuePair, request []byte) verbs.QueuePair

	mu        sync.Mutex
	listeners map[string][]func(verbs.Event)
	removals  int
}

// Notify delivers an event of the named device. After a removal, a device of the
// same name is another one.
func (m *Machine) Notify(name string, event verbs.Event) {
	m.mu.Lock()
	listeners := m.listeners[name]
	if event.Kind == verbs.Removed {
		m.removals++
		delete(m.listeners, name)
	}
	m.mu.Unlock()
	for _, notify := range listeners {
		notify(event)
	}
}

// Names implements verbs.Provider.
func (m *Machine) Names() (names []string, err error) {
	for _, a := range m.Adapters {
		names = append(names, a.Name)
	}
	return names, nil
}

// CheckCM implements verbs.Provider.
func (m *Machine) CheckCM() error {
	if m.NoCM {
		return verbs.ErrNoCM
	}
	return nil
}

// Open implements verbs.Provider.
func (m *Machine) Open(name string) (verbs.Device, error) {
	if i := slices.IndexFunc(m.Adapters, func(a Adapter) bool { return a.Name == name }); i >= 0 {
		return m.Adapters[i].Open()
	}
	return nil, unix.ENODEV
}

// Resolve implements verbs.Provider.
func (m *Machine) Resolve(_ context.Context, r verbs.Route) (_ verbs.Endpoint, err error) {
	index := 0
	if err = m.CheckCM(); err == nil && m.Route != nil {
		index, err = m.Route(r)
	}
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return &endpoint{machine: m, adapter: m.Adapters[index], index: m.removals}, nil
}

type endpoint struct {
	machine   *Machine
	adapter   Adapter
	index     int
	near, far verbs.QueuePair
	stop      func()
}

func (e *endpoint) Device() verbs.DeviceID {
	return verbs.DeviceID{Name: e.adapter.Name, Index: e.index}
}

func (e *endpoint) Port() int { return e.adapter.Path.Port }

func (e *endpoint) OpenDevice(notify func(verbs.Event)) (verbs.Device, error) {
	m := e.machine
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.listeners == nil {
		m.listeners = map[string][]func(verbs.Event){}
	}
	m.listeners[e.adapter.Name] = append(m.listeners[e.adapter.Name], notify)
	return e.adapter.Open()
}

func (e *endpoint) Connect(ctx context.Context, d verbs.Device, size verbs.QueueSize, request []byte, lost func(error)) (c verbs.Connection, err error) {
	if e.near, e.far, err = d.Loopback(context.WithValue(ctx, remote{}, true), e.adapter.Path, size); err != nil {
		return c, err
	}
	c.QueuePair, c.Path = e.near, e.adapter.Path
	if e.machine.Wrap != nil {
		c.QueuePair = e.machine.Wrap(e.near, request)
	}
	c.Private, e.stop, err = e.machine.Accept(ctx, Peer{d, e.far, request, lost})
	return c, err
}

func (e *endpoint) Close() error {
	if e.stop != nil {
		e.stop()
		e.stop = nil
	}
	if e.near == nil {
		return nil
	}
	if e.far != nil {
		_, _ = e.far.Close(), e.far.FreeKeys()
		e.far = nil
	}
	return e.near.Close()
}
