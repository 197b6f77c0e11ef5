package rig

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

// Command runs one of the program's commands, which must succeed, and returns its output.
func Command(t testing.TB, args ...string) string {
	t.Helper()
	return Run(t, Binary(t), args...)
}

// Refused runs a command that must end with a code, and say something that matches a pattern.
func Refused(t testing.TB, code int, pattern string, args ...string) {
	t.Helper()
	if r := Try(t, Binary(t), args...); r.Code != code || !regexp.MustCompile(pattern).MatchString(r.Stderr) {
		t.Fatalf("%q: exit code %d, want %d and %q:\n%s%s", args, r.Code, code, pattern, r.Stdout, r.Stderr)
	}
}

// ReadImage returns the contents of an image or an NBD export, by way of qemu-img.
func ReadImage(t testing.TB, format, source string) []byte {
	t.Helper()
	raw := filepath.Join(t.TempDir(), "raw")
	Run(t, "qemu-img", "convert", "-f", format, "-O", "raw", source, raw)
	defer os.Remove(raw)
	data, err := os.ReadFile(raw)
	must(t, err)
	return data
}

// ApplyChanges copies into image what nbdinfo calls dirty in an export since a checkpoint,
// and returns how many bytes that was.
func ApplyChanges(t testing.TB, image []byte, uri, checkpoint string) (changed int) {
	t.Helper()
	var extents []struct{ Offset, Length, Type int }
	must(t, json.Unmarshal([]byte(Run(t, "nbdinfo", "--json", "--map=qemu:dirty-bitmap:"+checkpoint, uri)), &extents))
	now := Run(t, "nbdcopy", uri, "-")
	for _, e := range extents {
		if e.Type&1 != 0 {
			changed += copy(image[e.Offset:e.Offset+e.Length], now[e.Offset:])
		}
	}
	return changed
}
