//go:build e2e

package lab

import (
	"fmt"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// lateBlock is where the late write lands.
const lateBlock = 5

// holdWrite has the VM write 'o', and the target's disk keep that write back.
func (v volume) holdWrite(disk *faultrig.Disk) (old *faultrig.Pending) {
	disk.Write(lateBlock, '0')
	v.Stalling.Hold(func() { old = disk.Begin(0, frontend.TypeWrite, lateBlock, 'o') })
	return old
}

// overtake has the VM write 'n' as soon as its old request has completed. The
// held write lands once that newer one has, or else after lag.
func (v volume) overtake(disk *faultrig.Disk, old *faultrig.Pending, lag time.Duration) {
	var newer *faultrig.Pending
	overtaken := func() bool {
		if newer == nil && old.Done() {
			newer = disk.Begin(1, frontend.TypeWrite, lateBlock, 'n')
		}
		return newer != nil && newer.Done()
	}
	for end := time.Now().Add(lag); !overtaken() && time.Now().Before(end); {
		time.Sleep(20 * time.Millisecond)
	}
	logTime(v.t, "from the late write's release, the newer write", func() {
		v.Stalling.Release()
		rig.Eventually(v.t, "the newer write", overtaken)
	})
	disk.Must(old.Wait())
	disk.Must(newer.Wait())
}

// stall is a disk that stops answering with a write open. Its length lets a fence
// that began at the timeout expire, and ends before the retry times out too.
type stall struct{ length, ioTimeout, fence time.Duration }

func testStall() stall {
	if rig.Soak() {
		return stall{60 * time.Second, 40 * time.Second, 15500 * time.Millisecond}
	}
	return stall{20 * time.Second, 12 * time.Second, 6 * time.Second}
}

func (s stall) flags() []string {
	flags := []string{"--io-timeout", s.ioTimeout.String()}
	if !rig.Soak() {
		flags = append(flags, "--fence-time", s.fence.String())
	}
	return flags
}

// run ends with the write that timed out as the last to be answered, by lag.
func (s stall) run(v volume, disk *faultrig.Disk, lag time.Duration) {
	old := v.holdWrite(disk)
	end := time.Now().Add(s.length)
	v.Stalling.Stall()
	disk.Until("the write to time out", func(s control.Status) bool { return s.Timeouts > 0 })
	throughout(time.Until(end), func() {
		if old.Done() {
			v.t.Fatalf("the write ended with %v while the disk was stalled", old.Err())
		}
	})
	v.Stalling.Resume()
	v.overtake(disk, old, lag)
}

func TestTimedOutWriteNeverLandsOnNewerData(t *testing.T) {
	t.Parallel()
	for _, reservations := range []bool{true, false} {
		t.Run(fmt.Sprint("reservations=", reservations), func(t *testing.T) {
			onEachTarget(t, rig.NamespaceOptions{Stallable: true, NoReservations: !reservations}, func(t *testing.T, v volume) {
				s := testStall()
				flags, lag := s.flags(), s.fence/4
				switch {
				case v.spdk && !reservations: // It always has them.
					flags = append(flags, "--single-writer", "off")
				case !v.spdk && reservations: // nvmet's drain has no time limit, so it covers what no timer does.
					lag = s.fence + 3*time.Second
				}
				s.run(v, v.startVM(flags...), lag)
				v.wantBlock(lateBlock, 'n')
			})
		})
	}
}

// This shows that the stall can corrupt a disk. The last release starts a fence's
// clock at the timeout.
func TestTimedOutWriteLandsWhenTheFenceExpiresDuringTheStall(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{Stallable: true}, func(t *testing.T, v volume) {
		s := testStall()
		sidecar := v.newHost(s.flags()...)
		v.useReleased(sidecar)
		sidecar.Start()
		s.run(v, faultrig.Attach(t, sidecar), rig.Patience)
		v.wantBlock(lateBlock, 'o')
	})
}

// A timed fence would outlast these tests' patience.
var endlessFence = []string{"--fence-time", "1h"}

func TestRewriteAfterACrashWaitsForNoTimer(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{Stallable: true}, func(t *testing.T, v volume) {
		disk := v.startVM(endlessFence...)
		old := v.holdWrite(disk)
		disk.Kill()
		v.Stalling.Release()
		logTime(t, "the restart", disk.Start)
		logTime(t, "the replay", func() { disk.Must(old.Wait()) })
		logTime(t, "the rewrite", func() { disk.Write(lateBlock, 'n') })
		if s := disk.Now(); s.Replayed != 1 || len(s.Fences) != 0 {
			t.Errorf("want one replay and no fence, got %d and %+v", s.Replayed, s.Fences)
		}
		v.wantBlock(lateBlock, 'n')
	})
}

func TestCrashedSidecarsWriteNeverLandsOnNewerData(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{Stallable: true}, func(t *testing.T, v volume) {
		disk := v.startVM(endlessFence...)
		old := v.holdWrite(disk)
		disk.Restart()
		disk.Until("the rings to start", func(s control.Status) bool { return s.FrontEnd.Rings > 0 })
		v.overtake(disk, old, 3*time.Second)
		v.wantBlock(lateBlock, 'n')
	})
}

// nvmet cannot close a queue that a command waits in, and then answers as for a live controller.
func TestAHeldProbeDoesNotHideAHeldWrite(t *testing.T) {
	t.Parallel()
	target := rig.NewTarget(t, rig.NamespaceOptions{Stallable: true, Size: volumeSize})
	v := volume{Store: target.Namespace.Store, server: target, url: target.Port.URLByID(target.Namespace), t: t}
	disk := v.startVM("--io-timeout", "8s", "--fence-time", "4s")
	disk.Write(lateBlock, '0')
	v.Stalling.Stall()
	old := disk.Begin(0, frontend.TypeWrite, lateBlock, 'o')
	time.Sleep(2 * time.Second)
	v.Stalling.Hold(func() {
		disk.Until("the write to time out", func(s control.Status) bool { return s.Timeouts > 0 })
		time.Sleep(4 * time.Second) // for its retry and a probe
		disk.Kill()
	})
	v.Stalling.Resume()
	disk.Start()
	v.overtake(disk, old, 20*time.Second)
	v.wantBlock(lateBlock, 'n')
}

func TestTheWatchWorksWithAuthentication(t *testing.T) {
	t.Parallel()
	for _, transport := range []rig.Transport{rig.TCP, rig.RDMA} {
		t.Run(string(transport), func(t *testing.T) {
			subsystem := rig.NewSubsystem(t)
			ns := subsystem.AddNamespace(rig.NamespaceOptions{Stallable: true, Size: volumeSize})
			port, key := subsystem.AddPort(transport, rig.IPv4), newAuthKey(t, 0)
			subsystem.AllowHost(authHost, rig.Auth{Key: key.text})
			v := volume{Store: ns.Store, url: port.URLByID(ns), t: t}
			disk := faultrig.Start(t, "--target", v.url, "--hostnqn", authHost, "--dhchap-secret-file", key.file,
				"--fence-time", "4s", "--poll", "never", "--queue-size", "16")
			old := v.holdWrite(disk)
			disk.Restart()
			v.overtake(disk, old, 20*time.Second)
			v.wantBlock(lateBlock, 'n')
		})
	}
}
