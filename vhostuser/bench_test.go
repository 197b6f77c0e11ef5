package vhostuser

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
)

// BenchmarkWorker is the worker's own cost for a request to the null disk. The
// guest is played on the worker's thread, so no cache line changes cores. Look at
// worker-ns/request: the median over passes, which leaves the guest out.
func BenchmarkWorker(b *testing.B) {
	for _, c := range []struct{ queues, busy, regions int }{{1, 1, 1}, {64, 1, 1}, {64, 64, 1}, {1, 1, 200}} {
		b.Run(fmt.Sprintf("queues=%d/busy=%d/regions=%d", c.queues, c.busy, c.regions), func(b *testing.B) {
			null, err := localdisk.OpenNull(1<<30, 0)
			must(b, err)
			server := serveAt(b, socketPath(b), null, Options{Workers: 1})
			vm := server.dial(frontend.Options{Queues: c.queues, MaxSegments: 2, Memory: frontend.MemoryOptions{Size: 200 << 20, Regions: c.regions}})
			buffers := make([]frontend.Buffer, 4096)
			for i := range buffers {
				buffers[i] = vm.Memory().At(frontend.GuestBase+uint64(8<<20+rand.IntN(192<<8)<<12), 4096)
			}
			server.mu.Lock()
			set := server.current.sets[0]
			server.mu.Unlock()
			set.do(func(set *ringSet) {
				b.ReportMetric(runPasses(b, set, vm.Queues()[:c.busy], buffers), "worker-ns/request")
			})
		})
	}
}

func runPasses(b *testing.B, set *ringSet, queues []*frontend.Queue, buffers []frontend.Buffer) float64 {
	all, done := make([]frontend.Request, len(queues)*fetchBatch), make([]*frontend.Request, fetchBatch)
	var histogram [1000]int
	for pass := 0; b.Loop(); pass++ {
		for n, q := range queues {
			requests := all[n*fetchBatch:][:fetchBatch]
			for i := range requests {
				at := (pass*len(requests) + i) % len(buffers)
				requests[i] = frontend.Request{Type: frontend.TypeRead, Offset: uint64(at) << 12, Buffers: buffers[at : at+1]}
				if q.Submit(&requests[i]) != nil {
					b.Fail()
				}
			}
			q.Kick()
		}
		start := time.Now()
		for _, q := range queues {
			for q.UsedIndex() != q.AvailIndex() {
				set.Step()
			}
		}
		histogram[min(int(time.Since(start))/len(all), len(histogram)-1)]++
		for _, q := range queues {
			if n, err := q.Poll(done); n != len(done) || err != nil {
				b.Fail()
			}
		}
	}
	median := 0
	for below := histogram[0]; below < b.N/2; below += histogram[median] {
		median++
	}
	return float64(median)
}
