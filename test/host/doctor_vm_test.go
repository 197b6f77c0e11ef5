//go:build e2e

package host

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// wantVMFindings runs doctor, and expects exactly these warnings and failures
// about the VM and its disks.
func wantVMFindings(t *testing.T, args []string, want ...string) {
	t.Helper()
	r := rig.Try(t, rig.Binary(t), append([]string{"doctor", "--json"}, args...)...)
	var report doctor.Report
	if err := json.Unmarshal([]byte(r.Stdout), &report); err != nil {
		t.Fatalf("doctor: %v\n%s%s", err, r.Stdout, r.Stderr)
	}
	start := slices.IndexFunc(report.Findings, func(f doctor.Finding) bool { return f.Name == "shared memory" })
	if start < 0 {
		t.Fatalf("doctor did not look at the VM:\n%s", r.Stdout)
	}
	var got []string
	for _, f := range report.Findings[start:] {
		if f.Level == doctor.Warning || f.Level == doctor.Failure {
			got = append(got, string(f.Level)+": "+f.Name)
		}
	}
	// The host's QEMU may be of any version.
	if strings.Contains(r.Stdout, "has the reconnect bug") && !slices.Contains(args, "--qmp") {
		got = slices.DeleteFunc(got, func(name string) bool { return name == "warning: QEMU version" })
	}
	if !slices.Equal(got, want) || (r.Code == 1) != slices.ContainsFunc(want, func(w string) bool { return strings.HasPrefix(w, "failure") }) {
		t.Errorf("exit code %d with %q, want %q\n%s", r.Code, got, want, r.Stdout)
	}
}

func TestDoctorOverQMP(t *testing.T) {
	drop := func(text string) func(string) string {
		return func(arg string) string { return strings.ReplaceAll(arg, text, "") }
	}
	same := drop("\x00")
	for name, c := range map[string]struct {
		sidecar, qemu []string
		edit          func(string) string
		want          []string
	}{
		"no mistake":     {edit: same},
		"private memory": {edit: func(arg string) string { return strings.ReplaceAll(arg, "share=on", "share=off") }, want: []string{"failure: shared memory"}},
		"no reconnect":   {edit: drop(",reconnect-ms=200"), want: []string{"warning: reconnect"}},
		"4K boot disk":   {sidecar: []string{"--logical-block-size", "4096"}, edit: same, want: []string{"failure: block size"}},
		"4K data disk":   {sidecar: []string{"--logical-block-size", "4096"}, qemu: []string{"-drive", "driver=null-co,if=virtio"}, edit: same},
		"4K under UEFI":  {sidecar: []string{"--logical-block-size", "4096"}, qemu: []string{"-drive", "driver=null-co,size=64k,read-zeroes=on,if=pflash"}, edit: same},
	} {
		t.Run(name, func(t *testing.T) {
			args := configArguments(t, startFileDisk(t, awkwardName, c.sidecar...).Socket, "--memory", "64M", "--qemu", "10")
			for i := range args {
				args[i] = c.edit(args[i])
			}
			_, qmp := startStoppedVM(t, rig.QEMU10, append(args, c.qemu...)...)
			wantVMFindings(t, []string{"--qmp", qmp}, c.want...)
		})
	}
	t.Run("the host's QEMU", func(t *testing.T) {
		var want []string
		if version := rig.Run(t, qemuProgram(t, rig.QEMU7), "--version"); strings.Contains(version, "version 7.2.") ||
			strings.Contains(version, "version 8.") || strings.Contains(version, "version 9.0.") {
			want = []string{"warning: QEMU version"}
		}
		_, qmp := startStoppedVM(t, rig.QEMU7, configArguments(t, startFileDisk(t, "disk.sock").Socket, "--memory", "64M")...)
		wantVMFindings(t, []string{"--qmp", qmp}, want...)
	})
}

func TestDoctorUnderLibvirt(t *testing.T) {
	l := rig.StartLibvirt(t)
	args := []string{"--connect", l.URI, "--domain", "vm"}
	good := startFileDisk(t, "good.sock", "--socket-group", l.Group)
	define := func(socket string, edit *strings.Replacer) {
		file := rig.GuestDomain(t, "vm", "pc", "")
		text := rig.Run(t, good.Binary, "config", "libvirt", socket, "--into", file)
		if err := os.WriteFile(file, []byte(edit.Replace(text)), 0o644); err != nil {
			t.Fatal(err)
		}
		rig.Try(t, "virsh", "--connect", l.URI, "undefine", "vm")
		l.Virsh("define", file)
	}
	unedited := strings.NewReplacer()

	l.Virsh("define", rig.GuestDomain(t, "vm", "pc", ""))
	wantVMFindings(t, args, "failure: shared memory")
	define(good.Socket, strings.NewReplacer(`<reconnect enabled="yes" timeout="1"/>`, ""))
	wantVMFindings(t, args, "warning: reconnect")
	define(good.Socket+"x", unedited)
	wantVMFindings(t, args, "failure: sidecar")
	define(startFileDisk(t, "4k.sock", "--logical-block-size", "4096").Socket, unedited)
	wantVMFindings(t, args, "failure: block size")

	define(good.Socket, unedited)
	wantVMFindings(t, args)
	// Without its sidecar, the start hangs and says nothing.
	good.Stop()
	starting := rig.Start(t, "virsh", "--connect", l.URI, "start", "vm")
	rig.Eventually(t, "QEMU to start", func() bool { return strings.Contains(l.Virsh("domstate", "vm"), "paused") })
	wantVMFindings(t, args, "failure: sidecar")
	good.Start()
	if code := starting.Wait(); code != 0 {
		t.Fatalf("virsh start: exit code %d", code)
	}
	wantVMFindings(t, args)
	closed := startClosedDisk(t)
	wantVMFindings(t, append(args, "--socket-path", closed.Socket), "failure: socket access")
}
