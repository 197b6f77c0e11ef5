//go:build e2e

package host

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// TestFaultRunWithTemporaryStatuses is the part of the lab's fault run that nvmet
// cannot play, since it sends none of these.
func TestFaultRunWithTemporaryStatuses(t *testing.T) {
	t.Parallel()
	const firstDelay = 1 << 11
	statuses := []nvmespec.Status{
		nvmespec.StatusNotReady, nvmespec.StatusPowerLoss, nvmespec.StatusQueueDeleted, nvmespec.StatusSanitizing,
		nvmespec.StatusInterrupted, nvmespec.StatusTransient, nvmespec.StatusMediaNotReady, nvmespec.StatusFormatting,
		nvmespec.StatusInternal | firstDelay,
	}
	target := newFakeStorage(t, 2, func(s *faketarget.Subsystem) { s.CRDT = [3]uint16{1, 0, 0} })
	// A long fault outlasts the I/O timeout, which bounds the retries of other errors.
	disk := target.start("--io-timeout", "8", "--poll", "never")
	load := disk.StartLoad(loadtest.Load{Seed: 1, Depth: 4, MaxSize: 32 << 10})
	t.Cleanup(func() { target.Intercept(nil) })
	watcher := load.Watch()
	rng := rand.New(rand.NewPCG(1, 0))

	var allRefused uint64
	for n := range rig.Count(2*len(statuses), 20*len(statuses)) {
		status, afterEffect := statuses[n%len(statuses)], n%2 == 1
		watcher.Expect(status.Error(), nvme.WaitRefused)
		var refused atomic.Uint64
		target.Intercept(func(c *faketarget.Call) bool {
			if !isFakeRead(c) && !isFakeWrite(c) && !c.IsIO(nvmespec.IOFlush) {
				return false
			}
			if afterEffect && isFakeWrite(c) {
				c.Execute() // a write that is refused may still have reached the disk
			}
			c.Fail(status)
			refused.Add(1)
			return true
		})
		goal := 1 + rng.Uint64N(30)
		rig.Eventually(t, "commands to be refused", func() bool {
			load.Check()
			return refused.Load() >= goal
		})
		if rig.Soak() && n%61 == 8 {
			watcher.UntilStuck(nvme.WaitRefused)
		}
		target.Intercept(nil)
		allRefused += refused.Load()
		watcher.Expect("the end of "+status.Error(), nvme.WaitRefused, nvme.WaitTarget)
		load.Advance(100)
		watcher.UntilFlowing()
	}

	tally := watcher.Finish()
	report := load.Finish(target)
	s := disk.Now()
	if s.Errors != 0 || s.Retries == 0 {
		t.Errorf("%d errors and %d retries after %d refusals", s.Errors, s.Retries, allRefused)
	}
	t.Logf("%d requests, %d refusals, %d retries; status was right: %+v", report.Requests, allRefused, s.Retries, tally)
}
