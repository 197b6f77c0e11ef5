//go:build e2e

package nvmedisk_test

import (
	"path/filepath"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvmedisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestLabExampleServesOverRDMA(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	t.Chdir(rig.Dir(t))
	t.Setenv("DISK_URLS", target.Port.URLByID(target.Namespace))
	servetest.RunExample(t, Example, func(vm *frontend.VM) { verify(t, vm, 30, target.Namespace) })
}

func TestLabGuestMemoryIsRegisteredUntilClose(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	o := nvmedisk.Options{RDMA: rdmaclient.Options{Copy: rdmaclient.CopyAvoid}}
	o.NVMe.LockDir = rig.LockDir(t)
	disk, err := nvmedisk.Open(t.Context(), []string{target.URL}, filepath.Join(rig.Dir(t), "disk.state"), o)
	must(t, err)
	defer disk.Close()
	vm, stop := serve(t, disk)
	verify(t, vm, 30, target.Namespace)
	if host, rdma := disk.Status(), disk.RDMAStatus(); host.BytesZeroCopy == 0 || rdma.PinnedBytes == 0 {
		t.Errorf("no data moved in place: %+v, %+v", host, rdma)
	}
	must(t, vm.Close())
	stop()
	must(t, disk.Close())
	if rdma := disk.RDMAStatus(); rdma.PinnedBytes > 0 || len(rdma.Devices) > 0 {
		t.Errorf("after Close: %+v", rdma)
	}
}
