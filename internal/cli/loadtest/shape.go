package loadtest

import (
	"iter"
	"math/rand/v2"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// Shape is a way to lay a request's data out in guest memory.
type Shape uint8

// The shapes, which combine as a set.
const (
	// Aligned is one buffer that starts on a page.
	Aligned Shape = 1 << iota
	// Unaligned is one buffer that starts at any byte.
	Unaligned
	// Scattered is whole pages in any order, as from a guest's page cache.
	Scattered
	// Fragmented is pieces of any length at any byte.
	Fragmented

	allShapes = Aligned | Unaligned | Scattered | Fragmented
)

const (
	// guardSize bytes before and after each buffer must stay as they were.
	guardSize    = 16
	maxFragments = 8
)

// layout draws the buffers of requests.
type layout struct {
	rng         *rand.Rand
	shapes      []Shape
	maxSegments int
	borders     []uint64 // where one region meets the next
}

// windowSize is the room that any request of up to size bytes needs.
func windowSize(size int) int { return 2*roundUp(size, pageSize) + (2*maxFragments+4)*pageSize }

// place appends buffers of size bytes in all, which lie in window.
func (l *layout) place(buffers []frontend.Buffer, window frontend.Buffer, size int) []frontend.Buffer {
	shape := l.shapes[l.rng.IntN(len(l.shapes))]
	align := 1
	if shape == Aligned || shape == Scattered {
		align = pageSize
	}
	lengths := l.cut(shape, size)

	// Each piece takes a cell that has room for a guard at its end, and the rest
	// of the window is dealt out as gaps.
	slack := len(window.Data) - pageSize
	for _, n := range lengths {
		slack -= roundUp(n+2*guardSize, align)
	}
	buffers = slices.Grow(buffers, len(lengths))[:len(lengths)]
	at := pageSize
	for left, i := range l.rng.Perm(len(lengths)) {
		gap := l.gap(window.Addr+uint64(at), lengths[i], slack, len(lengths)-left) / align * align
		buffers[i] = window.Slice(at+gap, lengths[i])
		at += gap + roundUp(lengths[i]+2*guardSize, align)
		slack -= gap
	}
	// A guest's pages are neighbours at times, and a backend may merge them.
	if i := l.rng.IntN(len(buffers)); len(buffers) > 1 && len(buffers) < l.maxSegments && len(buffers[i].Data) > align {
		b, cut := buffers[i], align*(1+l.rng.IntN((len(buffers[i].Data)-1)/align))
		buffers = slices.Replace(buffers, i, i+1, b.Slice(0, cut), b.Slice(cut, len(b.Data)-cut))
	}
	return buffers
}

// gap draws the space before a piece. It often lays the piece across the border
// of two regions, which chance alone would hardly ever do.
func (l *layout) gap(from uint64, length, slack, pieces int) int {
	if i, _ := slices.BinarySearch(l.borders, from+1); i < len(l.borders) && l.rng.IntN(4) == 0 {
		if gap := int(l.borders[i]-from) - l.rng.IntN(length); gap >= 0 && gap <= slack {
			return gap
		}
	}
	return l.rng.IntN(slack/pieces + 1)
}

// cut divides size into the lengths of the pieces.
func (l *layout) cut(shape Shape, size int) (lengths []int) {
	pieces := l.maxSegments
	if shape == Fragmented {
		pieces = min(pieces, 2+l.rng.IntN(maxFragments-1))
	} else if shape != Scattered {
		pieces = 1
	}
	for ; pieces > 1; pieces-- {
		n := pageSize << (l.rng.IntN(4) / 3)
		if shape == Fragmented {
			n = 1 + l.rng.IntN(size)
		}
		if n >= size {
			break
		}
		lengths, size = append(lengths, n), size-n
	}
	return append(lengths, size)
}

// guards yields the bytes on both sides of each run of buffers in window.
func guards(window frontend.Buffer, buffers []frontend.Buffer) iter.Seq[frontend.Buffer] {
	return func(yield func(frontend.Buffer) bool) {
		for i, b := range buffers {
			at := int(b.Addr - window.Addr)
			if (i == 0 || buffers[i-1].End() != b.Addr) && !yield(window.Slice(at-guardSize, guardSize)) {
				return
			}
			if (i == len(buffers)-1 || buffers[i+1].Addr != b.End()) && !yield(window.Slice(at+len(b.Data), guardSize)) {
				return
			}
		}
	}
}
