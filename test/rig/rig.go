// Package rig is the library of the end-to-end tests. It drives the sidecar
// binary and its real peers: the kernel's NVMe-oF target, software RDMA links,
// qemu-io and Linux guests.
//
// Functions fail the test on any error, so call them from the test's own
// goroutine. Whatever they create ends with the test, and the logs of what they
// started are printed if it failed. Targets and links exist only in the lab;
// the rest works on the host too. docs/lab.md has examples.
package rig

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// Patience limits every wait. It is generous because an emulated guest on a
// busy machine is slow, and no test may depend on speed.
const Patience = 5 * time.Minute

// InLab reports whether the test runs inside the lab VM.
func InLab() bool { return os.Getenv("VBR_LAB") != "" }

// RequireLab fails the test outside the lab.
func RequireLab(t testing.TB) {
	t.Helper()
	if !InLab() {
		t.Fatal("this test needs the lab; run it with scripts/lab test")
	}
}

// Soak reports whether the long runs are wanted.
func Soak() bool { return os.Getenv("VBR_SOAK") != "" }

// OnlyInSoak skips a test that takes too long for CI.
func OnlyInSoak(t testing.TB) {
	t.Helper()
	if !Soak() {
		t.Skip("this takes minutes; set VBR_SOAK=1")
	}
}

// Count picks a number of repetitions.
func Count(quick, soak int) int {
	if Soak() {
		return soak
	}
	return quick
}

// Eventually waits until done returns true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	start := time.Now()
	for !done() {
		waited := time.Since(start)
		if waited > Patience {
			t.Fatalf("gave up waiting for %s after %v", what, Patience)
		}
		time.Sleep(min(5*time.Millisecond+waited/8, 250*time.Millisecond))
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Dir returns a folder that any user can write, with a path short enough for
// sockets.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "vbr")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	must(t, os.Chmod(dir, 0o777))
	return dir
}

// File returns a sparse file that any user can write.
func File(t testing.TB, size int64) string {
	t.Helper()
	path := filepath.Join(Dir(t), "disk.img")
	must(t, os.WriteFile(path, nil, 0o666))
	must(t, os.Chmod(path, 0o666))
	must(t, os.Truncate(path, size))
	return path
}

// FreePort returns a TCP port on 127.0.0.1 that nothing listens on.
func FreePort(t testing.TB) int {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

// HugePages adds size bytes of 2 MiB pages to the lab's pool.
func HugePages(t testing.TB, size int64) {
	t.Helper()
	RequireLab(t)
	const pool = "/proc/sys/vm/nr_hugepages"
	grow := func(n int) (want string) {
		have, err := strconv.Atoi(readAttribute(t, pool))
		must(t, err)
		want = strconv.Itoa(max(have+n, 0))
		writeAttribute(t, pool, want)
		return want
	}
	pages := int((size + 2<<20 - 1) >> 21)
	t.Cleanup(func() { grow(-pages) })
	want := grow(pages)
	// Other tests' memory may be in the way for a moment.
	Eventually(t, "room for "+want+" huge pages (raise the lab's --memory)", func() bool {
		if readAttribute(t, pool) == want {
			return true
		}
		writeAttribute(t, "/proc/sys/vm/drop_caches", 3)
		writeAttribute(t, "/proc/sys/vm/compact_memory", 1)
		writeAttribute(t, pool, want)
		return false
	})
}

func readAttribute(t testing.TB, path string) string {
	t.Helper()
	b, err := os.ReadFile(path)
	must(t, err)
	return strings.TrimSpace(string(b))
}

func writeAttribute(t testing.TB, path string, value any) {
	t.Helper()
	if err := os.WriteFile(path, fmt.Appendln(nil, value), 0); err != nil {
		t.Fatalf("set to %v: %v", value, err)
	}
}

var checkout = sync.OnceValue(func() string {
	dir, _ := os.Getwd()
	for ; len(dir) > 1; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
})

// Checkout returns the root of the source tree.
func Checkout() string { return checkout() }

var image = sync.OnceValues(func() (string, error) {
	cmd := exec.Command(filepath.Join(Checkout(), "scripts/lab"), "path")
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	return strings.TrimSpace(string(out)), err
})

// imageFile returns the path of a part of the lab's image, as seen from the host.
func imageFile(t testing.TB, name string) string {
	t.Helper()
	dir, err := image()
	must(t, err)
	return filepath.Join(dir, name)
}

// Tool returns the path of the lab's qemu-system-x86_64, qemu-storage-daemon,
// qemu-io, qemu-img or fio, in a form that runs where the test does.
func Tool(t testing.TB, name string) string {
	t.Helper()
	if InLab() {
		return "/usr/bin/" + name
	}
	return imageFile(t, "bin/"+name)
}

// Binary returns the path of vhost-blk-rdma, built from the checkout, or the
// one that VBR_BINARY names.
func Binary(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("VBR_BINARY"); path != "" {
		return path
	}
	return program(t, "./cmd/vhost-blk-rdma")
}

// ReleasedBinary returns the path of the last release's vhost-blk-rdma, which
// scripts/lab builds from the git history.
func ReleasedBinary(t testing.TB) string {
	t.Helper()
	RequireLab(t)
	const path = "/usr/local/bin/vhost-blk-rdma-released"
	if !exists(path) {
		t.Fatal("scripts/lab could not build the last release; fetch the whole git history, or set VBR_RELEASED_BINARY")
	}
	return path
}

var programs struct {
	sync.Mutex
	built map[string]bool
}

// program builds a main package once for each test process. scripts/lab has
// done so for tests in the lab. The result replaces the file by a rename, so
// test processes that run side by side never see half of one.
func program(t testing.TB, pkg string, env ...string) string {
	t.Helper()
	if InLab() {
		return "/usr/local/bin/" + filepath.Base(pkg)
	}
	dir := filepath.Join(Checkout(), "bin/test")
	path := filepath.Join(dir, filepath.Base(pkg))
	programs.Lock()
	defer programs.Unlock()
	if programs.built[pkg] {
		return path
	}
	fresh := fmt.Sprint(path, ".", os.Getpid())
	cmd := exec.Command("go", "build", "-ldflags=-w", "-o", fresh, pkg)
	cmd.Dir, cmd.Env = Checkout(), append(os.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", pkg, err, out)
	}
	must(t, os.Rename(fresh, path))
	if programs.built == nil {
		programs.built = map[string]bool{}
	}
	programs.built[pkg] = true
	return path
}
