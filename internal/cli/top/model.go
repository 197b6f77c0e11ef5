package top

import (
	"cmp"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
)

// history is how many intervals the sparkline can show.
const history = 40

// rate is per second.
type rate struct{ requests, bytes float64 }

// row is one disk, over the last interval.
type row struct {
	control.Status
	label string

	measured         bool // false until the same process has been read twice
	iops             float64
	read, write      rate
	p50, p99, p999   time.Duration
	depth            float64
	zeroCopy, copied uint64
	trend            []time.Duration // of p99, oldest first
}

// orders are the ways to sort. Ties stay in order of name.
var orders = []struct {
	name    string
	compare func(a, b *row) int
}{
	{"name", func(_, _ *row) int { return 0 }},
	{"IOPS", func(a, b *row) int { return cmp.Compare(b.iops, a.iops) }},
	{"P99", func(a, b *row) int { return cmp.Compare(b.p99, a.p99) }},
	{"health", func(a, b *row) int { return cmp.Compare(b.Health(), a.Health()) }},
}

// model is all that the screen shows.
type model struct {
	rows   []*row
	notice string // why some disks may be missing
	at     time.Time
	order  int
	scroll int
}

func (m *model) update(disks []control.Status, at time.Time) {
	before := map[string]*row{}
	for _, r := range m.rows {
		before[r.Socket] = r
	}
	m.rows, m.at = nil, at
	for i, label := range control.Labels(disks) {
		r := &row{Status: disks[i], label: label}
		if last := before[r.Socket]; last != nil {
			r.measure(&last.Status)
			r.trend = append(last.trend[max(len(last.trend)-history+1, 0):], r.p99)
		}
		m.rows = append(m.rows, r)
	}
}

func (r *row) measure(last *control.Status) {
	// The sidecar's own clock leaves out the time that its answer took.
	seconds := r.UptimeSeconds - last.UptimeSeconds
	if !r.Answered() || r.PID != last.PID || seconds <= 0 || r.Requests < last.Requests {
		return
	}
	r.measured = true
	r.iops = float64(r.Requests-last.Requests) / seconds
	rateOf := func(op block.Op) rate {
		now, then := r.Operations[op.String()], last.Operations[op.String()]
		return rate{float64(now.Requests-then.Requests) / seconds, float64(now.Bytes-then.Bytes) / seconds}
	}
	r.read, r.write = rateOf(block.OpRead), rateOf(block.OpWrite)
	r.zeroCopy, r.copied = r.BytesZeroCopy-last.BytesZeroCopy, r.BytesCopied-last.BytesCopied

	var latencies meter.Histogram
	for name, now := range r.Operations {
		then := last.Operations[name]
		now.Histogram.Sub(&then.Histogram)
		latencies.Add(&now.Histogram)
	}
	r.p50, r.p99, r.p999 = latencies.Quantile(0.5), latencies.Quantile(0.99), latencies.Quantile(0.999)
	// Little's law gives the mean depth. Requests that hang have no latency yet.
	if r.depth = latencies.Seconds() / seconds; r.iops == 0 {
		r.depth = float64(r.InFlight)
	}
}

func (m *model) sorted() []*row {
	return slices.SortedStableFunc(slices.Values(m.rows), orders[m.order].compare)
}
