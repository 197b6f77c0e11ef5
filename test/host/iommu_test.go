//go:build e2e

package host

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const iommuPlatform = ",iommu_platform=on,disable-legacy=on"

func TestIOMMUPlatformWorksWithoutAVirtualIOMMU(t *testing.T) {
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q, DiskOptions: iommuPlatform})
		if bit := strings.TrimSpace(l.Shell("cut -c34 /sys/block/vda/device/features")); bit != "1" {
			t.Errorf("the guest has ACCESS_PLATFORM as %q", bit)
		}
		l.load()
		l.verify()
	})
}

// The firmware is the driver here.
func TestADiskBehindAVirtualIOMMUIsRefused(t *testing.T) {
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		boot := func(diskOptions string) *rig.Sidecar {
			s := rig.StartSidecar(t, "--blk-file", rig.File(t, lifeDiskSize))
			rig.Start(t, qemuProgram(t, q), "-nodefaults", "-display", "none", "-accel", "tcg", "-m", "64M", "-machine", "q35,memory-backend=ram",
				"-object", "memory-backend-memfd,id=ram,size=64M,share=on", "-device", "intel-iommu",
				"-chardev", "socket,id=s,path="+s.Socket, "-device", "vhost-user-blk-pci,chardev=s"+diskOptions)
			return s
		}
		behind, bypassing := boot(iommuPlatform), boot("")
		behind.WaitLog("virtual IOMMU")
		rig.Eventually(t, "a read from the disk that bypasses it", func() bool { return bypassing.Status().Number("requests") > 0 })
		wantDown(t, behind, "without iommu_platform=on")
		if status := behind.Status(); status.Text("front_end.state") != "refused" || status.Number("requests")+status.Number("invalid") != 0 {
			t.Errorf("the disk was served: %s", status)
		}
	})
}

// wantDown checks that status exits 1, and names a cause.
func wantDown(t *testing.T, s *rig.Sidecar, cause string) {
	t.Helper()
	if r := rig.Try(t, s.Binary, "status", s.Socket); r.Code != 1 || !strings.Contains(r.Stdout, cause) {
		t.Fatalf("status exits %d, want 1 and %q:\n%s%s", r.Code, cause, r.Stdout, r.Stderr)
	}
}
