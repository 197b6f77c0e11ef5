package nbd

import (
	"bytes"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	mib        = 1 << 20
	sparseSize = 3*mib + testBlock
)

func serveSocket(t *testing.T, exports ...Export) (socket string) {
	socket = filepath.Join(t.TempDir(), "s")
	l, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	serve(t, &Server{Exports: exports}, l)
	return socket
}

func uri(socket, export string) string { return "nbd+unix:///" + export + "?socket=" + socket }

func runTool(t *testing.T, name string, args ...string) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s (from qemu-utils or libnbd-bin): %v\n%s", cmd, err, &stderr)
	}
	return out
}

func runJSON[T any](t *testing.T, name string, args ...string) (v T) {
	t.Helper()
	if err := json.Unmarshal(runTool(t, name, args...), &v); err != nil {
		t.Fatal(err)
	}
	return v
}

// sparseExport's first MiB is data, and its second a hole.
func sparseExport(t *testing.T) (*memory, Export) {
	m := newMemory(t, sparseSize, 8)
	clear(m.data[mib : 2*mib])
	m.holes = ranges{{mib, 2 * mib}}
	e := m.export("disk")
	e.Bitmaps = map[string]Bitmap{"monday": ranges{{65536, 131072}, {3 * mib, sparseSize}}}
	return m, e
}

func TestNbdinfoLists(t *testing.T) {
	type listed struct {
		Name      string `json:"export-name"`
		Size      uint64 `json:"export-size"`
		ReadOnly  bool   `json:"is_read_only"`
		MultiConn bool   `json:"can_multi_conn"`
		Zero      bool   `json:"can_zero"`
		Minimum   int    `json:"block_size_minimum"`
		Maximum   int    `json:"block_size_maximum"`
	}
	m, e := sparseExport(t)
	socket := serveSocket(t, e, m.writableExport("scratch"))
	got := runJSON[struct{ Exports []listed }](t, "nbdinfo", "--list", "--json", "--no-content", uri(socket, "")).Exports
	want := []listed{{"disk", sparseSize, true, true, false, 1, MaxRequest}, {"scratch", sparseSize, false, true, true, testBlock, MaxRequest}}
	if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if out := runTool(t, "nbdinfo", "--no-content", uri(socket, "disk")); !bytes.Contains(out, []byte("qemu:dirty-bitmap:monday")) {
		t.Errorf("the bitmap is not listed:\n%s", out)
	}
}

func TestNbdinfoMaps(t *testing.T) {
	type extent struct{ Offset, Length, Type uint64 }
	_, e := sparseExport(t)
	socket := serveSocket(t, e)
	for flag, want := range map[string][]extent{
		"--map":                          {{0, mib, 0}, {mib, mib, 3}, {2 * mib, mib + testBlock, 0}},
		"--map=qemu:dirty-bitmap:monday": {{0, 65536, 0}, {65536, 65536, 1}, {131072, 3*mib - 131072, 0}, {3 * mib, testBlock, 1}},
	} {
		if got := runJSON[[]extent](t, "nbdinfo", flag, "--json", uri(socket, "")); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", flag, got, want)
		}
	}
}

func TestQemuImgMapsADirtyBitmap(t *testing.T) {
	type extent struct {
		Start, Length uint64
		Data          bool // clean
	}
	_, e := sparseExport(t)
	got := runJSON[[]extent](t, "qemu-img", "map", "--output=json", "--image-opts",
		"driver=nbd,x-dirty-bitmap=qemu:dirty-bitmap:monday,server.type=unix,server.path="+serveSocket(t, e))
	want := []extent{{0, 65536, true}, {65536, 65536, false}, {131072, 3*mib - 131072, true}, {3 * mib, testBlock, false}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestToolsCopyBothWays(t *testing.T) {
	for tool, flags := range map[string]struct{ out, in []string }{
		"nbdcopy":  {nil, []string{"--flush"}},
		"qemu-img": {[]string{"convert", "-f", "raw"}, []string{"convert", "-n", "-W", "-t", "writeback", "-f", "raw"}},
	} {
		t.Run(tool, func(t *testing.T) {
			source, e := sparseExport(t)
			target := newMemory(t, sparseSize, 8)
			slices.Reverse(target.data)
			socket, file := serveSocket(t, e, target.writableExport("target")), filepath.Join(t.TempDir(), "copy")

			runTool(t, tool, append(flags.out, uri(socket, "disk"), file)...)
			if got, err := os.ReadFile(file); err != nil || !bytes.Equal(got, source.contents()) {
				t.Fatalf("the file differs (%v)", err)
			}
			runTool(t, tool, append(flags.in, file, uri(socket, "target"))...)
			target.mu.Lock()
			defer target.mu.Unlock()
			if !bytes.Equal(target.data, source.contents()) || target.flushes == 0 {
				t.Errorf("the export differs, or was not flushed (%d flushes)", target.flushes)
			}
		})
	}
}

func TestQemuImgShowsErrors(t *testing.T) {
	m, e := sparseExport(t)
	m.onRead = failAt(ChunkSize, strings.Repeat("long ", 1000))
	socket := serveSocket(t, e)
	for export, want := range map[string]string{"dusk": `the exports are: "disk"`, "disk": "Input/output error"} {
		out, err := exec.CommandContext(t.Context(), "qemu-img", "convert", "-f", "raw", uri(socket, export), filepath.Join(t.TempDir(), "copy")).CombinedOutput()
		if err == nil || !bytes.Contains(out, []byte(want)) {
			t.Errorf("%s: got %v and %q, want %q", export, err, out, want)
		}
	}
}
