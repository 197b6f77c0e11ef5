package vhostuser

import (
	"slices"
	"sync"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// attachment is what a [block.Exclusive] device is told about the session's VM.
type attachment struct {
	sawArea  bool
	resumed  bool   // the connection's first inflight area was in use before it
	run      uint64 // that this area named
	attached bool
	token    tokenStore
}

// tokenStore keeps the device's token in the current inflight area. The device
// calls set on goroutines of its own.
type tokenStore struct {
	mu    sync.Mutex
	area  *virtq.Area
	value uint64
}

func (t *tokenStore) set(value uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.value = value
	t.write()
}

// moveTo must be called with nil before an area is unmapped.
func (t *tokenStore) moveTo(area *virtq.Area) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.area = area
	t.write()
}

func (t *tokenStore) write() {
	if t.area != nil {
		_ = guestmem.Guard(func() { t.area.SetToken(t.value) })
	}
}

// noteArea keeps what the first inflight area says. Later ones follow a reset of
// the guest, and are blank whatever the VM did before.
func (a *attachment) noteArea(f *inflight) {
	if !a.sawArea {
		a.sawArea, a.resumed, a.run = true, f.area.Resumed(), f.lastRun
		a.token.set(f.lastToken)
	}
	a.token.moveTo(f.area)
}

// attach introduces the VM to the device unless that was done before, and claims the
// current inflight area.
func (s *session) attach() {
	if dev, ok := s.server.dev.(block.Exclusive); ok && !s.attachment.attached {
		dev.Attach(block.Client{
			Resumed:  s.attachment.resumed,
			Migrated: slices.ContainsFunc(s.vrings[:], func(v *vring) bool { return v != nil && v.base != 0 }),
			Run:      s.attachment.run,
			Token:    s.attachment.token.value,
			SetToken: s.attachment.token.set,
			ReadOnly: s.server.options.ReadOnly,
			Gone:     func() bool { return hungUp(s.conn) },
		})
	}
	s.attachment.attached = true
	s.inflight.claim(s.server.dev)
}

func (s *session) detach(restarting bool) {
	if dev, ok := s.server.dev.(block.Exclusive); ok && s.attachment.attached {
		dev.Detach(restarting)
	}
}
