package nvme

import (
	"cmp"
	"math"
	"slices"
	"sync/atomic"
	"time"
)

// The values of [Status.State]. A path is connecting, live or failed.
const (
	StateConnecting = "connecting" // no path has been up yet
	StateLive       = "live"
	StateDegraded   = "degraded" // I/O flows, but a path is down
	StateWaiting    = "waiting"  // requests wait for a path, or for space
	StateFailed     = "failed"   // requests fail for want of one
)

// The values of [WriterStatus.Protection].
const (
	ProtectionReservation = "reservation" // the target refuses others' writes
	ProtectionLock        = "lock"        // only sidecars on this host are kept off
	ProtectionNone        = "none"
)

// The values of [WriterStatus.State].
const (
	WriterIdle    = "idle" // no VM needs the volume
	WriterWaiting = "waiting"
	WriterHeld    = "held"
	WriterLost    = "lost" // somebody else may have written since the VM did
)

// The values of [Status.Durability].
const (
	DurabilityNoCache   = "no-cache" // the target reports no volatile cache
	DurabilityFUA       = "fua"
	DurabilityFlush     = "flush" // before each write is acknowledged
	DurabilityWriteback = "writeback"
)

// The values of [Status.LateWrites].
const (
	LateWritesDrain = "drain" // the target tells when they have ended
	LateWritesTimer = "timer"
)

func lateWrites(drain bool) string {
	if drain {
		return LateWritesDrain
	}
	return LateWritesTimer
}

// WriterStatus is the host's right to write.
type WriterStatus struct {
	Protection string `json:"protection"`
	State      string `json:"state"`
	Key        string `json:"key"`   // our reservation key, if we have one
	Other      string `json:"other"` // who has the volume, or wants it, in words
	// Problem is set while a running VM's I/O is held for want of the volume.
	Problem string `json:"problem"`
}

// Status is a host's state at one moment.
type Status struct {
	Subsystem   string       `json:"subsystem"`
	HostNQN     string       `json:"host_nqn"`
	NamespaceID uint32       `json:"namespace_id"`
	Volume      VolumeID     `json:"volume"`
	HostID      string       `json:"host_id"`
	State       string       `json:"state"`
	Writer      WriterStatus `json:"writer"`
	// Durability is how a write gets past the target's cache, and LateWrites what ends
	// a fence. Both are empty while no path is connected.
	Durability string `json:"durability"`
	LateWrites string `json:"late_writes"`
	// Full is set while writes wait for space on the target. See [Options.WaitForSpace].
	Full   bool          `json:"full"`
	Oldest WaitStatus    `json:"oldest"`
	Paths  []PathStatus  `json:"paths"`
	Fences []FenceStatus `json:"fences"`
	Counters
}

// Counters are totals since Open.
type Counters struct {
	// The bytes of successful commands. Those that NVMe/TCP hands to the kernel
	// from where they lie count as zero-copy.
	BytesZeroCopy  uint64            `json:"bytes_zero_copy"`
	BytesCopied    uint64            `json:"bytes_copied"`
	CopiedByReason map[string]uint64 `json:"copied_by_reason"`

	Commands        uint64  `json:"commands"`
	Stalls          uint64  `json:"stalls"`        // requests that waited for credit
	StallSeconds    float64 `json:"stall_seconds"` // for which any did, summed over workers
	Retries         uint64  `json:"retries"`
	Timeouts        uint64  `json:"timeouts"`
	Reconnects      uint64  `json:"reconnects"`
	FencesRaised    uint64  `json:"fences_raised"`
	FenceWaits      uint64  `json:"fence_waits"`      // requests held by a fence
	UnflushedLosses uint64  `json:"unflushed_losses"` // controllers lost with writes in their cache
}

// PathStatus is one path's state.
type PathStatus struct {
	Transport    string `json:"transport"`
	Address      string `json:"address"`
	State        string `json:"state"`
	ANA          string `json:"ana,omitempty"`
	Error        string `json:"error,omitempty"`
	Active       bool   `json:"active"` // it is among the best, and carries I/O
	Reconnects   uint64 `json:"reconnects"`
	ControllerID uint16 `json:"controller_id"`
}

// FenceStatus is a range of bytes to which writes are held.
type FenceStatus struct {
	Offset           uint64  `json:"offset"`
	Length           uint64  `json:"length"`
	RemainingSeconds float64 `json:"remaining_seconds"`
	// Unconfirmed is set while it cannot expire, because the target's disk has not
	// answered since, or the write has yet to be drained.
	Unconfirmed bool `json:"unconfirmed"`
}

