package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// SecondHostName is the second host's name, which both hosts resolve.
const SecondHostName = "host2"

// SecondHost is another hypervisor in a lab that runs systemd: a container with a
// systemd and a libvirtd of its own. It starts with a copy of the lab's installed files,
// and has its own /run, /dev/shm and machine ID. It shares the lab's network, RDMA
// devices included.
type SecondHost struct {
	Root string // Its files, less /run and /tmp. They outlast PowerOff.

	t   testing.TB
	pid string // its systemd's, as the lab sees it
}

// StartSecondHost boots the host in the background; its methods wait for it. The folders
// in shared appear there at the same paths.
func StartSecondHost(t testing.TB, shared ...string) *SecondHost {
	t.Helper()
	RequireLab(t)
	dir := Dir(t)
	root := dir + "/root"
	for _, part := range []string{"upper", "work", "root"} {
		must(t, os.Mkdir(filepath.Join(dir, part), 0o755))
	}
	hosts, err := os.ReadFile("/etc/hosts")
	must(t, err)
	must(t, os.WriteFile("/etc/hosts", fmt.Appendln(hosts, "192.0.2.1", SecondHostName), 0o644))
	Run(t, "mount", "-t", "overlay", "-o", fmt.Sprintf("lowerdir=/,upperdir=%s/upper,workdir=%[1]s/work", dir), "overlay", root)
	t.Cleanup(func() { Try(t, "umount", "--lazy", root) })

	must(t, os.WriteFile(root+"/etc/hostname", []byte(SecondHostName+"\n"), 0o644))
	must(t, os.WriteFile(root+"/etc/machine-id", []byte("fedcba9876543210fedcba9876543210\n"), 0o644))
	for _, own := range []string{"/etc/libvirt/qemu/*.xml", "/var/lib/private/*", "/var/lib/vhost-blk-rdma-vm", "/var/log/journal/*"} {
		paths, _ := filepath.Glob(root + own)
		for _, path := range paths {
			must(t, os.RemoveAll(path))
		}
	}
	// These only slow the boot.
	for _, unit := range []string{"ldconfig", "systemd-hwdb-update", "systemd-journal-catalog-update", "systemd-firstboot"} {
		must(t, os.Symlink("/dev/null", root+"/etc/systemd/system/"+unit+".service"))
	}

	args := []string{
		"--unit", SecondHostName, "--no-block", "--collect", "--property", "Type=notify", "--property", "Delegate=yes",
		"--property", "KillMode=mixed", "--property", "TimeoutSec=infinity",
		"systemd-nspawn", "--quiet", "--keep-unit", "--register=no", "--notify-ready=yes", "--console=passive", "--directory", root,
		"--capability=all", "--system-call-filter=@known", "--bind", "/dev/infiniband",
	}
	for _, folder := range shared {
		args = append(args, "--bind", folder)
	}
	Run(t, "systemd-run", append(args, "--boot", "--", "--unit=libvirtd.service")...)
	h := &SecondHost{Root: root, t: t}
	t.Cleanup(func() {
		if t.Failed() && h.pid != "" {
			t.Logf("journal of %s:\n%s", SecondHostName, h.Try("journalctl", "--no-pager", "--lines", "60").Stdout)
		}
		Try(t, "systemctl", "kill", "--signal=KILL", SecondHostName)
		h.waitOff()
	})
	return h
}

func (h *SecondHost) property(name string) string {
	return strings.TrimSpace(Run(h.t, "systemctl", "show", "--value", "--property", name, SecondHostName))
}

// PID returns the process ID of its systemd, once it has booted.
func (h *SecondHost) PID() string {
	h.t.Helper()
	if h.pid == "" {
		Eventually(h.t, SecondHostName+" to boot", func() bool { return h.property("ActiveState") == "active" })
		h.pid = strings.TrimSpace(Run(h.t, "pgrep", "--parent", h.property("MainPID")))
	}
	return h.pid
}

// PowerOff shuts it down in order.
func (h *SecondHost) PowerOff() {
	h.t.Helper()
	h.Run("systemctl", "--no-block", "poweroff")
	h.waitOff()
}

func (h *SecondHost) waitOff() {
	h.t.Helper()
	Eventually(h.t, SecondHostName+" to power off", func() bool { return h.property("MainPID") == "0" })
	h.pid = ""
}

// URI returns the address of its libvirtd.
func (h *SecondHost) URI() string {
	return "qemu+unix:///system?socket=/proc/" + h.PID() + "/root/run/libvirt/libvirt-sock"
}

// Try runs a program there, whatever its exit code.
func (h *SecondHost) Try(name string, args ...string) Result {
	h.t.Helper()
	return Try(h.t, "nsenter", append([]string{"--all", "--target", h.PID(), name}, args...)...)
}

// Run runs a program there that must succeed, and returns its standard output.
func (h *SecondHost) Run(name string, args ...string) string {
	h.t.Helper()
	return Run(h.t, "nsenter", append([]string{"--all", "--target", h.PID(), name}, args...)...)
}
