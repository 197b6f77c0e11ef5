//go:build e2e

package host

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestDisksComeAndGoBesideALoad(t *testing.T) {
	steady, passing := newReservableStorage(t), newReservableStorage(t)
	passing.Do(func(s *faketarget.Subsystem) { s.Namespace(1).UUID[1] = 2 })
	disk := faultrig.Attach(t, rig.StartSections(t, []string{steady.ports[0].URL()}, "--workers", "2"))
	load := disk.StartLoad(loadtest.Load{Length: 1 << 20, Depth: 2})
	disk.AddAndRemove(passing.ports[0].URL(), rig.Count(40, 1000))
	load.Finish(steady)
}

// besideADeadTarget returns a disk, and a second one of its sidecar and its worker, whose
// target has gone away under 32 writes.
func besideADeadTarget(t testing.TB, url string) (healthy *rig.Sidecar, dead *faultrig.Disk, port *faketarget.Listener, hanging []*faultrig.Pending) {
	subsystem := faketarget.New("nqn.2026-01.test:dead")
	subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 20, UUID: [16]byte{2}})
	port = faketarget.Serve(t, subsystem, faketarget.Framing{}).Listen()
	healthy = rig.StartSections(t, []string{url, port.URL()}, "--workers", "1")
	dead = faultrig.Attach(t, healthy.Disk("d1"))
	dead.Write(0, 1)
	port.Down()
	dead.UntilLive(0)
	for block := range uint64(32) {
		hanging = append(hanging, dead.Begin(0, frontend.TypeWrite, block, 2))
	}
	return healthy, dead, port, hanging
}

func TestADeadTargetHoldsUpNoOtherDisk(t *testing.T) {
	storage := newReservableStorage(t)
	sidecar, dead, port, hanging := besideADeadTarget(t, storage.ports[0].URL())
	disk := faultrig.Attach(t, sidecar)
	load := disk.StartLoad(loadtest.Load{Length: 1 << 20})
	load.Advance(500)
	sidecar.Restart()
	load.Advance(500)
	rig.Run(t, sidecar.Binary, "disk", "add", sidecar.Socket, "third", "--target", "null:1G")
	if r := rig.Try(t, sidecar.Binary, "status", filepath.Dir(sidecar.Socket)+"/vm.api"); r.Code != 1 || !disk.Now().Healthy || hanging[0].Done() {
		t.Errorf("status exits with %d:\n%s", r.Code, r.Stdout)
	}
	load.Finish(storage)

	port.Up()
	for _, write := range hanging {
		if !write.Done() {
			dead.Must(write.Wait())
		}
	}
	dead.Expect(31, 2)
}

// BenchmarkBesideADeadTarget reports how much slower a null disk answers at depth 1 when
// it shares its worker with such a disk. The two sidecars take turns.
func BenchmarkBesideADeadTarget(b *testing.B) {
	const url = "null:1G"
	beside, _, _, _ := besideADeadTarget(b, url)
	alone := rig.StartSections(b, []string{url}, "--workers", "1")
	var median, tail []float64
	for b.Loop() {
		var latency [2]bench.Result
		for _, i := range rand.Perm(2) {
			var err error
			options := bench.Options{Depth: 1, Queues: 1, Threads: 1, Regions: 1, BlockSize: 4096, Warmup: 50 * time.Millisecond, Duration: 200 * time.Millisecond, Timeout: rig.Patience}
			if latency[i], err = bench.Run(b.Context(), []string{beside.Socket, alone.Socket}[i], options); err != nil {
				b.Fatal(err)
			}
		}
		median, tail = append(median, latency[0].Latency.P50/latency[1].Latency.P50), append(tail, latency[0].Latency.P99/latency[1].Latency.P99)
	}
	for name, ratios := range map[string][]float64{"p50": median, "p99": tail} {
		slices.Sort(ratios)
		b.ReportMetric(ratios[len(ratios)/2], name+"-ratio")
		b.ReportMetric(ratios[0], name+"-least")
		b.ReportMetric(ratios[len(ratios)-1], name+"-most")
	}
}
