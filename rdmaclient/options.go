package rdmaclient

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
)

// Mode is a way for the NIC to reach guest memory.
type Mode string

// The modes. docs/memory.md compares them.
const (
	Direct      Mode = "direct"       // pin everything that is resident, and the rest on first use
	ODP         Mode = "odp"          // on-demand paging over one range that holds the VM
	ImplicitODP Mode = "implicit-odp" // on-demand paging over the process, through windows only
	Locked      Mode = "locked"       // pin everything before serving
	Cache       Mode = "cache"        // pin what is in use, within a budget
	Bounce      Mode = "bounce"       // copy through a small pool
)

// Modes lists every mode.
func Modes() []Mode { return []Mode{Direct, ODP, ImplicitODP, Locked, Cache, Bounce} }

// DefaultModes is the order of preference where none is given.
func DefaultModes() []Mode { return []Mode{Direct, ODP, Cache, Bounce} }

func (m Mode) pins() bool { return m == Direct || m == Locked || m == Cache }

// Protection is what keys a target gets.
type Protection string

// The protections.
const (
	ProtectAuto   Protection = "auto"   // windows where they pass the self-test
	ProtectWindow Protection = "window" // a key to one command's buffers, while it runs
	ProtectRegion Protection = "region" // lasting keys to whole registrations
)

// CopyPolicy is when data is copied although the NIC could reach it.
type CopyPolicy string

// The policies.
const (
	CopyAuto   CopyPolicy = "auto"   // where that is faster than waiting or splitting
	CopyAvoid  CopyPolicy = "avoid"  // never
	CopyAlways CopyPolicy = "always" // so that the guest cannot change data on its way
)

// Placement is where pages that on-demand paging faults in are allocated.
type Placement string

// The placements. All but the first change the memory file's NUMA policy, for
// the VM as well.
const (
	PlaceInherit    Placement = "inherit"
	PlaceDevice     Placement = "device"     // prefer the device's node
	PlaceInterleave Placement = "interleave" // over all nodes
)

// Options configure a Client. The zero value of each is its default.
type Options struct {
	Logger *zap.Logger

	// Modes is the order of preference. A mode that moves only whole pages
	// correctly is used for those if it is named here, and otherwise not at all.
	Modes   []Mode
	Protect Protection
	Copy    CopyPolicy
	// PinBudget caps pinned guest memory, over all devices. The default is what
	// the locked-memory limit leaves.
	PinBudget uint64
	// NeverDiscarded declares that nothing punches holes in guest memory, and
	// turns the check for replaced pages off. If it is false in fact, data is lost.
	NeverDiscarded bool
	// NoListKeys does without mlx5's keys to scattered pages.
	NoListKeys bool

	ODPPrefetch  bool   // map resident memory ahead of use
	ODPMaxSize   uint64 // of the registered range
	ODPPlacement Placement

	// These narrow the choice of the local address. Without them the route decides.
	Source       netip.Addr
	Device       string
	Port         int
	GID          netip.Addr
	GIDIndex     *int
	SubnetPrefix netip.Prefix // of the GID

	TrafficClass   uint8
	ACKTimeout     time.Duration // rounded up to 4.096 µs times a power of two
	ResolveTimeout time.Duration // of each try at the address and the route; there are three
}

// DefaultResolveTimeout is the default of Options.ResolveTimeout.
const DefaultResolveTimeout = 500 * time.Millisecond

// Validate reports options that no device could satisfy.
func (o Options) Validate() error {
	for i, m := range o.Modes {
		if !slices.Contains(Modes(), m) {
			return fmt.Errorf("%q is not a registration mode: choose from %v", m, Modes())
		}
		if slices.Contains(o.Modes[:i], m) {
			return fmt.Errorf("registration mode %s is named twice: name it once", m)
		}
	}
	switch {
	case !slices.Contains([]Protection{"", ProtectAuto, ProtectWindow, ProtectRegion}, o.Protect):
		return fmt.Errorf("%q is not a protection: use auto, window or region", o.Protect)
	case !slices.Contains([]CopyPolicy{"", CopyAuto, CopyAvoid, CopyAlways}, o.Copy):
		return fmt.Errorf("%q is not a copy policy: use auto, avoid or always", o.Copy)
	case !slices.Contains([]Placement{"", PlaceInherit, PlaceDevice, PlaceInterleave}, o.ODPPlacement):
		return fmt.Errorf("%q is not a NUMA policy: use inherit, device or interleave", o.ODPPlacement)
	case o.Protect == ProtectRegion && slices.Equal(o.Modes, []Mode{ImplicitODP}):
		return errors.New("implicit-odp is only ever used through windows: drop --protect region, or add another mode")
	case o.Port < 0 || o.Port > 255:
		return fmt.Errorf("there is no RDMA port %d: ports count from 1", o.Port)
	case o.GIDIndex != nil && *o.GIDIndex < 0:
		return fmt.Errorf("there is no GID index %d: they count from 0", *o.GIDIndex)
	case o.ACKTimeout < 0 || o.ACKTimeout > ackUnit<<31:
		return fmt.Errorf("an ACK timeout of %v is out of range: stay below 2h", o.ACKTimeout)
	case o.ResolveTimeout < 0 || o.ResolveTimeout > time.Hour:
		return fmt.Errorf("a resolve timeout of %v is out of range: stay below 1h", o.ResolveTimeout)
	}
	return nil
}

// withDefaults leaves Modes alone, since it matters whether they were named.
func (o Options) withDefaults() Options {
	o.Logger = cmp.Or(o.Logger, zap.NewNop())
	o.Protect = cmp.Or(o.Protect, ProtectAuto)
	o.Copy = cmp.Or(o.Copy, CopyAuto)
	o.ResolveTimeout = cmp.Or(o.ResolveTimeout, DefaultResolveTimeout)
	return o
}

// order is the modes to try.
func (o Options) order() []Mode {
	switch {
	case o.Copy == CopyAlways:
		return []Mode{Bounce}
	case len(o.Modes) == 0:
		return DefaultModes()
	}
	return slices.Clone(o.Modes)
}

const ackUnit = 4096 * time.Nanosecond

// ackExponent is ACKTimeout as the hardware takes it; 0 keeps the default.
func (o Options) ackExponent() (n uint8) {
	for o.ACKTimeout > 0 && (n == 0 || ackUnit<<n < o.ACKTimeout) {
		n++
	}
	return n
}
