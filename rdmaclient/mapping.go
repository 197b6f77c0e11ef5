package rdmaclient

import (
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// space is the reserved range of addresses through which NICs see guest memory.
// It holds nothing else, so that one on-demand key can cover it. The CPU never
// touches it.
type space struct {
	mem   []byte
	files []*file // by address
}

// spaceSize costs nothing but addresses.
const spaceSize = 4 * units.TiB

// reserveSpace settles for less where addresses are limited, but never for less
// than twice what is needed now.
func reserveSpace(needed uint64) (*space, error) {
	for size := max(spaceSize, 2*needed); ; size /= 2 {
		mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		if err == nil {
			_ = unix.Madvise(mem, unix.MADV_DONTDUMP)
			return &space{mem: mem}, nil
		}
		if size < 4*needed {
			return nil, fmt.Errorf("reserve %s of addresses: %w: raise ulimit -v", units.FormatSize(size), err)
		}
	}
}

// place maps f into the lowest gap that takes it.
func (s *space) place(f *file) error {
	base, align := verbs.Address(s.mem), max(f.pageSize, minChunk)
	at, index := roundUp(base, align)-base, 0
	for ; index < len(s.files) && at+f.size > s.files[index].at; index++ {
		at = roundUp(base+s.files[index].at+s.files[index].size, align) - base
	}
	if at+f.size > uint64(len(s.mem)) {
		return fmt.Errorf("guest memory outgrew the %s of addresses reserved for it", units.FormatSize(uint64(len(s.mem))))
	}
	mem := s.mem[at : at+f.size]
	if err := mapOver(mem, f.fd, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		erase(mem) // a failed mmap may leave a hole
		return fmt.Errorf("map guest memory: %w", err)
	}
	f.at, f.mem = at, mem
	s.files = slices.Insert(s.files, index, f)
	return nil
}

// extent is the part of the space that is in use.
func (s *space) extent() uint64 {
	last := s.files[len(s.files)-1]
	return last.at + last.size
}

func mapOver(mem []byte, fd, prot, flags int) error {
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&mem[0]), uintptr(len(mem)), prot, flags|unix.MAP_FIXED|unix.MAP_NORESERVE)
	// A core dump has no business holding the guest's secrets.
	_ = unix.Madvise(mem, unix.MADV_DONTDUMP)
	return err
}

// erase turns a mapping back into reserved addresses.
func erase(mem []byte) { _ = mapOver(mem, -1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS) }

// ownMemory returns zeroed pages outside the Go heap, on the given NUMA node if
// that has room.
func ownMemory(size, node int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %s of buffers: %w", units.FormatSize(uint64(size)), err)
	}
	_ = unix.Madvise(mem, unix.MADV_DONTDUMP)
	_ = setPlacement(mem, PlaceDevice, node) // containers often forbid it
	return mem, nil
}

// setPlacement sets the NUMA policy for pages of mem that do not exist yet.
func setPlacement(mem []byte, p Placement, node int) error {
	var nodes [16]uint64
	var policy uintptr
	switch {
	case p == PlaceDevice && node >= 0 && node < 64*len(nodes):
		policy, nodes[node/64] = unix.MPOL_PREFERRED, 1<<(node%64)
	case p == PlaceInterleave:
		policy, nodes[0] = unix.MPOL_INTERLEAVE, ^uint64(0) // the kernel drops nodes that we may not use
	default:
		return nil
	}
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)),
		policy, uintptr(unsafe.Pointer(&nodes[0])), 64*uintptr(len(nodes)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// allPresent asks mincore about a mapping of small pages.
func allPresent(mem []byte) bool {
	pages := make([]byte, (len(mem)+os.Getpagesize()-1)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0])))
	return errno == 0 && !slices.ContainsFunc(pages, func(state byte) bool { return state&1 == 0 })
}
