//go:build e2e

// Package packages takes one package through its life on a clean system. It changes that
// system, so scripts/test-packages runs it in a VM, anew for each package.
package packages

import (
	"debug/elf"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const (
	name     = "vhost-blk-rdma"
	program  = "/usr/bin/" + name
	settings = "/etc/" + name + "/"
	records  = "/var/lib/" + name + "/"
	sockets  = "/run/" + name + "/"
)

// format is what differs between dpkg and rpm. No command overrides a dependency.
type format struct {
	install, upgrade, remove, version string
	zshFolder                         string
	prepare                           func(t *testing.T)
	check                             func(t *testing.T)
	purge                             string // empty where there is no such step
}

var formats = map[string]format{
	"deb": {
		install: "dpkg --install", upgrade: "dpkg --install", remove: "dpkg --remove", purge: "dpkg --purge",
		version:   "dpkg-query --show --showformat '${Version}'",
		zshFolder: "vendor-completions", prepare: func(*testing.T) {}, check: checkDeb,
	},
	"rpm": {
		install: "rpm --install", upgrade: "rpm --upgrade", remove: "rpm --erase",
		version:   "rpm --query --queryformat '%{VERSION}'",
		zshFolder: "site-functions", prepare: describeSystemToRPM, check: checkRPM,
	},
}

// shell runs commands that must succeed. rpm only warns of a scriptlet that fails.
func shell(t *testing.T, script string) string {
	t.Helper()
	r := rig.Try(t, "bash", "-ec", script)
	if r.Code != 0 || strings.Contains(r.Stderr, "scriptlet") {
		t.Fatalf("%s: exit code %d\n%s%s", script, r.Code, r.Stdout, r.Stderr)
	}
	return strings.TrimSpace(r.Stdout)
}

func want(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %q, want %q", what, got, want)
	}
}

func TestPackage(t *testing.T) {
	first, next := os.Getenv("VBR_PACKAGE"), os.Getenv("VBR_NEXT_PACKAGE")
	f, ok := formats[strings.TrimPrefix(filepath.Ext(first), ".")]
	if !ok {
		t.Fatal("VBR_PACKAGE names no package; run scripts/test-packages")
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(rig.Try(t, "journalctl", "--no-pager", "--lines", "60").Stdout)
		}
	})
	t.Logf("%s on %s, with pages of %d KiB", filepath.Base(first), runtime.GOARCH, os.Getpagesize()>>10)
	t.Setenv("VBR_BINARY", program)
	f.prepare(t)
	before := systemFiles(t)

	shell(t, f.install+` "$VBR_PACKAGE"`)
	f.check(t)
	want(t, "the program's architecture", openProgram(t).Machine.String(), map[string]string{"amd64": "EM_X86_64", "arm64": "EM_AARCH64"}[runtime.GOARCH])
	want(t, "the installed files' access", shell(t, "stat --printf '%U %a,' "+program+" /usr/bin/nvmet-export /etc/libvirt/hooks/qemu.d/"+name+
		" /usr/share/"+name+"{,/example.conf} /usr/share/zsh/"+f.zshFolder+"/_"+name), "root 755,root 755,root 755,root 755,root 644,root 644,")
	shell(t, "zgrep -q '^.TH' /usr/share/man/man1/"+name+".1.gz")

	image, volume := records+"file.img", rig.File(t, 8<<20)
	shell(t, "runuser -u "+name+" -- truncate -s 8M "+image)
	url := shell(t, "nvmet-export --address storage --allow-any "+volume)
	disks := []*disk{serve(t, "file", "blk-file = "+image, image), serve(t, "rdma", "target = "+url, volume)}
	for _, d := range disks {
		d.load()
	}
	// The units' sandbox must leave the fast path to this architecture too.
	if s := disks[1].status(); s.Number("bytes_zero_copy") == 0 || s.Text("rdma.detector") != "userfaultfd" {
		t.Errorf("the RDMA disk does not use its fast path: %s", s)
	}

	const state = records + "stopped.state"
	shell(t, "touch "+state)
	processes := "systemctl show --value --property MainPID " + name + "@{file,rdma}"
	running, version := shell(t, processes), shell(t, f.version+" "+name)
	shell(t, f.upgrade+` "$VBR_NEXT_PACKAGE"`)
	if now := shell(t, f.version+" "+name); now == version || !strings.Contains(filepath.Base(next), now) {
		t.Errorf("version %s is installed after the upgrade from %s", now, version)
	}
	want(t, "the processes after the upgrade", shell(t, processes), running)
	for _, d := range disks {
		shell(t, "systemctl is-enabled "+d.unit+"; systemctl restart "+d.unit)
		d.load()
		d.vm.Close()
	}

	shell(t, f.remove+" "+name)
	want(t, "what still runs", shell(t, "systemctl list-units --no-legend --state=active,activating '"+name+"*'"), "")
	shell(t, "ls "+state)
	if f.purge != "" {
		shell(t, "ls /etc/systemd/system/*.wants/"+name+"@{file,rdma}.service; "+f.purge+" "+name)
	}
	operators := []string{settings + "file.conf", settings + "rdma.conf", image}
	after := systemFiles(t)
	for _, path := range slices.Concat(operators, before) {
		if !slices.Contains(after, path) {
			t.Errorf("%s is gone", path)
		}
	}
	for _, path := range after {
		kept := f.purge == "" && strings.Contains(path, ".state")
		if !slices.Contains(before, path) && !slices.Contains(operators, path) && !kept {
			t.Errorf("%s is left", path)
		}
	}
	for _, d := range disks {
		d.checkStore()
	}
}

