package rdmaclient

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

const (
	// minChunk is what free page reporting discards at a time.
	minChunk = 2 * units.MiB
	// maxChunk keeps a watch below the 1 GiB at which hugetlbfs shares page
	// tables between processes, which would let the VM refill our entries.
	maxChunk = 512 * units.MiB
	maxFile  = 32 * units.TiB
)

// file is one file of guest memory. Front ends cut it into regions differently
// from one table to the next, so registrations follow the file.
type file struct {
	id       guestmem.FileID
	fd       int
	size     uint64 // a multiple of pageSize
	pageSize uint64

	// The rest is guarded by Client.mu, but mem does not change once it is set.
	mem     []byte // the whole file, in the client's space; nil until a mode needs it
	at      uint64 // in the space
	regions []*guestmem.Region
	users   int // the client's list, pins, and jobs
}

// fileOf finds or makes the file that holds r.
func (c *Client) fileOf(r *guestmem.Region) (*file, error) {
	end := r.Offset + r.Size
	for _, f := range c.files {
		if f.id == r.File && f.size >= end {
			return f, nil
		}
	}
	// New memory means another VM, which needs the budget of the last.
	c.dropUnusedFiles()

	fd, err := unix.FcntlInt(uintptr(r.FD()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("keep the memory file open: %w: raise ulimit -n", err)
	}
	f := &file{id: r.File, fd: fd, pageSize: r.PageSize, users: 1}
	f.size = roundUp(max(end, uint64(f.stat().Size)), f.pageSize)
	c.files = append(c.files, f)
	return f, nil
}

func (f *file) stat() (st unix.Stat_t) {
	_ = unix.Fstat(f.fd, &st)
	return st
}

func (f *file) hugePages() bool { return f.pageSize > uint64(os.Getpagesize()) }

// mapFile puts f where NICs can be shown it.
func (c *Client) mapFile(f *file) (err error) {
	if f.mem != nil {
		return nil
	}
	if f.size > maxFile {
		return fmt.Errorf("the memory file is larger than %s", units.FormatSize(maxFile))
	}
	if c.space == nil {
		if c.space, err = reserveSpace(f.size + max(f.pageSize, minChunk)); err != nil {
			return err
		}
	}
	return c.space.place(f)
}

// resident tells whether a part of f.mem has no holes. It errs towards no.
func (f *file) resident(mem []byte) bool {
	st := f.stat()
	if uint64(st.Blocks)*512 >= f.size {
		return true
	}
	// On hugetlbfs mincore sees only our own page tables, and to those who could
	// not open the file for writing it says that everything is there.
	truthful := int(st.Uid) == os.Geteuid() || unix.Access(fmt.Sprint("/proc/self/fd/", f.fd), unix.W_OK) == nil
	return !f.hugePages() && truthful && allPresent(mem)
}

// guestBytes is the size of all memory files.
func (c *Client) guestBytes() (size uint64) {
	for _, f := range c.files {
		size += f.size
	}
	return size
}

func (c *Client) dropUnusedFiles() {
	c.files = slices.DeleteFunc(c.files, func(f *file) bool {
		if len(f.regions) > 0 {
			return false
		}
		for _, d := range c.domains {
			d.detach(f)
		}
		c.releaseFile(f)
		c.full.Store(false)
		return true
	})
	c.releaseSpace()
}

func (c *Client) releaseFile(f *file) {
	if f.users--; f.users > 0 {
		return
	}
	c.addChore(func() {
		if f.mem != nil {
			erase(f.mem)
		}
		_ = unix.Close(f.fd)
		c.mu.Lock()
		defer c.mu.Unlock()
		if f.mem != nil {
			c.space.files = slices.DeleteFunc(c.space.files, func(other *file) bool { return other == f })
			c.releaseSpace()
		}
	})
}

// releaseSpace gives the addresses back once the client is closed and no key
// covers them, lest a target reach what is mapped there next.
func (c *Client) releaseSpace() {
	if c.closed && c.space != nil && len(c.space.files) == 0 && c.registrations() == 0 {
		_ = unix.Munmap(c.space.mem)
		c.space = nil
	}
}
