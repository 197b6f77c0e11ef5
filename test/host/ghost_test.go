//go:build e2e

package host

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// ghostBlock is where the ghost lands.
const ghostBlock = 5

// ghostCase is one way for the fate of a change to become unknown.
type ghostCase struct {
	kind  frontend.RequestType
	paths int
	flags []string
	// lose makes the sidecar give up on the held command, and sees its request end.
	lose func(*faultrig.Disk, *faketarget.Listener, *faultrig.Pending)
}

func ghostByCut(disk *faultrig.Disk, port *faketarget.Listener, old *faultrig.Pending) {
	port.Cut()
	disk.Must(old.Wait())
}

var ghostCases = map[string]ghostCase{
	"failover": {frontend.TypeWrite, 2, nil, func(disk *faultrig.Disk, port *faketarget.Listener, old *faultrig.Pending) {
		port.Down()
		disk.Must(old.Wait())
	}},
	"reconnect": {frontend.TypeWrite, 1, nil, ghostByCut},
	"zeroing":   {frontend.TypeWriteZeroes, 2, nil, ghostByCut},
	"discard":   {frontend.TypeDiscard, 2, nil, ghostByCut},
	"timeout": {frontend.TypeWrite, 1, []string{"--io-timeout", "2"}, func(disk *faultrig.Disk, _ *faketarget.Listener, old *faultrig.Pending) {
		disk.Must(old.Wait())
	}},
	"failed to the guest": {frontend.TypeWrite, 1, []string{"--fast-io-fail-tmo", "100ms"}, func(disk *faultrig.Disk, port *faketarget.Listener, old *faultrig.Pending) {
		port.Down()
		disk.ExpectFailure(old)
		port.Up()
		disk.UntilLive(1)
	}},
	"crash": {frontend.TypeWrite, 1, nil, func(disk *faultrig.Disk, _ *faketarget.Listener, old *faultrig.Pending) {
		disk.Restart()
		disk.Must(old.Wait())
	}},
}

// haunt lets a held change land after the guest has issued newer data for its
// block, and tells whether that data survived.
func (c ghostCase) haunt(t *testing.T, flags ...string) (survived bool) {
	target := newFakeStorage(t, c.paths, nil)
	disk := target.start(slices.Concat(c.flags, flags)...)
	disk.Write(ghostBlock, '0')
	held := target.holdFirst(func(call *faketarget.Call) bool {
		return call.IsIO(nvmespec.IOWrite) || call.IsIO(nvmespec.IOWriteZeroes) || call.IsIO(nvmespec.IODataset)
	})
	old := disk.Begin(0, c.kind, ghostBlock, 'o')
	c.lose(disk, target.await(held).Listener, old)

	// The other queue belongs to another worker.
	newer := disk.Begin(1, frontend.TypeWrite, ghostBlock, 'n')
	status := disk.Until("the newer write to land or to be held", func(s control.Status) bool { return s.FenceWaits > 0 || newer.Done() })
	if !newer.Done() {
		if f := status.Fences; len(f) != 1 || f[0].Offset != ghostBlock*faultrig.Block || f[0].Length != faultrig.Block {
			t.Errorf("the fences are %+v, want one around the block", f)
		}
		disk.Must(disk.Begin(1, frontend.TypeWrite, ghostBlock-1, 'x').Wait())
		disk.Must(disk.Begin(1, frontend.TypeRead, ghostBlock, 0).Wait())
		disk.Write(ghostBlock+1, 'y')
		if newer.Done() {
			t.Error("I/O that the fence does not concern had to wait for it")
		}
	}
	held.Release()
	disk.Must(newer.Wait())
	return bytes.Equal(target.read(ghostBlock), faultrig.Filled('n'))
}

func TestGhostWriteNeverLandsOnNewerData(t *testing.T) {
	t.Parallel()
	concurrently(t, ghostCases, func(t *testing.T, c ghostCase) {
		if !c.haunt(t, "--keep-alive-tmo", "2") {
			t.Error("the ghost overwrote newer data")
		}
	})
}

// This shows that the test above sees what it looks for.
func TestGhostWriteLandsWhenFencesAreTooShort(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk := target.start("--fence-time", "1ms")
	held := target.holdFirst(isFakeWrite)
	old := disk.Begin(0, frontend.TypeWrite, ghostBlock, 'o')
	ghostByCut(disk, target.await(held).Listener, old)
	disk.Write(ghostBlock, 'n')
	held.Release()
	disk.Expect(ghostBlock, 'o')
}

func TestFenceLastsAsLongAsTheTargetSays(t *testing.T) {
	t.Parallel()
	type limits struct {
		tbkas bool
		step  uint32
		cqt   uint16
		want  time.Duration
	}
	concurrently(t, map[string]limits{
		"traffic keeps it alive": {tbkas: true, step: 1000, want: 3 * 100 * time.Second},
		"timeout rounded up":     {step: 150_000, want: 2 * 150 * time.Second},
		"quiesce time":           {step: 1000, cqt: 60_000, want: 2*100*time.Second + time.Minute},
	}, func(t *testing.T, l limits) {
		target := newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.TBKAS, s.KeepAliveStep, s.CQT = l.tbkas, l.step, l.cqt })
		disk := target.start("--keep-alive-tmo", "100")
		held := target.holdFirst(isFakeWrite)
		old := disk.Begin(0, frontend.TypeWrite, 0, 'o')
		port := target.await(held).Listener
		cut := time.Now()
		ghostByCut(disk, port, old)
		left := time.Duration(disk.Now().Fences[0].RemainingSeconds * float64(time.Second))
		if left+time.Since(cut) < l.want || left > l.want*5/4 {
			t.Errorf("the fence has %v left, want about %v", left, l.want)
		}
	})
}

func TestPowerLossTakesNoAcknowledgedWrite(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk := target.start("--fence-time", "20ms") // no ghost outlives the power
	load := disk.StartLoad(loadtest.Load{Seed: 4, Depth: 8})
	for range rig.Count(10, 200) {
		target.Restart()
		load.Advance(200)
	}
	load.Finish(target)
}

func TestWritebackCountsWhatPowerLossTakes(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk := target.start("--cache", "writeback")
	restart := func() control.Status {
		before := disk.Now().Reconnects
		target.Restart()
		return disk.Until("both paths to reconnect", func(s control.Status) bool { return s.Reconnects >= before+2 && s.LivePaths() == 2 })
	}
	disk.Write(0, 'f')
	disk.Must(disk.VM.Flush())
	if losses := restart().UnflushedLosses; losses != 0 {
		t.Errorf("%d losses with everything flushed", losses)
	}
	disk.Write(1, 'u')
	if losses := restart().UnflushedLosses; losses != 1 {
		t.Errorf("%d losses, want that of the controller that took the write", losses)
	}
	disk.WaitLog("flush")
	disk.Expect(0, 'f')
	disk.Expect(1, 0)
}
