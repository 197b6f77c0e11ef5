//go:build e2e

package host

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The guest's commands on one block of its disk.
const (
	readMarkedBlock = "dd if=/dev/vda bs=4096 skip=5 count=1 iflag=direct 2>/dev/null | head -c 3"
)

func awaitOpenRequests(n int) string {
	return fmt.Sprintf("until read -r reads writes </sys/block/vda/inflight && [ $((reads + writes)) -ge %d ]; do sleep 0.05; done", n)
}

func writeMarkedBlock(word string) string {
	return "yes " + word + " | dd of=/dev/vda bs=4096 seek=5 count=1 iflag=fullblock oflag=direct >/dev/null 2>&1"
}

// departure is a guest that migrates with a write unfinished, which so stays in the
// ring of the QEMU that it leaves.
type departure struct {
	t                   *testing.T
	source, destination *rig.Sidecar
	from, to            *rig.Guest
}

func newDeparture(t *testing.T, flags ...string) *departure {
	d := &departure{t: t, source: rig.StartSidecar(t, flags...), destination: rig.NewSidecar(t, flags...)}
	d.destination.LockDir = rig.Dir(t) // another host
	d.destination.Start()
	d.from = rig.StartGuest(t, rig.GuestOptions{QEMU: rig.QEMU10, Disks: []string{d.source.Socket}})
	d.to = rig.StartGuest(t, rig.GuestOptions{QEMU: rig.QEMU10, Disks: []string{d.destination.Socket}, Incoming: true})
	d.from.Shell(readMarkedBlock)
	return d
}

func (d *departure) beginOldWrite() {
	d.from.Shell("(" + writeMarkedBlock("OLD") + "; touch /tmp/done) >/dev/null 2>&1 & " + awaitOpenRequests(1))
}

// migrateAndOverwrite leaves the guest paused, so that no lock protects the block.
func (d *departure) migrateAndOverwrite() {
	d.from.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30})
	d.from.MigrateTo(d.to)
	d.to.WaitReady()
	d.to.Shell("until [ -e /tmp/done ]; do sleep 0.05; done; " + writeMarkedBlock("NEW") + "; sync")
	d.to.Pause()
}

// wantSourceHarmless starts the source's sidecar, and then ends its QEMU in good order.
func (d *departure) wantSourceHarmless() {
	d.source.Start()
	var status rig.Status
	rig.Eventually(d.t, "the source's QEMU to start its rings", func() bool {
		status = d.source.Status()
		return status.Text("front_end.state") == "held" || status.Text("front_end.state") == "running"
	})
	if status.Text("front_end.state") != "held" || !strings.Contains(status.Text("front_end.problem"), "migrated away") {
		d.t.Errorf("the source's rings are not held: %s", status)
	}
	// This turns dirty logging off and on, and reads the log twice.
	d.from.QMP("calc-dirty-rate", map[string]any{"calc-time": 1, "mode": "dirty-bitmap"})
	rig.Eventually(d.t, "the measurement", func() bool { return bytes.Contains(d.from.QMP("query-dirty-rate", nil), []byte(`"measured"`)) })
	_, _ = d.from.TryQMP("quit", nil) // it may end before it answers
	d.from.Wait()
	d.source.WaitLog("front end left")
	if n := d.source.Status().Number("requests"); n != 0 {
		d.t.Errorf("the source served %d requests", n)
	}
	d.to.Resume()
	if got := d.to.Shell(readMarkedBlock); got != "NEW" {
		d.t.Errorf("the guest wrote NEW, and reads %q", got)
	}
}

func TestASourceThatMissedTheMigrationWritesNothing(t *testing.T) {
	for name, flags := range map[string]func(*testing.T) []string{
		"file": func(t *testing.T) []string { return []string{"--blk-file", rig.File(t, lifeDiskSize)} },
		"nvme": func(t *testing.T) []string { return newFakeStorage(t, 1, nil).flags() },
	} {
		t.Run(name, func(t *testing.T) {
			d := newDeparture(t, flags(t)...)
			d.source.Stop()
			d.beginOldWrite()
			d.migrateAndOverwrite()
			d.wantSourceHarmless()
		})
	}
}

func TestASourceThatHandedAWriteOverDoesNotRepeatIt(t *testing.T) {
	s := newFakeStorage(t, 1, nil)
	d := newDeparture(t, s.flags("--stop-timeout", "100ms", "--fence-time", "500ms")...)
	held := s.holdFirst(isFakeWrite) // and never executed
	d.beginOldWrite()
	s.await(held)
	d.migrateAndOverwrite()
	d.source.Stop()
	d.wantSourceHarmless()
}

// The crashed sidecar's reservation is still there when the next one starts.
func TestARestartedSourceLeavesTheVolumeToAPausedDestination(t *testing.T) {
	s := newReservableStorage(t)
	d := newDeparture(t, s.flags("--fence-time", "500ms")...)
	d.source.Kill()
	d.beginOldWrite()
	d.from.Pause()
	d.from.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30})
	d.from.MigrateTo(d.to)
	d.source.Start()
	d.source.WaitLog("holding the rings")
	d.to.Resume()
	d.to.WaitReady()
	d.to.Shell("until [ -e /tmp/done ]; do sleep 0.05; done; " + writeMarkedBlock("NEW"))
	if status := d.source.Status(); status.Number("requests") != 0 || string(s.read(5)[:3]) != "NEW" {
		t.Errorf("the block holds %q, and the source is %s", s.read(5)[:3], status)
	}
}

// The guest waits for all its requests, so nothing in its ring shows that it runs,
// and one of them is older than many that have completed.
func TestABlockedGuestMigratesAfterACrashWithNoError(t *testing.T) {
	s := newFakeStorage(t, 1, nil)
	d := newDeparture(t, s.flags("--fence-time", "500ms")...)
	d.from.StartLoad(workload.Options{Seed: 1, Size: 4 << 20, Workers: 2})
	s.await(s.holdFirst(isFakeRead))
	d.from.WaitProgress(20)
	s.await(s.holdFirst(isFakeRead))
	d.from.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 20})
	d.from.StartMigration(d.to)
	rig.Eventually(t, "dirty logging", func() bool { return d.source.Status().Value("front_end.migrating") == true })

	d.source.Restart()
	d.source.WaitLog("holding the rings")
	d.from.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30})
	if status := d.from.WaitMigration(); status != "completed" {
		t.Fatalf("the migration ended as %s", status)
	}
	d.to.WaitReady()
	d.to.WaitProgress(20)
	if err := d.to.StopLoad().Check(s); err != nil {
		t.Fatal(err)
	}
}

// QEMU 10 starts the rings of a paused VM when it reconnects, and ends the migration
// without stopping them.
func TestASidecarThatArrivesDuringAPausedMigrationLosesNoPage(t *testing.T) {
	l := newMigrant(t, rig.QEMU10)
	to, differing := l.migrate(func() {
		l.WaitProgress(30)
		l.stopSidecar()
		l.Pause()
		l.sidecar.Start()
		rig.Eventually(t, "the rings to be held", func() bool { return l.sidecar.Status().Text("front_end.state") == "held" })
	})
	if differing != 0 {
		t.Fatalf("%d pages differ", differing)
	}
	to.Resume()
	to.WaitReady()
	to.verify()
}
