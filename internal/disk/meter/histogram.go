package meter

import (
	"math/bits"
	"time"
)

const (
	// tick is the resolution. Sums are kept in ticks, since nanoseconds would
	// overflow within a year on a disk with deep queues.
	tick = 64 * time.Nanosecond
	// Buckets is the number of buckets. There are four to each doubling, so none
	// is wider than a quarter of its start. The last takes all from 8 minutes on.
	Buckets = 128
)

// Histogram counts requests by latency.
type Histogram struct {
	Counts [Buckets]uint64 `json:"counts"`
	Ticks  uint64          `json:"ticks"` // all latencies together
}

func bucketOf(ticks uint64) int {
	shift := bits.Len64(ticks|4) - 3
	return min(shift*4+int(ticks>>shift), Buckets-1)
}

// Start is the least latency in a bucket, and so the end of the one before.
func Start(bucket int) time.Duration {
	if bucket < 4 {
		return time.Duration(bucket) * tick
	}
	return time.Duration(4+bucket%4) << (bucket/4 - 1) * tick
}

// Count is the number of requests.
func (h *Histogram) Count() (n uint64) {
	for _, c := range h.Counts {
		n += c
	}
	return n
}

// Seconds is the sum of their latencies.
func (h *Histogram) Seconds() float64 { return float64(h.Ticks) * tick.Seconds() }

// Add counts the requests of other too.
func (h *Histogram) Add(other *Histogram) {
	for i, c := range other.Counts {
		h.Counts[i] += c
	}
	h.Ticks += other.Ticks
}

// Sub leaves what has happened since an earlier reading.
func (h *Histogram) Sub(earlier *Histogram) {
	for i, c := range earlier.Counts {
		h.Counts[i] -= min(c, h.Counts[i])
	}
	h.Ticks -= min(earlier.Ticks, h.Ticks)
}

// Quantile estimates the latency within which the share q of the requests
// ended. It is 0 if there were none.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := q * float64(h.Count())
	for i, c := range h.Counts {
		if c > 0 && rank <= float64(c) {
			return Start(i) + time.Duration(float64(Start(i+1)-Start(i))*rank/float64(c))
		}
		rank -= float64(c)
	}
	return 0
}
