package guestmem

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestRegionsOfOneRangeShareAMapping(t *testing.T) {
	const size = 1 << 20
	newFile := func() int {
		fd, err := unix.MemfdCreate("shared-test", unix.MFD_CLOEXEC)
		if err != nil || unix.Ftruncate(fd, 2*size) != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = unix.Close(fd) })
		return fd
	}
	var m Mappings
	open := func(fd int, l Layout) *Region {
		r, err := m.NewRegion(fd, l)
		if err != nil || r.Layout != l {
			t.Fatalf("got %+v, %v", r, err)
		}
		return r
	}
	wantMappings := func(want int) {
		t.Helper()
		maps, _ := os.ReadFile("/proc/self/maps")
		if got := strings.Count(string(maps), "memfd:shared-test"); got != want {
			t.Errorf("there are %d mappings, want %d", got, want)
		}
	}
	fd := newFile()
	first, second := open(fd, Layout{Size: size}), open(fd, Layout{Guest: 1 << 30, Size: size})
	otherFile := open(newFile(), Layout{Size: size})
	otherRange := open(fd, Layout{Offset: size + 4096, Size: 4096})
	wantMappings(3)

	readOnly, _ := unix.Open(fmt.Sprint("/proc/self/fd/", fd), unix.O_RDONLY, 0)
	defer unix.Close(readOnly)
	if _, err := m.NewRegion(readOnly, Layout{Size: size}); err == nil {
		t.Error("a read-only descriptor got a writable mapping")
	}

	first.Bytes()[0] = 1
	if _ = first.Close(); second.Bytes()[0] != 1 || otherFile.Bytes()[0] != 0 || otherRange.Bytes()[0] != 0 {
		t.Error("a region shows the wrong memory")
	}
	for _, r := range []*Region{second, otherFile, otherRange} {
		_ = r.Close()
	}
	wantMappings(0)
}
