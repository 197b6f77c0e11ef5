//go:build e2e

package lab

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// pastTakeover is longer than the 16 s after which a silent owner is taken over.
const pastTakeover = 20 * time.Second

func untilWriter(disk *faultrig.Disk, state string) control.Status {
	return disk.Until("the writer to be "+state, func(s control.Status) bool { return s.Writer.State == state })
}

// wantOpen fails if a request has ended, be it with an error.
func wantOpen(t *testing.T, what string, p *faultrig.Pending) {
	t.Helper()
	if p.Done() {
		t.Fatalf("%s ended, with error %v", what, p.Err())
	}
}

func TestOtherHostCanWriteOnlyOnceTheVMHasGone(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		other, disk := rig.ConnectInitiator(t, v.url), v.startVM()
		disk.Write(0, 'v')
		if s := disk.Now(); s.Writer.Protection != control.ProtectionReservation || s.Writer.State != control.WriterHeld || s.LateWrites != "drain" {
			t.Errorf("the writer is %+v, and late writes are left to %q", s.Writer, s.LateWrites)
		}
		if other.Write(0, faultrig.Filled('k')) {
			t.Error("the other host wrote while the VM ran")
		}
		v.wantBlock(0, 'v')

		disk.Must(disk.VM.Close())
		logTime(t, "giving the volume up", func() {
			rig.Eventually(t, "the sidecar to unregister", func() bool { return len(other.Report().Keys) == 0 })
		})
		if !other.Write(0, faultrig.Filled('k')) {
			t.Error("the other host cannot write after the VM has gone")
		}
		v.wantBlock(0, 'k')
	})
}

func TestStrangersReservationIsLeftAloneUntilTaken(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		const key = 0x1234abcd
		stranger := rig.ConnectInitiator(t, v.url)
		stranger.Register(key)
		stranger.Acquire(key)
		disk := v.startVM()
		write := disk.Begin(0, frontend.TypeWrite, 0, 'v')
		disk.WaitLog(fmt.Sprintf("%x", key))
		throughout(pastTakeover, func() { wantOpen(t, "the VM's write", write) })
		if r := stranger.Report(); r.Holder != key || !slices.Equal(r.Keys, []uint64{key}) || !stranger.Write(faultrig.Block, faultrig.Filled('k')) {
			t.Fatalf("the stranger does not have the volume to itself: %x", r)
		}
		if s := disk.Now(); s.Healthy || s.Writer.State != control.WriterWaiting {
			t.Errorf("healthy is %v, and the writer is %+v", s.Healthy, s.Writer)
		}
		v.wantBlock(0, 0)

		v.take(disk.Sidecar)
		logTime(t, "after 'volume take', the write", func() { disk.Must(write.Wait()) })
		if stranger.Write(0, faultrig.Filled('k')) {
			t.Error("the stranger can still write")
		}
		v.wantBlock(0, 'v')
	})
}

// contest is a VM that has written block 0, and a second one on another host that
// is trying to write block 1.
type contest struct {
	volume
	owner, challenger *faultrig.Disk
	attempt           *faultrig.Pending
	fill              byte
}

func startContest(v volume) *contest {
	c := &contest{volume: v, owner: v.startVM()}
	c.owner.Write(0, 'a')
	c.challenger = v.startVM()
	c.attempt = c.challenger.Begin(0, frontend.TypeWrite, 1, 'c')
	c.challenger.WaitLog(fmt.Sprint("sidecar process ", c.owner.PID(), " on host lab"))
	c.owner.WaitLog(fmt.Sprint("sidecar process ", c.challenger.PID(), " on host lab"))
	return c
}

// wantOwnerAlone checks that the owner's writes arrive, and the challenger's do not.
func (c *contest) wantOwnerAlone() {
	c.fill++
	c.owner.Write(0, c.fill)
	c.wantBlock(0, c.fill)
	wantOpen(c.t, "the challenger's write", c.attempt)
	c.wantBlock(1, 0)
}

func TestChallengerWinsOnlyOnceTheOwnerHasGone(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		c := startContest(v)
		throughout(time.Duration(rig.Count(1, 3))*pastTakeover, c.wantOwnerAlone)
		if s := c.challenger.Now(); s.Healthy || s.Writer.State != control.WriterWaiting || s.Commands != 0 {
			t.Errorf("the challenger has sent %d commands; healthy is %v, and the writer is %+v", s.Commands, s.Healthy, s.Writer)
		}
		c.owner.Must(c.owner.VM.Close())
		logTime(t, "after the owner's end, the write", func() { c.challenger.Must(c.attempt.Wait()) })
		v.wantBlock(1, 'c')
	})
}

