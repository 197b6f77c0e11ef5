package vhostuser

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// The values of [Stats.State].
const (
	StateWaiting  = "waiting"  // for a front end
	StateAttached = "attached" // with its rings stopped: the VM is paused, or has no driver yet
	StateRunning  = "running"
	StateStopping = "stopping" // waiting for open requests or fences
	StateHeld     = "held"     // the attached VM may have migrated away: see Stats.Problem
	StateRefused  = "refused"  // the attached VM is not served: see Stats.Problem
)

const opCount = int(block.OpWriteZeroes) + 1

// Stats is a snapshot of a server. Counts are totals over all front ends.
type Stats struct {
	State string
	// Problem says why a VM gets no service on some or all of its rings, and what to
	// do about it. That VM is attached, or has lost its connection and still lives.
	// It is empty when all is well.
	Problem string
	// ProblemSince is when the VM's trouble began, however often it has tried again.
	ProblemSince time.Time

	Attached  bool
	Migrating bool // dirty pages are being logged
	PeerPID   int  // of the front end; 0 if unknown

	Rings       int // that are running
	BrokenRings int // of those: halted until the guest resets the device
	Workers     int
	Regions     int
	MemoryBytes uint64
	InFlight    uint64

	Connections uint64           // front ends that sent a message
	Invalid     uint64           // requests refused for the guest's mistake; they are not in Ops
	Replayed    uint64           // requests taken over from an earlier process
	Ops         [opCount]OpStats // by [block.Op]
}

// OpStats counts the finished requests of one operation.
type OpStats struct {
	Requests uint64 // failed ones included
	Bytes    uint64 // of those that succeeded
	Errors   uint64
}

// counters are written by one worker at a time, once a batch.
type counters struct {
	inFlight, invalid, replayed atomic.Uint64
	broken                      atomic.Int64
	ops                         [opCount]struct{ requests, bytes, errors atomic.Uint64 }
}

// add moves a worker's private tally into the counters.
func (c *counters) add(tally *[opCount]OpStats) {
	for op := range tally {
		if t := &tally[op]; t.Requests != 0 {
			c.ops[op].requests.Add(t.Requests)
			c.ops[op].bytes.Add(t.Bytes)
			if t.Errors != 0 {
				c.ops[op].errors.Add(t.Errors)
			}
			*t = OpStats{}
		}
	}
}

// Stats may be called from any goroutine, and does not disturb the workers.
func (s *Server) Stats() Stats {
	stats := s.snapshot()
	s.reportAbsence(&stats)
	return stats
}

func (s *Server) snapshot() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.view
	stats.Connections = s.connections.Load()
	for _, c := range s.counters {
		stats.InFlight += c.inFlight.Load()
		stats.Invalid += c.invalid.Load()
		stats.Replayed += c.replayed.Load()
		stats.BrokenRings += int(c.broken.Load())
		for op := range c.ops {
			stats.Ops[op].Requests += c.ops[op].requests.Load()
			stats.Ops[op].Bytes += c.ops[op].bytes.Load()
			stats.Ops[op].Errors += c.ops[op].errors.Load()
		}
	}
	return stats
}

// show brings the server's view of the session up to date.
func (s *session) show(stopping bool) {
	view := Stats{
		State:     StateAttached,
		Problem:   cmp.Or(s.startFailure(), s.problem),
		Attached:  true,
		Migrating: s.activeLog() != nil,
		PeerPID:   int(s.peer.Pid),
		Rings:     s.running,
		Workers:   len(s.sets),
		Regions:   len(s.mem.Regions()),
	}
	for _, r := range s.mem.Regions() {
		view.MemoryBytes += r.Size
	}
	switch {
	case stopping:
		view.State = StateStopping
	case s.refused:
		view.State = StateRefused
	case s.hold.active() && s.anyHeld():
		view.State, view.Problem = StateHeld, problemHeld
	case s.running > 0:
		view.State = StateRunning
	}
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	if view.Problem != "" {
		view.ProblemSince = cmp.Or(s.server.view.ProblemSince, time.Now())
		if a := s.server.absent.Load(); a != nil && a.cause != "" {
			view.ProblemSince = a.since
		}
	}
	s.server.view = view
}
