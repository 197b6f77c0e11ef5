//go:build e2e

// Package service tests the installed program on a machine that runs systemd and
// libvirt. TestPackage and TestLibvirtHook in test/host boot that machine.
package service

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const (
	program = "/usr/bin/vhost-blk-rdma"
	sockets = "/run/vhost-blk-rdma/"
	records = "/var/lib/vhost-blk-rdma/"
)

func unit(disk string) string { return "vhost-blk-rdma@" + disk }

func property(t *testing.T, disk, name string) string {
	t.Helper()
	return strings.TrimSpace(rig.Run(t, "systemctl", "show", "--value", "--property", name, unit(disk)))
}

func status(t *testing.T, disk string) rig.Status {
	t.Helper()
	s := rig.NewSidecar(t)
	s.Binary, s.Socket = program, sockets+disk+".sock"
	return s.Status()
}

// awaitLive is for a disk on a fabric: on a slow machine, systemctl returns before it serves.
func awaitLive(t *testing.T, disk string) {
	t.Helper()
	rig.Eventually(t, disk+" to serve", func() bool { return status(t, disk).Text("state") == "live" })
}

func want(t *testing.T, what, got, want string) {
	t.Helper()
	if got = strings.TrimSpace(got); got != want {
		t.Errorf("%s is %q, want %q", what, got, want)
	}
}

func logJournalOnFailure(t *testing.T) {
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(rig.Try(t, "journalctl", "--no-pager", "--lines", "120", "_TRANSPORT=stdout", "_TRANSPORT=journal", "_TRANSPORT=syslog").Stdout)
		}
	})
}

func TestService(t *testing.T) {
	rig.RequireLab(t)
	deb := os.Getenv("VBR_PACKAGE")
	if deb == "" {
		t.Fatal("VBR_PACKAGE names no package; run TestPackage in test/host")
	}
	logJournalOnFailure(t)
	// The lab brings a build of its own, which would come first on the PATH.
	rig.Run(t, "rm", "-f", "/usr/local/bin/vhost-blk-rdma")
	term := rig.NewTerminal(t)
	term.Provide("sudo", `exec "$@"`)
	rig.Run(t, "ln", "-s", filepath.Dir(deb), term.Dir+"/dist")
	page := term.Read("docs/libvirt.md")
	page.Skip("make package")
	page.RunTo("apt-get install")
	page.Skip("dnf install") // Debian has no use for it; test/packages installs the .rpm with rpm.
	want(t, "what systemd-analyze verify finds", rig.Try(t, "systemd-analyze", "verify", "--man=no", unit("disk")+".service", sidecarUnit+".service").Stderr, "")

	t.Run("file disk", testFileDisk)
	t.Run("wrong settings", testWrongSettings)
	t.Run("storage down", testStopWhileStorageIsDown)
	t.Run("panic", testAPanicRestartsTheService)
	t.Run("reload", testReload)
	t.Run("dead target", testLibvirtStartsBesideDeadTargets)
	t.Run("own user and device", testDropIns)
	t.Run("state files", testStateFiles)
	t.Run("kills", testKills)
	followHookGuide(t, term, page)
	followPerDiskGuide(t, page)

	files := rig.Run(t, "dpkg", "--listfiles", "vhost-blk-rdma")
	rig.Run(t, "dpkg", "--purge", "vhost-blk-rdma")
	for file := range strings.Lines(files + sockets) {
		file = strings.TrimSpace(file)
		if info, err := os.Lstat(file); err == nil && (!info.IsDir() || strings.Contains(file, "vhost-blk-rdma")) && info.Mode().Type() != os.ModeSymlink {
			t.Errorf("%s is left", file)
		}
	}
	want(t, "the state files that are left", rig.Run(t, "find", "/var/lib", "-path", "*vhost-blk-rdma*", "-name", "*.state*"), "")
	want(t, "what still runs", rig.Try(t, "pgrep", "--uid", "vhost-blk-rdma").Stdout, "")
	want(t, "what is still enabled", rig.Run(t, "find", "/etc/systemd", "-name", "vhost-blk-rdma*"), "")
	rig.Run(t, "test", "-s", "/var/lib/vhost-blk-rdma/file.img", "-a", "-s", "/etc/vhost-blk-rdma/file.conf")
}

