package image

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func TestRoundTrip(t *testing.T) {
	t.Chdir(t.TempDir())
	data := sparseData()
	source, _ := (&memory{data: data}).serve(t)
	for _, test := range []struct{ name, given, want string }{
		{awkward, "", "raw"},
		{"json:{}.QCOW2", "", "qcow2"},
		{awkward + ".vmdk", "", "vmdk"},
		{"nbd:a.vdi", "", "vdi"},
		{"a.vhdx", "", "vhdx"},
		{"a.vhd", "", "vpc"},
		{"a.img", " VHD ", "vpc"},
		{"b.img", "qcow", "qcow"},
		{"c.img", "qed", "qed"},
		{"d.img", "parallels", "parallels"},
	} {
		t.Run(test.want, func(t *testing.T) {
			var fractions []float64
			progress := func(f float64) { fractions = append(fractions, f) }
			wantProgress := func() {
				t.Helper()
				if len(fractions) < 2 || !slices.IsSorted(fractions) || fractions[len(fractions)-1] != 1 {
					t.Errorf("the progress was %v", fractions)
				}
				fractions = nil
			}

			o, err := NewOutput(t.Context(), test.name, test.given, false)
			must(t, err)
			must(t, o.CopyFrom(t.Context(), source, progress))
			must(t, o.Commit())
			o.Discard()
			wantProgress()
			wantFiles(t, test.name)
			defer os.Remove(test.name)
			var stat syscall.Stat_t
			must(t, syscall.Stat(test.name, &stat))
			if stat.Mode&0o777 != 0o600 || test.want == "raw" && stat.Blocks*512 > diskSize/2 {
				t.Errorf("the file has mode %o and %d sectors", stat.Mode, stat.Blocks)
			}

			image, err := Inspect(t.Context(), test.name, "", false)
			must(t, err)
			if image.Format != test.want || image.Size != diskSize || !strings.HasPrefix(image.Path, "/") {
				t.Errorf("got %+v, want %s of %d bytes", image, test.want, diskSize)
			}
			tail := bytes.Repeat([]byte{0xee}, 1<<20)
			target := &memory{data: slices.Concat(bytes.Repeat([]byte{0xee}, diskSize), tail)}
			socket, stop := target.serve(t)
			must(t, image.CopyTo(t.Context(), socket, false, progress))
			stop()
			wantProgress()
			if !bytes.Equal(target.data, slices.Concat(data, tail)) || target.written > diskSize/2 {
				t.Errorf("the export differs, or holes came as data (%d bytes written)", target.written)
			}
		})
	}
}

func TestCopyToAZeroedExportSkipsHoles(t *testing.T) {
	t.Chdir(t.TempDir())
	data := sparseData()[:diskSize-700] // ends inside a block, and inside a sector
	writeFile(t, "a.raw", data)
	image, err := Inspect(t.Context(), "a.raw", "", false)
	must(t, err)
	target := &memory{data: make([]byte, diskSize)}
	socket, stop := target.serve(t)
	must(t, image.CopyTo(t.Context(), socket, true, nil))
	stop()
	if !bytes.Equal(target.data, append(data, make([]byte, 700)...)) || target.zeroed > 0 || target.written > diskSize/2 {
		t.Errorf("the export differs, or too much was sent: %d written, %d zeroed", target.written, target.zeroed)
	}
}

func TestCopyToKeepsARawImageRaw(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "secret", sparseData())
	qemuImg(t, "create -f qcow2 -b secret -F raw guest.raw")
	must(t, os.Truncate("guest.raw", diskSize))
	image, err := Inspect(t.Context(), "guest.raw", "", false)
	must(t, err)
	target := &memory{data: make([]byte, diskSize)}
	socket, stop := target.serve(t)
	must(t, image.CopyTo(t.Context(), socket, false, nil))
	if stop(); !bytes.Equal(target.data, readFile(t, "guest.raw")) {
		t.Error("the export differs from the file's bytes")
	}
}

func TestCopyToASmallerExportFails(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "a.raw", sparseData())
	image, err := Inspect(t.Context(), "a.raw", "", false)
	must(t, err)
	socket, _ := (&memory{data: make([]byte, blockSize)}).serve(t)
	wantError(t, image.CopyTo(t.Context(), socket, false, nil), "a.raw", "smaller")
}

func TestQemuImgIsMissing(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("PATH", t.TempDir())
	writeFile(t, "a.raw", sparseData())
	_, err := Inspect(t.Context(), "a.raw", "", false)
	wantError(t, err, "install qemu-utils")
	_, err = NewOutput(t.Context(), "b.raw", "", false)
	wantError(t, err, "install qemu-utils")
}
