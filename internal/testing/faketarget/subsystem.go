// Package faketarget is an NVMe over Fabrics target for tests. It shows the
// faults that a real target cannot be made to show on cue.
//
// A [Subsystem] and its queues are a plain state machine, with no transport,
// goroutine, lock or clock, so a simulation that drives them replays exactly.
// A [Server] puts them behind NVMe/TCP on loopback.
//
// A [Profile] says what a target refuses. The package lays out its data by its
// own offsets, so that it checks the host's parsers instead of mirroring them.
package faketarget

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"
)

var le = binary.LittleEndian

// DiscoveryNQN names the discovery controller, which every port offers.
const DiscoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

// Bits of [Limits.ONCS].
const (
	SupportsDiscard     = 1 << 2
	SupportsWriteZeroes = 1 << 3
)

// Limits is what the controllers report and enforce. Upper-case names and their
// units are the specification's.
type Limits struct {
	MDTS     uint8  // a transfer is at most 4 KiB << MDTS; 0 for any size
	MSDBD    uint8  // descriptors in a command
	IOCCSZ   uint32 // a command and its in-capsule data, in 16 bytes
	MQES     uint16 // entries in an I/O queue, less one
	MAXCMD   uint16 // commands in an I/O queue; 0 for its entries
	AERL     uint8  // event requests, less one
	IOQueues uint16
	ONCS     uint16
	WZSL     uint8  // a zeroing is at most 4 KiB << WZSL; 0 for any size
	DMRL     uint8  // ranges in a discard; 0 for 256
	DMRSL    uint32 // blocks in a range; 0 for any number
	VWC      bool   // writes without FUA are lost with the power
	TBKAS    bool
	ANA      bool
	// DwordAligned is reported in SGLS. Enforcing it is up to the transport.
	DwordAligned bool
	CQT          uint16    // in milliseconds
	CRDT         [3]uint16 // in 100 milliseconds
	// KeepAliveStep is the multiple, in milliseconds, to which the keep-alive
	// timeout is rounded up.
	KeepAliveStep uint32
}

// Lingers is how long a controller may execute commands after it last heard from its
// host: the time that it needs to notice, and then to quiesce.
func (l Limits) Lingers(keepAlive time.Duration) time.Duration {
	notice := 2 * keepAlive
	if l.TBKAS {
		notice += keepAlive
	}
	return notice + time.Duration(l.CQT)*time.Millisecond
}

func (l Limits) maxCommands() uint16 { return cmp.Or(l.MAXCMD, l.MQES+1) }

// Personality is what a target calls itself, and the habits that it does not report.
type Personality struct {
	Model, Firmware string
	OUI             uint32
	IgnoresFUA      bool
	Drain           Drain
	// OnlyHostID, unless zero, is the one host ID that may connect.
	OnlyHostID [16]byte
	Habits
}

// Personalities of real targets.
var (
	Linux   = Personality{Model: "Linux", Firmware: "6.13.0", Drain: DrainCrashes, Habits: linuxHabits}
	SPDK    = Personality{Model: "SPDK bdev Controller", Firmware: "26.05", OUI: 0x5cd2e4, IgnoresFUA: true, Drain: DrainGivesUp, Habits: spdkHabits}
	OldSPDK = Personality{Model: "SPDK bdev Controller", Firmware: "24.01.1", OUI: 0x5cd2e4, IgnoresFUA: true, Drain: DrainNone, Habits: oldSPDKHabits}
	Ceph    = Personality{Model: "Ceph bdev Controller", Firmware: "24.01.1", OUI: 0x5cd2e4, IgnoresFUA: true, Drain: DrainNone, Habits: oldSPDKHabits}
)

// Strict is no real target, so a host can assume nothing about it.
var Strict = Personality{Model: "Strict", Firmware: "1", Habits: strictHabits}

// ANAState is a port's asymmetric access state.
type ANAState uint8

// The states, as the ANA log encodes them.
const (
	Optimized    ANAState = 1
	NonOptimized ANAState = 2
	Inaccessible ANAState = 3
	Lost         ANAState = 4
	Changing     ANAState = 15
)

// Port is one way into a subsystem. Its fields appear in the discovery log.
type Port struct {
	Transport string // "rdma" or "tcp"
	Address   string
	Service   string
	NeedsTLS  bool
	Referral  bool // it leads only to a discovery controller

	subsystem *Subsystem
	id        uint16
	state     ANAState
	unlisted  bool
}

// Subsystem is a set of namespaces behind ports. Its fields may be changed at
// any time; hosts read the limits when they connect.
type Subsystem struct {
	NQN string
	Limits
	Personality
	AllowedHosts []string // nil admits every host
	// OtherANAGroups come first in the ANA log. They have one namespace each, which is not served.
	OtherANAGroups int
	// ReusesIDs gives each controller the lowest ID that is free, as Linux does.
	ReusesIDs bool
	Discovery DiscoveryService

	namespaces  []*Namespace // by ID
	ports       []*Port
	controllers []*controller
	// ended are disconnected, and keep their IDs while their commands run.
	ended       []*controller
	lastID      uint16
	anaChanges  uint64
	powerLosses int

	discoveryChanges uint64
}

// New returns a subsystem of [NvmetProfile], except that it gives each controller a
// new ID, so that a test can tell them apart.
func New(nqn string) *Subsystem {
	s := NvmetProfile.New(nqn)
	s.ReusesIDs = false
	return s
}

// AddPort adds an optimized port.
func (s *Subsystem) AddPort(transport, address, service string) *Port {
	p := &Port{
		Transport: transport, Address: address, Service: service,
		subsystem: s, id: uint16(len(s.ports) + 1), state: Optimized,
	}
	s.ports = append(s.ports, p)
	p.SetListed(true)
	return p
}

// State is the port's ANA state, which holds for all namespaces.
func (p *Port) State() ANAState { return p.state }

// SetState changes the ANA state, and tells the port's hosts.
func (p *Port) SetState(state ANAState) {
	p.state = state
	p.subsystem.anaChanges++
	for _, c := range p.subsystem.controllers {
		if c.port == p {
			c.raise(anaNotice)
		}
	}
}

// Controllers counts the controllers whose admin queue is connected.
func (s *Subsystem) Controllers() int { return len(s.controllers) }

// PowerLoss forgets the volatile cache, every controller, and reservations that do
// not persist. Commands that the queues had received can no longer execute.
func (s *Subsystem) PowerLoss() {
	for _, ns := range s.namespaces {
		clear(ns.cache)
		ns.resv.powerLoss()
	}
	for _, c := range s.controllers {
		c.gone = true
	}
	s.controllers, s.ended = nil, nil
	s.powerLosses++
}

func (s *Subsystem) admits(host string) bool {
	return s.AllowedHosts == nil || slices.Contains(s.AllowedHosts, host)
}
