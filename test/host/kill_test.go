//go:build e2e

package host

import (
	"context"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The verifier fails on a request that completes twice or never, and on any wrong
// byte. The rest shows that the kills hit what they were meant to hit.
func TestKillsUnderLoadLoseAndRepeatNothing(t *testing.T) {
	concurrently(t, map[string]string{"cached": "--direct=false", "direct": "--direct"}, killUnderLoad)
}

// killUnderLoad has buffers of every shape, some of which a balloon has just taken.
func killUnderLoad(t *testing.T, flag string) {
	const queues, ringTurn = 3, 1 << 16
	kills := rig.Count(60, 1000)
	file := rig.File(t, 8<<20)
	sidecar := rig.StartSidecar(t, "--blk-file", file, "--workers", "2", flag)
	vm, err := frontend.Dial(sidecar.Socket, frontend.Options{
		Queues: queues, QueueSize: 32, StartIndex: ringTurn - 500, Reconnect: true, Timeout: rig.Patience,
		Memory: frontend.MemoryOptions{Regions: 4},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer vm.Close()
	seed := rand.Uint64()
	verifier, err := loadtest.NewVerifier(vm, loadtest.Load{Seed: seed, Depth: 24, MaxSize: 16 << 10, PunchEvery: 20})
	if err != nil {
		t.Fatal(err)
	}
	var report loadtest.Report
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		report, err = verifier.Run(ctx)
	}()
	defer func() { stop(); <-ended }()
	progress := func(requests uint64) {
		for goal := verifier.Completed() + requests; verifier.Completed() < goal; {
			select {
			case <-ended:
				t.Fatal(err)
			case <-time.After(100 * time.Microsecond):
			}
		}
	}

	rng := rand.New(rand.NewPCG(seed, 0))
	var replayed int64
	var samples, wraps int
	index := vm.Queue(0).UsedIndex()
	for kill := range kills {
		if kill%4 == 3 {
			// Die again during the handshake, or while replaying.
			time.Sleep(time.Duration(rng.IntN(4000)) * time.Microsecond)
		} else {
			progress(100 + rng.Uint64N(500))
		}
		if kill%10 == 2 {
			replayed += sidecar.Status().Number("replayed")
			samples++
		}
		sidecar.Restart()
		now := vm.Queue(0).UsedIndex()
		if now < index {
			wraps++
		}
		index = now
	}
	progress(500)
	stop()
	if <-ended; err != nil {
		t.Fatal(err)
	}

	stored, err := os.Open(file)
	if err != nil {
		t.Fatal(err)
	}
	defer stored.Close()
	if err := verifier.Check(stored); err != nil {
		t.Fatalf("seed %d: %v", seed, err)
	}
	t.Logf("%d kills, %d reconnects, %d index wraps, %d replays in %d sampled restarts: %+v", kills, vm.Reconnects(), wraps, replayed, samples, report)
	if replayed == 0 || wraps == 0 || report.OutOfOrder == 0 {
		t.Error("the run lacked replays, a wrapping index or completions out of order")
	}
}
