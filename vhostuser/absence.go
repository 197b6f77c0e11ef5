package vhostuser

import (
	"cmp"
	"fmt"
	"time"

	"go.uber.org/zap"
)

// A disk with no VM is healthy, unless a VM has lost its connection through no wish
// of its own: the last process ended, or a start failed. Such a VM is expected back
// for as long as its process lives.

// reconnectTime is what a front end gets to come back, and then to start its rings.
// QEMU tries every second.
const reconnectTime = 3 * time.Second

// absence is a VM that is expected back. It does not change once it is shared.
type absence struct {
	peerRecord
	cause string   // of its last connection's end; empty if that was with the last process
	file  peerFile // that names it, if any does. An operator who removes that ends the absence.
	since time.Time
	left  time.Time
}

func (a *absence) stands() bool {
	if a.PID == 0 {
		return time.Since(a.left) < reconnectTime // only its retries show that it lives
	}
	return a.alive() && (a.file == "" || a.file.names(a.process))
}

// problem is empty while there is no cause for worry.
func (a *absence) problem(connected bool) string {
	switch {
	case time.Since(a.left) < reconnectTime, connected && a.cause != "":
		return a.cause
	case connected && a.Running:
		return problemSilent
	case connected:
		return "" // QEMU 7.2 speaks when the VM resumes
	}
	text := fmt.Sprintf("its process %d lost the connection and has not reconnected: restart the VM, with a reconnect option on this socket", a.PID)
	if a.file != "" {
		text += fmt.Sprintf(", or remove %s if the VM no longer has this disk", a.file)
	}
	if a.cause != "" {
		text += "; before that, " + a.cause
	}
	return text
}

// expectLastVM looks for a VM that the last process left attached.
func (s *Server) expectLastVM() {
	file, now := peerFile(s.options.PeerFile), time.Now()
	if r, ok := file.load(); ok {
		s.absent.Store(&absence{peerRecord: r, file: file, since: now, left: now})
	}
}

// reportAbsence adds an expected VM to stats that have no other problem.
func (s *Server) reportAbsence(stats *Stats) {
	switch a := s.absent.Load(); {
	case a == nil || stats.Problem != "":
	case !a.stands():
		s.absent.CompareAndSwap(a, nil)
	default:
		if stats.Problem = a.problem(stats.Attached && stats.PeerPID == a.PID); stats.Problem != "" {
			stats.ProblemSince = a.since
		}
	}
}

// presence is what a session has made known of its VM.
type presence struct {
	known  bool // the front end has named a ring, so it is more than a probe
	record peerRecord
	// retried fires when a VM whose last start failed has had time to fail again.
	retried <-chan time.Time
}

// notePresence keeps the peer file and the server's expectation up to date.
func (s *session) notePresence() {
	p, running := &s.presence, s.running > 0 || s.anyHeld()
	switch {
	case !s.namedRing, p.known && p.record.Running == running:
		return
	case !p.known:
		p.known, p.record.process = true, identify(int(s.peer.Pid))
		p.retried = time.After(reconnectTime)
	}
	p.record.Running = running
	if a := s.server.absent.Load(); a != nil && (running || a.cause == "" || a.process != p.record.process) {
		s.server.absent.Store(nil)
	}
	if err := peerFile(s.server.options.PeerFile).store(p.record); err != nil {
		s.log.Warn("the next process will not notice if this VM fails to reconnect: give the socket's folder room, and this user access", zap.Error(err))
	}
}

// noteDeparture is for a connection that ends while this process goes on, or that
// the front end has closed. dropped is the reason if we ended it.
func (s *session) noteDeparture(dropped error) {
	if s.notePresence(); !s.presence.known {
		return
	}
	file, now := peerFile(s.server.options.PeerFile), time.Now()
	a := &absence{peerRecord: s.presence.record, since: now, left: now}
	switch {
	case dropped != nil:
		a.cause = cmp.Or(s.startFailure(), "it was disconnected: "+dropped.Error())
	case now.Sub(s.lastRefusal) < reconnectTime: // QEMU hangs up when a start fails
		a.cause = s.startFailure()
	}
	if a.cause == "" {
		s.server.absent.Store(nil)
		file.remove()
		return
	}
	if file.names(a.process) {
		a.file = file
	}
	if since := s.server.Stats().ProblemSince; !since.IsZero() {
		a.since = since
	}
	s.server.absent.Store(a)
}
