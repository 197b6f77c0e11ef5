package nvme

import (
	"maps"
	"strings"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// fault does one thing to the target, or to one VM, its sidecar or its machine.
func (s *scenario) fault() {
	at := s.anySocket(func(at *socket) bool { return at.vm != nil })
	if at == nil {
		return
	}
	at.vm.budget += 10
	at.wake()
	l, links := at.life, at.machine.links
	switch kind := s.IntN(28); {
	case kind < 10:
		s.linkFault(links[s.IntN(len(links))])
	case kind == 10:
		s.lasting("partition "+at.machine.name, time.Minute, func(broken bool) {
			for _, link := range links {
				link.silent = broken
			}
		})
	case kind == 11:
		s.stallDisk()
	case kind < 14:
		s.rebootTarget()
	case kind < 17:
		s.startRival(at)
	case kind == 17:
		s.killVM(at)
		s.restartVM(at.machine, 10*time.Second)
	case kind == 18:
		s.killMachine(at.machine)
	case l == nil:
	case kind == 19:
		s.pause(at, func(v *vm) { s.later(time.Minute, func() { s.resume(at, v) }) })
	case kind == 20:
		s.migrate(at)
	case kind == 21:
		s.trace("SIGTERM", at.name)
		l.exiting = true
		l.wake()
	case kind == 22:
		s.trace("will die while storing", at.name)
		l.process.dying = func() { s.endProcess(l) }
	case kind == 23:
		s.removePath(l, links[s.IntN(len(links))])
	case kind < 26:
		s.freeze(l.process)
	default:
		s.endProcess(l)
	}
}

// lasting makes a fault that heals by itself.
func (s *scenario) lasting(name string, most time.Duration, set func(broken bool)) {
	s.trace(name)
	set(true)
	s.later(most, func() {
		s.trace("healed " + name)
		set(false)
	})
}

func (s *scenario) linkFault(l *link) {
	const most = 8 * time.Second
	switch s.IntN(6) {
	case 0:
		s.lasting("down "+l.name, most, func(broken bool) {
			if l.refusing = broken; broken {
				l.cut()
			}
		})
	case 1:
		s.lasting("silent "+l.name, most, func(broken bool) { l.silent = broken })
	case 2, 3:
		s.lasting("hanging "+l.name, most, func(broken bool) { l.hanging = broken })
		s.later(4*time.Second, l.cut)
	case 4:
		state := []faketarget.ANAState{faketarget.NonOptimized, faketarget.Inaccessible, faketarget.Changing}[s.IntN(3)]
		s.lasting("ANA "+l.name, most, func(broken bool) {
			if !broken {
				state = faketarget.Optimized
			}
			l.port.SetState(state)
			l.deliverEvents()
		})
	case 5:
		status := []spec.Status{spec.StatusNotReady, spec.StatusAuthRequired, spec.StatusPathError, spec.StatusInvalidNamespace | spec.DoNotRetry}[s.IntN(4)]
		l.answer = func(queue uint16, e *spec.SQE) spec.Status {
			if queue == 0 || s.refusals == 5 || s.faults == 0 || s.oneIn(2) {
				return spec.StatusOK
			}
			s.refusals++
			return status
		}
	}
}

func (s *scenario) removePath(l *life, link *link) {
	if l.host == nil || l.host.RemovePath(link.transport, link.name) != nil {
		return
	}
	s.lasting("removed "+link.name, 8*time.Second, func(broken bool) {
		if !broken && l.socket.life == l {
			_ = l.host.AddPath(simDialer{link, l.process})
		}
	})
}

func (s *scenario) stallDisk() {
	d := s.upTo(5 * time.Minute)
	s.stalledUntil, s.backlog = max(s.stalledUntil, s.now+d), max(s.backlog, min(d/4, backlogTime))
	s.trace("disk stalls", s.stalledUntil-s.now)
	s.faults++
	s.after(s.stalledUntil-s.now, func() { s.faults-- })
}

// rebootTarget may also give the volume another namespace ID, and its old one to a decoy.
func (s *scenario) rebootTarget() {
	if !s.reboots {
		return
	}
	s.trace("power loss")
	s.subsystem.PowerLoss()
	s.model.inspect()
	if ns := s.model.ns; s.oneIn(2) {
		s.trace("volumes swapped")
		s.subsystem.AddNamespace(faketarget.Namespace{ID: ns.ID, Size: ns.Size, BlockSize: ns.BlockSize, UUID: [16]byte{2}})
		s.subsystem.Attach(ns, 3-ns.ID)
	}
	for _, link := range s.links {
		link.cut()
	}
}

// freeze stops a process. The target drops its controllers when their timeout has run out.
func (s *scenario) freeze(p *process) {
	d := s.upTo(2 * time.Minute)
	s.trace("frozen", d)
	p.frozenUntil = max(p.frozenUntil, s.now+d)
	s.faults++
	s.after(d, func() { s.faults-- })
	if timeout := s.options.KeepAlive; d > timeout {
		for _, c := range s.connsOf(p) {
			c.abandon()
			s.after(timeout, c.reset)
		}
	}
}

// freeSocket finds a place for a VM that starts uncoordinated with those of a machine.
func (s *scenario) freeSocket(near *machine) *socket {
	if at := s.rebooted; at != nil && (at.life == nil || at.life.host == nil || at.life.host.Fenced()) {
		return s.anySocket(func(other *socket) bool { return other == at && at.vm == nil })
	}
	return s.anySocket(func(at *socket) bool { return at.vm == nil && (at.machine == near || s.kind.reservations && s.rivals) })
}

// home is the machine of the VM that started last.
func (s *scenario) home(otherwise *machine) *machine {
	for _, at := range s.sockets {
		if at.vm != nil && at.vm == s.vms[len(s.vms)-1] {
			return at.machine
		}
	}
	return otherwise
}

func (s *scenario) startRival(of *socket) {
	migrating := s.anySocket(func(at *socket) bool { return at.vm != nil && at.vm.paused }) != nil
	if at := s.freeSocket(of.machine); at != nil && s.rivals && (s.kind.reservations || !migrating) {
		s.startVM(at)
	}
}

func (s *scenario) restartVM(near *machine, within time.Duration) {
	s.later(within, func() {
		if at := s.freeSocket(s.home(near)); at != nil {
			s.startVM(at)
		}
	})
}

func (s *scenario) killMachine(m *machine) {
	moves := s.kind.reservations && s.rivals
	if !moves && len(s.vms) > 1 {
		return // with the locks gone, a disk's own record is all that knows of its writes
	}
	s.trace("machine dies", m.name)
	m.bootedAt = s.now
	maps.DeleteFunc(s.files, func(path string, _ []byte) bool { return strings.HasPrefix(path, m.name+"/") })
	var used *socket
	for _, at := range s.sockets {
		if at.machine != m {
			continue
		}
		if at.vm != nil {
			used = at
		}
		if s.killVM(at); at.life != nil {
			s.endProcess(at.life)
		}
	}
	if moves {
		s.restartVM(m, 10*time.Second)
	} else {
		s.rebooted = used
		s.startVM(used)
	}
}

func (s *scenario) pause(at *socket, then func(*vm)) {
	if v := at.vm; !v.paused && at.life.process.vm == v && at.life.running > 0 {
		s.trace("pause", v.name)
		v.paused, v.stopped = true, func() { then(v) }
		at.wake()
	}
}

func (s *scenario) resume(at *socket, v *vm) {
	s.trace("resume", v.name)
	v.paused = false
	at.wake()
}

func (s *scenario) migrate(from *socket) {
	s.pause(from, func(v *vm) {
		// Without reservations, nothing tells another host of a rival, or of a fence that
		// could not be confirmed because the target was out of reach.
		alone := s.anySocket(func(at *socket) bool {
			return at.vm != nil && at != from || at.life != nil && at.life.host != nil && at.life.host.Fenced()
		}) == nil
		to := s.anySocket(func(at *socket) bool {
			return at.vm == nil && (s.kind.reservations || alone || at.machine == from.machine)
		})
		if to == nil || v.dead {
			s.resume(from, v)
			return
		}
		s.totals["migrations"]++
		arrived := s.startVM(to)
		arrived.migrated, arrived.rivalled = true, v.rivalled
		s.later(time.Minute, func() {
			if from.vm != v {
				return
			}
			if s.rivals && (s.kind.reservations || to.machine == from.machine) && s.oneIn(3) {
				s.resume(from, v) // by mistake
			} else {
				s.killVM(from)
			}
		})
	})
}