func testFileDisk(t *testing.T) {
	const socket = sockets + "file.sock"
	rig.NewTerminal(t).Type(`runuser -u vhost-blk-rdma -- truncate -s 8M /var/lib/vhost-blk-rdma/file.img
		echo blk-file = /var/lib/vhost-blk-rdma/file.img >/etc/vhost-blk-rdma/file.conf
		systemctl enable --now vhost-blk-rdma@file`)
	rig.QemuIO(t, socket, "write -P 0x5a 4k 64k", "read -P 0x5a 4k 64k")
	want(t, "the sockets' access", rig.Run(t, "stat", "--printf", "%U %a,", socket, socket+".ctl"), "vhost-blk-rdma 600,vhost-blk-rdma 600,")

	rig.Run(t, "systemctl", "stop", unit("file"))
	rig.Eventually(t, "the socket to go with its service", func() bool { return !rig.Listening(socket) })
	want(t, "the stopped service's result", property(t, "file", "Result"), "success")
	rig.Run(t, "systemctl", "start", unit("file"))
	rig.QemuIO(t, socket, "read -P 0x5a 4k 64k")
}

func testWrongSettings(t *testing.T) {
	rig.Run(t, "sh", "-c", "echo tagret = null:1G >/etc/vhost-blk-rdma/wrong.conf")
	if rig.Try(t, "systemctl", "start", unit("wrong")).Code == 0 {
		t.Error("an instance with wrong settings started")
	}
	want(t, "its state", property(t, "wrong", "ActiveState"), "failed")
	rig.Eventually(t, "the journal to name the right key", func() bool {
		return strings.Contains(rig.Run(t, "journalctl", "--output=cat", "--identifier", unit("wrong")), "target")
	})
}

// A VM that waits in the socket's backlog must not bring a stopped service back.
func testStopWhileStorageIsDown(t *testing.T) {
	rig.Run(t, "sh", "-c", fmt.Sprintf("echo target = nvme+tcp://127.0.0.1:%d/nqn.2026-01.com.example:none >/etc/vhost-blk-rdma/down.conf", rig.FreePort(t)))
	if rig.Try(t, "systemctl", "start", unit("down")).Code == 0 {
		t.Error("an instance without storage reported that it is ready")
	}
	vm, err := net.Dial("unix", sockets+"down.sock")
	if err != nil {
		t.Fatal(err)
	}
	defer vm.Close()
	rig.Eventually(t, "further attempts", func() bool { n := property(t, "down", "NRestarts"); return n != "0" && n != "1" })
	rig.Run(t, "systemctl", "stop", unit("down"))
	_ = vm.SetDeadline(time.Now().Add(time.Minute))
	if _, err := vm.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the waiting connection was not closed: %v", err)
	}
	if state := property(t, "down", "ActiveState"); state != "inactive" && state != "failed" {
		t.Errorf("the stopped service is %s", state)
	}
}

// testDropIns applies both changes that docs/security.md describes.
func testDropIns(t *testing.T) {
	rig.NewTerminal(t).Type(`device=$(losetup --find --show ` + rig.File(t, 8<<20) + `)
		chgrp disk $device; chmod 660 $device
		echo blk-file = $device >/etc/vhost-blk-rdma/own.conf
		cd /run/systemd/system; mkdir vhost-blk-rdma@own.{service,socket}.d
		printf '%s\n' [Service] User=lab SupplementaryGroups={vhost-blk-rdma,disk} "DeviceAllow=$device rw" >vhost-blk-rdma@own.service.d/own.conf
		printf '%s\n' [Socket] SocketUser=lab >vhost-blk-rdma@own.socket.d/own.conf
		systemctl daemon-reload
		systemctl start vhost-blk-rdma@own`)
	want(t, "the service's user", rig.Run(t, "ps", "-o", "user=", property(t, "own", "MainPID")), "lab")
	rig.QemuIO(t, sockets+"own.sock", "write -P 0x5a 4k 64k", "read -P 0x5a 4k 64k")
	rig.Run(t, "systemctl", "stop", unit("own"))
}

