package bench

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/backendtest"
)

func options(change func(*Options)) Options {
	o := Options{Depth: 4, Queues: 1, Threads: 1, Regions: 1, BlockSize: 4096, Duration: 30 * time.Millisecond, Timeout: time.Minute}
	change(&o)
	return o
}

// observe runs until the backend has seen enough requests, and returns those.
func observe(t *testing.T, change func(*Options)) (Result, []block.Request) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var seen []block.Request
	backend := backendtest.Serve(t, func(_ []byte, r *block.Request) error {
		if seen = append(seen, *r); len(seen) == 1000 {
			cancel()
		}
		seen[len(seen)-1].Segments = slices.Clone(r.Segments)
		if len(seen)%10 == 0 {
			return errors.New("injected")
		}
		return nil
	})
	o := options(change)
	o.Duration = time.Hour
	result, err := Run(ctx, backend.Socket, o)
	if backend.Stop(); err != nil {
		t.Fatal(err)
	}
	good := float64(len(seen) - len(seen)/10)
	if result.Requests != uint64(len(seen)) || result.Errors != uint64(len(seen)/10) || math.Abs(result.IOPS*result.Seconds-good) > 0.01 {
		t.Errorf("the backend saw %d requests and failed a tenth, but the result is %+v", len(seen), result)
	}
	return result, seen
}

func countWrites(seen []block.Request) (n int) {
	for _, r := range seen {
		if r.Op != block.OpRead {
			n++
		}
	}
	return n
}

func TestOnlyReadsUnlessTold(t *testing.T) {
	result, seen := observe(t, func(*Options) {})
	offsets := map[uint64]bool{}
	for _, r := range seen {
		offsets[r.Offset] = true
	}
	if countWrites(seen) != 0 || len(offsets) < backendtest.Size/4096*3/4 {
		t.Errorf("%d writes, at %d offsets", countWrites(seen), len(offsets))
	}
	if l := result.Latency; l.Min <= 0 || !slices.IsSorted([]float64{l.Min, l.P50, l.P90, l.P99, l.P999, l.Max}) {
		t.Errorf("got %+v", l)
	}
	if text := result.String(); !strings.Contains(text, "random reads of 4 KiB, depth 4") {
		t.Error(text)
	}
}

func TestMixOnSeveralThreads(t *testing.T) {
	_, seen := observe(t, func(o *Options) { o.WritePercent, o.Queues, o.Threads, o.Poll = 30, 3, 2, true })
	if share := float64(countWrites(seen)) / float64(len(seen)); share < 0.2 || share > 0.4 {
		t.Errorf("%.2f of the requests were writes", share)
	}
}

func TestSequentialScatteredWritesUseEveryRegion(t *testing.T) {
	const size = 16 << 10
	_, seen := observe(t, func(o *Options) {
		o.Sequential, o.Scatter, o.WritePercent, o.BlockSize, o.Regions, o.Depth = true, true, 100, size, 20, 1
	})
	regions := map[any]bool{}
	for i, r := range seen {
		if r.Op != block.OpWrite || r.Offset != uint64(i*size%backendtest.Size) || len(r.Segments) != 4 || r.Segments[1].Offset == r.Segments[0].Offset+4096 {
			t.Fatalf("request %d is a %v at %d in %d segments", i, r.Op, r.Offset, len(r.Segments))
		}
		regions[r.Segments[0].Region] = true
	}
	if len(regions) < 19 {
		t.Errorf("%d of 20 regions were used", len(regions))
	}
}

func TestRateIsNeverExceeded(t *testing.T) {
	result, _ := observe(t, func(o *Options) { o.Rate, o.Queues, o.Threads = 5000, 3, 2 })
	if float64(result.Requests) > 5000*result.Seconds+2 {
		t.Errorf("%d requests in %v seconds", result.Requests, result.Seconds)
	}
}

func TestEndsWhenTheBackendDoes(t *testing.T) {
	started := make(chan struct{}, 1)
	backend := backendtest.Serve(t, func([]byte, *block.Request) error {
		select {
		case started <- struct{}{}:
		default:
		}
		return nil
	})
	go func() { <-started; backend.Stop() }()
	if _, err := Run(t.Context(), backend.Socket, options(func(o *Options) { o.Duration = time.Hour })); err == nil || !strings.Contains(err.Error(), "closed the connection") {
		t.Errorf("got %v", err)
	}
}

func TestBadOptionsNameTheirFlag(t *testing.T) {
	backend := backendtest.Serve(t, backendtest.Execute)
	for _, c := range []struct {
		flag   string
		change func(*Options)
	}{
		{"--depth", func(o *Options) { o.Depth = 0 }},
		{"--queues", func(o *Options) { o.Queues = 257 }},
		{"--threads", func(o *Options) { o.Threads = 2 }},
		{"--write", func(o *Options) { o.WritePercent = 101 }},
		{"--duration", func(o *Options) { o.Duration = 0 }},
		{"--memory", func(o *Options) { o.Memory = 4096 }},
		{"--block-size", func(o *Options) { o.BlockSize = 1000 }},
		{"--block-size", func(o *Options) { o.BlockSize = 2 * backendtest.Size }},
		{"--scatter", func(o *Options) { o.BlockSize, o.Scatter = backendtest.Size, true }},
	} {
		if _, err := Run(t.Context(), backend.Socket, options(c.change)); err == nil || !strings.Contains(err.Error(), c.flag) {
			t.Errorf("%s: got %v", c.flag, err)
		}
	}
}

func TestQuantilesAreWithinAPercent(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var halves [2]histogram
	times := make([]time.Duration, 10000)
	for i := range times {
		times[i] = time.Duration(rng.Int64() >> rng.IntN(63))
		halves[i%2].add(times[i])
	}
	h := &halves[0]
	h.merge(&halves[1])
	slices.Sort(times)
	for i := 0; i < len(times); i += 37 {
		if got := h.quantile((float64(i) + 0.5) / float64(len(times))); math.Abs(float64(got-times[i])) > 0.008*float64(times[i]) {
			t.Fatalf("time %d is %d, not %d", i, times[i], got)
		}
	}
	if h.least != times[0] || h.most != times[len(times)-1] {
		t.Errorf("the range is %d to %d", h.least, h.most)
	}
}

func TestOffsetSparesTheStartOfTheDisk(t *testing.T) {
	for _, sequential := range []bool{false, true} {
		_, seen := observe(t, func(o *Options) { o.Offset, o.Sequential = backendtest.Size/2, sequential })
		for _, r := range seen {
			if r.Offset < backendtest.Size/2 || r.Offset+r.Length > backendtest.Size {
				t.Fatalf("a request went to %d", r.Offset)
			}
		}
	}
}

// The generator spins while the backend, in the same process, sleeps.
func TestBackendCPULeavesOutTheGenerator(t *testing.T) {
	backend := backendtest.Serve(t, func([]byte, *block.Request) error { time.Sleep(20 * time.Millisecond); return nil })
	l, err := NewLoad(t.Context(), backend.Socket, options(func(o *Options) { o.Poll, o.Depth = true, 1 }))
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	before := CPUTime(os.Getpid())
	if err := l.Measure(t.Context(), 0, 300*time.Millisecond); err != nil {
		t.Fatal(err)
	}
	all, r := CPUTime(os.Getpid())-before, l.Take()
	if own := r.BackendCores * r.Seconds; own <= 0 || own > all.Seconds()/2 {
		t.Errorf("the backend took %g s of the process's %v", own, all)
	}
}
