// Package fakeverbs is RDMA in memory, for tests of the modes and failures that
// no device at hand shows. It checks keys, rights, bounds and queue depths as
// hardware does, and a pin goes stale when its page is replaced.
package fakeverbs

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// NIC is a device. Set its fields before it is opened.
type NIC struct {
	// LazyPins makes registration cheap: it fills no holes, and notices no replaced page.
	LazyPins bool

	Info  verbs.Info
	Ports []verbs.Port
	Flaws Flaws
	// RevokedFlag marks a message that revoked a key.
	RevokedFlag uint32
	// MaxInline is the most that a queue pair may ask for, and NoRegions the error past Info.MaxRegions.
	MaxInline int
	NoRegions unix.Errno
	// VendorError comes with each failed work request.
	VendorError uint32
	// OnRegister runs before each registration, which fails if it does. It may block.
	OnRegister func(mem []byte, access verbs.Access) error
	// OnBind runs for each bind of a window, under the NIC's lock.
	OnBind func()
	// OnStop runs before the near end of a connection is closed, which fails if it does.
	OnStop func() error
	// OnFreeKeys runs before a queue pair's keys are freed. It may block.
	OnFreeKeys func()

	mu       sync.Mutex
	nextKey  uint32
	keys     map[uint32]*grant // by all but the low byte
	objects  int
	counts   Counts
	misuses  []string
	holding  bool
	withheld []func()
}

// Flaws are ways in which a device that claims a feature gets it wrong.
type Flaws struct {
	PinnedGarbles    bool
	ODPGarbles       bool
	ODPIgnoresOffset bool // a packet that starts inside a page goes to the page's start
	ODPPins          bool // and so misses discards
	WindowsStayOpen  bool
	WindowsAnyRights bool
	WindowsUnbounded bool
	WindowsMissing   bool // none can be allocated
	NoLoopback       bool
	NoInline         bool

	HugeODPGarbles bool

	ListsSwapEntries   bool // the last two of a full list
	ListsIgnoreOffsets bool // an entry starts where its page does
	ListsStayOpen      bool
	ListsAnyRights     bool
	ListsAnyTag        bool
	ListsUnbounded     bool // the last entry has no end
	ListsGarbleODP     bool
	ListsHaveOneRegion bool // that of the first entry
}

// Counts is what a NIC has been asked to do.
type Counts struct {
	Posts, Sends, Signaled, Inline, Binds, Revocations, Prefetches int
	StaleAccesses, Lists, Loopbacks                                int
	Regions, MostRegions                                           int // registered now, and at any one time
}

// NewNIC returns a flawless device with every feature.
func NewNIC(name string) *NIC {
	return &NIC{
		Info: verbs.Info{
			Name: name, NUMANode: -1, MaxWork: 1 << 14, MaxSGEs: 30, MaxCompletions: 1 << 16,
			MaxRegions: 1 << 24, Windows: true, ODP: true, ImplicitODP: true,
		},
		Ports:       []verbs.Port{{Number: 1, State: verbs.PortActive, LinkLayer: "Ethernet", MTU: 4096, MaxMTU: 4096, GIDs: []verbs.GID{{}}}},
		RevokedFlag: verbs.FlagInvalidated, MaxInline: 512, NoRegions: unix.ENOMEM,
		keys: map[uint32]*grant{},
	}
}

// Counts returns the counts so far.
func (n *NIC) Counts() Counts {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.counts
}

// Objects counts open devices, regions, keys and queue pairs.
func (n *NIC) Objects() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.objects
}

// Misuses lists what a real device would have refused or crashed on.
func (n *NIC) Misuses() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.misuses)
}

func (n *NIC) misuse(format string, args ...any) error {
	n.misuses = append(n.misuses, fmt.Sprintf(format, args...))
	return unix.EINVAL
}

// HoldSendCompletions delays them, as lost acknowledgements do, until the result
// is called.
func (n *NIC) HoldSendCompletions() (release func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.holding = true
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		for _, complete := range n.withheld {
			complete()
		}
		n.holding, n.withheld = false, nil
	}
}

