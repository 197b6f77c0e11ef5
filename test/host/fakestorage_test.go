//go:build e2e

package host

import (
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// fakeStorage is a target that fails on cue.
type fakeStorage struct {
	*faketarget.Server
	ports []*faketarget.Listener
	t     *testing.T
}

var fakeNamespace = faketarget.Namespace{Size: 16 << 20, UUID: [16]byte{1}}

func newFakeStorage(t *testing.T, paths int, adjust func(*faketarget.Subsystem)) *fakeStorage {
	subsystem := faketarget.New("nqn.2026-01.test:fake")
	subsystem.AddNamespace(fakeNamespace)
	if adjust != nil {
		adjust(subsystem)
	}
	s := &fakeStorage{Server: faketarget.Serve(t, subsystem, faketarget.Framing{}), t: t}
	for range paths {
		s.ports = append(s.ports, s.Listen())
	}
	return s
}

func newReservableStorage(t *testing.T) *fakeStorage {
	return newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.Namespace(1).Reservations = true })
}

func (s *fakeStorage) flags(more ...string) []string {
	flags := []string{"--reconnect-delay", "50ms", "--workers", "2"}
	for _, port := range s.ports {
		flags = append(flags, "--target", port.URL())
	}
	return append(flags, more...)
}

// start returns a disk that has every path.
func (s *fakeStorage) start(flags ...string) *faultrig.Disk {
	s.t.Helper()
	disk := faultrig.Start(s.t, s.flags(flags...)...)
	disk.UntilLive(len(s.ports))
	return disk
}

// ReadAt reads what would survive a power loss.
func (s *fakeStorage) ReadAt(p []byte, offset int64) (int, error) {
	s.Do(func(sub *faketarget.Subsystem) { copy(p, sub.Namespace(1).ReadDurable(uint64(offset), len(p))) })
	return len(p), nil
}

func (s *fakeStorage) read(block uint64) (data []byte) {
	s.Do(func(sub *faketarget.Subsystem) { data = sub.Namespace(1).Read(block*faultrig.Block, faultrig.Block) })
	return data
}

func isFakeWrite(c *faketarget.Call) bool { return c.IsIO(nvmespec.IOWrite) }
func isFakeRead(c *faketarget.Call) bool  { return c.IsIO(nvmespec.IORead) }

func (s *fakeStorage) holdFirst(match func(*faketarget.Call) bool) *faketarget.Held {
	taken := false
	return s.Hold(func(c *faketarget.Call) bool {
		hold := !taken && match(c)
		taken = taken || hold
		return hold
	})
}

func (s *fakeStorage) await(held *faketarget.Held) *faketarget.Call {
	s.t.Helper()
	rig.Eventually(s.t, "the command to reach the target", func() bool { return len(held.Calls()) > 0 })
	return held.Calls()[0]
}

// concurrently runs cases that mostly wait all at once, however few CPUs there are.
func concurrently[T any](t *testing.T, cases map[string]T, run func(*testing.T, T)) {
	var all sync.WaitGroup
	for name, c := range cases {
		all.Go(func() { t.Run(name, func(t *testing.T) { run(t, c) }) })
	}
	all.Wait()
}