// systemFiles lists the files where a package puts its own, and the empty folders that
// are named after ours.
func systemFiles(t *testing.T) (paths []string) {
	t.Helper()
	for _, root := range []string{"/etc", "/usr", records, sockets} {
		err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil:
				return err
			case entry.IsDir():
				if inside, _ := os.ReadDir(path); len(inside) == 0 && strings.Contains(path, name) {
					paths = append(paths, path)
				}
			case filepath.Dir(path) == "/etc" && (strings.HasSuffix(path, "-") || entry.Name() == ".pwd.lock"):
				// Adding a user leaves these.
			default:
				paths = append(paths, path)
			}
			return nil
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			t.Fatal(err)
		}
	}
	return paths
}

// disk is an instance of the installed service, with a VM that stays connected.
type disk struct {
	t            *testing.T
	unit, socket string
	store        string
	vm           *frontend.VM
	verifier     *loadtest.Verifier
}

func serve(t *testing.T, instance, setting, store string) *disk {
	t.Helper()
	d := &disk{t: t, unit: name + "@" + instance, socket: sockets + instance + ".sock", store: store}
	shell(t, "echo '"+setting+"' >"+settings+instance+".conf; systemctl enable --now "+d.unit)
	rig.Eventually(t, instance+" to serve", func() bool { return d.status().Text("state") == "live" })
	var err error
	if d.vm, err = frontend.Dial(d.socket, frontend.Options{Reconnect: true, Timeout: rig.Patience}); err != nil {
		t.Fatal(err)
	}
	load := loadtest.Load{Seed: 1, Requests: 500, Depth: 8, Length: 2 << 20, PunchEvery: 20}
	if d.verifier, err = loadtest.NewVerifier(d.vm, load); err != nil {
		t.Fatal(err)
	}
	return d
}

func (d *disk) status() rig.Status {
	s := rig.NewSidecar(d.t)
	s.Socket = d.socket
	return s.Status()
}

// load runs random requests that check what they read, and then reads everything back.
func (d *disk) load() {
	d.t.Helper()
	report, err := d.verifier.Run(d.t.Context())
	if err == nil {
		err = d.verifier.Check(d.vm)
	}
	if err != nil || report.BytesChecked == 0 {
		d.t.Fatalf("%s: %v, after %+v", d.unit, err, report)
	}
	d.t.Logf("%s: %d requests, %d bytes written, %d discards of memory", d.unit, report.Requests, report.BytesWritten, report.Punches)
}

