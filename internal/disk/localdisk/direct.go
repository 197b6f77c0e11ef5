package localdisk

import (
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// With O_DIRECT the kernel takes only aligned ranges and buffers. The disk's blocks are made
// large enough for the first, and a buffer that does not fit is copied. Nothing falls back on
// the page cache, whose whole pages could overwrite a direct write beside them.

// alignment has the bits that must be clear. It is zero without O_DIRECT.
type alignment struct{ address, length uintptr }

func (d *disk) direct() bool { return d.alignment.length != 0 }

func (d *disk) setAlignment(st *unix.Statx_t) {
	address, length := st.Dio_mem_align, st.Dio_offset_align
	if st.Mask&unix.STATX_DIOALIGN == 0 || length == 0 { // before Linux 6.1
		if length, _ = unix.IoctlGetUint32(d.fd, unix.BLKSSZGET); !d.isDevice {
			length = 4096
		}
		address = length
	}
	d.alignment = alignment{uintptr(max(address, 1) - 1), uintptr(length - 1)}
	d.info.BlockSize = max(d.info.BlockSize, length)
}

func addressOf(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func (d *disk) aligned(segments []block.Segment) bool {
	a := d.alignment
	return !d.direct() || !slices.ContainsFunc(segments, func(s block.Segment) bool {
		return addressOf(s.Data)&a.address|uintptr(len(s.Data))&a.length != 0
	})
}

// bounceSize is a multiple of every block size.
const bounceSize = 4 * maxBlockSize

var bounceBuffers = sync.Pool{New: func() any {
	page := os.Getpagesize()
	memory := make([]byte, bounceSize+page)
	return (*[bounceSize]byte)(memory[int(-addressOf(memory))&(page-1):])
}}

// bounce is transfer by way of an aligned buffer.
func (e *executor) bounce(call uintptr, segments []block.Segment, offset uint64) (err error) {
	buffer := bounceBuffers.Get().(*[bounceSize]byte)
	defer bounceBuffers.Put(buffer)
	var left uint64
	for _, s := range segments {
		left += uint64(len(s.Data))
	}
	for n := uint64(0); left > 0 && err == nil; left, offset = left-n, offset+n {
		n = min(left, bounceSize)
		var part []block.Segment
		part, segments = split(segments, n)
		if call == unix.SYS_PWRITEV2 {
			err = copyParts(part, buffer[:], func(part, buffer []byte) { copy(buffer, part) })
		}
		if err == nil {
			err = e.transferInPlace(call, e.fd, []block.Segment{{Data: buffer[:n]}}, offset, 0)
		}
		if err == nil && call == unix.SYS_PREADV2 {
			err = copyParts(part, buffer[:], func(part, buffer []byte) { copy(part, buffer) })
		}
	}
	return err
}

func copyParts(parts []block.Segment, buffer []byte, move func(part, buffer []byte)) error {
	return guestmem.Guard(func() {
		for _, s := range parts {
			move(s.Data, buffer)
			buffer = buffer[len(s.Data):]
		}
	})
}
