package fakeverbs

import (
	"encoding/binary"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// grant is a region, a window or a list key.
type grant struct {
	device       *device
	key          uint32
	addr, length uint64
	access       verbs.Access
	valid        bool

	bound  int            // of a region: its windows
	shadow unsafe.Pointer // of pinned shared memory: loses a page when the file does

	window bool
	parent *grant
	qp     *queuePair

	pending *[verbs.MaxListEntries]verbs.SGE // only a list key has these
	entries []verbs.SGE
}

var pagemap = sync.OnceValues(func() (*os.File, error) { return os.Open("/proc/self/pagemap") })

// pin fills holes, as the kernel's does.
func (d *device) pin(g *grant, mem []byte) error {
	if d.nic.LazyPins {
		return nil
	}
	if err := unix.Madvise(mem, unix.MADV_POPULATE_WRITE); err != nil {
		return unix.EFAULT
	}
	// This makes a second mapping of shared memory, and fails on private.
	if shadow, err := unix.MremapPtr(unsafe.Pointer(&mem[0]), 0, nil, uintptr(len(mem)), unix.MREMAP_MAYMOVE); err == nil {
		g.shadow = shadow
		return unix.Madvise(unsafe.Slice((*byte)(shadow), len(mem)), unix.MADV_POPULATE_READ)
	}
	return nil
}

func (g *grant) unpin() {
	if g.shadow != nil {
		_ = unix.MunmapPtr(g.shadow, uintptr(g.length))
	}
}

func (g *grant) stale(addr uint64) bool {
	file, err := pagemap()
	if g.shadow == nil || err != nil {
		return false
	}
	var entry [8]byte
	page := (uint64(uintptr(g.shadow)) + addr - g.addr) / uint64(os.Getpagesize())
	_, err = file.ReadAt(entry[:], int64(page*8))
	return err == nil && binary.NativeEndian.Uint64(entry[:])>>63 == 0
}

func (g *grant) covers(addr uint64, length int) bool {
	return addr >= g.addr && uint64(length) <= g.length && addr-g.addr <= g.length-uint64(length)
}

// lookUp returns the region behind a key, if that gives q the access.
func (q *queuePair) lookUp(key uint32, addr uint64, length int, access verbs.Access) *grant {
	flaws := q.device.nic.Flaws
	g := q.device.nic.keys[key>>8]
	if g == nil || g.key != key || g.device != q.device || g.pending != nil {
		return nil
	}
	if !g.window {
		if g.access&access == access && g.covers(addr, length) {
			return g
		}
		return nil
	}
	if access&(verbs.RemoteRead|verbs.RemoteWrite) != 0 && g.qp == q && g.parent.covers(addr, length) &&
		(g.valid || flaws.WindowsStayOpen) &&
		(g.access&access == access || flaws.WindowsAnyRights) &&
		(g.covers(addr, length) || flaws.WindowsUnbounded) {
		return g.parent
	}
	return nil
}

const page = 4096

// memoryAt is sound because what work requests name lies outside the Go heap.
func memoryAt(addr uint64, length int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), length)
}

// move copies between buf and a region, a packet at a time.
func (q *queuePair) move(g *grant, addr uint64, buf []byte, toRegion bool) {
	n := q.device.nic
	onDemand := g.access&verbs.OnDemand != 0
	for sent := 0; sent < len(buf); {
		at := addr + uint64(sent)
		part := buf[sent:][:min(len(buf)-sent, page-int(at%page), q.mtu-sent%q.mtu)]
		sent += len(part)
		if onDemand && n.Flaws.ODPIgnoresOffset {
			at -= at % page
		}
		mem := memoryAt(at, len(part))
		switch {
		case g.stale(at):
			n.counts.StaleAccesses++
		case onDemand && n.Flaws.ODPGarbles, g.access&verbs.HugePages != 0 && n.Flaws.HugeODPGarbles,
			!onDemand && n.Flaws.PinnedGarbles && g.shadow != nil:
		case toRegion:
			copy(mem, part)
		default:
			copy(part, mem)
		}
	}
}
