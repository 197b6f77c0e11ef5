// Package memtest makes guest memory for tests.
package memtest

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// File returns a memory file that is closed when the test ends.
func File(t testing.TB, size uint64) int {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	if err == nil {
		t.Cleanup(func() { _ = unix.Close(fd) })
		err = unix.Ftruncate(fd, int64(size))
	}
	if err != nil {
		t.Fatal(err)
	}
	return fd
}

// Region maps a file of its own, at the same address in guest and front end.
func Region(t testing.TB, addr, size uint64) *guestmem.Region {
	t.Helper()
	r, err := guestmem.NewRegion(File(t, size), guestmem.Layout{Guest: guestmem.GuestAddr(addr), Frontend: guestmem.FrontendAddr(addr), Size: size})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = r.Close() })
	return r
}

// Map is guestmem.NewMap for regions that do not overlap.
func Map(t testing.TB, regions ...*guestmem.Region) *guestmem.Map {
	t.Helper()
	m, err := guestmem.NewMap(regions)
	if err != nil {
		t.Fatal(err)
	}
	return m
}
