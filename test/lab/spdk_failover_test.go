//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestSPDKSizedForManyNamespacesFailsOverAndRestarts(t *testing.T) {
	const size = 2 * units.MiB
	target := rig.StartSPDK(t, rig.SPDKOptions{Size: size, ANA: true, MaxNamespaces: 4096})
	volume := "/uuid." + target.UUID
	disk := faultrig.Start(t, "--target", target.URL(rig.RDMA)+volume, "--target", target.URL(rig.TCP)+volume,
		"--workers", "2", "--poll", "never", "--reconnect-delay", "200ms")
	disk.UntilLive(2)
	load := disk.StartLoad(loadtest.Load{Seed: 1, Length: size, Depth: 4, MaxSize: 32 * units.KiB})
	flowsOver := func(transport rig.Transport, ana string) {
		t.Helper()
		disk.Until("I/O over "+string(transport), func(s control.Status) bool {
			for _, p := range s.Paths {
				if wanted := p.Transport == string(transport); p.Active != wanted || wanted && p.ANA != ana {
					return false
				}
			}
			return true
		})
		load.Advance(100)
	}
	flowsOver(rig.RDMA, "optimized")

	target.SetANA(rig.TCP, "non_optimized")
	target.SetANA(rig.RDMA, "inaccessible")
	flowsOver(rig.TCP, "non-optimized")
	target.SetANA(rig.RDMA, "optimized")
	flowsOver(rig.RDMA, "optimized")
	if s := disk.Now(); s.Reconnects != 0 {
		t.Errorf("changes of ANA state cost %d reconnects", s.Reconnects)
	}

	target.RemoveListener(rig.RDMA)
	flowsOver(rig.TCP, "non-optimized")
	target.AddListener(rig.RDMA)
	flowsOver(rig.RDMA, "optimized")

	target.Destroy()
	disk.UntilLive(0)
	target.Rebuild()
	disk.UntilLive(2)
	flowsOver(rig.RDMA, "optimized")

	report, s := load.Finish(target), disk.Now()
	if s.Errors != 0 || s.Writer.Protection != control.ProtectionReservation || s.Writer.State != control.WriterHeld {
		t.Errorf("%d errors, and the writer is %+v", s.Errors, s.Writer)
	}
	t.Logf("%d requests, %d MiB checked, %d reconnects, %d fences", report.Requests, report.BytesChecked/units.MiB, s.Reconnects, s.FencesRaised)
}
