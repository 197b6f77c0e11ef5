//go:build e2e

package service

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func configure(t *testing.T, disk string, lines ...string) {
	t.Helper()
	if err := os.WriteFile("/etc/vhost-blk-rdma/"+disk+".conf", []byte(strings.Join(lines, "\n")), 0o644); err != nil {
		t.Fatal(err)
	}
}

func awaitJournal(t *testing.T, disk, text string) {
	t.Helper()
	rig.Eventually(t, "the journal to say: "+text, func() bool {
		return strings.Contains(rig.Run(t, "journalctl", "--output=cat", "--identifier", unit(disk)), text)
	})
}

func testAPanicRestartsTheService(t *testing.T) {
	const disk = "panic"
	crashing := os.Getenv("VBR_CRASHING_BINARY")
	if crashing == "" {
		t.Fatal("VBR_CRASHING_BINARY names no program; run TestPackage in test/host")
	}
	rig.Run(t, "mv", program, program+".packaged")
	defer rig.Run(t, "mv", program+".packaged", program)
	rig.Run(t, "install", crashing, program)
	configure(t, disk, "target = null:1G")
	rig.Run(t, "systemctl", "start", unit(disk))
	defer rig.Try(t, "systemctl", "stop", unit(disk))

	for n, crash := range []struct{ signal, report string }{{"USR1", "panic: "}, {"USR2", "fatal error: "}} {
		rig.Run(t, "systemctl", "kill", "--signal="+crash.signal, unit(disk))
		awaitJournal(t, disk, crash.report)
		rig.Eventually(t, "the restart", func() bool {
			return property(t, disk, "NRestarts") == fmt.Sprint(n+1) && property(t, disk, "ActiveState") == "active"
		})
		rig.QemuIO(t, sockets+disk+".sock", "read 0 4k")
	}
}

func testReload(t *testing.T) {
	const disk = "reload"
	configure(t, disk, "target = null:1G")
	rig.Run(t, "systemctl", "start", unit(disk))
	defer rig.Try(t, "systemctl", "stop", unit(disk))
	pid := property(t, disk, "MainPID")

	configure(t, disk, "target = null:1G", "iops = 500", "serial = new")
	rig.Run(t, "systemctl", "reload", unit(disk))
	awaitJournal(t, disk, "settings=serial")
	configure(t, disk, "target = null:1G", "ipos = 5")
	if rig.Try(t, "systemctl", "reload", unit(disk)).Code == 0 {
		t.Error("the reload of a bad file succeeded")
	}
	awaitJournal(t, disk, "unknown key")
	want(t, "the limit", fmt.Sprint(status(t, disk).Value("limits.iops.rate")), "500")
	want(t, "the service's process", property(t, disk, "MainPID"), pid)
}

func testLibvirtStartsBesideDeadTargets(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	const nqn = "/nqn.2026-01.com.example:none"
	refused := fmt.Sprintf("target = nvme+tcp://127.0.0.1:%d%s", rig.FreePort(t), nqn)
	configure(t, "waiting", refused, "connect-later = yes")
	configure(t, "refused", refused)
	configure(t, "silent", "target = nvme+tcp://"+silent.Addr().String()+nqn)
	disks := []string{unit("waiting"), unit("refused"), unit("silent")}
	defer rig.Try(t, "systemctl", append([]string{"stop"}, disks...)...)

	// If the disk that waits held libvirt up, it would do so until systemd gave up on
	// its start, and would then be restarted.
	rig.Try(t, "systemctl", "stop", "libvirtd")
	rig.Run(t, "systemctl", append([]string{"start", "--no-block"}, disks...)...)
	t.Logf("the start of libvirtd took %v", rig.Try(t, "systemctl", "start", "libvirtd").Elapsed)
	want(t, "libvirtd's state", rig.Try(t, "systemctl", "is-active", "libvirtd").Stdout, "active")
	want(t, "the waiting disk's unit", property(t, "waiting", "ActiveState"), "active")
	want(t, "its restarts", property(t, "waiting", "NRestarts"), "0")
	want(t, "its status line", property(t, "waiting", "StatusText"), "Waiting for storage")
	want(t, "its state", status(t, "waiting").Text("state"), "connecting")
	if before := property(t, "waiting", "Before"); !strings.Contains(before, "libvirt-guests.service") {
		t.Errorf("the disk may stop before its VM; it is ordered before %s", before)
	}
	t.Logf("a restart of libvirtd took %v", rig.Try(t, "systemctl", "restart", "libvirtd").Elapsed)
	want(t, "libvirtd's state after a restart", rig.Try(t, "systemctl", "is-active", "libvirtd").Stdout, "active")
}
