//go:build e2e

package host

import (
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The source loses its path with a write on the wire, which a read has overtaken.
func TestAMigrationWithTheSourcesStorageDownFailsNoRequest(t *testing.T) {
	for q, diskOptions := range map[rig.QEMU]string{rig.QEMU7: "", rig.QEMU11: ",inflight-migration=on"} {
		t.Run(q.String(), func(t *testing.T) {
			s := newFakeStorage(t, 2, nil)
			side := func(port int) (*rig.Sidecar, *rig.Guest) {
				sidecar := rig.NewSidecar(t, "--target", s.ports[port].URL(), "--reconnect-delay", "50ms", "--stop-timeout", "100ms", "--fence-time", "3")
				sidecar.LockDir = rig.Dir(t) // a host of its own
				sidecar.Start()
				return sidecar, rig.StartGuest(t, rig.GuestOptions{
					QEMU: q, Disks: []string{sidecar.Socket}, DiskOptions: diskOptions, Memory: migrantMemory, Incoming: port == 1,
				})
			}
			source, from := side(0)
			destination, to := side(1)
			read := func() (status control.Status) { source.DecodeStatus(&status); return status }

			if strings.Contains(source.Log(), "not shared") {
				t.Error("shared memory is taken for private")
			}

			late := s.holdFirst(isFakeWrite)
			from.Shell("(" + writeMarkedBlock("OLD") + " && echo 0 || echo 1) >/tmp/result 2>&1 &")
			s.await(late)
			from.Shell("dd if=/dev/vda of=/dev/null bs=4096 count=1 iflag=direct")
			s.ports[0].Down()
			from.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30})
			from.StartMigration(to)
			rig.Eventually(t, "the source to stop", func() bool { return read().FrontEnd.State != "running" })
			late.Release()
			rig.Eventually(t, "the destination to start", func() bool { return destination.Status().Number("front_end.rings") > 0 })
			handedOver := read()
			if handedOver.FencesRaised == 0 || slices.ContainsFunc(handedOver.Fences, func(f control.Fence) bool { return f.RemainingSeconds > 0 }) {
				t.Errorf("the destination runs with %d fences raised, and these standing: %+v", handedOver.FencesRaised, handedOver.Fences)
			}

			to.WaitReady()
			if got := to.Shell("until [ -s /tmp/result ]; do sleep 0.05; done; head -c 1 /tmp/result; dmesg | grep -i 'I/O error' || true"); got != "0" {
				t.Fatalf("the write ended with %s", got)
			}
			if n := destination.Status().Number("operations.write.requests"); n != 1 {
				t.Errorf("the destination served %d writes", n)
			}
			to.Shell(writeMarkedBlock("NEW"))

			s.ports[0].Up()
			rig.Eventually(t, "the source's path", func() bool { status := read(); return status.LivePaths() == 1 })
			if n := read().Commands; n != handedOver.Commands {
				t.Errorf("the source sent %d commands after the hand-over", n-handedOver.Commands)
			}
			if q == rig.QEMU11 { // 7.2 does not start the rings again
				source.Restart()
				source.WaitLog("holding the rings")
			}
			_, _ = from.TryQMP("quit", nil) // it may end before it answers
			from.Wait()
			source.WaitLog("front end left")
			if got := to.Shell(readMarkedBlock); got != "NEW" {
				t.Errorf("the guest wrote NEW, and reads %q", got)
			}
		})
	}
}