// An instance with a user of its own has a state file too, and a setting can put it elsewhere.
func testStateFiles(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	term := rig.NewTerminal(t)
	const serve = "\nsystemctl start vhost-blk-rdma@own; until vhost-blk-rdma status own; do sleep 1; done; systemctl stop vhost-blk-rdma@own"
	term.Type("printf '%s\\n' 'target = " + target.URL + "' 'state-file = " + sockets + "chosen' >/etc/vhost-blk-rdma/own.conf" + serve)
	rig.Run(t, "test", "-s", sockets+"chosen", "-a", "!", "-e", records+"own.state")
	term.Type("sed -i /state-file/d /etc/vhost-blk-rdma/own.conf" + serve)
	want(t, "the state file's access", rig.Run(t, "stat", "--printf", "%U %a", records+"own.state"), "lab 600")
}

func followPerDiskGuide(t *testing.T, page *rig.Page) {
	for disk, uuid := range map[string]string{"guest-root": "0b7e5c1a-52d8-4c3f-8e19-7a4d2f6b9c01", "guest-data": "d94a3e70-1f6b-4a82-b5c3-2e8f0a7d6b02"} {
		rig.Run(t, "nvmet-export", "--address", "storage", "--allow-any", "--uuid", uuid, "--nqn", "nqn.2026-01.com.example:"+disk, rig.File(t, 64<<20))
	}
	agent := rig.Dir(t) + "/agent"
	// libvirt's first look at each QEMU is slow under emulation, and doctor has a time limit.
	rig.Run(t, "virsh", "capabilities")
	rig.Run(t, "virsh", "define", rig.GuestDomain(t, "guest", "pc", agent))
	defer rig.Try(t, "virsh", "destroy", "guest")

	page.RunTo("enable --now")
	awaitLive(t, "guest-root")
	want(t, "the service's user", rig.Run(t, "ps", "-o", "user:20=", property(t, "guest-root", "MainPID")), "vhost-blk-rdma")
	t.Log(rig.Run(t, "sh", "-c", "systemd-analyze security --threshold=29 "+unit("guest-root")+" >/tmp/score && tail -n 1 /tmp/score"))
	t.Log(page.RunTo("virsh start"))
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	guest.WritePattern("vda", 2<<20, 4096, 9)
	t.Log("the guest is up")
	kill(t, "guest-root", 1)
	guest.VerifyPattern("vda", 2<<20, 4096, 9)
	t.Log("the guest's disk survived a kill")

	page.RunTo("attach guest-data")
	guest.WaitDisk("vdb")
	want(t, "the new disk's serial", guest.Shell("cat /sys/block/vdb/serial"), "data")
	guest.WritePattern("vdb", 0, 128<<10, 7)
	rig.Run(t, "systemctl", "restart", unit("guest-data"))
	guest.VerifyPattern("vdb", 0, 128<<10, 7)
	page.RunTo("detach guest-data")
	want(t, "the guest's disks", guest.Shell("ls /sys/block | grep vd"), "vda")
	t.Log(page.RunTo("status"))
	if info := rig.Run(t, "virsh", "dominfo", "guest"); strings.Contains(info, "tainted") {
		t.Errorf("the domain is tainted:\n%s", info)
	}

	rig.Run(t, "sh", "-ec", "sed -i /socket-group/d /etc/vhost-blk-rdma/guest-data.conf; systemctl start "+unit("guest-data"))
	for _, verb := range []string{"attach", "doctor"} {
		r := rig.Try(t, program, verb, "--socket-path", sockets+"guest-data.sock", "--domain", "guest")
		if text := strings.Join(strings.Fields(r.Stdout+r.Stderr), " "); r.Code != 1 || !strings.Contains(text, "libvirt-qemu, who may not") || !strings.Contains(text, "socket-group = kvm") {
			t.Errorf("%s on a closed socket: exit code %d\n%s", verb, r.Code, text)
		}
	}

	// An access list stands in for a security policy: permission bits do not show
	// that it keeps QEMU out, and libvirt alone would hang the VM. This is version 2,
	// then the owner rw, user 1 rw, the group nothing, the mask rw, others nothing.
	acl, _ := hex.DecodeString("02000000" + "01000600ffffffff" + "0200060001000000" + "04000000ffffffff" + "10000600ffffffff" + "20000000ffffffff")
	if err := syscall.Setxattr(sockets+"guest-data.sock", "system.posix_acl_access", acl, 0); err != nil {
		t.Fatal(err)
	}
	if r := rig.Try(t, program, "attach", "guest-data", "--domain", "guest"); !strings.Contains(r.Stderr, "Permission denied; let QEMU in") {
		t.Fatalf("attach on a forbidden socket: %+v", r)
	}
	guest.VerifyPattern("vda", 2<<20, 4096, 9)
}

