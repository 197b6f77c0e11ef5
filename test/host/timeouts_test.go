//go:build e2e

package host

import (
	"errors"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
)

// expectAtLeast checks a lower bound, which no slow machine can break.
func expectAtLeast(t *testing.T, since time.Time, limit time.Duration, what string) {
	t.Helper()
	if took := time.Since(since); took < limit {
		t.Errorf("%s after %v, want at least %v", what, took, limit)
	}
}

func TestTargetThatAnswersOnlyKeepAlives(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	target.ports[1].SetState(faketarget.NonOptimized)
	disk := target.start("--io-timeout", "2")
	target.Hold(func(c *faketarget.Call) bool { return c.Listener == target.ports[0] && isFakeRead(c) })
	start := time.Now()
	disk.Expect(0, 0)
	expectAtLeast(t, start, 2*time.Second, "the read moved")
	disk.WaitLog("--io-timeout")
	if s := disk.Now(); s.Timeouts == 0 || s.Errors != 0 {
		t.Errorf("%d timeouts and %d errors", s.Timeouts, s.Errors)
	}
}

func TestSilentTargetIsLeftByKeepAlive(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	target.ports[1].SetState(faketarget.NonOptimized)
	disk := target.start("--keep-alive-tmo", "1", "--io-timeout", "1h")
	target.Hold(func(c *faketarget.Call) bool { return c.Listener == target.ports[0] })
	disk.Write(0, 'k')
	disk.WaitLog("keep-alive")
	disk.Expect(0, 'k')
}

func TestFastIOFailKeepsReconnecting(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--fast-io-fail-tmo", "1")
	start := time.Now()
	target.ports[0].Down()
	disk.ExpectFailure(disk.Begin(0, frontend.TypeRead, 0, 0))
	expectAtLeast(t, start, time.Second, "the read failed")
	disk.ExpectFailure(disk.Begin(1, frontend.TypeFlush, 0, 0))
	target.ports[0].Up()
	disk.UntilLive(1)
	disk.Expect(0, 0)
}

func TestControllerLossGivesUp(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 2, nil)
	disk := target.start("--ctrl-loss-tmo", "1")
	target.ports[0].Down()
	disk.Until("the path to be given up", func(s control.Status) bool { return s.Paths[0].State == control.StateFailed })
	target.ports[0].Up()
	disk.Write(0, 'c')

	start := time.Now()
	target.ports[1].Down()
	disk.ExpectFailure(disk.Begin(0, frontend.TypeRead, 0, 0))
	expectAtLeast(t, start, time.Second, "the read failed")
	if s := disk.Now(); s.State != control.StateFailed || !strings.Contains(s.Paths[0].Error, "--ctrl-loss-tmo") {
		t.Errorf("the disk is %s, with paths %+v", s.State, s.Paths)
	}
}

func TestRetriesFollowTheStatus(t *testing.T) {
	t.Parallel()
	type retries struct {
		status        nvmespec.Status
		failures      int32
		attempts      int32 // 0 for as many as fit into the I/O timeout
		leastDuration time.Duration
	}
	const secondDelay = 2 << 11
	concurrently(t, map[string]retries{
		"passing error":   {status: nvmespec.StatusNotReady, failures: 11, attempts: 12, leastDuration: 4 * time.Second},
		"lasting error":   {status: nvmespec.StatusInternal, failures: 100, leastDuration: 3 * time.Second},
		"do not retry":    {status: nvmespec.StatusReadError | nvmespec.DoNotRetry, failures: 100, attempts: 1},
		"path error":      {status: nvmespec.StatusPathError, failures: 7, attempts: 8},
		"delay asked for": {status: nvmespec.StatusNotReady | secondDelay, failures: 1, attempts: 2, leastDuration: 700 * time.Millisecond},
	}, func(t *testing.T, tc retries) {
		target := newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.CRDT = [3]uint16{1, 7, 0} })
		disk := target.start("--io-timeout", "3")
		var attempts atomic.Int32
		target.Intercept(func(c *faketarget.Call) bool {
			fail := isFakeRead(c) && attempts.Add(1) <= tc.failures
			if fail {
				c.Fail(tc.status)
			}
			return fail
		})
		start := time.Now()
		err := disk.Begin(0, frontend.TypeRead, 0, 0).Wait()
		expectAtLeast(t, start, tc.leastDuration, "the read ended")
		if tc.attempts != 0 && attempts.Load() != tc.attempts || errors.Is(err, frontend.StatusIOError) != (tc.attempts <= tc.failures) {
			t.Errorf("%v after %d attempts, want %d", err, attempts.Load(), tc.attempts)
		}
	})
}

// stuckDisk has a write open that the target sits on.
func stuckDisk(t *testing.T) (*fakeStorage, *faultrig.Disk, *faketarget.Held, *faultrig.Pending) {
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--stop-timeout", "1", "--fence-time", "2", "--io-timeout", "1h")
	held := target.Hold(isFakeWrite)
	write := disk.Begin(0, frontend.TypeWrite, 0, 's')
	target.await(held)
	return target, disk, held, write
}

func TestStopWithStorageStuck(t *testing.T) {
	t.Parallel()
	target, disk, held, oldest := stuckDisk(t)
	disk.Expect(1, 0) // overtakes it
	newest := disk.Begin(0, frontend.TypeWrite, 2, 'n')
	disk.Until("both writes to be open", func(control.Status) bool { return len(held.Calls()) == 2 })

	start := time.Now()
	disk.Must(disk.VM.Stop())
	expectAtLeast(t, start, 3*time.Second, "the ring stopped")
	t.Logf("the stop took %v", time.Since(start))
	if fences := disk.Now().Fences; len(fences) != 0 {
		t.Errorf("the stop was answered with fences standing: %+v", fences)
	}
	if q := disk.VM.Queue(0); oldest.Done() || newest.Done() || q.Base() != q.AvailIndex()-2 {
		t.Fatalf("the writes were not handed back: base %d of %d", q.Base(), q.AvailIndex())
	}

	target.Intercept(nil)
	disk.Must(disk.VM.Start())
	disk.Must(errors.Join(oldest.Wait(), newest.Wait()))
	disk.Expect(0, 's')
	disk.Expect(2, 'n')
}

func TestStopWithStorageDownLosesNothing(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--stop-timeout", "500ms")
	target.ports[0].Down()
	disk.UntilLive(0)
	writes := []*faultrig.Pending{disk.Begin(0, frontend.TypeWrite, 0, 'a'), disk.Begin(1, frontend.TypeWrite, 1, 'b')}
	disk.Until("the writes to be fetched", func(s control.Status) bool { return s.InFlight == 2 })
	disk.Must(disk.VM.Stop())
	target.ports[0].Up()
	disk.Must(disk.VM.Start())
	disk.Must(errors.Join(writes[0].Wait(), writes[1].Wait()))
	disk.Expect(0, 'a')
	disk.Expect(1, 'b')
}

func TestSIGTERMWithStorageStuck(t *testing.T) {
	t.Parallel()
	target, disk, _, write := stuckDisk(t)
	start := time.Now()
	disk.Signal(syscall.SIGTERM)
	code := disk.Wait()
	expectAtLeast(t, start, time.Second, "the sidecar left")
	t.Logf("the exit took %v", time.Since(start))
	if code != 0 || write.Done() {
		t.Fatalf("exit code %d; the write ended: %v", code, write.Done())
	}
	target.Intercept(nil)
	disk.Start()
	disk.Must(write.Wait())
	disk.Expect(0, 's')
}
