//go:build e2e

package lab

import (
	"fmt"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// guestOnDisks is a guest with a verifying load on each of its disks, which one sidecar
// serves. The later half of them was added through the API.
type guestOnDisks struct {
	*rig.Guest
	sidecar *rig.Sidecar
	targets []*rig.Target
}

func guestDisk(i int) string { return fmt.Sprintf("vd%c", 'a'+i) }

func startGuestOnDisks(t *testing.T, disks int) guestOnDisks {
	var g guestOnDisks
	var urls, sockets []string
	for i := range disks {
		g.targets = append(g.targets, rig.NewTarget(t, rig.NamespaceOptions{}))
		urls = append(urls, g.targets[i].URL)
	}
	// In this mode all memory is pinned before the first request, so a second pin would show.
	g.sidecar = rig.StartSections(t, urls[:(disks+1)/2], "--copy", "avoid", "--reg-modes", "locked")
	for i, url := range urls {
		name := fmt.Sprint("d", i)
		if sockets = append(sockets, g.sidecar.Disk(name).Socket); i >= (disks+1)/2 {
			rig.Run(t, g.sidecar.Binary, "disk", "add", g.sidecar.Socket, name, "--target", url)
		}
	}
	g.Guest = rig.StartGuest(t, rig.GuestOptions{Disks: sockets})
	for i := range disks {
		g.WaitDisk(guestDisk(i))
	}
	for i := range disks {
		g.StartLoad(workload.Options{Disk: guestDisk(i), Seed: uint64(i), Size: 64 << 10, Workers: 2, MaxIO: 8 << 10})
	}
	g.WaitProgress(5)
	return g
}

func TestOneSidecarServesAGuestWithEightDisks(t *testing.T) {
	rig.OnlyInSoak(t)
	const disks, memoryKiB = 8, 256 << 10
	var single faultrig.Usage
	t.Run("one disk", func(t *testing.T) { single = faultrig.UsageOf(t, startGuestOnDisks(t, 1).sidecar) })
	g := startGuestOnDisks(t, disks)
	usage := faultrig.UsageOf(t, g.sidecar)
	t.Logf("with one disk: %+v; with eight: %+v", single, usage)
	if usage.PinnedKiB < memoryKiB || usage.PinnedKiB > memoryKiB+32<<10 {
		t.Errorf("%d KiB are pinned for a guest of %d KiB", usage.PinnedKiB, memoryKiB)
	}
	if usage.AnonymousKiB > 2*single.AnonymousKiB {
		t.Errorf("eight disks take %d KiB of private memory, and one takes %d", usage.AnonymousKiB, single.AnonymousKiB)
	}

	for range rig.Count(1, 10) {
		g.sidecar.Restart()
		g.WaitProgress(10)
	}
	for i, target := range g.targets {
		if err := g.StopLoadOn(guestDisk(i)).Check(target.Namespace); err != nil {
			t.Errorf("disk %d: %v", i, err)
		}
		s := g.sidecar.Disk(fmt.Sprint("d", i)).Status()
		if s.Number("pid") != int64(g.sidecar.PID()) || s.Number("errors") != 0 || s.Number("bytes_zero_copy") == 0 {
			t.Errorf("disk %d: %s", i, s)
		}
	}
}

func TestDisksComeAndGoBesideALoadOverRDMA(t *testing.T) {
	rig.OnlyInSoak(t)
	steady, passing := rig.NewTarget(t, rig.NamespaceOptions{}), rig.NewTarget(t, rig.NamespaceOptions{})
	disk := faultrig.Attach(t, rig.StartSections(t, []string{steady.URL}))
	load := disk.StartLoad(loadtest.Load{Length: 256 << 10, Depth: 2, MaxSize: 8 << 10})
	disk.AddAndRemove(passing.URL, 200)
	load.Finish(steady.Namespace)
}
