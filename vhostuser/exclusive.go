package vhostuser

import (
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// attachment is what a [block.Exclusive] device is told about the session's VM.
type attachment struct {
	sawArea  bool
	resumed  bool   // the connection's first inflight area was in use before it
	run      uint64 // that this area named
	attached bool
}

// noteArea keeps what the first inflight area says. Later ones follow a reset of
// the guest, and are blank whatever the VM did before.
func (a *attachment) noteArea(f *inflight) {
	if !a.sawArea {
		a.sawArea, a.resumed, a.run = true, f.area.Resumed(), f.lastRun
	}
}

// attach claims the current inflight area, and introduces the VM to the device
// unless that was done before.
func (s *session) attach() {
	s.inflight.claim(s.server.dev)
	if s.attachment.attached {
		return
	}
	s.attachment.attached = true
	if dev, ok := s.server.dev.(block.Exclusive); ok {
		dev.Attach(block.Client{
			Resumed:  s.attachment.resumed,
			Migrated: slices.ContainsFunc(s.vrings[:], func(v *vring) bool { return v != nil && v.base != 0 }),
			Run:      s.attachment.run,
			ReadOnly: s.server.options.ReadOnly,
			Gone:     func() bool { return hungUp(s.conn) },
		})
	}
}

func (s *session) detach(restarting bool) {
	if dev, ok := s.server.dev.(block.Exclusive); ok && s.attachment.attached {
		dev.Detach(restarting)
	}
}
