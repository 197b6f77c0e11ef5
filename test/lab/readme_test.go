//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestReadmeServesAVM(t *testing.T) {
	rig.RequireLab(t)
	const nqn = "nqn.2026-01.com.example:vm1"
	export := rig.Checkout() + "/scripts/nvmet-export"
	rig.Run(t, export, "--address", "192.0.2.1", "--allow-any", "--uuid", "6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60", "--nqn", nqn, rig.File(t, 64<<20))
	t.Cleanup(func() { rig.Run(t, export, "--undo", nqn) })
	term := rig.NewTerminal(t)
	term.EmulateKVM("")
	sidecar := rig.NewSidecar(t)
	sidecar.Socket = term.Dir + "/vm1.sock"

	page := term.Read("README.md")
	page.Skip("make build")
	page.RunTo("--target")
	rig.Eventually(t, "the sidecar", func() bool { return rig.Try(t, sidecar.Binary, "status", sidecar.Socket).Code == 0 })
	page.RunTo("config qemu")
	rig.Eventually(t, "the firmware to read the boot sector", func() bool { return sidecar.Status().Number("operations.read.bytes") >= 512 })
	if s := sidecar.Status(); s.Number("errors") != 0 || s.Text("paths.0.transport") != "rdma" {
		t.Errorf("the status is %s", s)
	}
}
