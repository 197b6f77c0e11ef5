package throttle

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

const read, write = block.OpRead, block.OpWrite

func TestLimitsHold(t *testing.T) {
	for name, c := range map[string]struct {
		limits        map[Kind]string
		length        uint64
		workers       int
		seconds       float64
		late          time.Duration
		reads, writes float64 // per second
	}{
		"common IOPS":          {map[Kind]string{IOPS: "1000"}, 4096, 1, 5, 0, 500, 500},
		"one per second":       {map[Kind]string{ReadIOPS: "1", WriteIOPS: "2"}, 4096, 1, 60, 0, 1, 2},
		"fast":                 {map[Kind]string{IOPS: "100k"}, 512, 1, 2, 0, 50e3, 50e3},
		"four workers":         {map[Kind]string{ReadIOPS: "3000", WriteIOPS: "400"}, 4096, 4, 5, 0, 3000, 400},
		"late wake-ups":        {map[Kind]string{IOPS: "5000"}, 4096, 2, 5, 20 * time.Millisecond, 2500, 2500},
		"bandwidth":            {map[Kind]string{ReadBandwidth: "100M", WriteBandwidth: "10M"}, 64 << 10, 2, 5, 0, 1600, 160},
		"requests above it":    {map[Kind]string{Bandwidth: "1M"}, 2 << 20, 1, 200, 0, 0.25, 0.25},
		"the tighter of two":   {map[Kind]string{IOPS: "1000", Bandwidth: "1M"}, 4096, 1, 5, 0, 128, 128},
		"reads take the spare": {map[Kind]string{IOPS: "1000", WriteIOPS: "100"}, 4096, 1, 5, 0, 900, 100},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, c.limits)
			for range c.workers {
				b.worker(append(requests(32, read, c.length), requests(32, write, c.length)...)...).late = c.late
			}
			b.run(time.Duration(c.seconds) * time.Second)
			near(t, "reads", b.ended(read), c.reads*c.seconds)
			near(t, "writes", b.ended(write), c.writes*c.seconds)
		})
	}
}

func TestWorkersShareALimit(t *testing.T) {
	b := newBench(t, map[Kind]string{IOPS: "200"})
	deep, shallow := b.worker(requests(128, read, 512)...), b.worker(requests(1, read, 512)...)
	b.run(10 * time.Second)
	near(t, "deep queue", deep.ended[read], 1000)
	near(t, "shallow queue", shallow.ended[read], 1000)
}

func TestVirtqueuesShareALimitWhateverTheirDepthAndWorker(t *testing.T) {
	for kind, limit := range map[Kind]string{IOPS: "400", Bandwidth: "1600K"} {
		b := newBench(t, map[Kind]string{kind: limit})
		crowded := b.worker(slices.Concat(requests(1024, read, 4096), from(1, requests(1, read, 4096)), from(2, requests(16, write, 4096)))...)
		alone := b.worker(from(3, requests(64, read, 4096))...)
		b.run(10 * time.Second)
		near(t, "deep", crowded.bySource[0], 1000)
		near(t, "shallow", crowded.bySource[1], 1000)
		near(t, "writing", crowded.bySource[2], 1000)
		near(t, "on another worker", alone.bySource[3], 1000)
	}
}

func TestOnlyTheSameVMKeepsItsDebt(t *testing.T) {
	for _, resumed := range []bool{false, true} {
		b, w := stuck(t)
		w.Queue.(block.Drainer).Drain()
		w.Close()
		b.Attach(block.Client{Resumed: resumed})
		if b.worker(requests(1, write, 512)...); (b.Stats().Waiting == 1) != resumed {
			t.Errorf("resumed %t: %+v", resumed, b.Stats())
		}
	}
}

func TestBurstLastsItsTimeAndIsEarnedBack(t *testing.T) {
	b := newBench(t, map[Kind]string{WriteIOPS: "1000,burst=5000,for=3s"})
	b.worker(requests(32, write, 4096)...)
	for range 2 {
		for range 3 {
			b.run(time.Second)
			near(t, "burst", b.ended(write), 5000)
		}
		b.run(5 * time.Second)
		near(t, "after it", b.ended(write), 5000)
		b.clock += time.Hour // earns no more than one burst
	}
}

func TestChangeReachesWaitingRequests(t *testing.T) {
	b := newBench(t, map[Kind]string{Bandwidth: "4K"})
	b.worker(requests(8, read, 1<<20)...)
	b.run(time.Second) // the next request is now minutes away
	b.set(map[Kind]string{Bandwidth: "100M"})
	b.run(5 * time.Second)
	near(t, "raised", b.ended(read), 500)
	b.set(map[Kind]string{IOPS: "20"})
	b.run(5 * time.Second)
	near(t, "lowered", b.ended(read), 100)
	b.set(nil)
	b.run(10 * time.Millisecond)
	if got := b.ended(read); got < 2000 || b.Stats().Waiting != 0 {
		t.Errorf("with no limit: %v reads in 10 ms, stats %+v", got, b.Stats())
	}
}

// stuck returns a worker whose ten writes wait for a second and more.
func stuck(t *testing.T) (*bench, *worker) {
	b := newBench(t, map[Kind]string{IOPS: "1"})
	w := b.worker(requests(11, write, 4096)...)
	if n := w.Poll(make([]*block.Request, 16)); n != 1 || b.Stats() != (Stats{Delayed: 10, Waiting: 10}) {
		t.Fatalf("%d writes passed; stats %+v", n, b.Stats())
	}
	return b, w
}

func TestReplaysAndFlushesAreBelowWhenSubmitReturns(t *testing.T) {
	b, w := stuck(t)
	w.Submit([]*block.Request{{Op: write, Flags: block.Replay, Length: 512}, {Op: read, Flags: block.Replay, Length: 512}, {Op: block.OpFlush}})
	if b.below.submitted != 4 {
		t.Errorf("%d requests reached the disk, want 4", b.below.submitted)
	}
}

