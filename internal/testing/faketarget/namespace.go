package faketarget

import (
	"cmp"
	"maps"
	"slices"
)

// Namespace is a sparse disk that starts as zeroes. Change Size with Resize.
type Namespace struct {
	ID        uint32 // 1 if zero
	BlockSize uint32 // 512 if zero
	Size      uint64 // in bytes
	// Identifiers that are all zero are not reported.
	UUID, NGUID [16]byte
	EUI64       [8]byte

	MetadataBytes uint16
	Zoned         bool
	ReadOnly      bool
	Reservations  bool
	PTPL          bool // reservations can persist through a power loss

	subsystem *Subsystem
	resv      reservations
	// Blocks by address. They are never changed in place, and nil is zeroes.
	media, cache map[uint64][]byte
}

// AddNamespace adds an empty namespace like the given one, in place of any with
// the same ID, and tells the hosts.
func (s *Subsystem) AddNamespace(like Namespace) *Namespace {
	ns := &like
	ns.ID, ns.BlockSize = cmp.Or(ns.ID, 1), cmp.Or(ns.BlockSize, 512)
	ns.subsystem, ns.media, ns.cache = s, map[uint64][]byte{}, map[uint64][]byte{}
	s.Attach(ns, ns.ID)
	return ns
}

// Attach gives a namespace that was removed an ID again, in place of any that has it.
func (s *Subsystem) Attach(ns *Namespace, id uint32) {
	ns.ID = id
	if i, found := s.findNamespace(id); found {
		s.namespaces[i] = ns
	} else {
		s.namespaces = slices.Insert(s.namespaces, i, ns)
	}
	s.namespaceChanged(id)
}

// RemoveNamespace removes a namespace, and tells the hosts.
func (s *Subsystem) RemoveNamespace(id uint32) {
	if i, found := s.findNamespace(id); found {
		s.namespaces = slices.Delete(s.namespaces, i, i+1)
		s.namespaceChanged(id)
	}
}

// Namespace returns nil if there is none with that ID.
func (s *Subsystem) Namespace(id uint32) *Namespace {
	if i, found := s.findNamespace(id); found {
		return s.namespaces[i]
	}
	return nil
}

func (s *Subsystem) findNamespace(id uint32) (int, bool) {
	return slices.BinarySearchFunc(s.namespaces, id, func(ns *Namespace, id uint32) int { return cmp.Compare(ns.ID, id) })
}

func (s *Subsystem) namespaceChanged(id uint32) {
	for _, c := range s.controllers {
		if !slices.Contains(c.changed, id) {
			c.changed = append(c.changed, id)
		}
		c.raise(namespaceNotice)
	}
}

// Resize sets the size in bytes, and tells the hosts.
func (ns *Namespace) Resize(size uint64) {
	ns.Size = size
	ns.subsystem.namespaceChanged(ns.ID)
}

// Read returns what a host would read. Like the other methods that take bytes,
// it wants whole blocks.
func (ns *Namespace) Read(offset uint64, length int) []byte {
	data := make([]byte, length)
	ns.load(offset/uint64(ns.BlockSize), data, ns.cache)
	return data
}

// ReadDurable returns what a host would read after a power loss.
func (ns *Namespace) ReadDurable(offset uint64, length int) []byte {
	data := make([]byte, length)
	ns.load(offset/uint64(ns.BlockSize), data, nil)
	return data
}

// Write stores data durably, behind the hosts' backs.
func (ns *Namespace) Write(offset uint64, data []byte) {
	ns.store(offset/uint64(ns.BlockSize), data, true)
}

// Unflushed counts the blocks that a power loss would take back.
func (ns *Namespace) Unflushed() int { return len(ns.cache) }

func (ns *Namespace) blocks() uint64 { return ns.Size / uint64(ns.BlockSize) }

func (ns *Namespace) holds(lba, count uint64) bool {
	return count <= ns.blocks() && lba <= ns.blocks()-count
}

func (ns *Namespace) load(lba uint64, data []byte, cache map[uint64][]byte) {
	for dst := range slices.Chunk(data, int(ns.BlockSize)) {
		src, cached := cache[lba]
		if !cached {
			src = ns.media[lba]
		}
		clear(dst[copy(dst, src):])
		lba++
	}
}

func (ns *Namespace) store(lba uint64, data []byte, durable bool) {
	for src := range slices.Chunk(slices.Clone(data), int(ns.BlockSize)) {
		ns.put(lba, src, durable)
		lba++
	}
}

func (ns *Namespace) put(lba uint64, block []byte, durable bool) {
	if !durable && ns.subsystem.VWC {
		ns.cache[lba] = block
		return
	}
	delete(ns.cache, lba)
	ns.media[lba] = block
}

// zero visits only blocks that hold something, so that a range may be huge. Each
// block's outcome is its own, so the maps' order does not show.
func (ns *Namespace) zero(lba, count uint64, durable bool) {
	for _, layer := range []map[uint64][]byte{ns.cache, ns.media} {
		for at := range layer {
			if at-lba < count {
				ns.put(at, nil, durable)
			}
		}
	}
}

func (ns *Namespace) flush() {
	maps.Copy(ns.media, ns.cache)
	clear(ns.cache)
}
