package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"libvirt.org/go/libvirtxml"
)

// nobody runs the daemon when the test is root, since a libvirtd that is root
// takes over the machine's own folders.
const nobody = 65534

// Libvirt is a libvirtd of the test's own, with its files in a scratch folder.
type Libvirt struct {
	URI   string
	Group string // QEMU's, for --socket-group.

	t   testing.TB
	dir string
}

// StartLibvirt starts a session daemon as an ordinary user.
func StartLibvirt(t testing.TB) *Libvirt {
	t.Helper()
	dir := Dir(t)
	socket := dir + "/libvirt/libvirt-sock"
	l := &Libvirt{URI: "qemu+unix:///session?socket=" + socket, Group: strconv.Itoa(os.Getgid()), t: t, dir: dir}
	must(t, os.MkdirAll(dir+"/c/libvirt", 0o755))
	// Logging to a file spares a virtlogd, which would outlive the test.
	must(t, os.WriteFile(dir+"/c/libvirt/qemu.conf", []byte("stdio_handler = \"file\"\nmax_core = 0\n"), 0o644))
	argv := []string{"/usr/sbin/libvirtd", "--pid-file", dir + "/pid"}
	if os.Geteuid() == 0 {
		l.Group = strconv.Itoa(nobody)
		Run(t, "chown", "-R", l.Group, dir)
		argv = append([]string{"setpriv", "--reuid", l.Group, "--regid", l.Group, "--clear-groups", "--pdeathsig=keep"}, argv...)
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = []string{"PATH=/usr/bin:/usr/sbin", "HOME=" + dir, "XDG_RUNTIME_DIR=" + dir, "XDG_CONFIG_HOME=" + dir + "/c", "XDG_CACHE_HOME=" + dir + "/cache"}
	daemon := start(t, "libvirtd", cmd)
	t.Cleanup(l.endDomains)
	daemon.await("its socket", func() bool { return Listening(socket) })
	return l
}

// endDomains does not ask the daemon, which a stuck QEMU would hold up.
func (l *Libvirt) endDomains() {
	files, _ := filepath.Glob(l.dir + "/libvirt/qemu/run/*.pid")
	for _, file := range files {
		text, _ := os.ReadFile(file)
		if pid, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && filepath.Base(file) != "driver.pid" {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

// Virsh runs a command that must succeed.
func (l *Libvirt) Virsh(args ...string) string {
	l.t.Helper()
	return Run(l.t, "virsh", append([]string{"--connect", l.URI}, args...)...)
}

// MoveBootToDisk takes the kernel out of a domain's file, and installs it with a
// boot loader on a disk image, so that only the firmware can start the guest.
func MoveBootToDisk(t testing.TB, domainFile, image string) {
	t.Helper()
	var domain libvirtxml.Domain
	must(t, domain.Unmarshal(readAttribute(t, domainFile)))
	InstallLinux(t, image, Boot{Kernel: domain.OS.Kernel, Initrd: domain.OS.Initrd, Append: domain.OS.Cmdline})
	domain.OS.Kernel, domain.OS.Initrd, domain.OS.Cmdline = "", "", ""
	text, err := domain.Marshal()
	must(t, err)
	must(t, os.WriteFile(domainFile, fmt.Appendln(nil, text), 0o644))
}

// GuestDomain writes a domain with private memory and no disk to a file. With an
// agent's socket it boots the test guest; without, it stops in the firmware.
func GuestDomain(t testing.TB, name, machine, agentSocket string) (file string) {
	t.Helper()
	dir := Dir(t)
	domain := libvirtxml.Domain{
		Type: "qemu", Name: name,
		Memory:   &libvirtxml.DomainMemory{Value: 256, Unit: "MiB"},
		OS:       &libvirtxml.DomainOS{Type: &libvirtxml.DomainOSType{Type: "hvm", Arch: "x86_64", Machine: machine}},
		Features: &libvirtxml.DomainFeatureList{ACPI: &libvirtxml.DomainFeature{}},
		Devices: &libvirtxml.DomainDeviceList{
			Controllers: []libvirtxml.DomainController{{Type: "usb", Model: "none"}},
			MemBalloon:  &libvirtxml.DomainMemBalloon{Model: "none"},
		},
	}
	if agentSocket != "" {
		// QEMU's user may not be able to enter the cache.
		boot := GuestBoot(t)
		Run(t, "install", "-m", "644", boot.Kernel, dir+"/kernel")
		domain.OS.Kernel, domain.OS.Initrd, domain.OS.Cmdline = dir+"/kernel", boot.Initrd, boot.Append
		domain.Devices.Serials = []libvirtxml.DomainSerial{
			{Source: &libvirtxml.DomainChardevSource{File: &libvirtxml.DomainChardevSourceFile{Path: dir + "/console"}}},
			{Source: &libvirtxml.DomainChardevSource{UNIX: &libvirtxml.DomainChardevSourceUNIX{Mode: "bind", Path: agentSocket}}},
		}
		if InLab() {
			domain.Devices.Emulator = wrapEmulator(t, dir+"/qemu-system-x86_64")
		}
		t.Cleanup(func() {
			if console, err := os.ReadFile(dir + "/console"); err == nil && t.Failed() {
				t.Logf("console of %s:\n%s", name, lastLines(string(console), 40))
			}
		})
	}
	text, err := domain.Marshal()
	must(t, err)
	file = dir + "/domain.xml"
	must(t, os.WriteFile(file, fmt.Appendln(nil, text), 0o644))
	return file
}

// BootFolders lists the folders that another host needs to run a domain of GuestDomain's.
func BootFolders(t testing.TB, domainFile string) []string {
	t.Helper()
	var domain libvirtxml.Domain
	must(t, domain.Unmarshal(readAttribute(t, domainFile)))
	return []string{filepath.Dir(domain.OS.Kernel), filepath.Dir(domain.OS.Initrd)}
}