func TestFrozenOwnerIsTakenOverAndChangesNoByte(t *testing.T) {
	t.Parallel()
	// With its connection intact, only the reservation stands in the way of its writes.
	for name, keepAlive := range map[string]string{"connection lost": "5", "connection intact": "600"} {
		t.Run(name, func(t *testing.T) {
			onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
				frozen := v.startVM("--keep-alive-tmo", keepAlive)
				frozen.Write(0, 'f')
				frozen.Freeze()
				stale := []*faultrig.Pending{
					frozen.Begin(0, frontend.TypeWrite, 0, 's'),
					frozen.Begin(0, frontend.TypeWriteZeroes, 1, 0),
					frozen.Begin(1, frontend.TypeWrite, 2, 's'),
				}
				successor := v.startVM()
				logTime(t, "the takeover", func() { successor.Write(0, 'n') })
				successor.Write(1, 'n')
				successor.Must(successor.VM.Flush())
				before := v.Read(0, volumeSize)

				frozen.Thaw()
				logTime(t, "noticing the loss", func() { untilWriter(frozen, control.WriterLost) })
				unchanged := func() {
					for _, p := range stale {
						wantOpen(t, "a request of the old VM", p)
					}
					if !bytes.Equal(v.Read(0, volumeSize), before) {
						t.Fatal("the volume has changed")
					}
				}
				throughout(2*time.Second, unchanged)
				successor.Write(0, 'n')
				// A volume that is free again is still not the old VM's.
				successor.Must(successor.VM.Close())
				throughout(5*time.Second, unchanged)
			})
		})
	}
}

func TestPausedVMWhoseVolumeWasTakenDoesNotResume(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		paused := v.startVM()
		paused.Write(0, 'p')
		paused.Must(paused.VM.Stop())
		paused.Must(paused.VM.Start())
		logTime(t, "after an undisturbed pause, a write", func() { paused.Write(0, 'q') })
		paused.Must(paused.VM.Stop())

		other := v.startVM()
		logTime(t, "the other VM's first write", func() { other.Write(0, 'n') })
		other.Must(other.VM.Close())
		untilWriter(other, control.WriterIdle)

		paused.Must(paused.VM.Start())
		write := paused.Begin(0, frontend.TypeWrite, 0, 'r')
		if s := untilWriter(paused, control.WriterLost); s.Healthy {
			t.Error("the disk counts as healthy")
		}
		throughout(time.Duration(rig.Count(5, 40))*time.Second, func() { wantOpen(t, "the resumed VM's write", write) })
		v.wantBlock(0, 'n')

		v.take(paused.Sidecar)
		logTime(t, "after 'volume take', the write", func() { paused.Must(write.Wait()) })
		v.wantBlock(0, 'r')
	})
}

// reboot keeps the target away until the disk has noticed, and a write is waiting.
func (v volume) reboot(disk *faultrig.Disk, outage time.Duration) {
	v.Destroy()
	disk.UntilLive(0)
	write := disk.Begin(0, frontend.TypeWrite, 2, 'w')
	throughout(outage, func() { wantOpen(v.t, "a write with the target down", write) })
	v.Rebuild()
	logTime(v.t, fmt.Sprint("after an outage of ", outage, ", the write"), func() { disk.Must(write.Wait()) })
	v.wantBlock(2, 'w')
}

// outages are shorter and, in the soak run, longer than a challenge.
func outages() []time.Duration { return []time.Duration{time.Second, pastTakeover}[:rig.Count(1, 2)] }

func TestTargetRebootIsAPauseForTheOwner(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		disk := v.startVM()
		disk.Write(0, 'v')
		for _, outage := range outages() {
			v.reboot(disk, outage)
		}
		if rig.ConnectInitiator(t, v.url).Write(0, faultrig.Filled('k')) {
			t.Error("another host can write after the reboot")
		}
	})
}

func TestTargetRebootDoesNotHelpAChallenger(t *testing.T) {
	onEachTarget(t, rig.NamespaceOptions{}, func(t *testing.T, v volume) {
		c := startContest(v)
		for _, outage := range outages() {
			v.reboot(c.owner, outage)
			c.challenger.UntilLive(1)
			throughout(pastTakeover, c.wantOwnerAlone)
		}
	})
}