// Open opens the device.
func (n *NIC) Open() (verbs.Device, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.objects++
	return &device{nic: n}, nil
}

type device struct {
	nic     *NIC
	objects int
}

func (d *device) count(delta int) {
	d.objects += delta
	d.nic.objects += delta
}

func (d *device) Info() verbs.Info { return d.nic.Info }

func (d *device) Ports() ([]verbs.Port, error) { return d.nic.Ports, nil }

func (d *device) newGrant(g *grant) *grant {
	d.nic.nextKey += 0x100
	g.key, g.device = d.nic.nextKey, d
	d.nic.keys[g.key>>8] = g
	d.count(1)
	return g
}

func (d *device) Register(mem []byte, access verbs.Access) (verbs.Region, error) {
	n := d.nic
	if n.OnRegister != nil {
		if err := n.OnRegister(mem, access); err != nil {
			return verbs.Region{}, err
		}
	}
	g := &grant{addr: verbs.Address(mem), length: uint64(len(mem)), access: access, valid: true}
	onDemand := access&verbs.OnDemand != 0
	if onDemand && !n.Info.ODP || mem == nil && (!onDemand || !n.Info.ImplicitODP) {
		return verbs.Region{}, unix.EOPNOTSUPP
	}
	if mem == nil {
		g.length = ^uint64(0)
	} else if !onDemand || n.Flaws.ODPPins {
		if err := d.pin(g, mem); err != nil {
			return verbs.Region{}, err
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.counts.Regions == n.Info.MaxRegions {
		g.unpin()
		return verbs.Region{}, n.NoRegions
	}
	n.counts.Regions++
	n.counts.MostRegions = max(n.counts.MostRegions, n.counts.Regions)
	d.newGrant(g)
	return verbs.Region{Handle: uintptr(g.key >> 8), LocalKey: g.key, RemoteKey: g.key}, nil
}

func (d *device) Deregister(r verbs.Region) error {
	n := d.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	g := n.keys[uint32(r.Handle)]
	if g == nil || g.bound > 0 {
		return n.misuse("deregistered a region that is unknown or has windows bound")
	}
	g.unpin()
	n.counts.Regions--
	delete(n.keys, uint32(r.Handle))
	d.count(-1)
	return nil
}

func (d *device) Prefetch(verbs.Region, []byte) error {
	d.nic.mu.Lock()
	defer d.nic.mu.Unlock()
	d.nic.counts.Prefetches++
	return nil
}

func (d *device) Loopback(ctx context.Context, p verbs.Path, size verbs.QueueSize) (a, b verbs.QueuePair, err error) {
	n := d.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	connection := ctx.Value(remote{}) != nil
	if !connection {
		n.counts.Loopbacks++
	}
	if n.Flaws.NoLoopback && !connection {
		return nil, nil, unix.EOPNOTSUPP
	}
	if !slices.ContainsFunc(n.Ports[0].GIDs, func(gid verbs.GID) bool { return gid.Index == p.GIDIndex }) {
		return nil, nil, unix.ENODATA
	}
	size.ListKeys = size.ListKeys && n.Info.MaxListWork > 0
	if size.Sends > n.Info.MaxWork || size.ListKeys && size.Sends > n.Info.MaxListWork || size.SGEs > n.Info.MaxSGEs || size.Sends+size.Receives > n.Info.MaxCompletions {
		return nil, nil, n.misuse("queue pair of %+v is too large", size)
	}
	if n.Flaws.NoInline || size.Inline > n.MaxInline {
		size.Inline = 0
	}
	near, far := &queuePair{device: d, size: size, mtu: p.MTU, connection: connection}, &queuePair{device: d, size: size, mtu: p.MTU, target: true}
	near.peer, far.peer = far, near
	for _, q := range []*queuePair{near, far} {
		if q.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
			return nil, nil, err
		}
		d.count(1)
	}
	return near, far, nil
}

func (d *device) Close() error {
	d.nic.mu.Lock()
	defer d.nic.mu.Unlock()
	if d.objects > 0 {
		return d.nic.misuse("closed a device that has %d objects", d.objects)
	}
	d.nic.objects--
	return nil
}