// tally is one worker's counters, on cache lines of their own.
type tally struct {
	commands, zeroCopy  atomic.Uint64
	stalls, stallTime   atomic.Uint64
	retries, fenceWaits atomic.Uint64
	copied              [copyReasons]atomic.Uint64
	survey              atomic.Pointer[survey]
	_                   [64]byte
}

// Status may be called from any goroutine.
func (h *Host) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	now, v := h.sys.Now(), h.snapshot.Load()
	s := Status{
		Subsystem: h.Subsystem, HostNQN: h.HostNQN, NamespaceID: h.NamespaceID,
		State: StateLive, Fences: []FenceStatus{}, Counters: h.counters(),
		Volume: h.Volume, HostID: h.initiator.hostID.String(), Writer: h.writerStatus(), Full: h.full(), Oldest: h.waitStatus(),
	}
	for _, p := range h.paths {
		if !p.removed {
			s.Paths = append(s.Paths, p.status(v))
		}
		if c := p.controller; c != nil && (s.Durability == "" || len(v.usable) > 0 && c == v.usable[0]) {
			s.Durability, s.LateWrites = c.durability(), lateWrites(v.reserved && c.drains && h.hostIDMode == ownID || c.watch != nil && c.id != h.doubled)
		}
	}
	for _, f := range h.fences.standing(now) {
		if f.length == math.MaxInt64 {
			f.length = h.info.Size
		}
		s.Fences = append(s.Fences, FenceStatus{f.offset, f.length, max(f.until-now, 0).Seconds(), f.end() == never})
	}
	if h.ns != nil {
		s.NamespaceID, s.Volume = h.volume.NamespaceID, cmp.Or(h.Volume, h.volume.ID)
	}
	switch {
	case h.ns == nil:
		s.State = StateConnecting
	case len(v.usable) == 0 && now >= v.failAt:
		s.State = StateFailed
	case len(v.usable) == 0 || h.full():
		s.State = StateWaiting
	case slices.ContainsFunc(s.Paths, func(p PathStatus) bool { return p.State != StateLive || p.Error != "" }):
		s.State = StateDegraded
	}
	return s
}

// writerStatus needs h.mu.
func (h *Host) writerStatus() WriterStatus {
	o := &h.own
	s := WriterStatus{Protection: ProtectionLock, State: WriterIdle}
	switch {
	case !h.exclusive():
		return WriterStatus{Protection: ProtectionNone, State: WriterIdle}
	case o.attached && o.claim.State == claimLost:
		s.State, s.Other = WriterLost, o.claim.Taker
	case o.held:
		s.State, s.Other = WriterHeld, o.other
	case o.running:
		s.State, s.Other = WriterWaiting, o.other
	}
	if h.reserving {
		s.Protection = ProtectionReservation
	}
	if h.reserving && h.key != 0 {
		s.Key = h.key.String()
	}
	if o.running && !o.held {
		s.Problem = o.problem
	}
	return s
}

func (p *path) status(v *snapshot) PathStatus {
	s := PathStatus{
		Transport: p.dialer.Transport(), Address: p.dialer.Address(),
		State: StateConnecting, Reconnects: max(p.connects, 1) - 1,
	}
	problem := p.problem
	if c := p.controller; c != nil && c.lost == nil {
		s.State, s.ANA, s.ControllerID = StateLive, c.ana.String(), c.number
		s.Active, problem = slices.Contains(v.usable[:v.best], c), c.absent
	} else if p.failed {
		s.State = StateFailed
	}
	if problem != nil {
		s.Error = problem.Error()
	}
	return s
}

func (h *Host) counters() Counters {
	c := h.totals
	c.CopiedByReason = map[string]uint64{}
	for i := range h.tallies {
		t := &h.tallies[i]
		c.Commands += t.commands.Load()
		c.BytesZeroCopy += t.zeroCopy.Load()
		c.Stalls += t.stalls.Load()
		c.StallSeconds += time.Duration(t.stallTime.Load()).Seconds()
		c.Retries += t.retries.Load()
		c.FenceWaits += t.fenceWaits.Load()
		for reason := NoCopy + 1; reason < copyReasons; reason++ {
			bytes := t.copied[reason].Load()
			c.BytesCopied += bytes
			c.CopiedByReason[reason.String()] += bytes
		}
	}
	return c
}
