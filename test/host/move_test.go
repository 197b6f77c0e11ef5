//go:build e2e

package host

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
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

// newSecondStorage is another server, whose volume has the same NQN and ID as the first one's.
func newSecondStorage(t *testing.T, adjust func(*faketarget.Namespace)) *fakeStorage {
	return newFakeStorage(t, 1, func(s *faketarget.Subsystem) {
		ns := s.Namespace(1)
		if ns.UUID[0], ns.Reservations = 2, true; adjust != nil {
			adjust(ns)
		}
	})
}

func (s *fakeStorage) url() string { return s.ports[0].URL() }

func (s *fakeStorage) image() []byte {
	image := make([]byte, jobDiskSize)
	_, _ = s.ReadAt(image, 0)
	return image
}

func wantRefusedAsMoved(t *testing.T, pattern string, flags ...string) {
	t.Helper()
	elsewhere := rig.NewSidecar(t, flags...)
	elsewhere.LockDir = rig.Dir(t)
	elsewhere.WantRefusal(1, pattern)
}

func TestADiskMovesUnderLoadAndStaysMoved(t *testing.T) {
	first, file := newReservableStorage(t), rig.Dir(t)+"/new disk.raw"
	second := newSecondStorage(t, func(ns *faketarget.Namespace) { ns.BlockSize = 4096 })
	d := first.start("--fence-time", "300ms")
	identity := d.Now().Disk.Identity
	// A migration's destination that has opened the old volume already.
	waiting := rig.NewSidecar(t, first.flags()...)
	waiting.LockDir = rig.Dir(t)
	waiting.Start()

	load := d.StartLoad(loadtest.Load{Seed: 1, Length: jobDiskSize / 2})
	move := func(to string, flags ...string) {
		t.Helper()
		rig.Command(t, append([]string{"move", d.Socket, "--target", to}, flags...)...)
		for range 2 { // the flags still name the first volume
			load.Advance(100)
			if s := d.Now(); s.Target != to || s.Disk.Identity != identity || s.Disk.BlockSize != 512 {
				t.Fatalf("the disk is %+v on %s, want %s", s.Disk, s.Target, to)
			}
			d.Restart()
		}
		load.Advance(100)
	}
	move(second.url())
	wantRefusedAsMoved(t, "moved away", first.flags()...)
	late := faultrig.Attach(t, waiting)
	read := late.Begin(0, frontend.TypeRead, 0, 0)
	if late.Until("the refusal", func(s control.Status) bool { return strings.Contains(s.Writer.Problem, "moved away") }); read.Done() {
		t.Fatal("a VM has read the old volume")
	}
	late.Must(late.VM.Close())
	waiting.Stop()

	move(file)
	second.Do(func(s *faketarget.Subsystem) { s.Namespace(1).UUID[0] = 9 }) // as nvmet may after a reboot
	wantRefusedAsMoved(t, "moved away", second.flags()...)
	rig.Refused(t, 1, "old data.*--force", "move", d.Socket, "--target", first.url())
	move(first.url(), "--force")
	wantRefusedAsMoved(t, "moved away", "--blk-file", file)
	load.Finish(first)
	if d.Now().SettingsOutdated {
		t.Error("the flags are right again")
	}
}

func TestAMoveEditsTheSettingsAndKeepsCheckpoints(t *testing.T) {
	first, second := newReservableStorage(t), newSecondStorage(t, func(ns *faketarget.Namespace) { ns.Size *= 2 })
	second.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(jobDiskSize, faultrig.Filled('t')) })
	d := faultrig.Attach(t, rig.StartSections(t, []string{first.url(), "null:1M"}, "--fence-time", "300ms"))
	rig.Command(t, "set", d.Socket, "--iops", "1M")
	image := rig.ReadImage(t, "raw", beginBackup(t, d, "--checkpoint", "before"))
	rig.Command(t, "backup", "end", d.Socket)
	writes := faultrig.StartSequence(t, jobDiskSize, d)
	defer writes.Stop()
	rig.Refused(t, 1, "holds data.*--force", "move", d.Socket, "--target", second.url())
	rig.Command(t, "move", d.Socket, "--target", second.url(), "--force")
	if text, _ := os.ReadFile(d.Config); !strings.Contains(string(text), "\ntarget = "+second.url()+"\n[disk d1]\ntarget = null:1M") {
		t.Errorf("the settings are:\n%s", text)
	}
	if s := d.Now(); s.SettingsOutdated || len(s.RestartNeeded) > 0 {
		t.Errorf("outdated: %t; a restart is needed for %v", s.SettingsOutdated, s.RestartNeeded)
	}
	d.Restart()
	writes.Advance(50)
	writes.Stop()
	if s := d.Now(); s.Disk.Size != 2*jobDiskSize || s.Limits["iops"].Rate == 0 {
		t.Errorf("the disk has %d bytes and the limits %v", s.Disk.Size, s.Limits)
	}
	image = append(image, bytes.Repeat([]byte{1}, jobDiskSize)...)
	rig.ApplyChanges(t, image, beginBackup(t, d, "--since", "before"), "before")
	writes.WantInstant(writes.Done(), writes.Done(), image)
}

