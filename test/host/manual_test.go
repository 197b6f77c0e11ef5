//go:build e2e

package host

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// TestReadmeBuilds runs the README's first block; test/lab runs the others.
func TestReadmeBuilds(t *testing.T) {
	rig.OnlyInSoak(t)
	makeProgram, err := exec.LookPath("make")
	if err != nil {
		t.Fatal(err)
	}
	term, root := rig.NewTerminal(t), t.TempDir()
	// This machine is not the test's to install on, and "make test" is what runs now.
	term.Provide("sudo", "DESTDIR="+qemu.ShellQuote(root)+` exec "$@"`)
	term.Provide("make", `[ "$1" != test ] || set -- --dry-run test; exec `+makeProgram+` "$@"`)
	rig.Run(t, "git", "clone", "--quiet", "file://"+rig.Checkout(), term.Dir)
	term.Type(rig.Blocks(t, "README.md")[0])
	wantInstalled(t, root, "/usr/local", rig.Run(t, "git", "-C", term.Dir, "rev-parse", "HEAD")[:12])
}

// newTerminal returns a terminal that has the program under test on its PATH.
func newTerminal(t *testing.T) *rig.Terminal {
	t.Helper()
	term := rig.NewTerminal(t)
	if err := os.Symlink(rig.Binary(t), term.Bin+"/vhost-blk-rdma"); err != nil {
		t.Fatal(err)
	}
	return term
}

// bootsTestGuest has the test guest stand in for an operating system on the disk.
func bootsTestGuest(t *testing.T, term *rig.Terminal) (agentSocket string) {
	boot, agent := rig.GuestBoot(t), rig.Dir(t)+"/agent"
	term.EmulateKVM(fmt.Sprintf("-kernel %s -initrd %s -append %s -serial null -serial unix:%s,server=on,wait=off",
		qemu.ShellQuote(boot.Kernel), boot.Initrd, qemu.ShellQuote(boot.Append), agent))
	return agent
}

func TestFirstVMGuide(t *testing.T) {
	term := newTerminal(t)
	agent := bootsTestGuest(t, term)
	serving := func(name string) fileDisk {
		return fileDisk{term.Sidecar(name + ".sock"), filepath.Join(term.Dir, name+".img")}
	}
	page := term.Read("docs/first-vm.md")

	page.RunTo("disk.img &")
	first := serving("disk")
	page.RunTo("config qemu")
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	first.wantOn(t, guest, "vda", 1)

	page.RunTo("data.img &")
	second := serving("data")
	page.RunTo("attach")
	second.wantOn(t, guest, "vdb", 2)
	page.RunTo("detach")
	second.wantGone(t, guest, "vdb")
	if out := page.RunTo("doctor"); !strings.Contains(out, "all of its RAM is shared") {
		t.Errorf("doctor printed:\n%s", out)
	}
}

func TestOperationsPage(t *testing.T) {
	term := newTerminal(t)
	// Other tests' disks may be named vm1 too, and this folder is searched first.
	term.Type(`export XDG_RUNTIME_DIR=$PWD; mkdir vhost-blk-rdma; cd vhost-blk-rdma
printf '%s\n' "socket-path = $PWD/vm1.sock" 'target = null:1G' > vm1.conf
vhost-blk-rdma --config vm1.conf &`)
	sidecar := term.Sidecar("vhost-blk-rdma/vm1.sock")
	page := term.Read("docs/operations.md")

	term.Type("echo 'bandwidth = 1M' >> vm1.conf")
	page.RunTo("--reload")
	if s := sidecar.Status(); s.Number("limits.bandwidth.rate") != 1<<20 {
		t.Errorf("after the reload, the status is %s", s)
	}
	page.RunTo("--write-iops")
	if s := sidecar.Status(); s.Number("limits.write-iops.rate") != 500 || s.Value("limits.bandwidth") != nil || s.Text("log_level") != "debug" {
		t.Errorf("after set, the status is %s", s)
	}
	if out := page.RunTo("status vm1"); !strings.Contains(out, "vm1: live") {
		t.Errorf("status printed:\n%s", out)
	}
	if out := page.RunTo("curl"); !strings.Contains(out, `vhost_blk_rdma_healthy{disk="vm1"} 1`) {
		t.Errorf("the metrics are:\n%s", out)
	}
	if out := term.Type("gunzip < cpu.pprof"); !strings.Contains(out, "nanoseconds") {
		t.Errorf("cpu.pprof is no CPU profile: %q", out)
	}
}

// The page's other block takes minutes; TestFioBenchWritesOnlyWhenTold runs that script.
func TestFioPageRunsBench(t *testing.T) {
	term := newTerminal(t)
	term.Type(rig.Blocks(t, "docs/fio.md")[1])
	if s := term.Sidecar("disk.sock").Status(); s.Number("operations.read.requests") == 0 || s.Number("errors") != 0 {
		t.Errorf("after bench, the status is %s", s)
	}
}

func TestPagesShowWhatConfigPrints(t *testing.T) {
	for page, args := range map[string][]string{
		"docs/first-vm.md": {"config", "qemu", "vm1", "--memory", "1G", "--qemu", "10"},
		"docs/libvirt.md":  {"config", "libvirt", "guest-root"},
	} {
		text, err := os.ReadFile(filepath.Join(rig.Checkout(), page))
		if out := rig.Run(t, rig.Binary(t), args...); err != nil || !strings.Contains(strings.ReplaceAll(string(text), "\\\n", ""), out) {
			t.Errorf("%s does not show this (%v):\n%s", page, err, out)
		}
	}
}
