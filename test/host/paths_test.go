//go:build e2e

package host

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// count tells how many matching commands each port gets while f runs.
func (s *fakeStorage) count(match func(*faketarget.Call) bool, f func()) []int {
	var mu sync.Mutex
	counts := make([]int, len(s.ports))
	s.Intercept(func(c *faketarget.Call) bool {
		mu.Lock()
		defer mu.Unlock()
		if match(c) {
			counts[slices.Index(s.ports, c.Listener)]++
		}
		return false
	})
	f()
	s.Intercept(nil)
	mu.Lock()
	defer mu.Unlock()
	return slices.Clone(counts)
}

func (s *fakeStorage) expectReadsAt(disk *faultrig.Disk, want ...int) {
	s.t.Helper()
	got := s.count(isFakeRead, func() {
		for range 10 {
			disk.Expect(0, 0)
		}
	})
	if !slices.Equal(got, want) {
		s.t.Errorf("the ports got %v reads, want %v", got, want)
	}
}

func TestIOFollowsANAAndFailsBack(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	first, second := target.ports[0], target.ports[1]
	disk := target.start("--iopolicy", "round-robin")
	active := func(a, b bool) {
		t.Helper()
		disk.Until(fmt.Sprint("active paths ", a, b), func(s control.Status) bool { return s.Paths[0].Active == a && s.Paths[1].Active == b })
	}
	target.expectReadsAt(disk, 5, 5)

	second.SetState(faketarget.NonOptimized)
	active(true, false)
	target.expectReadsAt(disk, 10, 0)
	flushes := target.count(func(c *faketarget.Call) bool { return c.IsIO(nvmespec.IOFlush) }, func() { disk.Must(disk.VM.Flush()) })
	if !slices.Equal(flushes, []int{1, 0}) {
		t.Errorf("the ports got %v flushes, want none on the standby, which has cached nothing", flushes)
	}

	first.Down()
	active(false, true)
	target.expectReadsAt(disk, 0, 10)
	first.Up()
	active(true, false)
	target.expectReadsAt(disk, 10, 0)

	// With nowhere to go, a request waits.
	first.SetState(faketarget.Changing)
	second.SetState(faketarget.Inaccessible)
	write := disk.Begin(0, frontend.TypeWrite, 1, 'w')
	disk.Until("waiting", func(s control.Status) bool { return s.State == control.StateWaiting })
	second.SetState(faketarget.Optimized)
	disk.Must(write.Wait())
	disk.Expect(1, 'w')
}

func TestQueueDepthPolicyAvoidsTheBusyPath(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk := target.start("--iopolicy", "queue-depth", "--io-timeout", "1h")
	held := target.holdFirst(isFakeRead)
	slow := disk.Begin(0, frontend.TypeRead, 0, 0)
	want := []int{10, 10}
	want[slices.Index(target.ports, target.await(held).Listener)] = 0
	target.expectReadsAt(disk, want...)
	held.Release()
	disk.Must(slow.Wait())
}

func TestDiscoveryFindsEveryPath(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 3, nil)
	listed := rig.Run(t, rig.Binary(t), "discover", "nvme+tcp://"+target.ports[0].Address())
	for _, port := range target.ports {
		if !strings.Contains(listed, port.URL()) {
			t.Errorf("discover does not list %s:\n%s", port.URL(), listed)
		}
	}
	disk := faultrig.Start(t, "--discover", "--target", target.ports[0].URL())
	disk.UntilLive(3)
	disk.Write(0, 'd')
	target.ports[0].Down()
	target.ports[1].Down()
	disk.Expect(0, 'd')
}

func TestStartBeforeTheTarget(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 1, nil)
	target.ports[0].Down()
	sidecar := rig.NewSidecar(t, target.flags("--connect-later")...)
	sidecar.Launch()
	sidecar.WaitLog("cannot connect")
	target.ports[0].Up()
	rig.Eventually(t, "the socket", func() bool { return rig.Listening(sidecar.Socket) })
	faultrig.Attach(t, sidecar).Expect(0, 0)
}

func TestSwappedNamespaceIsNeverWritten(t *testing.T) {
	t.Parallel()
	type swap struct {
		whileDown bool
		change    func(*faketarget.Namespace)
	}
	concurrently(t, map[string]swap{
		"UUID, while down":       {true, func(ns *faketarget.Namespace) { ns.UUID[5]++ }},
		"block size, while down": {true, func(ns *faketarget.Namespace) { ns.BlockSize = 4096 }},
		"UUID, while connected":  {false, func(ns *faketarget.Namespace) { ns.UUID[5]++ }},
	}, func(t *testing.T, tc swap) {
		target := newFakeStorage(t, 1, nil)
		disk := target.start("--io-timeout", "1h")
		stranger := fakeNamespace
		tc.change(&stranger)
		if tc.whileDown {
			target.ports[0].Down()
			disk.UntilLive(0)
		}
		target.Do(func(s *faketarget.Subsystem) { s.AddNamespace(stranger) })
		target.ports[0].Up()
		disk.Until("the cure to be named", func(s control.Status) bool { return strings.Contains(s.Paths[0].Error, "device_uuid") })

		var write *faultrig.Pending
		if writes := target.count(isFakeWrite, func() {
			write = disk.Begin(0, frontend.TypeWrite, 0, 'w')
			disk.Until("the write to wait", func(s control.Status) bool { return s.InFlight == 1 || write.Done() })
		}); writes[0] != 0 || write.Done() {
			t.Fatal("the stranger was written to")
		}
		target.Do(func(s *faketarget.Subsystem) { s.AddNamespace(fakeNamespace) })
		disk.Must(write.Wait())
		disk.Expect(0, 'w')
	})
}

func TestNamespaceGrowsAndShrinks(t *testing.T) {
	t.Parallel()
	const blocks = 4096 // of fakeNamespace
	target := newFakeStorage(t, 2, nil)
	disk := target.start()
	resize := func(n uint64) { target.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Resize(n * faultrig.Block) }) }
	expectSize := func(n uint64) {
		t.Helper()
		if config, err := disk.VM.ReadConfig(); err != nil || config.Size != n*faultrig.Block {
			t.Fatalf("the guest sees %d bytes (%v), want %d blocks", config.Size, err, n)
		}
	}
	disk.ExpectFailure(disk.Begin(0, frontend.TypeWrite, blocks, 'x'))

	resize(2 * blocks)
	rig.Eventually(t, "the guest to be told", func() bool { return len(disk.VM.ConfigChanged()) > 0 })
	expectSize(2 * blocks)
	disk.Write(2*blocks-1, 'g')

	resize(blocks)
	disk.WaitLog("shrunk")
	expectSize(2 * blocks)
	disk.ExpectFailure(disk.Begin(0, frontend.TypeWrite, blocks, 'x'))
	disk.Write(blocks-1, 's')

	resize(2 * blocks)
	rig.Eventually(t, "the end to be back", func() bool { return disk.Begin(0, frontend.TypeRead, blocks, 0).Wait() == nil })
	disk.Expect(2*blocks-1, 'g')
}
