//go:build e2e

package host

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestARestartDuringAnOutageLeavesTheMonitorWorking(t *testing.T) {
	s := newReservableStorage(t)
	sidecar := rig.StartSidecar(t, s.flags("--fence-time", "500ms")...)
	guest := rig.StartGuest(t, rig.GuestOptions{QEMU: rig.QEMU10, Disks: []string{sidecar.Socket}})
	guest.Shell(readMarkedBlock)
	s.ports[0].Down()
	guest.Shell("(" + writeMarkedBlock("NEW") + ") >/dev/null 2>&1 & " + awaitOpenRequests(1))
	sidecar.Restart()
	rig.Eventually(t, "the write to be replayed", func() bool { return sidecar.Status().Number("replayed") > 0 })
	if guest.QMP("query-status", nil); sidecar.Status().Text("state") != control.StateWaiting {
		t.Errorf("during the outage: %s", sidecar.Status())
	}
	s.ports[0].Up()
	rig.Eventually(t, "the write to land", func() bool { return string(s.read(5)[:3]) == "NEW" })
}
