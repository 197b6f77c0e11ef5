// Package guestmem maps the memory that a front end shares, translates guest
// addresses into it, notices pages that the guest has discarded, and logs the
// pages that change during a migration.
//
// The front end can truncate a memory file at any time, after which touching
// the mapping raises SIGBUS. Use [Copy], or run under
// [runtime/debug.SetPanicOnFault] and recover.
package guestmem

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// GuestAddr is a guest-physical address, as found in descriptors.
type GuestAddr uint64

// FrontendAddr is an address in the front end's own process, as found in
// SET_VRING_ADDR.
type FrontendAddr uint64

// FileID tells memory files apart, however often their descriptors are sent.
type FileID struct{ Device, Inode uint64 }

// Layout places a range of a memory file in the guest and in the front end.
type Layout struct {
	Guest    GuestAddr
	Frontend FrontendAddr
	Offset   uint64 // in the file
	Size     uint64
}

// Region is one mapped range of guest memory. It does not change until Close.
type Region struct {
	Layout
	File     FileID
	PageSize uint64 // of the file: larger than the system's on hugetlbfs

	fd      int
	mapping []byte
	data    []byte
	shared  *sharedMapping // nil if the mapping is its own
}

// NewRegion maps part of the file behind fd. It keeps a descriptor of its own,
// so the caller still closes fd.
func NewRegion(fd int, l Layout) (*Region, error) {
	last := l.Size - 1
	if l.Size == 0 || l.Size > math.MaxInt64/2 || l.Offset > math.MaxInt64/2 ||
		uint64(l.Guest) > math.MaxUint64-last || uint64(l.Frontend) > math.MaxUint64-last {
		return nil, fmt.Errorf("memory region of %d bytes at %#x is empty or overflows", l.Size, l.Guest)
	}
	var st unix.Stat_t
	var fs unix.Statfs_t
	if err := errors.Join(unix.Fstat(fd, &st), unix.Fstatfs(fd, &fs)); err != nil {
		return nil, fmt.Errorf("inspect the memory file: %w", err)
	}
	if st.Mode&unix.S_IFMT == unix.S_IFREG && l.Offset+l.Size > uint64(st.Size) {
		return nil, fmt.Errorf("memory region at %#x ends at byte %d of a file of %d bytes", l.Guest, l.Offset+l.Size, st.Size)
	}
	r := &Region{Layout: l, File: FileID{st.Dev, st.Ino}, PageSize: uint64(os.Getpagesize())}
	if fs.Type == unix.HUGETLBFS_MAGIC {
		r.PageSize = uint64(fs.Bsize)
	}

	lead := l.Offset % r.PageSize
	length := (lead + l.Size + r.PageSize - 1) / r.PageSize * r.PageSize
	var err error
	r.mapping, err = unix.Mmap(fd, int64(l.Offset-lead), int(length),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of guest memory at %#x: %w", l.Size, l.Guest, err)
	}
	if r.fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		_ = unix.Munmap(r.mapping)
		return nil, fmt.Errorf("keep the memory file open: %w", err)
	}
	// A core dump of ours has no business holding the guest's secrets.
	_ = unix.Madvise(r.mapping, unix.MADV_DONTDUMP)
	r.data = r.mapping[lead : lead+l.Size : lead+l.Size]
	return r, nil
}

// Bytes is the region as this process sees it.
func (r *Region) Bytes() []byte { return r.data }

// FD is the memory file, open until Close.
func (r *Region) FD() int { return r.fd }

// Close unmaps the region. Nothing may use its bytes afterwards.
func (r *Region) Close() error {
	if r.shared != nil {
		return r.shared.release()
	}
	return errors.Join(unix.Munmap(r.mapping), unix.Close(r.fd))
}
