//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// With --single-writer off, no lock on the whole disk stands between the two processes.
func TestADirectWriteThatOutlivesItsSidecarIsNotOvertaken(t *testing.T) {
	store := rig.NewTarget(t, rig.NamespaceOptions{Stallable: true}).Namespace.Store
	d := faultrig.Start(t, "--blk-file", store.Stalling.Device(), "--direct", "--single-writer", "off")
	d.Write(2, 'a')
	var old *faultrig.Pending
	store.Stalling.Hold(func() { old = d.Begin(0, frontend.TypeWrite, 1, 'o') })
	d.Kill()
	d.Launch()
	d.WaitLog("waiting for the last process's requests")
	store.Stalling.Release()
	d.Must(old.Wait())
	d.Write(1, 'n')
	if got := store.Read(faultrig.Block, 1); got[0] != 'n' {
		t.Errorf("the disk has %q", got)
	}
}
