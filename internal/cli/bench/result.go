package bench

import (
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// Result is what a run measured. Rates and latencies are of successful requests.
type Result struct {
	Pattern      string `json:"pattern"`
	BlockSize    uint64 `json:"block_size"`
	WritePercent int    `json:"write_percent"`
	Depth        int    `json:"depth"`
	Queues       int    `json:"queues"`

	Seconds        float64 `json:"seconds"`
	Requests       uint64  `json:"requests"`
	Errors         uint64  `json:"errors"`
	IOPS           float64 `json:"iops"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	Latency        Latency `json:"latency_us"`

	// The CPU time of the process that listens on the socket; 0 if it is hidden.
	BackendCores      float64 `json:"backend_cores"`
	BackendPerRequest float64 `json:"backend_cpu_us_per_request"`
	// GeneratorBusy is the share of the time in which the busiest thread was not
	// waiting. Near 1, the figures are the load generator's limit.
	GeneratorBusy float64 `json:"generator_busy"`
}

// Latency is the time from submission to completion, in microseconds.
type Latency struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p999"`
	Max  float64 `json:"max"`
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// tally adds up measurements.
type tally struct {
	latency             histogram
	failures            uint64
	elapsed, backendCPU time.Duration
	busy                time.Duration // of the busiest thread
}

func (sum *tally) add(threads []*thread, elapsed, backendCPU time.Duration) {
	idle := elapsed
	for _, t := range threads {
		sum.latency.merge(&t.latency)
		sum.failures += t.failures
		idle = min(idle, t.idle)
	}
	sum.elapsed += elapsed
	sum.busy += elapsed - idle
	sum.backendCPU += max(backendCPU, 0)
}

func (sum *tally) summarize(o Options) Result {
	r := Result{Pattern: "random", BlockSize: o.BlockSize, WritePercent: o.WritePercent, Depth: o.Depth, Queues: o.Queues, Seconds: sum.elapsed.Seconds()}
	if o.Sequential {
		r.Pattern = "sequential"
	}
	h := &sum.latency
	r.Errors, r.GeneratorBusy = sum.failures, sum.busy.Seconds()/r.Seconds
	r.Requests = h.count + r.Errors
	r.IOPS = float64(h.count) / r.Seconds
	r.BytesPerSecond = r.IOPS * float64(o.BlockSize)
	r.BackendCores = sum.backendCPU.Seconds() / r.Seconds
	r.BackendPerRequest = micros(sum.backendCPU) / float64(max(r.Requests, 1))
	r.Latency = Latency{
		Min: micros(h.least), Mean: h.sum / float64(max(h.count, 1)) / float64(time.Microsecond), Max: micros(h.most),
		P50: micros(h.quantile(0.5)), P90: micros(h.quantile(0.9)), P99: micros(h.quantile(0.99)), P999: micros(h.quantile(0.999)),
	}
	return r
}

// CPUTime is what a process has used so far, or 0 if we cannot know.
func CPUTime(pid int) time.Duration {
	var t unix.Timespec
	// Process 1 listens on behalf of services. The clock is clock_getcpuclockid's.
	if pid <= 1 || unix.ClockGettime(int32(^pid<<3|2), &t) != nil {
		return 0
	}
	return time.Duration(t.Nano())
}

// String is the result for people.
func (r Result) String() string {
	format := func(us float64) string { return units.FormatDuration(time.Duration(us * float64(time.Microsecond))) }
	work := fmt.Sprintf("reads and writes (%d%% writes)", r.WritePercent)
	switch r.WritePercent {
	case 0:
		work = "reads"
	case 100:
		work = "writes"
	}
	queues := ""
	if r.Queues > 1 {
		queues = fmt.Sprintf(" on each of %d queues", r.Queues)
	}
	var b strings.Builder
	line := func(name, text string, args ...any) { fmt.Fprintf(&b, "%-12s%s\n", name, fmt.Sprintf(text, args...)) }
	line("Load", "%s %s of %s, depth %d%s, for %s", r.Pattern, work, units.FormatSize(r.BlockSize), r.Depth, queues, format(r.Seconds*1e6))
	line("Throughput", "%s IOPS, %s", units.FormatCount(r.IOPS), units.FormatRate(r.BytesPerSecond))
	l := r.Latency
	line("Latency", "mean %s, median %s, p90 %s, p99 %s, p99.9 %s, max %s", format(l.Mean), format(l.P50), format(l.P90), format(l.P99), format(l.P999), format(l.Max))
	if r.BackendCores > 0 {
		line("Backend CPU", "%.1f%% of a core, %s a request", 100*r.BackendCores, format(r.BackendPerRequest))
	}
	line("Errors", "%d of %d requests", r.Errors, r.Requests)
	if r.GeneratorBusy > 0.9 {
		line("Note", "the load generator was %.0f%% busy, so the backend may be faster: try more --queues and --threads", 100*r.GeneratorBusy)
	}
	return b.String()
}