// kill sends an instance SIGKILL for the nth time, and waits for its successor.
func kill(t *testing.T, disk string, n int) {
	t.Helper()
	rig.Run(t, "systemctl", "kill", "--signal=KILL", unit(disk))
	rig.Eventually(t, "the restart", func() bool {
		return property(t, disk, "NRestarts") == fmt.Sprint(n) && property(t, disk, "ActiveState") == "active"
	})
}

func testKills(t *testing.T) {
	const disk, path, kills = "rdma", sockets + "rdma.sock", 2
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	rig.Run(t, "sh", "-c", `printf '%s\n' "$@" >/etc/vhost-blk-rdma/rdma.conf`, "sh", "target = "+target.URL, "socket-group = kvm")
	rig.Run(t, "systemctl", "start", unit(disk))
	defer rig.Try(t, "systemctl", "stop", unit(disk))
	awaitLive(t, disk)
	socket := func() string { return rig.Run(t, "stat", "--printf", "%i %G %a", path) }
	before := socket()

	vm, err := frontend.Dial(path, frontend.Options{Reconnect: true, Timeout: rig.Patience})
	if err != nil {
		t.Fatal(err)
	}
	defer vm.Close()
	load, err := loadtest.NewVerifier(vm, loadtest.Load{Seed: 1, Depth: 8, MaxSize: 32 << 10, Length: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	var running sync.WaitGroup
	running.Go(func() {
		_, err := load.Run(ctx)
		ended <- err
	})
	defer running.Wait()
	defer stop()
	for n := range kills + 1 {
		if n > 0 {
			kill(t, disk, n)
		}
		goal := load.Completed() + 100
		rig.Eventually(t, "progress", func() bool { return load.Completed() >= goal || len(ended) > 0 })
	}
	stop()
	if err := errors.Join(<-ended, load.Check(target.Namespace)); err != nil {
		t.Fatal(err)
	}
	want(t, "the socket after the restarts", socket(), before)
	rig.Run(t, "test", "-s", records+disk+".state")
	want(t, "where the state file beside the socket leads", rig.Run(t, "readlink", path+".state"), records+disk+".state")

	// Every sidecar on the host must see a lock that this one takes.
	const lock = "/dev/shm/service-test.lock"
	rig.Run(t, "nsenter", "--target", property(t, disk, "MainPID"), "--mount", "--ipc", "setpriv", "--reuid", "vhost-blk-rdma", "flock", lock, "true")
	rig.Run(t, "rm", lock)

	// A sandbox that denied pinning or its stale-page detector would leave a
	// disk that works, and copies everything.
	s := status(t, disk)
	if s.Number("bytes_zero_copy") == 0 || s.Text("reg_mode") != "direct" || s.Text("rdma.detector") != "userfaultfd" {
		t.Errorf("the sandbox costs the disk its fast path: %s", s)
	}
	t.Logf("%d verified requests across %d kills", load.Completed(), kills)
}