func TestAMoveThatFailsLeavesTheGuestOnTheSource(t *testing.T) {
	type move struct {
		*faultrig.Disk
		to *fakeStorage
	}
	concurrently(t, map[string]func(*testing.T, move){
		"canceled": func(t *testing.T, m move) { rig.Command(t, "move", m.Socket, "--cancel") },
		"the destination failed": func(_ *testing.T, m move) {
			m.to.Intercept(func(c *faketarget.Call) bool {
				if isFakeWrite(c) {
					c.Fail(nvmespec.StatusCapacityExceeded | nvmespec.DoNotRetry)
				}
				return isFakeWrite(c)
			})
		},
		"crashed": func(_ *testing.T, m move) { m.Restart() },
		"migrating": func(_ *testing.T, m move) {
			m.Must(m.VM.StartLogging())
			m.Until("the end", func(s control.Status) bool { return s.Jobs[0].State != control.JobRunning })
			m.Must(m.VM.StopLogging())
		},
		"let go": func(_ *testing.T, m move) { m.Must(m.VM.Stop()); m.Must(m.VM.Start()) },
	}, func(t *testing.T, end func(*testing.T, move)) {
		from, to := newReservableStorage(t), newSecondStorage(t, nil)
		d := from.start("--fence-time", "300ms")
		d.Write(0, 'a')
		d.Write(4000, 'z')
		rig.Command(t, "move", d.Socket, "--target", to.url(), "--rate", "100k", "--no-wait")
		d.Until("the first chunk", func(s control.Status) bool { return s.Jobs[0].Phase == control.PhaseCopying && s.Jobs[0].DoneBytes > 0 })
		end(t, move{d, to})
		d.Write(1, 'b')
		want := strings.ReplaceAll(filepath.Base(t.Name()), "_", " ")
		s := d.Until("the move's end", func(s control.Status) bool { return len(s.Jobs) == 0 || strings.Contains(s.Jobs[0].String(), want) })
		if d.Expect(0, 'a'); s.Target != from.url() || s.Errors > 0 {
			t.Fatalf("the disk is on %s, with %d errors", s.Target, s.Errors)
		}
		to.Intercept(nil)
		wantRefusedAsMoved(t, "has not finished", to.flags()...)

		// What the first try left needs no --force.
		rig.Command(t, "move", d.Socket, "--target", to.url())
		d.Expect(1, 'b')
		if !bytes.Equal(to.image()[512:], from.image()[512:]) {
			t.Error("the two sides differ")
		}
	})
}

func TestAStalledDestinationDoesNotStallTheGuest(t *testing.T) {
	from, to := newReservableStorage(t), newSecondStorage(t, nil)
	d := from.start()
	writes := faultrig.StartSequence(t, 256<<10, d)
	defer writes.Stop()
	rig.Command(t, "move", d.Socket, "--target", to.url(), "--rate", "100k", "--no-wait")
	d.Until("the first chunk", func(s control.Status) bool { return s.Jobs[0].Phase == control.PhaseCopying && s.Jobs[0].DoneBytes > 0 })
	held := to.Hold(isFakeWrite)
	to.await(held)
	writes.Advance(1000)
	to.Intercept(nil)
	held.Release()
	rig.Command(t, "move", d.Socket, "--target", to.url(), "--rate", "off")
	writes.Stop()
	writes.WantInstant(writes.Done(), writes.Done(), to.image())
}

