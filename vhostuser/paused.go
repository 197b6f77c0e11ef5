package vhostuser

import "go.uber.org/zap"

// QEMU starts the rings when it reconnects, even for a paused VM, and then saves or
// migrates that VM without stopping them. So it records the position that they had at
// the reconnect, and cannot load that once we have completed a request.
//
// We can only warn. A paused VM looks like one whose guest waits for its requests, so
// those must run. QEMU 7.2 aborts if logging is refused, and nothing tells it from a
// QEMU that does not. A hang-up would make QEMU correct the position, but crashes 11.1
// if the save ends before it has reconnected.

const warnMaybePaused = "a save or migration begins, and the guest has sent no request since its QEMU reconnected: " +
	"if the VM is paused, the result may not load, so keep this QEMU, resume the VM once, and save or migrate it again"

// warnIfMaybePaused is called when dirty logging begins.
func (s *session) warnIfMaybePaused() {
	if !s.attachment.resumed || s.sawStop || s.running == 0 {
		return
	}
	for _, v := range s.vrings {
		if v != nil && v.ring != nil {
			if index, _ := s.availIndex(v); index != v.startedAt {
				return
			}
		}
	}
	s.log.Warn(warnMaybePaused, zap.Int32("pid", s.peer.Pid))
}
