package localdisk

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// A write extends a file that another process has just truncated, and what was
// cut off then reads as zeroes with no error. Linux has no pwrite that refuses to
// extend, and a check beforehand can be overtaken. So:
//
//   - Each write compares the file's length before and after. If it fell, the
//     file may have such a hole at an unknown place, and the disk fails for good.
//   - A write to the last block would restore the length and hide that. That block
//     is written through a mapping, which cannot extend a file. That cannot
//     be mixed with O_DIRECT.
//   - A read that ends while a write is open checks the length too.

var (
	errShrunk    = errors.New("the request lies beyond the end of the file, which has shrunk")
	errTruncated = errors.New("the file was truncated during a write, and what it lost may read as zeroes, so every request fails; " +
		"stop the VM, restore the file, and restart the sidecar")
)

// write stores n bytes in a file that had the given length a moment ago.
func (e *executor) write(segments []block.Segment, offset, n, length uint64) (err error) {
	if e.isDevice {
		return e.transfer(unix.SYS_PWRITEV2, e.fd, segments, offset, 0)
	}
	e.writing.RLock()
	defer e.writing.RUnlock()
	e.openWrites.Add(1)
	defer e.openWrites.Add(-1)

	length = min(length, e.size.Load())
	if offset+n < length || e.direct() {
		err = e.transfer(unix.SYS_PWRITEV2, e.fd, segments, offset, 0)
	} else {
		err = e.writeToEnd(segments, offset, n)
	}
	after, lengthErr := e.length()
	if lengthErr != nil {
		return lengthErr
	}
	if after < length {
		e.noteTruncation()
	}
	if e.truncated.Load() {
		return errTruncated
	}
	return err
}

func (d *disk) noteTruncation() {
	if !d.truncated.Swap(true) {
		d.log.Error(errTruncated.Error())
	}
}

// hasLength tells whether a write within size cannot extend the file, as it is now.
func (d *disk) hasLength(size uint64) bool {
	if d.isDevice {
		return true
	}
	length, err := d.length()
	return err == nil && length >= size
}

// writeToEnd writes a range whose last block is the file's.
func (e *executor) writeToEnd(segments []block.Segment, offset, n uint64) error {
	size := min(n, uint64(e.info.BlockSize))
	last := offset + n - size
	start := last - last%uint64(os.Getpagesize())
	mapped, err := unix.Mmap(e.fd, int64(start), int(offset+n-start), unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		// Some FUSE and 9p mounts have no shared mappings.
		return e.transfer(unix.SYS_PWRITEV2, e.fd, segments, offset, 0)
	}
	defer func() { _ = unix.Munmap(mapped) }()

	// The kernel does the copy, by way of a scratch file. A page fault in Go code
	// would raise a signal if it failed, and hold up the collector if it hung.
	scratch, err := unix.MemfdCreate("last-block", unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("make a buffer for the last block: %w", err)
	}
	defer func() { _ = unix.Close(scratch) }()
	head, tail := split(segments, n-size)
	if err := e.transfer(unix.SYS_PWRITEV2, scratch, tail, 0, 0); err != nil {
		return err
	}
	if err := e.transfer(unix.SYS_PWRITEV2, e.fd, head, offset, 0); err != nil {
		return err
	}
	if e.transfer(unix.SYS_PREADV2, scratch, []block.Segment{{Data: mapped[last-start:]}}, 0, 0) != nil {
		return errors.New("the file's last block cannot be written; check the free space and the storage behind it")
	}
	return nil
}

// split divides segments after n bytes, which they hold.
func split(segments []block.Segment, n uint64) (head, tail []block.Segment) {
	tail = slices.Clone(segments)
	for n > 0 {
		part := tail[0].Data[:min(n, uint64(len(tail[0].Data)))]
		head, n = append(head, block.Segment{Data: part}), n-uint64(len(part))
		if tail[0].Data = tail[0].Data[len(part):]; len(tail[0].Data) == 0 {
			tail = tail[1:]
		}
	}
	return head, tail
}

// readWasSound tells, without waiting, that a read which has just ended met no
// hole that a write left. If it is false, confirmRead decides.
func (d *disk) readWasSound() bool {
	return (d.openWrites.Load() == 0 || d.hasLength(d.size.Load())) && !d.truncated.Load()
}

// confirmRead waits, if the file is short, for the open writes to check it.
func (d *disk) confirmRead() error {
	if d.readWasSound() {
		return nil
	}
	d.writing.Lock()
	defer d.writing.Unlock()
	if d.truncated.Load() {
		return errTruncated
	}
	return nil
}
