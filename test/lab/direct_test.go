//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestDirectThroughTheKernelsInitiator(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	d := faultrig.Start(t, "--blk-file", rig.ConnectInitiator(t, target.URL).Disk(), "--direct")
	load := d.StartLoad(loadtest.Load{Seed: 1, Length: 1 << 20, Depth: 4, MaxSize: 16 << 10, PunchEvery: 20})
	load.Advance(200)
	d.Restart()
	load.Advance(200)
	load.Finish(target.Namespace)
}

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
