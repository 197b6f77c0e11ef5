// Package checkpoint keeps a disk's changed-block maps.
//
// Each checkpoint is one file, mapped into memory: a header, and a bit for each chunk that
// was written since. A bit is set before its write goes to storage, and the kernel keeps
// it if the process dies. Nothing is synced, because a checkpoint is trusted only by the
// VM process that it was made for, and that does not outlive the host.
// docs/internals/backup.md has the format.
package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/bitmap"
)

// Granularity is the size of a chunk. It makes 2 MiB of map for each TiB.
const Granularity = 64 << 10

const (
	magic       = 0x3154504b43524256 // VBRCKPT1
	headerBytes = 4096
)

// header is a stored format.
type header struct {
	magic    atomic.Uint64 // written last
	size     uint64        // of the disk, when the checkpoint was made
	sequence uint64        // greater than that of every older checkpoint
	created  int64         // Unix time in seconds
	boot     [16]byte
	pending  atomic.Uint64 // 1 until its backup has ended well
	broken   atomic.Uint64 // a Reason
	// run is the process that marks writes now. The VM's inflight area has it, or still has lastRun.
	run, lastRun atomic.Uint64
	stamp        atomic.Uint64 // of a file when its lock was released; 0 while it is held
	lease        atomic.Uint64 // while it is held, no write of ours gives the file a later stamp
}

var _ [96]byte = [unsafe.Sizeof(header{})]byte{}

// Reason says why a map may lack a write. The values are stored.
type Reason uint64

// The reasons.
const (
	Intact Reason = iota
	VMLeft
	OtherClient
	OtherWriter
	HostRestarted
	Damaged
)

func (r Reason) String() string {
	return [...]string{
		"",
		"nothing held the volume after its VM had shut down, migrated or lost its connection",
		"the disk has had another VM process since, or a sidecar that did not keep the map",
		"another writer may have had the volume",
		"the host has restarted",
		"its file is damaged, or could not be written",
	}[min(r, Damaged)]
}

// Checkpoint is one map. Its methods are safe for concurrent use.
type Checkpoint struct {
	Name    string
	path    string
	memory  []byte // nil if the file could not be used
	header  *header
	changed bitmap.Map
	faulted atomic.Bool
}

func fileBytes(size uint64) int { return headerBytes + bitmap.Bytes(size, Granularity) }

func create(name, path string, size uint64, fill func(*header)) (*Checkpoint, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	c := &Checkpoint{Name: name, path: path}
	// A full file system would otherwise show as a fault on a worker.
	if _, err = file.Write(make([]byte, fileBytes(size))); err == nil {
		err = c.mapFile(file, fileBytes(size))
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	c.header.size, c.header.created = size, time.Now().Unix()
	c.header.pending.Store(1)
	fill(c.header)
	c.header.magic.Store(magic)
	c.changed = bitmap.In(c.memory[headerBytes:], size, Granularity)
	return c, nil
}

// open returns a broken checkpoint for a file that it cannot use.
func open(name, path string) *Checkpoint {
	c := &Checkpoint{Name: name, path: path}
	if c.load() != nil {
		c.unmap()
		c.header, c.changed = new(header), bitmap.Map{}
		c.header.broken.Store(uint64(Damaged))
	}
	return c
}

func (c *Checkpoint) load() error {
	file, err := os.OpenFile(c.path, os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Size() <= headerBytes {
		return errors.Join(err, os.ErrInvalid)
	}
	if err := c.mapFile(file, int(info.Size())); err != nil {
		return err
	}
	if h := c.header; h.magic.Load() != magic || h.size >= 1<<62 || fileBytes(h.size) != len(c.memory) {
		return os.ErrInvalid
	}
	c.changed = bitmap.In(c.memory[headerBytes:], c.header.size, Granularity)
	return nil
}

func (c *Checkpoint) mapFile(file *os.File, length int) (err error) {
	if c.memory, err = unix.Mmap(int(file.Fd()), 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE); err != nil {
		return fmt.Errorf("map %s: %w", file.Name(), err)
	}
	// The mapping is aligned to a page and longer than the header, which has no pointer.
	c.header = (*header)(unsafe.Pointer(unsafe.SliceData(c.memory)))
	return nil
}

func (c *Checkpoint) unmap() {
	if c.memory != nil {
		_ = unix.Munmap(c.memory)
		c.memory = nil
	}
}

// touch runs f on the mapping. If that faults, the checkpoint is broken, and its file
// goes so that the next process does not trust it either.
func (c *Checkpoint) touch(f func()) {
	if !c.faulted.Load() && guestmem.Guard(f) != nil && !c.faulted.Swap(true) {
		_ = os.Remove(c.path)
	}
}

// Broken is [Intact] for a map that has every write.
func (c *Checkpoint) Broken() (why Reason) {
	why = Damaged
	c.touch(func() { why = Reason(c.header.broken.Load()) })
	return why
}

func (c *Checkpoint) setBroken(why Reason) (wasIntact bool) {
	c.touch(func() { wasIntact = c.header.broken.CompareAndSwap(uint64(Intact), uint64(why)) })
	return wasIntact
}
