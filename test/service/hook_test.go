//go:build e2e

package service

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const (
	// libvirt names the pid file of such a domain in a way of its own.
	awkwardDomain = `-vm "1" <a> & 'b'`
	theDomain     = "--domain=" + awkwardDomain
	patience      = "--timeout=5m"
	sidecarUnit   = "vhost-blk-rdma-vm@vm"
)

// hookTest is a domain with the echo guest, whose sidecar is called "vm".
type hookTest struct {
	port    *rig.Port
	volumes map[string]*rig.Namespace
	bare    string // the domain's file, without disks
	second  *rig.SecondHost
}

// TestHook leaves it to the hook to start and stop each sidecar.
func TestHook(t *testing.T) {
	rig.RequireLab(t)
	staged := os.Getenv("VBR_STAGED")
	if staged == "" {
		t.Fatal("VBR_STAGED names no installed files; run TestLibvirtHook in test/host")
	}
	logJournalOnFailure(t)
	// libvirt runs already, as on a host in use.
	rig.Run(t, "sh", "-ec", `systemctl start libvirtd; cp -R "$1"/usr "$1"/etc /; "$2" configure`, "sh", staged, rig.Checkout()+"/packaging/postinst")

	subsystem := rig.NewSubsystem(t)
	h := &hookTest{volumes: map[string]*rig.Namespace{}}
	for _, disk := range []string{"root", "a", "b", "hot", "spare"} {
		h.volumes[disk] = subsystem.AddNamespace(rig.NamespaceOptions{})
	}
	h.port = subsystem.AddPort(rig.RDMA, "192.0.2.1")
	h.bare = rig.EchoDomain(t, awkwardDomain, h.volumes["root"].Store)
	rig.Run(t, "virsh", "define", h.bare)
	h.second = rig.StartSecondHost(t)
	defer rig.Try(t, "virsh", "destroy", theDomain)

	for _, step := range []struct {
		name string
		run  func(*testing.T)
		soak bool
	}{
		{"failed starts", h.testFailedStarts, false},
		{"no metadata", h.testNoMetadata, true},
		{"own user and key", h.testOwnUserAndKey, true},
		{"start", h.testStart, false},
		{"other processes", h.testOtherProcesses, false},
		{"clone", h.testClone, false},
		{"failed attach", h.testFailedAttach, true},
		{"attach", h.testAttach, false},
		{"kill", h.testKill, false},
		{"backup and move", h.testBackupAndMove, false},
		{"libvirtd restart", h.testLibvirtRestart, true},
		{"managed save", h.testManagedSave, true},
		{"failed migrations", h.testFailedMigrations, true},
		{"migrate and destroy", h.testMigrateAndDestroy, false},
		{"detach", h.testDetach, true},
		{"host shutdown", h.testHostShutdown, true},
	} {
		if (!step.soak || rig.Soak()) && !t.Run(step.name, step.run) {
			return
		}
	}
}

func (h *hookTest) url(disk string) string { return h.port.URLByID(h.volumes[disk]) }

func (h *hookTest) echo(t *testing.T, disks ...string) {
	t.Helper()
	var stores []*rig.Store
	for _, disk := range disks {
		stores = append(stores, h.volumes[disk].Store)
	}
	rig.WaitEcho(t, stores...)
}

