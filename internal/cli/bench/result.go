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
	Pattern      string `json:"pattern" doc:"random or sequential"`
	BlockSize    uint64 `json:"block_size" doc:"Bytes in each request"`
	WritePercent int    `json:"write_percent" doc:"Share of the requests that write"`
	Depth        int    `json:"depth" doc:"Open requests on each queue"`
	Queues       int    `json:"queues" doc:"Virtqueues"`

	Seconds        float64 `json:"seconds" doc:"Length of the measurement"`
	Requests       uint64  `json:"requests" doc:"Requests that completed"`
	Errors         uint64  `json:"errors" doc:"Those of them that failed"`
	IOPS           float64 `json:"iops" doc:"Successful requests a second"`
	BytesPerSecond float64 `json:"bytes_per_second" doc:"Their data"`
	Latency        Latency `json:"latency_us" doc:"From submission to completion, in microseconds"`

	// The CPU time of the process that listens on the socket; 0 if it is hidden.
	BackendCores      float64 `json:"backend_cores" doc:"The backend's CPU time for each second"`
	BackendPerRequest float64 `json:"backend_cpu_us_per_request" doc:"The same for each request, in microseconds"`
	// GeneratorBusy is that of the busiest thread.
	GeneratorBusy float64 `json:"generator_busy" doc:"Share of the time in which the load generator worked. Near 1, the figures are its limit"`
}

// Latency is the time from submission to completion, in microseconds.
type Latency struct {
	Min  float64 `json:"min" doc:"Shortest"`
	Mean float64 `json:"mean" doc:"Mean"`
	P50  float64 `json:"p50" doc:"Median"`
	P90  float64 `json:"p90" doc:"90th percentile"`
	P99  float64 `json:"p99" doc:"99th percentile"`
	P999 float64 `json:"p999" doc:"99.9th percentile"`
	Max  float64 `json:"max" doc:"Longest"`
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
	if pid <= 1 { // process 1 listens on behalf of services
		return 0
	}
	return clock(int32(^pid<<3 | 2)) // as clock_getcpuclockid has it
}

// clock is 0 if it cannot be read.
func clock(id int32) time.Duration {
	var t unix.Timespec
	if unix.ClockGettime(id, &t) != nil {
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
