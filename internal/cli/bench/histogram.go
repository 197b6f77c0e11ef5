package bench

import (
	"math"
	"math/bits"
	"time"
)

// precision is the number of bits that a bucket keeps after a time's leading
// one. The middle of a bucket is within 0.8% of every time in it.
const precision = 6

// histogram counts times in buckets that widen as the times grow.
type histogram struct {
	count       uint64
	sum         float64
	least, most time.Duration
	buckets     [(64 - precision) << precision]uint64
}

func (h *histogram) add(d time.Duration) {
	if h.count == 0 || d < h.least {
		h.least = d
	}
	h.count, h.sum, h.most = h.count+1, h.sum+float64(d), max(h.most, d)
	shift := max(bits.Len64(uint64(d))-precision-1, 0)
	h.buckets[shift<<precision+int(d>>shift)]++
}

func (h *histogram) merge(other *histogram) {
	if h.count == 0 || other.count > 0 && other.least < h.least {
		h.least = other.least
	}
	h.count, h.sum, h.most = h.count+other.count, h.sum+other.sum, max(h.most, other.most)
	for i, n := range other.buckets {
		h.buckets[i] += n
	}
}

// quantile is the time that a share of all times does not exceed.
func (h *histogram) quantile(share float64) time.Duration {
	rank, seen := uint64(math.Ceil(share*float64(h.count))), uint64(0)
	for i, n := range h.buckets {
		if seen += n; seen >= rank {
			shift := max(i>>precision-1, 0)
			middle := time.Duration(i-shift<<precision)<<shift + time.Duration(1)<<shift/2
			return min(max(middle, h.least), h.most)
		}
	}
	return h.most
}
