package frontend

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// GuestBase is where guest memory begins: above 4 GiB, so that a backend
	// which cuts an address short, or takes it for an offset, fails at once.
	GuestBase = 1 << 32

	hugePageSize = 2 << 20
	maxMemory    = 1 << 44
)

// Buffer is a range of guest memory.
type Buffer struct {
	Addr uint64 // guest-physical
	Data []byte
}

// Slice is n bytes of b, from offset on.
func (b Buffer) Slice(offset, n int) Buffer {
	return Buffer{b.Addr + uint64(offset), b.Data[offset : offset+n : offset+n]}
}

// End is the address after the buffer.
func (b Buffer) End() uint64 { return b.Addr + uint64(len(b.Data)) }

// hostAddr is the buffer's address in this process.
func (b Buffer) hostAddr() uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b.Data)))) }

// Region is a range of guest memory that one file backs.
type Region struct {
	Buffer
	FD         int
	FileOffset uint64
}

// Describe is the region as SET_MEM_TABLE and ADD_MEM_REG carry it.
func (r *Region) Describe() []byte {
	return Payload(r.Addr, uint64(len(r.Data)), r.hostAddr(), r.FileOffset)
}

// MemoryOptions shape a VM's memory.
type MemoryOptions struct {
	Size      uint64 // rounded up to equal regions of whole pages
	Regions   int    // neighbours in the guest; 1 by default
	HugePages bool   // of 2 MiB
	OneFile   bool   // regions share a file; by default each has its own
}

// Memory is a VM's RAM. It is safe for concurrent use.
type Memory struct {
	options  MemoryOptions
	pageSize int
	boot     Buffer // all but the plugged regions

	mu       sync.Mutex
	regions  []*Region
	free     int    // the offset in boot from which Alloc goes on
	top      uint64 // the end of the highest region there has been
	files    []int
	mappings [][]byte
}

// NewMemory creates and maps memory files. Their pages are not yet resident.
func NewMemory(o MemoryOptions) (*Memory, error) {
	o.Regions = max(o.Regions, 1)
	m := &Memory{options: o, pageSize: unix.Getpagesize(), top: GuestBase}
	if o.HugePages {
		m.pageSize = hugePageSize
	}
	var err error
	if m.boot, err = m.extend(o.Size, o.Regions); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// extend adds regions above the others, contiguous in this process too.
func (m *Memory) extend(size uint64, count int) (Buffer, error) {
	if size == 0 || size > maxMemory {
		return Buffer{}, fmt.Errorf("guest memory of %d bytes: give more than 0 and at most 16 TiB", size)
	}
	each := roundUp((int(size)+count-1)/count, m.pageSize)
	reserved, err := unix.Mmap(-1, 0, each*count+m.pageSize, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return Buffer{}, fmt.Errorf("reserve addresses for guest memory: %w", err)
	}
	m.mappings = append(m.mappings, reserved)
	start := int(Buffer{Data: reserved}.hostAddr())
	all := Buffer{m.top, reserved[roundUp(start, m.pageSize)-start:][:each*count]}

	perFile := 1
	if m.options.OneFile {
		perFile = count
	}
	for i := range count {
		if i%perFile == 0 {
			fd, err := newMemoryFile("guest-ram", each*perFile, m.options.HugePages)
			if err != nil {
				return Buffer{}, err
			}
			m.files = append(m.files, fd)
		}
		r := &Region{all.Slice(i*each, each), m.files[len(m.files)-1], uint64(i % perFile * each)}
		// The fixed address lies inside the reservation, which we own.
		_, err := unix.MmapPtr(r.FD, int64(r.FileOffset), unsafe.Pointer(&r.Data[0]), uintptr(each),
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
		if m.options.HugePages && errors.Is(err, unix.ENOMEM) {
			return Buffer{}, fmt.Errorf("guest memory needs %d free huge pages of 2 MiB: raise /proc/sys/vm/nr_hugepages", each*count/hugePageSize)
		} else if err != nil {
			return Buffer{}, fmt.Errorf("map guest memory: %w", err)
		}
		m.regions = append(m.regions, r)
	}
	m.top = all.End()
	return all, nil
}

func newMemoryFile(name string, size int, huge bool) (int, error) {
	flags := unix.MFD_CLOEXEC
	if huge {
		flags |= unix.MFD_HUGETLB | unix.MFD_HUGE_2MB
	}
	fd, err := unix.MemfdCreate(name, flags)
	if err == nil {
		if err = unix.Ftruncate(fd, int64(size)); err == nil {
			return fd, nil
		}
		closeFDs(fd)
	}
	return -1, fmt.Errorf("create a memory file of %d bytes: %w", size, err)
}

func (m *Memory) plug(size uint64) (*Region, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, err := m.extend(size, 1); err != nil {
		return nil, err
	}
	return m.regions[len(m.regions)-1], nil
}

// unplug takes r out of the layout. It stays mapped until Close, so that a test
// can see whether the backend still writes to it.
func (m *Memory) unplug(r *Region) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.regions = slices.DeleteFunc(m.regions, func(other *Region) bool { return other == r })
}

// Regions lists the regions by rising address.
func (m *Memory) Regions() []*Region {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.regions)
}

// PageSize is the unit in which Punch works.
func (m *Memory) PageSize() int { return m.pageSize }

// Free is the number of bytes that Alloc has not yet passed.
func (m *Memory) Free() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.boot.Data) - m.free
}

// Alloc sets aside n bytes for good, at a multiple of align. They lie within one
// region if they fit into one.
func (m *Memory) Alloc(n, align int) (Buffer, error) {
	return m.alloc(n, align, false)
}

// AllocSpan is Alloc with no regard for the ends of regions.
func (m *Memory) AllocSpan(n, align int) (Buffer, error) {
	return m.alloc(n, align, true)
}

func (m *Memory) alloc(n, align int, span bool) (Buffer, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	at := roundUp(m.free, max(align, 1))
	if each := len(m.boot.Data) / m.options.Regions; !span && n <= each && at%each+n > each {
		at = roundUp(roundUp(at, each), max(align, 1))
	}
	if n > len(m.boot.Data)-at {
		return Buffer{}, fmt.Errorf("guest memory of %d bytes has no room for %d more: give the VM more memory", len(m.boot.Data), n)
	}
	m.free = at + n
	return m.boot.Slice(at, n), nil
}

// At is any n bytes of the memory that the VM began with, also across regions.
// It panics outside of that.
func (m *Memory) At(addr uint64, n int) Buffer { return m.boot.Slice(int(addr-GuestBase), n) }

// Punch discards the whole pages within b, as a balloon does. They read as
// zeroes afterwards.
func (m *Memory) Punch(b Buffer) error {
	page := uint64(m.pageSize)
	for _, r := range m.Regions() {
		from, to := (max(b.Addr, r.Addr)+page-1)/page*page, min(b.End(), r.End())/page*page
		if from >= to {
			continue
		}
		err := unix.Fallocate(r.FD, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(r.FileOffset+from-r.Addr), int64(to-from))
		if err != nil {
			return fmt.Errorf("punch a hole at %#x: %w", from, err)
		}
	}
	return nil
}

// Close unmaps the memory. No Buffer may be used afterwards.
func (m *Memory) Close() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, mapping := range m.mappings {
		err = errors.Join(err, unix.Munmap(mapping))
	}
	closeFDs(m.files...)
	m.mappings, m.files, m.regions = nil, nil, nil
	return err
}