func TestDiscardsCarryNoBytes(t *testing.T) {
	b := newBench(t, map[Kind]string{Bandwidth: "4K", WriteIOPS: "100"})
	b.worker(requests(4, block.OpDiscard, 1<<30)...)
	b.run(5 * time.Second)
	near(t, "discards", b.ended(block.OpDiscard), 500)
}

func TestCancelReturnsWhatMatches(t *testing.T) {
	b, w := stuck(t)
	w.Cancel(func(r *block.Request) bool { return r.Tag%2 == 1 })
	var tags []uint32
	for done := make([]*block.Request, 2); w.Arm() == 0; {
		for _, r := range done[:w.Poll(done)] {
			if tags = append(tags, r.Tag); !errors.Is(r.Err, block.ErrCanceled) {
				t.Errorf("request %d: %v", r.Tag, r.Err)
			}
		}
	}
	if !slices.Equal(tags, []uint32{1, 3, 5, 7, 9}) || b.below.submitted != 1 || b.Stats().Waiting != 5 {
		t.Errorf("canceled %v; %d submitted; stats %+v", tags, b.below.submitted, b.Stats())
	}
}

func TestDrainReleasesAllAndKeepsTheDebt(t *testing.T) {
	b, w := stuck(t)
	w.Queue.(block.Drainer).Drain()
	if n := w.Poll(make([]*block.Request, 16)); n != 10 {
		t.Fatalf("%d requests ended, want 10", n)
	}
	w.Submit(requests(1, write, 512))
	if wait := w.Arm(); wait < 10*time.Second || b.below.submitted != 11 {
		t.Errorf("the next write waits %v, want 11 s", wait)
	}
}

func TestEveryRequestEndsOnce(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		b := newBench(t, nil)
		w, open := b.worker(), map[*block.Request]bool{}
		poll := func() int {
			done := make([]*block.Request, 1+random.IntN(4))
			n := w.Poll(done)
			for _, r := range done[:n] {
				if !open[r] {
					t.Fatalf("seed %d: a request ended twice", seed)
				}
				delete(open, r)
			}
			return n
		}
		for range 200 {
			switch random.IntN(8) {
			case 0:
				b.set(map[Kind]string{Kind(random.IntN(3)): []string{"off", "3", "50,burst=90"}[random.IntN(3)]})
			case 1:
				tag := random.Uint32N(4)
				for range 1 + random.IntN(2) {
					w.Cancel(func(r *block.Request) bool { return r.Tag == tag })
					tag++
				}
			case 2, 3, 4:
				reqs := requests(random.IntN(5), block.Op(random.IntN(5)), 4096)
				for _, r := range reqs {
					open[r], r.Source = true, uint16(random.IntN(3))
				}
				w.Submit(reqs)
			case 5:
				b.clock += time.Duration(random.IntN(100)) * time.Millisecond
			}
			poll()
		}
		for len(open) > 0 {
			if poll() > 0 {
				continue
			}
			sleep := w.Arm()
			if sleep == block.Forever {
				t.Fatalf("seed %d: the worker would sleep forever on %d requests", seed, len(open))
			}
			b.clock += sleep
		}
		if poll() != 0 || w.Arm() != block.Forever || b.Stats().Waiting != 0 {
			t.Fatalf("seed %d: the queue is not idle: %+v", seed, b.Stats())
		}
	}
}

func TestNoAllocation(t *testing.T) {
	for _, limit := range []string{"off", "10k"} {
		b := newBench(t, map[Kind]string{IOPS: limit})
		b.worker(append(requests(64, read, 4096), from(3, requests(8, write, 4096))...)...)
		b.run(50 * time.Millisecond)
		if n := testing.AllocsPerRun(5, func() { b.run(10 * time.Millisecond) }); n > 1 { // run's own buffer
			t.Errorf("limit %s: %v allocations for 100 requests or more", limit, n)
		}
	}
}

func TestParse(t *testing.T) {
	for _, c := range []struct {
		kind Kind
		text string
		want Limit
	}{
		{IOPS, "500", Limit{Rate: 500}},
		{IOPS, " 2.5K ", Limit{Rate: 2500}},
		{IOPS, "1m IOPS", Limit{Rate: 1e6}},
		{IOPS, "OFF", Limit{}},
		{IOPS, "0", Limit{}},
		{IOPS, "1k,burst=5k", Limit{1000, 5000, 1}},
		{Bandwidth, "100 MiB/s", Limit{Rate: 100 << 20}},
		{Bandwidth, "1.5G, For = 1m30s, Burst = 2GB/s", Limit{3 << 29, 2 << 30, 90}},
		{Bandwidth, "1M,burst=2M,for=500ms", Limit{1 << 20, 2 << 20, 0.5}},
	} {
		got, err := c.kind.Parse(c.text)
		again, _ := c.kind.Parse(c.kind.Format(got))
		if err != nil || got != c.want || again != got {
			t.Errorf("%q: got %+v, %v, then %+v; want %+v", c.text, got, err, again, c.want)
		}
	}
	for kind, texts := range map[Kind][]string{
		IOPS:      {"", "-1", "0.5", "1.000", "1,000", "nan", "inf", "1e30", "5g", "10,burst=10", "off,burst=5", "10,for=5", "10,burst=20,for=0", "10,burst=20,for=2d"},
		Bandwidth: {"", "100", "fast", "100 Mbit", "1M,burst=1K"},
	} {
		for _, text := range texts {
			if got, err := kind.Parse(text); err == nil {
				t.Errorf("%s %q was taken as %+v", kind, text, got)
			}
		}
	}
}
