// Package bitmap has one bit for each chunk of a disk. Any number of goroutines may use a
// map at once. Its methods take ranges of bytes, and ignore what lies past its end.
package bitmap

import (
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// Map is a reference to the bits, like a slice.
type Map struct {
	words []atomic.Uint64
	size  uint64
	shift uint8
}

// Bytes is the memory that a map needs. chunk is a power of two.
func Bytes(size, chunk uint64) int { return int((size + 64*chunk - 1) / (64 * chunk) * 8) }

// New returns a map with no bit set.
func New(size, chunk uint64) Map {
	return Map{make([]atomic.Uint64, Bytes(size, chunk)/8), size, uint8(bits.TrailingZeros64(chunk))}
}

// In returns the map that lies in memory, which must be aligned to 8 bytes.
func In(memory []byte, size, chunk uint64) Map {
	memory = memory[:Bytes(size, chunk)]
	// An atomic.Uint64 is 8 bytes with no pointer, and the line above checked the length.
	words := unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/8)
	return Map{words, size, uint8(bits.TrailingZeros64(chunk))}
}

// Has tells whether the bit of one byte is set. It is small enough to be inlined.
func (m *Map) Has(offset uint64) bool {
	bit := offset >> (m.shift & 63)
	return bit/64 < uint64(len(m.words)) && m.words[bit/64].Load()>>(bit%64)&1 != 0
}

// All tells whether every chunk that the range touches is set.
func (m *Map) All(offset, length uint64) bool {
	if offset >= m.size {
		return true
	}
	length = min(length, m.size-offset)
	run, set := m.Run(offset, length)
	return set && run == length
}

// Run tells whether the chunk at offset is set, and for how many bytes, up to length,
// those after it are alike. The range must lie within the map.
func (m *Map) Run(offset, length uint64) (run uint64, set bool) {
	bit, last := offset>>m.shift, (offset+length-1)>>m.shift
	word := m.words[bit/64].Load()
	var alike uint64
	if set = word>>(bit%64)&1 != 0; set {
		alike = ^alike
	}
	differing := (word ^ alike) &^ (1<<(bit%64) - 1)
	for bit &^= 63; differing == 0 && bit+64 <= last; differing = m.words[bit/64].Load() ^ alike {
		bit += 64
	}
	return min((bit+uint64(bits.TrailingZeros64(differing)))<<m.shift-offset, length), set
}

// Set sets every chunk that the range touches.
func (m *Map) Set(offset, length uint64) {
	if offset >= m.size || length == 0 {
		return
	}
	last := (min(offset+length, m.size) - 1) >> m.shift
	for bit := offset >> m.shift; bit <= last; bit = (bit | 63) + 1 {
		mask := ^uint64(0) << (bit % 64)
		if last/64 == bit/64 {
			mask &= ^uint64(0) >> (63 - last%64)
		}
		if word := &m.words[bit/64]; word.Load()&mask != mask {
			word.Or(mask)
		}
	}
}

// Swap changes the bit of one byte within the map, and returns what it was.
func (m *Map) Swap(offset uint64, set bool) (old bool) {
	bit := offset >> m.shift
	word, mask := &m.words[bit/64], uint64(1)<<(bit%64)
	if set {
		return word.Or(mask)&mask != 0
	}
	return word.And(^mask)&mask != 0
}

// Count is the number of bytes in the chunks that are set.
func (m *Map) Count() (bytes uint64) {
	for i := range m.words {
		bytes += uint64(bits.OnesCount64(m.words[i].Load())) << m.shift
	}
	if m.size > 0 && m.Has(m.size-1) {
		bytes -= -m.size & (1<<m.shift - 1)
	}
	return bytes
}

// Resized returns a copy for a disk of another size. What the map does not cover is set in it.
func (m *Map) Resized(size uint64) Map {
	c := New(size, 1<<m.shift)
	for i := range min(len(m.words), len(c.words)) {
		c.words[i].Store(m.words[i].Load())
	}
	if size > m.size {
		c.Set(m.size, size-m.size)
	}
	return c
}
