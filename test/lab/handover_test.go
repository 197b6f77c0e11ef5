//go:build e2e

package lab

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// handoverLoad is light, because it shares two emulated CPUs with other tests. It
// leaves lateBlock alone.
var handoverLoad = loadtest.Load{Seed: 1, Offset: 1 << 20, Length: 1 << 20, Depth: 4, MaxSize: 16 << 10}

// wantReserved checks that a sidecar has the reservation.
func wantReserved(t *testing.T, s *rig.Sidecar) {
	t.Helper()
	if status := s.Status(); status.Text("writer.state") != control.WriterHeld || status.Text("writer.protection") != control.ProtectionReservation {
		t.Fatalf("the writer is %v", status.Value("writer"))
	}
}

func TestUpgradeAndRollbackUnderLoad(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		sidecar := v.newHost("--fence-time", "3s")
		v.useReleased(sidecar)
		sidecar.Start()
		disk := faultrig.Attach(t, sidecar)
		load := disk.StartLoad(handoverLoad)
		replace := func(what string, end func(), binary string) {
			load.Advance(100)
			load.TakePause()
			end()
			disk.Binary = binary
			disk.Start()
			load.Advance(100)
			t.Logf("%s: the longest pause was %.2f s, with %d requests replayed", what, load.TakePause().Seconds(), disk.Now().Replayed)
		}
		terminate := func() {
			if code := disk.Stop(); code != 0 {
				t.Fatalf("exit code %d after SIGTERM", code)
			}
		}
		for range rig.Count(1, 5) {
			replace("upgrade after SIGTERM", terminate, rig.Binary(t))
			wantReserved(t, sidecar)
			replace("rollback after SIGTERM", terminate, rig.ReleasedBinary(t))
		}
		replace("upgrade after SIGKILL", func() { disk.Kill() }, rig.Binary(t))
		wantReserved(t, sidecar)
		load.Finish(v)
	})
}

// The last release has no reservation key, so its writes cannot be drained.
func TestUpgradeAfterACrashFencesTheReplayedWrite(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{Stallable: true}, func(t *testing.T, v volume) {
		sidecar := v.newHost(endlessFence...)
		v.useReleased(sidecar)
		sidecar.Start()
		disk := faultrig.Attach(t, sidecar)
		old := v.holdWrite(disk)
		disk.Binary = rig.Binary(t)
		disk.Restart()
		disk.Must(old.Wait())
		disk.Write(lateBlock+1, 'x')
		newer := disk.Begin(1, frontend.TypeWrite, lateBlock, 'n')
		s := disk.Until("the newer write to land or to be held", func(s control.Status) bool { return s.FenceWaits > 0 || newer.Done() })
		wantOpen(t, "the newer write", newer)
		if s.Replayed != 1 || len(s.Fences) != 1 || s.Fences[0].Offset != lateBlock*faultrig.Block || s.Fences[0].Length != faultrig.Block {
			t.Errorf("want one replay and a fence around its block, got %d and %+v", s.Replayed, s.Fences)
		}
	})
}

func TestMigrationBetweenReleasesUnderLoad(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		disk := v.startVM()
		load := disk.StartLoad(handoverLoad)
		migrate := func(what string, destination *rig.Sidecar) {
			destination.Start()
			load.TakePause()
			disk.Must(disk.VM.MoveTo(destination.Socket))
			load.Advance(100)
			t.Logf("%s: the longest pause was %.2f s", what, load.TakePause().Seconds())
			disk.Sidecar = destination
		}
		released := v.newHost()
		v.useReleased(released)
		migrate("to the last release", released)
		migrate("from the last release", v.newHost())
		wantReserved(t, disk.Sidecar)
		load.Finish(v)
	})
}

func TestGuestMigratesWithItsReservation(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		start := func(sidecar *rig.Sidecar, incoming bool) *rig.Guest {
			sidecar.Start()
			return rig.StartGuest(t, rig.GuestOptions{Disks: []string{sidecar.Socket}, Incoming: incoming})
		}
		source := v.newHost()
		guest := start(source, false)
		guest.WaitDisk("vda")
		guest.StartLoad(workload.Options{Size: 256 << 10, Align: 4096, MaxIO: 16 << 10})
		migrate := func(destination *rig.Sidecar) {
			next := start(destination, true)
			guest.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30, "downtime-limit": 2000})
			logTime(t, "the migration", func() { guest.MigrateTo(next) })
			next.WaitReady()
			next.WaitProgress(20) // with the source's QEMU and sidecar still there
			if strings.Contains(destination.Log(), "taking the volume over") {
				t.Error("the source did not hand the volume over")
			}
			guest.Kill()
			source.Stop()
			source, guest = destination, next
		}
		if rig.Soak() {
			released := v.newHost()
			v.useReleased(released)
			migrate(released)
			migrate(v.newHost())
		}
		migrate(v.newHost())
		wantReserved(t, source)
		if err := guest.StopLoad().Check(v); err != nil {
			t.Fatal(err)
		}
	})
}
