package meter

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

func TestBucketsTileTheRange(t *testing.T) {
	for i := range Buckets {
		first, last := uint64(Start(i)/tick), uint64(Start(i+1)/tick)-1
		if bucketOf(first) != i || bucketOf(last) != i {
			t.Errorf("bucket %d is ticks %d to %d, which count in %d and %d", i, first, last, bucketOf(first), bucketOf(last))
		}
	}
	if got := bucketOf(math.MaxUint64); got != Buckets-1 {
		t.Errorf("the longest time counts in bucket %d", got)
	}
}

func TestQuantilesAreNearTheTrueOnes(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var h Histogram
		all, scale := make([]time.Duration, 5000), math.Pow(10, 4+4*random.Float64())
		for i := range all {
			all[i] = time.Duration(scale * math.Exp(random.NormFloat64()))
			h.Counts[bucketOf(uint64(all[i]/tick))]++
		}
		slices.Sort(all)
		for _, q := range []float64{0.5, 0.9, 0.99} {
			if got, want := h.Quantile(q), all[int(q*5000)]; (got - want).Abs() > want/10 {
				t.Errorf("seed %d: quantile %v is %v, want %v", seed, q, got, want)
			}
		}
	}
	if got := new(Histogram).Quantile(0.5); got != 0 {
		t.Errorf("the median of nothing is %v", got)
	}
}

func open(t testing.TB, limits throttle.Limits) (*Layer, block.Queue) {
	null, err := localdisk.OpenNull(1<<20, 0)
	if err != nil {
		t.Fatal(err)
	}
	waiter, err := poller.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = waiter.Close() })
	limited := throttle.New()
	limited.SetLimits(limits)
	dev := New()
	q, err := disk.New(null, dev, limited).OpenQueue(waiter)
	if err != nil {
		t.Fatal(err)
	}
	return dev, q
}

func TestEachRequestHasItsOwnLatency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, q := open(t, throttle.Limits{})
		q.Submit([]*block.Request{{Op: block.OpRead}, {Op: block.OpRead}, {Op: block.OpWrite}})
		time.Sleep(9 * time.Millisecond)
		q.Submit([]*block.Request{{Op: block.OpWrite}, {Op: block.OpFlush}})
		time.Sleep(time.Millisecond)
		q.Poll(make([]*block.Request, 8))

		var want Latencies
		for op, latencies := range map[block.Op][]time.Duration{block.OpRead: {10, 10}, block.OpWrite: {10, 1}, block.OpFlush: {1}} {
			for _, ms := range latencies {
				want[op].Counts[bucketOf(uint64(ms*time.Millisecond/tick))]++
				want[op].Ticks += uint64(ms * time.Millisecond / tick)
			}
		}
		if got := dev.Latencies(); *got != want {
			t.Errorf("got %v, want %v", got, want)
		}
		if err := q.Close(); err != nil || *dev.Latencies() != want {
			t.Errorf("closing the queue changed the counts (%v)", err)
		}
	})
}

func TestDrainReachesTheLimit(t *testing.T) {
	_, q := open(t, throttle.Limits{throttle.Bandwidth: {Rate: 4096}})
	q.Submit([]*block.Request{{Length: 1 << 20}, {Length: 1 << 20}})
	q.(block.Drainer).Drain()
	if n := q.Poll(make([]*block.Request, 8)); n != 2 {
		t.Errorf("%d requests ended, want 2", n)
	}
}

func TestNoAllocation(t *testing.T) {
	_, q := open(t, throttle.Limits{})
	reqs := []*block.Request{{Op: block.OpRead}, {Op: block.OpWrite}}
	if n := testing.AllocsPerRun(100, func() { q.Submit(reqs); q.Poll(reqs) }); n != 0 {
		t.Errorf("%v allocations per batch", n)
	}
}
