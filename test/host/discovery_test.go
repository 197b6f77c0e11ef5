//go:build e2e

package host

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// newDiscoverableStorage has one more port, which is not listed and so serves only for discovery.
func newDiscoverableStorage(t *testing.T, paths int, adjust func(*faketarget.Subsystem)) (s *fakeStorage, service *faketarget.Listener) {
	s = newFakeStorage(t, paths, adjust)
	s.Do(func(sub *faketarget.Subsystem) { sub.Discovery = faketarget.DiscoveryEvents })
	service = s.Listen()
	service.SetListed(false)
	return s, service
}

func discoverAt(service *faketarget.Listener, more ...string) []string {
	return append(more, "--discover", "--target", service.URL(), "--reconnect-delay", "50ms", "--workers", "1")
}

// untilPaths waits until the disk has just those paths, all live.
func untilPaths(disk *faultrig.Disk, ports ...*faketarget.Listener) control.Status {
	return disk.Until("the right paths", func(s control.Status) bool {
		return len(s.Paths) == len(ports) && !slices.ContainsFunc(ports, func(port *faketarget.Listener) bool {
			return !slices.ContainsFunc(s.Paths, func(p control.Path) bool { return p.Address == port.Address() && p.State == control.StateLive })
		})
	})
}

func TestPathsComeAndGoWithTheArraysNodes(t *testing.T) {
	t.Parallel()
	target, service := newDiscoverableStorage(t, 2, nil)
	a, b := target.ports[0], target.ports[1]
	disk := faultrig.Start(t, discoverAt(service)...)
	load := disk.StartLoad(loadtest.Load{Length: 1 << 20, Depth: 2})
	c := target.Listen()
	untilPaths(disk, a, b, c)
	a.SetListed(false)
	b.SetListed(false)
	untilPaths(disk, c)
	load.Advance(50)
	load.Finish(target)
	if s := disk.Now(); s.FencesRaised != 0 || s.State != control.StateLive {
		t.Errorf("%s, with %d fences raised", s.State, s.FencesRaised)
	}
}

func TestDiscoveryGivesWayToTheOperator(t *testing.T) {
	t.Parallel()
	target, added := newDiscoverableStorage(t, 3, nil)
	named, removed, retired := target.ports[0], target.ports[1], target.ports[2]
	disk := faultrig.Start(t, discoverAt(named)...)
	untilPaths(disk, named, removed, retired)
	rig.Run(t, rig.Binary(t), "set", "--socket-path", disk.Socket, "--add-path", added.URL(), "--remove-path", removed.Address())
	named.SetListed(false)
	retired.SetListed(false)
	fresh := target.Listen()
	untilPaths(disk, named, added, fresh)
}

func TestARestartNeedsNoDiscoveryService(t *testing.T) {
	t.Parallel()
	target, service := newDiscoverableStorage(t, 2, nil)
	a, b := target.ports[0], target.ports[1]
	disk := faultrig.Start(t, discoverAt(service)...)
	disk.Write(0, 'r')
	service.Down()
	disk.WaitLog("keeping the known ones")
	for range 2 {
		disk.Restart()
		untilPaths(disk, a, b)
	}
	disk.Expect(0, 'r')

	a.SetListed(false)
	service.Up()
	untilPaths(disk, b)
}

func TestRememberedPathsGiveWayToNewOnes(t *testing.T) {
	t.Parallel()
	target, service := newDiscoverableStorage(t, 1, nil)
	sidecar := rig.StartSidecar(t, discoverAt(service)...)
	sidecar.Stop()
	target.ports[0].Down()
	target.ports[0].SetListed(false)
	moved := target.Listen()
	sidecar.Start()
	untilPaths(faultrig.Attach(t, sidecar), moved)
}

func TestPathsAreNotRememberedForAnotherTarget(t *testing.T) {
	t.Parallel()
	_, service := newDiscoverableStorage(t, 1, nil)
	sidecar := rig.StartSidecar(t, discoverAt(service)...)
	sidecar.Stop()
	other := newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.Discovery = faketarget.DiscoveryOff })
	sidecar.Args = discoverAt(other.ports[0])
	sidecar.WantRefusal(1, "no discovery service", "8009")
}

func TestMoreEntriesThanPathsDoNotStopTheStart(t *testing.T) {
	t.Parallel()
	target, service := newDiscoverableStorage(t, 40, nil)
	for _, port := range target.ports[:38] {
		port.Down()
	}
	disk := faultrig.Start(t, append(discoverAt(service), "--reconnect-delay", "2")...)
	disk.Write(0, 'm')
	disk.Until("a full set of paths", func(s control.Status) bool { return len(s.Paths) == 32 && s.LivePaths() == 2 })
}

func TestEntriesThatNeedTLSAreNoPaths(t *testing.T) {
	t.Parallel()
	target, service := newDiscoverableStorage(t, 0, nil)
	secure := target.Listen()
	secure.SetListed(false)
	target.Do(func(s *faketarget.Subsystem) {
		s.AddPort("tcp", secure.Host, fmt.Sprint(secure.Number)).NeedsTLS = true
	})
	rig.NewSidecar(t, discoverAt(service)...).WantRefusal(1, "only with TLS")

	plain := target.Listen()
	if r := rig.Try(t, rig.Binary(t), "discover", "nvme+tcp://"+service.Address()); strings.TrimSpace(r.Stdout) != plain.URL() || !strings.Contains(r.Stderr, "TLS") {
		t.Errorf("discover prints %+v", r)
	}
	untilPaths(faultrig.Start(t, discoverAt(service)...), plain)
}

func TestStatusNamesNoTargetThatWasRemoved(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk, fresh := target.start(), target.Listen()
	rig.Run(t, rig.Binary(t), "set", "--socket-path", disk.Socket, "--add-path", fresh.URL())
	disk.UntilLive(3)
	for i, want := range []*faketarget.Listener{target.ports[1], fresh} {
		rig.Run(t, rig.Binary(t), "set", "--socket-path", disk.Socket, "--remove-path", target.ports[i].Address())
		if got := disk.Now().Target; got != want.URL() {
			t.Errorf("the target is %s, want %s", got, want.URL())
		}
	}
}
