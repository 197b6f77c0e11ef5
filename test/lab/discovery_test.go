//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func untilJustLive(disk *faultrig.Disk, paths int) {
	disk.Until("the right paths", func(s control.Status) bool { return len(s.Paths) == paths && s.LivePaths() == paths })
}

// Each of nvmet's ports lists only itself, so an array's nodes refer to each other.
func TestPathsFollowTheReferralsOfNvmet(t *testing.T) {
	subsystem := rig.NewSubsystem(t)
	subsystem.AddNamespace(rig.NamespaceOptions{})
	first, second, third := subsystem.AddPort(rig.RDMA, rig.IPv4), subsystem.AddPort(rig.TCP, rig.IPv6), subsystem.AddPort(rig.TCP, rig.IPv4)
	disk := faultrig.Start(t, "--discover", "--target", first.URL(), "--workers", "1", "--reconnect-delay", "200ms")
	disk.Write(0, 'a')
	first.Refer(second)
	untilJustLive(disk, 2)
	retire := second.Refer(third)
	untilJustLive(disk, 3)
	retire()
	untilJustLive(disk, 2)

	disk.Stop()
	first.Down()
	disk.Start()
	disk.UntilLive(1)
	disk.Expect(0, 'a')
	first.Up()
	untilJustLive(disk, 2)
}

func TestPathsFollowTheListenersOfSPDK(t *testing.T) {
	target := rig.StartSPDK(t, rig.SPDKOptions{Size: 1 << 20})
	target.RemoveListener(rig.RDMA)
	disk := faultrig.Start(t, "--discover", "--target", target.URL(rig.TCP), "--workers", "1", "--poll", "never")
	disk.Write(0, 'a')
	target.AddListener(rig.RDMA)
	untilJustLive(disk, 2)
	disk.Write(1, 'b')
	target.RemoveListener(rig.RDMA)
	untilJustLive(disk, 1)
	disk.Expect(1, 'b')
}
