//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestReadmeServesAVM(t *testing.T) {
	exportVM1(t)
	term := newHypervisor(t, "host-a")
	term.EmulateKVM("")

	page := term.Read("README.md")
	page.Skip("make build")
	page.RunTo("--target")
	sidecar := term.Sidecar("vm1.sock")
	page.RunTo("config qemu")
	rig.Eventually(t, "the firmware to read the boot sector", func() bool { return sidecar.Status().Number("operations.read.bytes") >= 512 })
	if s := sidecar.Status(); s.Number("errors") != 0 || s.Text("paths.0.transport") != "rdma" {
		t.Errorf("the status is %s", s)
	}
}
