//go:build e2e

package host

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// makeInClone runs make in a clone of the last commit, moves its dist folder to
// out, and deletes it. It returns the commit.
func makeInClone(t *testing.T, out string, args ...string) string {
	t.Helper()
	clone := filepath.Join(t.TempDir(), "a clone")
	rig.Run(t, "git", "clone", "--quiet", "file://"+rig.Checkout(), clone)
	commit := rig.Run(t, "git", "-C", clone, "rev-parse", "HEAD")[:12]
	rig.Run(t, "make", append([]string{"-C", clone}, args...)...)
	rig.Run(t, "sh", "-ec", `[ ! -d "$1/dist" ] || mv "$1"/dist/* "$2"; rm -rf "$1"`, "sh", clone, out)
	return commit
}

// wantInstalled checks the files under root+prefix, and serves a disk from them.
func wantInstalled(t *testing.T, root, prefix, commit string) {
	t.Helper()
	dir := root + prefix
	program := dir + "/bin/vhost-blk-rdma"
	if out := rig.Run(t, program, "--version"); !strings.Contains(out, commit) {
		t.Errorf("--version printed %q, not the commit %s", out, commit)
	}
	var descriptor, capabilities struct{ Type, Binary string }
	_ = json.Unmarshal([]byte(rig.Run(t, "cat", dir+"/share/qemu/vhost-user/50-vhost-blk-rdma.json")), &descriptor)
	_ = json.Unmarshal([]byte(rig.Run(t, program, "--print-capabilities")), &capabilities)
	if descriptor.Binary != prefix+"/bin/vhost-blk-rdma" || descriptor.Type != "block" || capabilities.Type != "block" {
		t.Errorf("the descriptor is %+v, and the capabilities are %+v", descriptor, capabilities)
	}
	for file, text := range map[string]string{
		"lib/systemd/system/vhost-blk-rdma@.service":       `ExecStart="` + descriptor.Binary,
		"lib/systemd/system/vhost-blk-rdma-vm@.service":    `ExecStart="` + descriptor.Binary,
		"lib/systemd/system/vhost-blk-rdma@.socket":        "ListenStream=",
		"share/man/man1/vhost-blk-rdma.1.gz":               ".TH",
		"share/bash-completion/completions/vhost-blk-rdma": "__complete",
		"share/vhost-blk-rdma/libvirt-qemu.apparmor":       "*.sock rw,",
	} {
		if !strings.Contains(rig.Run(t, "zcat", "--force", filepath.Join(dir, file)), text) {
			t.Errorf("%s lacks %q", file, text)
		}
	}

	s := rig.NewSidecar(t, "--blk-file", rig.File(t, 1<<20))
	s.Binary = program
	s.Start()
	rig.QemuIO(t, s.Socket, "write -P 0x5a 4k 64k", "read -P 0x5a 4k 64k", "read -P 0 0 4k")
}

func TestInstallFromAClone(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "my & prefix")
	wantInstalled(t, "", prefix, makeInClone(t, t.TempDir(), "install", "PREFIX="+prefix))

	rig.Run(t, "make", "-C", rig.Checkout(), "uninstall", "PREFIX="+prefix)
	if left := rig.Run(t, "find", prefix, "-type", "f"); left != "" {
		t.Errorf("uninstall left:\n%s", left)
	}
}

// TestPackage hands the package on to test/service, in a lab that runs systemd.
func TestPackage(t *testing.T) {
	rig.OnlyInSoak(t)
	dist, root := rig.Dir(t), t.TempDir()
	commit := makeInClone(t, dist, "package", "ARCHES=amd64", "FORMATS=deb")
	files, _ := filepath.Glob(dist + "/*")
	if len(files) != 1 || filepath.Ext(files[0]) != ".deb" {
		t.Fatalf("dist holds %q, want one package", files)
	}
	rig.Run(t, "dpkg-deb", "--extract", files[0], root)
	wantInstalled(t, root, "/usr", commit)

	t.Setenv("VBR_PACKAGE", files[0])
	t.Setenv("VBR_CRASHING_BINARY", buildCrashing(t, dist))
	runServiceTest(t, "TestService", dist)
}

// TestLibvirtHook hands what "make install" writes on to test/service.
func TestLibvirtHook(t *testing.T) {
	rig.OnlyInSoak(t)
	staged := rig.Dir(t)
	rig.Run(t, "env", "PROGRAM="+rig.Binary(t), "DESTDIR="+staged, "PREFIX=/usr", rig.Checkout()+"/packaging/install")
	t.Setenv("VBR_STAGED", staged)
	runServiceTest(t, "TestHook", staged)
}

// runServiceTest boots a lab with systemd, in which a folder is shared.
func runServiceTest(t *testing.T, name, folder string) {
	t.Helper()
	// This takes longer than rig.Run waits; the lab has a limit of its own.
	lab := exec.CommandContext(t.Context(), rig.Checkout()+"/scripts/lab", "--systemd", "--timeout", "3600", "--share", folder,
		"test", rig.Checkout()+"/test/service", "-run", name, "-v", "-timeout", "55m")
	lab.Stdout, lab.Stderr = t.Output(), t.Output()
	if err := lab.Run(); err != nil {
		t.Fatal(err)
	}
}

func TestUnitExposure(t *testing.T) {
	for _, template := range []string{"vhost-blk-rdma@", "vhost-blk-rdma-vm@"} {
		wantLowExposure(t, template)
	}
}

func wantLowExposure(t *testing.T, template string) {
	t.Helper()
	unit := filepath.Join(t.TempDir(), template+"name.service")
	rig.Run(t, "sh", "-c", `sed s,@BINDIR@,/usr/bin, "$1" >"$2"`, "sh", rig.Checkout()+"/packaging/"+template+".service.in", unit)
	out := rig.Run(t, "systemd-analyze", "security", "--offline=true", unit)
	match := regexp.MustCompile(`exposure level for \S+ ([0-9.]+)`).FindStringSubmatch(out)
	if match == nil {
		t.Fatalf("no score in:\n%s", out)
	}
	if score, err := strconv.ParseFloat(match[1], 64); err != nil || score >= 3 {
		t.Errorf("the score is not under 3:\n%s", out)
	}
	t.Log(match[0])
}

func TestAppArmorSnippetParses(t *testing.T) {
	profile := filepath.Join(t.TempDir(), "profile")
	text := "profile vm {\n" + rig.Run(t, "cat", rig.Checkout()+"/packaging/libvirt-qemu.apparmor") + "}\n"
	if err := os.WriteFile(profile, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	if out := rig.Run(t, "/sbin/apparmor_parser", "--skip-kernel-load", "--skip-cache", "--debug", profile); !strings.Contains(out, "run/vhost-blk-rdma/*.sock") || !strings.Contains(out, "run/vhost-blk-rdma/vm/*/*.sock") {
		t.Errorf("the parser did not find both rules:\n%s", out)
	}
}
