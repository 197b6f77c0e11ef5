//go:build e2e

package service

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// followHookGuide runs the hook's part of docs/libvirt.md with a Linux guest.
func followHookGuide(t *testing.T, term *rig.Terminal, page *rig.Page) {
	for disk, uuid := range map[string]string{
		"vm1-root": "6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60",
		"vm1-logs": "2c8d7f31-95be-4d06-a1f4-7e3b6a9c0d52",
		"vm1-data": "a47e09c5-6b1d-4f38-8c72-5d0e9f1a3b84",
	} {
		rig.Run(t, "nvmet-export", "--address", "storage", "--allow-any", "--uuid", uuid, "--nqn", "nqn.2026-01.com.example:"+disk, rig.File(t, 64<<20))
	}
	rig.Run(t, "systemctl", "start", "libvirtd")
	agent := rig.Dir(t) + "/agent"
	file := rig.GuestDomain(t, "vm1", "pc", agent)
	rig.Run(t, "virsh", "define", file)
	defer rig.Try(t, "virsh", "destroy", "vm1")
	second := rig.StartSecondHost(t, rig.BootFolders(t, file)...)
	second.Run("mkdir", "-m", "777", filepath.Dir(agent))
	// virsh passes the command for the other host last.
	term.Provide("ssh", `for last; do :; done; exec nsenter --all --target `+second.PID()+` sh -c "$last"`)

	page.RunTo("virsh start vm1")
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	want(t, "the second disk's serial", guest.Shell("cat /sys/block/vdb/serial"), "logs")
	if out := page.RunTo("status vm1/root"); !strings.Contains(out, "live") {
		t.Errorf("status printed:\n%s", out)
	}

	page.RunTo("attach data")
	guest.WaitDisk("vdc")
	disks := []string{"vda", "vdb", "vdc"}
	for i, disk := range disks {
		guest.WritePattern(disk, 2<<20, 64<<10, uint64(i+1))
	}
	verify := func(guest *rig.Agent) {
		t.Helper()
		for i, disk := range disks {
			guest.VerifyPattern(disk, 2<<20, 64<<10, uint64(i+1))
		}
	}
	page.RunTo("detach logs")
	want(t, "the guest's disks", guest.Shell("echo /sys/block/vd*"), "/sys/block/vda /sys/block/vdc")
	rig.Run(t, program, "attach", "logs", "--domain", "vm1", "--target", "nvme+rdma://storage/nqn.2026-01.com.example:vm1-logs")
	guest.WaitDisk("vdb")

	guest.StartLoad(workload.Options{Disk: "vdc", Size: 256 << 10})
	guest.WaitProgress(20)
	rig.Run(t, "systemctl", "kill", "--signal=KILL", "vhost-blk-rdma-vm@vm1")
	guest.WaitProgress(50)
	page.RunTo("virsh migrate")
	wantNothingLeft(t)
	guest = rig.DialAgent(t, "/proc/"+second.PID()+"/root"+agent)
	guest.WaitProgress(50)
	guest.StopLoad()
	verify(guest)
	second.Run("virsh", "destroy", "vm1")
	wantNothingLeftOn(t, second)
	second.PowerOff()
}