// checkStore reads the data where it ended up, without the program.
func (d *disk) checkStore() {
	d.t.Helper()
	file, err := os.Open(d.store)
	if err == nil {
		defer file.Close()
		err = d.verifier.Check(file)
	}
	if err != nil {
		d.t.Errorf("%s: %v", d.store, err)
	}
}

func openProgram(t *testing.T) *elf.File {
	t.Helper()
	file, err := elf.Open(program)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

// checkDeb compares the glibc that the package asks for with what the program links.
func checkDeb(t *testing.T) {
	symbols, err := openProgram(t).ImportedSymbols()
	if err != nil {
		t.Fatal(err)
	}
	var versions []string
	for _, symbol := range symbols {
		if version, ok := strings.CutPrefix(symbol.Version, "GLIBC_"); ok {
			versions = append(versions, version)
		}
	}
	floor := shell(t, "printf '%s\\n' "+strings.Join(versions, " ")+" | sort -V | tail -n 1")
	if depends := shell(t, "dpkg-query --show --showformat '${Depends}' "+name); !strings.Contains(depends, "libc6 (>= "+floor+")") {
		t.Errorf("the program needs glibc %s, and the package %s", floor, depends)
	}
	want(t, "what dpkg --verify finds", shell(t, "dpkg --verify "+name), "")
}

// describeSystemToRPM fills rpm's database, which is empty on Debian, with a package that
// provides what rpm's own generator finds in this system's libraries. Like a real system's,
// it owns the common folders, with RHEL's modes.
func describeSystemToRPM(t *testing.T) {
	if r := rig.Try(t, "rpm", "--install", "--test", os.Getenv("VBR_PACKAGE")); r.Code == 0 || !strings.Contains(r.Stderr, "libibverbs.so.1") {
		t.Fatalf("rpm did not miss libibverbs on a system that has nothing: %+v", r)
	}
	shell(t, `cd `+t.TempDir()+`
		{
			printf '%s\n' 'Name: system' 'Version: 1' 'Release: 1' 'Summary: -' 'License: -'
			{
				realpath /usr/lib/*-linux-gnu/{ld-linux*,libc,libresolv,libibverbs,librdmacm,libmlx5}.so.? | /usr/lib/rpm/elfdeps --provides
				ls /bin/{sh,bash} /usr/bin/systemd-{sysusers,tmpfiles}
			} | sed 's/^/Provides: /'
			printf '%s\n' %description - %install 'mkdir -p %{buildroot}/usr/bin %{buildroot}/usr/lib' %files '%dir %attr(555,root,root) /usr/'{bin,lib}
		} >system.spec
		rpmbuild --quiet -bb --define "_topdir $PWD" --define '__os_install_post %{nil}' system.spec
		rpm --install --justdb RPMS/*/system-1-1.*.rpm`)
}

// checkRPM compares the package's dependencies with those that rpmbuild would give it.
func checkRPM(t *testing.T) {
	generated := shell(t, "echo "+program+" | /usr/lib/rpm/elfdeps --requires | grep -v '^rtld' | sort -u")
	want(t, "the list of libraries", shell(t, "rpm --query --requires "+name+" | grep -F .so | sort"), generated)
	want(t, "what provides the recommended library", shell(t, `rpm --query --queryformat '%{NAME}' --whatprovides "$(rpm --query --recommends `+name+` | grep -F .so)"`), "system")
	want(t, "what rpm --verify finds", shell(t, "rpm --verify "+name), "")
	want(t, "the folders of others that it owns", shell(t, "rpm --query --queryformat '[%{FILEMODES:perms} %{FILENAMES}\\n]' "+name+" | sed -n '/^d/{/"+name+"/!p}'"), "")
}
