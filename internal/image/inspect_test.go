package image

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"os"
	"slices"
	"syscall"
	"testing"
)

func TestImagesThatNameOtherFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "base", sparseData())
	qemuImg(t, "create -f qcow2 -b base -F raw backed.qcow2")
	qemuImg(t, "create -f qed -b base -F raw backed.qed")
	qemuImg(t, "create -f qcow2 -o data_file=data split.qcow2 1M")
	qemuImg(t, "create -f vmdk -o subformat=monolithicFlat flat.vmdk 1M")
	qemuImg(t, "create -f vmdk parent.vmdk 1M")
	qemuImg(t, "create -f vmdk -b parent.vmdk -F vmdk child.vmdk")
	// A sparse extent without capacity, whose descriptor is that of flat.vmdk.
	embedded := slices.Concat(readFile(t, "parent.vmdk")[:512], readFile(t, "flat.vmdk"), make([]byte, 20<<10))
	binary.LittleEndian.PutUint64(embedded[12:], 0)
	writeFile(t, "embedded.vmdk", embedded)

	images := map[string]string{
		"backed.qcow2": "qcow2", "backed.qed": "qed", "split.qcow2": "qcow2",
		"flat.vmdk": "vmdk", "child.vmdk": "vmdk", "embedded.vmdk": "vmdk",
	}
	for name := range images {
		_, err := Inspect(t.Context(), name, "", true)
		must(t, err)
	}
	// With these gone, opening them would give another error.
	for _, name := range []string{"base", "data", "flat-flat.vmdk", "parent.vmdk"} {
		must(t, os.Remove(name))
	}
	for name, format := range images {
		for _, given := range []string{"", format} {
			_, err := Inspect(t.Context(), name, given, false)
			wantError(t, err, name, "--allow-backing-file")
		}
	}
	_, err := Inspect(t.Context(), "backed.qcow2", "", true)
	wantError(t, err, "backing files cannot be opened", "base")
}

func TestInspect(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "plain", sparseData())
	qemuImg(t, "convert -f raw -O qcow2 plain cloud.img")
	qemuImg(t, "convert -f raw -O vmdk -o subformat=streamOptimized plain stream.vmdk")
	qemuImg(t, "convert -f raw -O vpc -o subformat=fixed,force_size=on plain fixed.vhd")
	qemuImg(t, "create -f vpc child.vhd 1M")
	qemuImg(t, "create -f qcow2 --object secret,id=key,data=test -o encrypt.format=aes,encrypt.key-secret=key locked.qcow2 1M")
	qcow2, vhd := readFile(t, "cloud.img"), readFile(t, "child.vhd")
	vhd[63] = 4
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = w.Write(qcow2)
	must(t, w.Close())
	for name, data := range map[string][]byte{
		"cloud.ISO":     qcow2,
		"cloud.raw":     qcow2,
		"cut.qcow2":     qcow2[:len(qcow2)-(128<<10)],
		"page.qcow2":    []byte("<html>404</html>"),
		"cloud.img.gz":  zipped.Bytes(),
		"xz.qcow2":      []byte("\xfd7zXZ\x00 and so on"),
		"cloud.img.zst": []byte("\x28\xb5\x2f\xfd and so on"),
		"child.vhd":     vhd,
		"empty":         nil,
	} {
		writeFile(t, name, data)
	}
	must(t, syscall.Mkfifo("pipe", 0o600))

	for _, test := range []struct{ name, given, want string }{
		{"plain", "", "raw"},
		{"cloud.img", "", "qcow2"},
		{"cloud.img", "RAW", "raw"},
		{"cloud.ISO", "", "raw"},
		{"cloud.raw", "", "raw"},
		{"cloud.raw", " Qcow2\t", "qcow2"},
		{"cloud.img.gz", "raw", "raw"},
		{"stream.vmdk", "", "vmdk"},
		{"fixed.vhd", "vhd", "vpc"},
	} {
		if image, err := Inspect(t.Context(), test.name, test.given, false); err != nil || image.Format != test.want {
			t.Errorf("%s as %q: got %+v and %v, want %s", test.name, test.given, image, err, test.want)
		}
	}
	for _, test := range []struct{ name, given, want string }{
		{"missing", "", "no such file"},
		{".", "", "neither a file"},
		{"pipe", "", "neither a file"},
		{"empty", "", "is empty"},
		{"plain", "vvfat", "--format takes raw, qcow2"},
		{"plain", "qcow2", "not in qcow2 format"},
		{"cut.qcow2", "", "truncated"},
		{"page.qcow2", "", "no qcow2 header"},
		{"cloud.img.gz", "", "gzip -d"},
		{"xz.qcow2", "qcow2", "xz -d"},
		{"cloud.img.zst", "", "zstd -d"},
		{"fixed.vhd", "", "--format vhd"},
		{"child.vhd", "", "differencing"},
		{"locked.qcow2", "", "encrypted"},
	} {
		_, err := Inspect(t.Context(), test.name, test.given, true)
		wantError(t, err, test.want)
	}
}
