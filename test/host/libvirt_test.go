//go:build e2e

package host

import (
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// addDisk rewrites a domain's file with "config libvirt", and validates it.
func addDisk(t *testing.T, file string, args ...string) {
	t.Helper()
	text := rig.Run(t, rig.Binary(t), append([]string{"config", "libvirt", "--into", file}, args...)...)
	if err := os.WriteFile(file, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	rig.Run(t, "virt-xml-validate", file, "domain")
}

// startClosedDisk serves a socket that only root can connect to.
func startClosedDisk(t *testing.T) fileDisk {
	t.Helper()
	disk := startFileDisk(t, "closed.sock")
	rig.Run(t, "chmod", "0400", disk.Socket)
	return disk
}

func TestTheGuideShowsTheMetadataThatConfigPrints(t *testing.T) {
	out := rig.Run(t, rig.Binary(t), "config", "libvirt", "root", "--name", "vm1",
		"--target", "nvme+rdma://storage/nqn.2026-01.com.example:vm1-root/uuid.6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60")
	metadata, rest, _ := strings.Cut(strings.TrimPrefix(out, "<!-- In <domain>: -->\n"), "<memoryBacking>")
	if !strings.Contains(rig.Run(t, "cat", rig.Checkout()+"/docs/libvirt.md"), "```xml\n"+metadata+"```") || !strings.Contains(rest, "/vm/vm1/vm1-root.sock") {
		t.Errorf("config printed:\n%s", out)
	}
}

func TestLibvirtBootsLinuxFromTheDisk(t *testing.T) {
	l := rig.StartLibvirt(t)
	image, agent := rig.File(t, 64<<20), rig.Dir(t)+"/agent"
	file := rig.GuestDomain(t, "vm", "pc", agent)
	rig.MoveBootToDisk(t, file, image)
	addDisk(t, file, rig.StartSidecar(t, "--blk-file", image, "--socket-group", l.Group).Socket, "--boot")
	l.Virsh("define", file)
	l.Virsh("start", "vm")
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	guest.WaitDisk("vda")
	if got := guest.Shell("cat /proc/cmdline; head -c 11 /dev/vda | tail -c 8"); !strings.Contains(got, "BOOT_IMAGE=/vmlinuz") || !strings.Contains(got, "SYSLINUX") {
		t.Errorf("the guest did not come from the boot loader on its disk:\n%s", got)
	}
}

func TestHotplugUnderLibvirt(t *testing.T) {
	const name = `-vm "1", <a> & 'b'`
	l := rig.StartLibvirt(t)
	// libvirt itself mangles these three in a socket's path.
	socketName := strings.NewReplacer("'", "", "<", "", "&", "").Replace(awkwardName)
	first := startFileDisk(t, socketName, "--socket-group", l.Group)
	second := startFileDisk(t, socketName, "--socket-group", l.Group)
	agent := rig.Dir(t) + "/agent"
	file := rig.GuestDomain(t, name, "q35", agent)
	addDisk(t, file, first.Socket, "--queues", "2", "--queue-size", "256")
	l.Virsh("define", file)
	on := func(verb string, args ...string) []string {
		return append([]string{verb, "--connect", l.URI, "--domain", name, "--timeout", "5m"}, args...)
	}
	has := func(flag string) bool {
		return strings.Contains(l.Virsh("dumpxml", "--domain="+name, flag), "dev='vdb'")
	}
	const live, saved = "--update-cpu", "--inactive"

	wantRefusal(t, "is not running", on("attach", second.Socket)...)
	l.Virsh("start", "--domain="+name)
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	first.wantOn(t, guest, "vda", 1)

	wantRefusal(t, "has no domain", "attach", second.Socket, "--connect", l.URI, "--domain", "other")
	wantRefusal(t, "already has", on("attach", first.Socket)...)
	wantRefusal(t, "already has a disk vda", on("attach", second.Socket, "--dev", "vda")...)
	wantRefusal(t, "no sidecar listens", on("attach", second.Socket+"x")...)
	// libvirt alone would now hang, and the VM with it.
	wantRefusal(t, "may not connect", on("attach", startClosedDisk(t).Socket)...)
	wantRefusal(t, "broken definition", on("attach", startFileDisk(t, awkwardName, "--socket-group", l.Group).Socket)...)

	r := rig.Try(t, first.Binary, on("attach", second.Socket, "--persistent")...)
	if r.Code != 0 || !strings.HasSuffix(r.Stdout, " as vdb\n") {
		t.Fatalf("attach: %+v", r)
	}
	second.wantOn(t, guest, "vdb", 2)
	// Either the disk survives a restart, or both commands say that it may not.
	if strings.Contains(r.Stderr, "may drop reconnect") {
		wantVMFindings(t, []string{"--connect", l.URI, "--domain", name}, "warning: reconnect")
	} else {
		second.Restart()
		second.wantOn(t, guest, "vdb", 3)
	}
	first.Restart()
	wantRefusal(t, "pcie-root-port", on("attach", startFileDisk(t, "third.sock", "--socket-group", l.Group).Socket)...)

	rig.Run(t, first.Binary, on("detach", second.Socket)...)
	second.wantGone(t, guest, "vdb")
	if has(live) || !has(saved) {
		t.Fatalf("after detach: in the running domain %v, in the saved one %v", has(live), has(saved))
	}
	rig.Run(t, first.Binary, on("attach", second.Socket, "--persistent")...)
	second.wantOn(t, guest, "vdb", 4)
	rig.Run(t, first.Binary, on("detach", second.Socket, "--persistent")...)
	second.wantGone(t, guest, "vdb")
	if has(live) || has(saved) {
		t.Fatalf("after detach --persistent: in the running domain %v, in the saved one %v", has(live), has(saved))
	}

	first.wantOn(t, guest, "vda", 5)
	if info := l.Virsh("dominfo", "--domain="+name); strings.Contains(info, "tainted") {
		t.Errorf("the domain is tainted:\n%s", info)
	}
}

// virsh reports success here, and leaves the disk.
func TestDetachUnderLibvirtReportsADiskThatStays(t *testing.T) {
	l := rig.StartLibvirt(t)
	disk := startFileDisk(t, "disk.sock", "--socket-group", l.Group)
	file := rig.GuestDomain(t, "vm", "pc", "")
	addDisk(t, file, disk.Socket)
	l.Virsh("create", file)
	disk.Stop()
	wantRefusal(t, "still attached; its sidecar is not running", "detach", disk.Socket, "--connect", l.URI, "--domain", "vm", "--timeout", "10s")
}
