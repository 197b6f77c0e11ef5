//go:build e2e

package host

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The first QEMU is frozen only to choose who wins the race to the socket.
func TestAQEMUThatLostItsSocketToAnotherReplaysNothing(t *testing.T) {
	s := newReservableStorage(t)
	sidecar := rig.StartSidecar(t, s.flags("--fence-time", "500ms", "--stop-timeout", "100ms")...)
	first := rig.StartGuest(t, rig.GuestOptions{QEMU: rig.QEMU10, Disks: []string{sidecar.Socket}})
	first.Shell(readMarkedBlock)
	sidecar.Stop()
	first.Shell("(" + writeMarkedBlock("OLD") + ") >/dev/null 2>&1 & " + awaitOpenRequests(1))
	first.Freeze()
	sidecar.Start()
	second := faultrig.Attach(t, sidecar)
	second.Write(5, 'n')
	first.Thaw()
	sidecar.WaitLog("refused a front end")
	second.Must(second.VM.Close())
	rig.Eventually(t, "the first VM to come back", func() bool {
		status := sidecar.Status()
		return status.Text("writer.state") == control.WriterLost && status.Number("replayed")+status.Number("in_flight") > 0 || s.read(5)[0] != 'n'
	})
	if got := s.read(5)[:3]; string(got) != "nnn" {
		t.Errorf("the block holds %q", got)
	}
}
