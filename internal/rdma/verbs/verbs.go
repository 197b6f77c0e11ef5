// Package verbs is a thin batching layer over libibverbs and librdmacm, and the
// only cgo in the program. [System] is the real thing; package fakeverbs
// implements the same interfaces in memory.
//
// Memory that is registered or named in a work request must lie outside the Go
// heap. C code reads it only for inline sends, which therefore never name guest
// memory: a SIGBUS in C would end the process.
package verbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"
)

// Provider is a machine's RDMA stack.
type Provider interface {
	// Names lists the devices.
	Names() ([]string, error)
	// CheckCM tells whether the connection manager can be used.
	CheckCM() error
	// Open opens a device for inspection and loopback tests.
	Open(name string) (Device, error)
	// Resolve finds the device and the path to a remote address.
	Resolve(ctx context.Context, r Route) (Endpoint, error)
}

// Route is where to connect, and how.
type Route struct {
	Source       netip.Addr // the zero value follows the routing table
	Destination  netip.AddrPort
	Timeout      time.Duration // for the address, and again for the route
	TrafficClass uint8         // 0 keeps the system's
	ACKTimeout   uint8         // 4.096 µs times 2 to this power; 0 keeps the system's
}

// DeviceID differs between a device and a later one of the same name.
type DeviceID struct {
	Name  string
	Index int
}

// Endpoint is the local end of one connection.
type Endpoint interface {
	Device() DeviceID
	Port() int
	// OpenDevice opens the endpoint's device. The result outlives the endpoint,
	// and serves any other with the same DeviceID. Another goroutine calls notify.
	OpenDevice(notify func(Event)) (Device, error)
	// Connect creates a queue pair on d and connects it. If the connection ends
	// later, another goroutine calls lost.
	Connect(ctx context.Context, d Device, size QueueSize, private []byte, lost func(error)) (Connection, error)
	// Close releases the endpoint and closes its queue pair. After ErrNotStopped,
	// call it again.
	Close() error
}

// Connection is the result of a connect.
type Connection struct {
	QueuePair QueuePair
	Path      Path
	Private   []byte // from the peer's accept
}

// Path is the local side of a path.
type Path struct {
	Port     int
	GIDIndex int
	MTU      int
	// PKeyIndex names the InfiniBand partition. Limited members of the default
	// one cannot reach each other, so a port may not reach itself there.
	PKeyIndex int
}

// Device is an open device with a protection domain of its own. It is safe for
// concurrent use.
type Device interface {
	Info() Info
	Ports() ([]Port, error)
	// Register registers mem. With OnDemand, nil means the whole address space.
	Register(mem []byte, access Access) (Region, error)
	Deregister(r Region) error
	// Prefetch asks the device to map part of an on-demand region for writing.
	Prefetch(r Region, mem []byte) error
	// Loopback returns two queue pairs that are connected to each other.
	Loopback(ctx context.Context, p Path, size QueueSize) (a, b QueuePair, err error)
	// Close comes after all regions and queue pairs are gone.
	Close() error
}

// Info is what a device claims about itself.
type Info struct {
	Name, Firmware string
	IWARP          bool
	NUMANode       int     // -1 if unknown
	CPUs           []int   // those of NUMANode
	PCIeLink       string  // empty if the device is not on PCIe
	PCIeGbps       float64 // after line coding

	MaxWork, MaxSGEs, MaxCompletions int
	MaxRegions, MaxWindows           int // for all users of the device together
	MaxListWork                      int // MaxWork with list keys; 0 if it has none
	Windows, ODP, ImplicitODP        bool
}

// Port is one port of a device.
type Port struct {
	Number      int
	State       string
	LinkLayer   string
	MTU, MaxMTU int
	RateGbps    float64
	GIDs        []GID
}

// PortActive is the State of a port that carries traffic.
const PortActive = "active"

// GID is an entry of a port's address table.
type GID struct {
	Index     int
	Value     netip.Addr // all 16 bytes, so IPv4 addresses are mapped
	RoCEv2    bool
	Interface string
	// Addresses are the IP addresses by which the connection manager picks
	// this entry, each with the length of its subnet.
	Addresses []netip.Prefix
}

// EventKind is what happened to a device.
type EventKind uint8

// The events.
const (
	PortDown EventKind = iota
	PortUp
	Fatal   // the device must be opened again
	Removed // likewise, once it is back
)

// Event is news from a device.
type Event struct {
	Kind EventKind
	Port int
}

// QueueSize is the room in a queue pair.
type QueueSize struct {
	Sends, Receives int
	SGEs            int  // in one send, at most MaxSGEs
	Inline          int  // bytes; a wish, see QueuePair.Inline
	ListKeys        bool // a wish too, see QueuePair.NewListKey
}

// QueuePair is a reliable connection with one completion queue for both
// directions. It has one user at a time.
type QueuePair interface {
	// Inline is the most bytes that a work request with the Inline flag may carry.
	Inline() int
	// NewWindow allocates a type 2 window, which lives until FreeKeys.
	NewWindow() (Window, error)
	// NewListKey allocates a list key, which lives until it is freed.
	NewListKey() (ListKey, error)
	// Post hands over the receives and then the sends, in one call.
	Post(receives []Receive, sends []SendWR) error
	Poll(done []Completion) (int, error)
	// Arm makes the next completion an edge on FD. Poll once more afterwards.
	Arm() error
	FD() int
	// Close stops the queue pair. Afterwards the device touches no memory for it.
	// After ErrNotStopped, call it again.
	Close() error
	// FreeListKey ends a key at once, after Close.
	FreeListKey(ListKey) error
	// FreeKeys frees the windows and list keys, after Close and before the regions
	// that they may be bound to. Each takes hardware a firmware command.
	FreeKeys() error
}

// ErrNotStopped means that the device may still be using a queue pair's memory.
var ErrNotStopped = errors.New("the device did not stop the queue pair")

// ErrNoCM means that the connection manager's device file cannot be opened.
var ErrNoCM = errors.New("RDMA CM is unavailable")

// RejectError is a connection request that the peer refused.
type RejectError struct {
	Reason  int // the InfiniBand CM's code, or a negative errno on iWARP
	Private []byte
}

// Values of RejectError.Reason.
const (
	RejectNoListener = 8
	RejectStale      = 10
	RejectByConsumer = 28
)

func (e *RejectError) Error() string { return fmt.Sprintf("connection rejected (reason %d)", e.Reason) }
