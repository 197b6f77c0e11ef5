package virtq

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// The inflight area is a stored format, which docs/internals/inflight-area.md describes.
const (
	areaMagic   = "VBRINFLT"
	areaVersion = 1

	atVersion  = 8
	atQueues   = 12
	atEntries  = 16
	atRegions  = 20
	atRun      = 24
	atDiskHash = 32
	atDiskName = 64
	atMemory   = 256
	atToken    = 28664
	atRecords  = 28672

	memoryEntry  = 48
	recordHeader = 64 // a cache line, since workers write neighbouring records

	// MaxRegions is the most memory regions that an area can list.
	MaxRegions = 509

	// minEntries covers a guest that makes its ring larger than QEMU announced.
	minEntries = 1024
)

// Area is the memory that a front end keeps for us across our restarts: a Record
// for each ring, and what the next process must know about the disk and the VM.
type Area struct {
	mem             []byte
	queues, entries int
	resumed         bool
}

// AreaSize is the size of an area, which starts out as zeroes.
func AreaSize(queues, ringSize uint16) uint64 {
	return areaSize(int(queues), entriesFor(ringSize))
}

func entriesFor(ringSize uint16) int { return max(int(ringSize), minEntries) }

func areaSize(queues, entries int) uint64 {
	return atRecords + uint64(queues)*(recordHeader+8*uint64(entries))
}

// OpenArea checks that an area is of a known format and belongs to the disk. It
// formats a blank one, for the given rings.
func OpenArea(mem []byte, disk string, queues, ringSize uint16) (*Area, error) {
	if len(mem) < atMemory || !aligned(mem, 8) {
		return nil, errForeign
	}
	header := slices.Clone(mem[:atMemory])
	ours := string(header[:atVersion]) == areaMagic
	version := le.Uint32(header[atVersion:])
	blank := ours && version == 0 || bytes.Count(header, []byte{0}) == len(header)
	hash := sha256.Sum256([]byte(disk))

	a := &Area{mem: mem, queues: int(le.Uint32(header[atQueues:])), entries: int(le.Uint32(header[atEntries:])), resumed: !blank}
	switch {
	case blank:
		a.queues, a.entries = int(queues), entriesFor(ringSize)
	case !ours:
		return nil, errForeign
	case version != areaVersion:
		return nil, fmt.Errorf("its inflight area has format %d and this program knows format %d: run the version that served it last, or restart the VM", version, areaVersion)
	case !bytes.Equal(header[atDiskHash:atDiskName], hash[:]):
		return nil, fmt.Errorf("it was using the disk %q, not %q: serve that disk again, or restart the VM", bytes.TrimRight(header[atDiskName:], "\x00"), disk)
	}
	if a.queues > 1<<16 || a.entries > 1<<16 || areaSize(a.queues, a.entries) > uint64(len(mem)) {
		return nil, fmt.Errorf("its inflight area of %d bytes is too small for %d rings of %d entries: restart the VM", len(mem), a.queues, a.entries)
	}
	if blank {
		// Until the version is in place, the next process sees a blank area too.
		le.PutUint64(mem, le.Uint64([]byte(areaMagic)))
		stored()
		le.PutUint32(mem[atQueues:], uint32(a.queues))
		le.PutUint32(mem[atEntries:], uint32(a.entries))
		copy(mem[atDiskHash:], hash[:])
		clear(mem[atDiskName:atMemory])
		copy(mem[atDiskName:atMemory], disk)
		stored()
		le.PutUint32(mem[atVersion:], areaVersion)
		stored()
	}
	return a, nil
}

var errForeign = errors.New("its inflight area was made by another kind of backend: serve it with that one, or restart the VM")

// Resumed tells whether OpenArea found the area formatted already.
func (a *Area) Resumed() bool { return a.resumed }

// Queues is the number of records.
func (a *Area) Queues() int { return a.queues }

// Record returns the record of a ring, whose index is below Queues.
func (a *Area) Record(index int) Record {
	w := words(a.mem[areaSize(index, a.entries):areaSize(index+1, a.entries)])
	return Record{state: &w[0], marks: w[recordHeader/8:]}
}

// Run is the process that SwapRun named last.
func (a *Area) Run() uint64 { return words(a.mem[atRun:atDiskHash])[0] }

// SwapRun names the process whose open requests are all in this area, or none
// with 0, and returns the one named before.
func (a *Area) SwapRun(run uint64) uint64 {
	field := &words(a.mem[atRun:atDiskHash])[0]
	old := *field
	*field = run
	return old
}

// Token is what SetToken stored last.
func (a *Area) Token() uint64 { return words(a.mem[atToken:atRecords])[0] }

// SetToken stores a word for the disk's device.
func (a *Area) SetToken(token uint64) { words(a.mem[atToken:atRecords])[0] = token }

// SavedRegion is a region of guest memory as an earlier process had it.
type SavedRegion struct {
	guestmem.Layout
	File guestmem.FileID
}

// SaveMemory lists up to MaxRegions regions, for a next process to which the
// front end does not send them again.
func (a *Area) SaveMemory(regions []*guestmem.Region) {
	le.PutUint32(a.mem[atRegions:], 0)
	table := a.mem[atMemory:atMemory:atToken]
	for _, r := range regions[:min(len(regions), MaxRegions)] {
		for _, v := range [...]uint64{uint64(r.Guest), uint64(r.Frontend), r.Offset, r.Size, r.File.Device, r.File.Inode} {
			table = le.AppendUint64(table, v)
		}
	}
	le.PutUint32(a.mem[atRegions:], uint32(len(table)/memoryEntry))
}

// Memory returns what SaveMemory stored.
func (a *Area) Memory() []SavedRegion {
	regions := make([]SavedRegion, min(le.Uint32(a.mem[atRegions:]), MaxRegions))
	for i := range regions {
		word := func(n int) uint64 { return le.Uint64(a.mem[atMemory+i*memoryEntry+8*n:]) }
		regions[i] = SavedRegion{
			guestmem.Layout{Guest: guestmem.GuestAddr(word(0)), Frontend: guestmem.FrontendAddr(word(1)), Offset: word(2), Size: word(3)},
			guestmem.FileID{Device: word(4), Inode: word(5)},
		}
	}
	return regions
}