func TestAMoveEndsUnderAGuestThatIsFasterThanItsDestination(t *testing.T) {
	from, to := newReservableStorage(t), newSecondStorage(t, nil)
	d := from.start()
	var free time.Time
	to.Intercept(func(c *faketarget.Call) bool {
		if isFakeWrite(c) {
			to.Do(func(*faketarget.Subsystem) {
				wait := max(time.Until(free), 0) + time.Duration(len(c.Data))*time.Second/(10<<20)
				free = time.Now().Add(wait)
				time.AfterFunc(wait, c.Finish)
			})
		}
		return isFakeWrite(c)
	})
	buffer, err := d.VM.Memory().Alloc(2<<20, 4096)
	d.Must(err)
	copy(buffer.Data, bytes.Repeat([]byte{'w'}, len(buffer.Data)))
	rig.Command(t, "move", d.Socket, "--target", to.url(), "--no-wait")
	// These would take the destination 20 s.
	q, done := d.VM.Queue(0), make([]*frontend.Request, 100)
	for i := uint64(0); d.Now().Jobs[0].State == control.JobRunning; time.Sleep(10 * time.Millisecond) {
		for ; q.Open() < len(done); i++ {
			d.Must(q.Submit(&frontend.Request{Type: frontend.TypeWrite, Offset: i % 8 << 21, Buffers: []frontend.Buffer{buffer}}))
		}
		q.Kick()
		_, err := q.Poll(done)
		d.Must(err)
	}
	if s := d.Now(); s.Target != to.url() || s.Errors > 0 {
		t.Errorf("%v, with %d errors", s.Jobs[0], s.Errors)
	}
}

func TestTheMarkDecidesAfterACrashInTheSwitchOver(t *testing.T) {
	concurrently(t, map[string]string{"it has landed": "before", "it lands late": "after", "it is lost": "never"}, func(t *testing.T, lands string) {
		from, to := newReservableStorage(t), newSecondStorage(t, nil)
		d := from.start("--fence-time", "300ms")
		writes := faultrig.StartSequence(t, jobDiskSize, d)
		defer writes.Stop()
		held := from.Hold(isMarkWrite)
		rig.Command(t, "move", d.Socket, "--target", to.url(), "--no-wait")
		disk, call := to, from.await(held)
		d.Kill()
		from.Intercept(nil)
		switch lands {
		case "before":
			call.Execute()
		case "never":
			disk = from
			call.Fail(nvmespec.StatusCapacityExceeded)
		}
		if d.Launch(); lands == "after" {
			d.WaitLog("asking its source")
			time.Sleep(time.Second) // in which a sidecar that did not wait would serve the source
			call.Execute()
		}
		writes.Advance(50)
		d.Restart()
		writes.Advance(50)
		writes.Stop()
		if target := d.Now().Target; target != disk.url() {
			t.Errorf("the disk is on %s", target)
		}
		writes.WantInstant(writes.Done(), writes.Done(), disk.image())
	})
}

func TestASourceThatRefusesItsMarkStaysTheDisk(t *testing.T) {
	from, to := newReservableStorage(t), newSecondStorage(t, nil)
	d := from.start("--fence-time", "300ms", "--stop-timeout", "200ms")
	writes := faultrig.StartSequence(t, jobDiskSize, d)
	defer writes.Stop()
	from.Intercept(func(c *faketarget.Call) bool {
		mark := isMarkWrite(c)
		if mark {
			c.Fail(nvmespec.StatusCapacityExceeded | nvmespec.DoNotRetry)
		}
		return mark
	})
	rig.Refused(t, 1, "did not confirm its mark", "move", d.Socket, "--target", to.url())
	writes.Advance(50)
	writes.Stop()
	writes.WantInstant(writes.Done(), writes.Done(), from.image())
}

func TestAMoveRefusesAWrongDestination(t *testing.T) {
	from := newFakeStorage(t, 2, nil)
	d := from.start()
	busy := newSecondStorage(t, nil)
	other := busy.start()
	other.Must(other.VM.Stop())
	d.Must(d.Begin(1, frontend.TypeWrite, 0, 'a').Wait())
	for pattern, url := range map[string]string{
		"own volume":          from.ports[1].URL(),
		"at least as many":    newSecondStorage(t, func(ns *faketarget.Namespace) { ns.Size /= 2 }).url(),
		"read-only":           newSecondStorage(t, func(ns *faketarget.Namespace) { ns.ReadOnly = true }).url(),
		"--workers 1":         newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.IOQueues, s.Namespace(1).UUID[0] = 2, 2 }).url(),
		"in use":              busy.url(),
		"cannot make":         rig.Dir(t) + "/no folder/disk",
		"cannot open the des": "nvme+tcp://127.0.0.1:" + fmt.Sprint(rig.FreePort(t)) + "/nqn.2026-01.test:none",
	} {
		rig.Refused(t, 1, pattern, "move", d.Socket, "--target", url, "--force")
	}
	d.Signal(syscall.SIGTERM)
	if d.Wait() != 0 {
		t.Error(d.Log())
	}
	other.Must(other.VM.Start())
	other.Write(0, 'o')
}