func writeXML(t *testing.T, text string) (file string) {
	t.Helper()
	file = rig.Dir(t) + "/domain.xml"
	if err := os.WriteFile(file, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return file
}

// withDisk returns the XML in a file with one more disk in its sidecar.
func withDisk(t *testing.T, file string, args ...string) string {
	t.Helper()
	return rig.Run(t, program, append([]string{"config", "libvirt", "--name", "vm", "--into", file}, args...)...)
}

func definition(t *testing.T, flags ...string) string {
	t.Helper()
	return rig.Run(t, "virsh", append([]string{"dumpxml", theDomain}, flags...)...)
}

func sidecarProperty(t *testing.T, name string) string {
	t.Helper()
	return strings.TrimSpace(rig.Run(t, "systemctl", "show", "--value", "--property", name, sidecarUnit))
}

func wantFailure(t *testing.T, cause, name string, args ...string) {
	t.Helper()
	r := rig.Try(t, name, args...)
	if r.Code == 0 || !strings.Contains(r.Stderr, cause) {
		t.Fatalf("%s %q did not fail with %q: %+v", name, args, cause, r)
	}
	t.Logf("after %v: %s", r.Elapsed.Round(time.Second), r.Stderr)
}

// leftovers prints the units, processes, users and files that the hook has left.
const leftovers = `systemctl list-units --state=active,activating,deactivating,failed --plain --no-legend 'vhost-blk-rdma-vm*'
	pgrep --list-full --ns $$ --nslist pid --full '^/usr/bin/vhost-blk-rdma .*--socket-dir'
	find /run/vhost-blk-rdma/vm /run/systemd/dynamic-uid -mindepth 1 2>/dev/null
	find /var/lib/private/vhost-blk-rdma-vm ! -type d ! -name '*.state*' ! -name '*.permanent' ! -name '*.move' 2>/dev/null
	true`

func wantNothingLeft(t *testing.T) {
	t.Helper()
	want(t, "what is left", rig.Run(t, "sh", "-c", leftovers), "")
}

func wantNothingLeftOn(t *testing.T, host *rig.SecondHost) {
	t.Helper()
	want(t, "what is left on the second host", host.Run("sh", "-c", leftovers), "")
}

func (h *hookTest) testFailedStarts(t *testing.T) {
	good := withDisk(t, writeXML(t, definition(t)), "root", "--target", h.url("root"), "--set", "iops=100")
	fails := func(cause string, edits ...string) {
		t.Helper()
		wantFailure(t, cause, "virsh", "create", writeXML(t, strings.NewReplacer(edits...).Replace(good)))
		wantNothingLeft(t)
	}
	fails(`a domain cannot set "state-file"`, "vbr:iops", "vbr:state-file")
	fails("disk root: cannot reach its storage", h.url("root"), fmt.Sprintf("nvme+tcp://127.0.0.1:%d/nqn.2026-01.com.example:none", rig.FreePort(t)))
	if !rig.Soak() {
		return
	}
	fails(`"many"`, ">100<", ">many<")
	fails("no disk in the domain's <metadata> has that socket", `name="root"`, `name="other"`)
	fails("disk root: cannot reach its storage", h.volumes["root"].UUID, "11111111-2222-4333-8444-555555555555")
	// QEMU itself fails, after the hook has done its part.
	fails("queue size", `type="raw"`, `type="raw" queue_size="32768"`)

	const defaults = "/etc/vhost-blk-rdma/libvirt.defaults"
	rig.Run(t, "sh", "-c", "echo wrokers = 2 >"+defaults)
	fails(defaults + `:1: unknown key "wrokers"`)
	rig.Run(t, "truncate", "--size=0", defaults)
}

// Not even a broken program is in the way of other domains.
func (h *hookTest) testNoMetadata(t *testing.T) {
	rig.Run(t, "mv", program, program+".away")
	defer rig.Run(t, "mv", program+".away", program)
	rig.Run(t, "virsh", "start", theDomain)
	rig.Run(t, "systemctl", "restart", "libvirtd")
	want(t, "the domain's state", rig.Run(t, "virsh", "domstate", theDomain), "running")
	wantNothingLeft(t)
	rig.Run(t, "virsh", "destroy", theDomain)
}

// testOwnUserAndKey keeps a VM apart in both ways that docs/security.md describes.
func (h *hookTest) testOwnUserAndKey(t *testing.T) {
	const nqn, key = "nqn.2026-01.com.example:vm", "DHHC-1:00:ia6zGodOr4SEG0Zzaw398rpY0wqipUWj4jWjUh4HWUz6aQ2n:"
	subsystem := rig.NewSubsystem(t)
	subsystem.AllowHost(nqn, rig.Auth{Key: key})
	volume := subsystem.AddNamespace(rig.NamespaceOptions{})
	volume.Write(0, h.volumes["root"].Read(0, 512))
	url := subsystem.AddPort(rig.RDMA, "192.0.2.1").URLByID(volume)
	rig.Run(t, "sh", "-ec", `(umask 077; echo "$2" >/etc/vhost-blk-rdma/vm.key)
		printf '%s\n' [Service] LoadCredential=key:/etc/vhost-blk-rdma/vm.key Environment=VHOST_BLK_RDMA_DHCHAP_SECRET_FILE=%d/key \
			"Environment=VHOST_BLK_RDMA_HOSTNQN=$1" | systemctl edit --stdin "$3"`, "sh", nqn, key, sidecarUnit)
	defer rig.Run(t, "systemctl", "revert", sidecarUnit)

	// libvirt keeps files for QEMU here, and Debian lets only the default user in.
	rig.Run(t, "chmod", "o+x", "/var/lib/libvirt/qemu")
	const label = "<seclabel type='static' model='dac' relabel='yes'><label>lab:lab</label></seclabel></domain>"
	domain := withDisk(t, writeXML(t, definition(t)), "own", "--boot", "--target", url)
	rig.Run(t, "virsh", "create", writeXML(t, strings.Replace(domain, "</domain>", label, 1)))
	// A later step counts the records and the locks.
	defer rig.Run(t, "sh", "-c", "rm -r /var/lib/private/vhost-blk-rdma-vm/vm /dev/shm/vhost-blk-rdma-*.lock")
	defer rig.Run(t, "virsh", "destroy", theDomain)
	rig.WaitEcho(t, volume.Store)
	want(t, "who may enter the socket folder", rig.Run(t, "stat", "--printf", "%G %a", sockets+"vm/vm"), "lab 710")
}

func (h *hookTest) testStart(t *testing.T) {
	file := writeXML(t, withDisk(t, writeXML(t, definition(t)), "root", "--boot", "--target", h.url("root")))
	for _, disk := range []string{"a", "b"} {
		file = writeXML(t, withDisk(t, file, disk, "--target", h.url(disk), "--set", "serial="+awkwardDomain))
	}
	rig.Run(t, "virsh", "define", file)
	rig.Run(t, "virsh", "start", theDomain)
	h.echo(t, "root", "a", "b")

	s := status(t, "vm/vm/vm-a")
	want(t, "the disk's serial", s.Text("disk.serial"), awkwardDomain)
	if s.Text("reg_mode") != "direct" || s.Text("rdma.detector") != "userfaultfd" {
		t.Errorf("the sandbox costs the disk its fast path: %s", s)
	}
	want(t, "the sidecar's user", rig.Run(t, "sh", "-c", `readlink /run/systemd/dynamic-uid/direct:$(stat -c %u /proc/$1)`, "sh", sidecarProperty(t, "MainPID")), "vbr-vm")
}

// The disk is one that the VM does not have, since a busy socket turns everybody away.
func (h *hookTest) testOtherProcesses(t *testing.T) {
	const socket = sockets + "vm/vm/vm-free.sock"
	rig.Run(t, program, "disk", "add", "vm", "free", "--target", "null:1M")
	defer rig.Run(t, program, "disk", "remove", "vm", "free")
	// This is GET_FEATURES, to which a sidecar answers with 20 bytes.
	const ask = `printf '\1\0\0\0\1\0\0\0\0\0\0\0' | setpriv --reuid "$1" --regid "$1" --init-groups socat -d -d -t 5 - "UNIX:$2"`

	r := rig.Try(t, "sh", "-c", ask, "sh", "libvirt-qemu", socket)
	if !strings.Contains(r.Stderr, "successfully connected") || r.Stdout != "" {
		t.Errorf("another process of QEMU's user was not dropped by the sidecar: %+v", r)
	}
	if r := rig.Try(t, "sh", "-c", ask, "sh", "lab", socket); !strings.Contains(r.Stderr, "Permission denied") {
		t.Errorf("another user reached the socket: %+v", r)
	}
}

// libvirt runs "release" after the clone's failed start, with the original's metadata.
func (h *hookTest) testClone(t *testing.T) {
	pid := sidecarProperty(t, "MainPID")
	clone := rig.Run(t, "sed", "s,<name>.*,<name>clone</name>,; /<uuid>/d", writeXML(t, definition(t, "--inactive")))
	wantFailure(t, "already serves the domain", "virsh", "create", writeXML(t, clone))
	want(t, "the original's sidecar", sidecarProperty(t, "MainPID"), pid)
}

func (h *hookTest) testFailedAttach(t *testing.T) {
	state := func() string {
		return definition(t) + definition(t, "--inactive") + rig.Run(t, "find", sockets+"vm", "-type", "s", "-name", "*hot*")
	}
	before := strings.TrimSpace(state())
	// This fails at the last step.
	wantFailure(t, "already has a disk vda", program, "attach", "hot", theDomain, patience, "--persistent", "--dev", "vda", "--target", h.url("hot"))
	wantFailure(t, "cannot reach its storage", program, "attach", "hot", theDomain, patience, "--target", h.port.URL()+"-absent")
	wantFailure(t, "with other settings", program, "attach", "a", theDomain, patience, "--target", h.url("hot"))
	wantFailure(t, "already has", program, "attach", "a", theDomain, patience)
	want(t, "the domain and its sidecar", state(), before)
}

func (h *hookTest) testAttach(t *testing.T) {
	out := rig.Run(t, program, "attach", "hot", theDomain, patience, "--target", h.url("hot"), "--json")
	var result struct{ Socket, Device string }
	if err := json.Unmarshal([]byte(out), &result); err != nil || result.Device != "vdd" || result.Socket != sockets+"vm/vm/vm-hot.sock" {
		t.Errorf("attach printed %s (%v)", out, err)
	}
	if strings.Contains(definition(t, "--inactive"), h.volumes["hot"].UUID) {
		t.Error("the saved definition has the disk, without --persistent")
	}
	rig.Run(t, "virsh", "reset", theDomain)
	h.echo(t, "root", "a", "b", "hot")
}

func (h *hookTest) testKill(t *testing.T) {
	rig.Run(t, "systemctl", "kill", "--signal=KILL", sidecarUnit)
	rig.Eventually(t, "the restart", func() bool { return sidecarProperty(t, "NRestarts") == "1" })
	h.echo(t, "root", "a", "b", "hot")
	if rig.Soak() {
		// This is how an upgrade reaches a running VM.
		rig.Run(t, "systemctl", "restart", sidecarUnit)
		h.echo(t, "root", "a", "b", "hot")
	}
}

// The later steps migrate and start the domain with the metadata that the move has edited.
func (h *hookTest) testBackupAndMove(t *testing.T) {
	// The sidecar's own /tmp is another.
	uri := strings.TrimSpace(rig.Run(t, program, "backup", "begin", "vm/a", "--nbd", rig.Dir(t)+"/nbd", "--checkpoint", "first"))
	rig.Run(t, "nbdcopy", uri, "null:")
	rig.Run(t, program, "backup", "end", "vm/a")

	old := h.url("a")
	h.volumes["a"], h.volumes["spare"] = h.volumes["spare"], h.volumes["a"]
	wantFailure(t, "cannot name a file", program, "move", "vm/a", "--blk-file", "/tmp/disk")
	rig.Run(t, program, "move", "vm/a", "--target", h.url("a"), "--force")
	for _, text := range []string{definition(t), definition(t, "--inactive")} {
		if strings.Contains(text, old) || !strings.Contains(text, h.url("a")) {
			t.Errorf("after the move, the domain is:\n%s", text)
		}
	}
	h.echo(t, "root", "a", "b", "hot")
	rig.Run(t, "systemctl", "kill", "--signal=KILL", sidecarUnit)
	h.echo(t, "root", "a", "b", "hot")
}

func (h *hookTest) testLibvirtRestart(t *testing.T) {
	pid := sidecarProperty(t, "MainPID")
	rig.Run(t, "systemctl", "restart", "libvirtd")
	want(t, "the domain's state", rig.Run(t, "virsh", "domstate", theDomain), "running")
	want(t, "its sidecar", sidecarProperty(t, "MainPID"), pid)
	h.echo(t, "root", "a", "b", "hot")
}

func (h *hookTest) testManagedSave(t *testing.T) {
	rig.Run(t, program, "disk", "add", "vm", "kept", "--target", "null:1M", "--permanent")
	rig.Run(t, "virsh", "managedsave", theDomain)
	wantNothingLeft(t)
	rig.Run(t, "virsh", "start", theDomain)
	if disks := rig.Run(t, program, "disk", "list", "vm"); strings.Contains(disks, "kept") {
		t.Errorf("the sidecar has a disk that is not in the metadata:\n%s", disks)
	}
	h.echo(t, "root", "a", "b", "hot")
}

func (h *hookTest) migration(flags ...string) []string {
	return append([]string{"migrate", theDomain, "--live", "--desturi", h.second.URI()}, flags...)
}

func (h *hookTest) testFailedMigrations(t *testing.T) {
	const defaults = "/etc/vhost-blk-rdma/libvirt.defaults"
	h.second.Run("sh", "-c", "echo rdma-device = absent >"+defaults)
	wantFailure(t, "no active RDMA port fits", "virsh", h.migration()...)
	h.second.Run("truncate", "--size=0", defaults)
	wantNothingLeftOn(t, h.second)

	slow := rig.Start(t, "virsh", h.migration("--bandwidth", "1", "--suspend")...)
	rig.Eventually(t, "the destination's QEMU", func() bool {
		return h.second.Try("sh", "-c", "test -e /run/vhost-blk-rdma/vm/vm.pid").Code == 0
	})
	rig.Eventually(t, "the migration to end", func() bool {
		rig.Try(t, "virsh", "domjobabort", theDomain)
		return !slow.Running()
	})
	if slow.Wait() == 0 {
		t.Fatal("the migration was not cancelled")
	}
	wantNothingLeftOn(t, h.second)
	rig.Run(t, "virsh", "migrate-setspeed", theDomain, "--bandwidth", "10000")
	h.echo(t, "root", "a", "b", "hot")
}

func (h *hookTest) testMigrateAndDestroy(t *testing.T) {
	rig.Run(t, "virsh", h.migration()...)
	wantNothingLeft(t)
	h.echo(t, "root", "a", "b", "hot")
	h.second.Run("virsh", "destroy", theDomain)
	wantNothingLeftOn(t, h.second)

	const records = "cd /var/lib/vhost-blk-rdma-vm/vm && echo *.state"
	const all = "vm-a.state vm-b.state vm-hot.state vm-root.state"
	want(t, "the first host's records", rig.Run(t, "sh", "-c", records), all)
	want(t, "the second host's records", h.second.Run("sh", "-c", records), all)
	// systemd deletes what a dynamic user leaves in /dev/shm.
	if locks, _ := filepath.Glob("/dev/shm/vhost-blk-rdma-*.lock"); len(locks) != len(h.volumes) {
		t.Errorf("the volume locks are %q, want one for each volume", locks)
	}
}

func (h *hookTest) testDetach(t *testing.T) {
	detach := func(args ...string) {
		t.Helper()
		command := rig.Start(t, program, append([]string{"detach", theDomain, patience}, args...)...)
		rig.Eventually(t, "the guest to let go", func() bool {
			rig.Run(t, "virsh", "reset", theDomain)
			return !command.Running()
		})
		if command.Wait() != 0 {
			t.Fatal("detach failed")
		}
	}
	// has looks for the disk's device and its metadata, which go together.
	has := func(disk string, flags ...string) bool {
		t.Helper()
		text := definition(t, flags...)
		device, metadata := strings.Contains(text, "vm-"+disk+".sock"), strings.Contains(text, `name="`+disk+`"`)
		if device != metadata {
			t.Fatalf("%s is in only one of <devices> and <metadata>:\n%s", disk, text)
		}
		return device
	}

	wantFailure(t, "use --persistent", program, "detach", "b", theDomain, patience)
	rig.Run(t, program, "detach", "b", theDomain, patience, "--persistent")
	rig.Run(t, "virsh", "start", theDomain)
	if has("b") {
		t.Error("a disk that was detached from the stopped domain is back")
	}
	rig.Run(t, program, "attach", "hot", theDomain, patience, "--persistent", "--target", h.url("hot"))
	detach("vm/hot")
	if has("hot") || !has("hot", "--inactive") || rig.Listening(sockets+"vm/vm/vm-hot.sock") {
		t.Error("after detach, the disk is not in the saved definition alone")
	}
	rig.Run(t, program, "attach", "hot", theDomain, patience)
	detach("a", "--persistent")
	if has("a") || has("a", "--inactive") {
		t.Error("after detach --persistent, a definition has the disk")
	}
	h.echo(t, "root", "hot")
}

// libvirt-guests saves the domain, which needs its disks, and waits for the hook, which
// waits for systemd.
func (h *hookTest) testHostShutdown(t *testing.T) {
	rig.Run(t, "virsh", h.migration("--persistent")...)
	// Otherwise libvirtd stops as soon as its last QEMU has gone, which would hide a deadlock.
	h.second.Run("sh", "-ec", `printf '%s\n' [Unit] After=libvirtd.service | systemctl edit --stdin libvirt-guests
		echo ON_SHUTDOWN=suspend >/etc/default/libvirt-guests
		systemctl start libvirt-guests`)
	h.echo(t, "root", "hot")
	h.second.PowerOff()
	journal := rig.Run(t, "journalctl", "--root", h.second.Root, "--output=cat")
	_, saving, _ := strings.Cut(journal, "Suspending guests")
	saving, _, done := strings.Cut(saving, awkwardDomain+": done")
	if !done || !strings.Contains(saving, "Stopped "+sidecarUnit) || strings.Contains(saving, "did not finish in time") {
		t.Errorf("the sidecar did not stop as part of saving its domain:\n%s", journal)
	}
}
