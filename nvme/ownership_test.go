package nvme

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/faketarget"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// takeoverLimit covers a challenge, and a fence where the target does not drain.
const takeoverLimit = challengeTime + linuxFence + 5*time.Second

func TestASecondVMWaitsUntilTheFirstHasLeft(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		first := b.boot("a")
		first.writes('a')
		second := b.boot(rival)
		read, written := second.send(request(block.OpRead, 0, 512)), second.send(filled(0, 'b'))
		second.waits(read, 10*time.Minute)
		second.waits(written, 0)
		first.writes('A')
		first.wantWriter(WriterHeld, "")
		second.wantWriter(WriterWaiting, "is in use by")
		if b.options.HostID == "" { // otherwise the target cannot show that there are two
			first.wantLog("another VM is waiting")
			if other := first.host.Status().Writer.Other; !strings.Contains(other, "process") || first.logs.FilterMessageSnippet("another VM").Len() != 1 {
				t.Errorf("the first must name the second, once: %q, %v", other, first.logs.All())
			}
		}
		first.leave()
		second.completes(written, handOverTime+time.Second)
		b.wantBlock('b')
		if second.leave(); len(b.ns.Registrants()) != 0 {
			t.Errorf("keys were left behind: %v", b.ns.Registrants())
		}
	})
}

func TestAWaitingVMDoesNotSlipIntoARestartOrAShortPause(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		first := b.boot("a")
		second := b.boot(rival)
		req := second.send(filled(0, 'b'))
		for _, interrupt := range []func(){first.terminate, first.process.kill} {
			b.pass(time.Minute)
			interrupt()
			b.pass(5 * time.Second)
			first.restart()
			first.completes(first.send(filled(0, 'a')), linuxFence+5*time.Second)
		}
		first.pause()
		b.pass(time.Second)
		first.resume()
		first.writes('a')
		second.waits(req, time.Minute)
	})
}

func TestAVMTakesOverFromADeadOne(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		first := b.boot("a")
		land := first.strand(filled(0, 'a'))
		first.crash()
		second := b.boot(rival)
		req := second.send(filled(0, 'b'))
		second.waits(req, challengeTime-3*time.Second)
		land()
		second.completes(req, takeoverLimit)
		b.wantBlock('b')
	})
}

func TestATakeoverWaitsForTheDeadVMsWrites(t *testing.T) {
	for _, p := range []faketarget.Personality{faketarget.Linux, faketarget.SPDK, faketarget.OldSPDK} {
		b := newVolume(t, p, faketarget.Namespace{Reservations: true})
		first := b.boot("a")
		land := first.strand(filled(0, 'a'))
		first.process.frozenUntil = never / 2
		second := b.boot("b")
		req := second.send(request(block.OpRead, 0, 512))
		second.waits(req, challengeTime+linuxFence-3*time.Second)
		land()
		second.completes(req, 10*time.Second)
	}
}

func TestAFrozenSidecarThatWasTakenOverChangesNothing(t *testing.T) {
	for _, reconnects := range []bool{false, true} {
		b := reservable(t)
		first := b.boot("a")
		first.writes('a')
		first.process.frozenUntil = b.now + time.Minute
		if reconnects {
			first.links[0].cut()
		}
		stale := first.send(filled(0, 'A'))
		second := b.boot("b")
		second.completes(second.send(filled(0, 'b')), takeoverLimit)
		first.waits(stale, 2*time.Minute)
		first.wantWriter(WriterLost, "volume take")
		second.leave()
		first.restart().waits(first.send(filled(0, 'A')), time.Minute)
		b.wantBlock('b')
	}
}

func TestAPausedVMWhoseVolumeWasTakenDoesNotResume(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		for _, sidecarDown := range []bool{false, true} {
			first := b.boot("a")
			first.writes('a')
			first.pause()
			if _, held := b.ns.Holder(); held {
				t.Error("a pause kept the reservation")
			}
			if sidecarDown {
				first.terminate()
			}
			second := b.boot(rival)
			second.writes('b')
			if second.leave(); sidecarDown {
				first.restart()
			} else {
				first.wantWriter(first.host.Status().Writer.State, "")
				first.resume()
			}
			req := first.send(filled(0, 'A'))
			first.waits(req, time.Minute)
			first.wantWriter(WriterLost, "taken by")
			b.wantBlock('b')

			if _, err := b.operate("z", (*volumeAdmin).take); err != nil {
				t.Fatal(err)
			}
			first.waits(req, time.Minute) // that was for another host
			if _, err := b.operate("a", (*volumeAdmin).take); err != nil {
				t.Fatal(err)
			}
			first.completes(req, takeoverLimit)
			first.leave()
			first.crash()
			second.crash()
		}
	})
}

func TestAMigrationHandsOverAtOnceThoughAnotherVMWaits(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		source, intruder := b.boot("a"), b.boot("a3")
		req := intruder.send(filled(0, 'x'))
		b.pass(time.Minute)
		source.pause()
		b.pass(time.Second)
		b.node(rival, 1).start(block.Client{Migrated: true}).writes('b')
		intruder.waits(req, time.Minute)
	})
}

func TestAMigratedVMThatFindsAnotherRunningNeverWrites(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		other := b.boot("a")
		arrived := b.node(rival, 1).start(block.Client{Migrated: true})
		req := arrived.send(filled(0, 'x'))
		b.pass(10 * time.Second)
		other.leave()
		arrived.waits(req, time.Minute)
		arrived.wantWriter(WriterLost, "taken by")
	})
}

func TestAVMFromAnEarlierBuildGoesOnUnlessAnotherHasTheVolume(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		upgraded := b.node("a", 1).start(block.Client{Resumed: true, Run: 77})
		upgraded.writes('a')
		late := b.node(rival, 1).start(block.Client{Resumed: true, Run: 78})
		upgraded.leave()
		late.waits(late.send(filled(0, 'x')), time.Minute)
	})
}

func TestSIGTERMLeavesTheVolumeWritableForAnEarlierBuild(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	n.terminate()
	if _, held := b.ns.Holder(); held || len(b.ns.Registrants()) != 1 {
		t.Errorf("want a key and no reservation: %v", b.ns.Registrants())
	}
	if n.restart().writes('a'); len(b.ns.Registrants()) != 1 {
		t.Errorf("the predecessor's key was left: %v", b.ns.Registrants())
	}
}

func TestATargetsRebootIsAPauseForTheOwner(t *testing.T) {
	for _, down := range []time.Duration{0, time.Minute} {
		b := reservable(t)
		owner, rival := b.boot("a"), b.boot("b")
		waiting := rival.send(filled(0, 'b'))
		b.pass(5 * time.Second)
		owner.links[0].refusing, rival.links[0].refusing = true, true
		b.rebootTarget()
		b.pass(down)
		rival.links[0].refusing = false
		b.pass(3 * time.Second) // the rival is back first
		owner.links[0].refusing = false
		owner.completes(owner.send(filled(0, 'a')), challengeTime+5*time.Second)
		if _, held := b.ns.Holder(); !held {
			t.Error("the owner writes without a reservation")
		}
		rival.waits(waiting, 2*time.Minute)
	}
}

func TestAfterARebootTheSuccessorComesBeforeASidecarThatWasFrozen(t *testing.T) {
	b := reservable(t)
	old := b.boot("a")
	old.process.frozenUntil = b.now + time.Minute
	stale := old.send(filled(0, 'a'))
	successor := b.boot("b")
	b.pass(59 * time.Second)
	successor.links[0].refusing = true
	b.rebootTarget()
	b.pass(5 * time.Second)
	successor.links[0].refusing = false
	successor.completes(successor.send(filled(0, 'b')), 3*time.Second)
	old.waits(stale, time.Minute)
}

func TestAKeyThatShouldHavePersistedIsNotReplaced(t *testing.T) {
	b := newVolume(t, faketarget.Linux, faketarget.Namespace{Reservations: true, PTPL: true})
	first := b.boot("a")
	first.pause()
	first.process.frozenUntil = b.now + time.Minute
	b.boot("b").leave()
	b.rebootTarget()
	first.resume()
	first.waits(first.send(write(0)), 2*time.Minute)
}

func TestNoWriteFollowsAReconnectBeforeTheReportHasBeenRead(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	n.links[0].changed = func(*vm) {
		if _, held := b.ns.Holder(); !held {
			t.Error("a write ran with no reservation")
		}
	}
	for range 20 {
		b.rebootTarget()
		n.completes(n.send(write(0)), time.Minute)
	}
}

func TestAStrangersReservationIsLeftAlone(t *testing.T) {
	b, stranger := reservable(t), faketarget.Registrant{HostID: [16]byte{9}, Key: 0xabc}
	b.ns.Reserve(stranger)
	n := b.boot("a")
	req := n.send(filled(0, 'a'))
	n.waits(req, 10*time.Minute)
	n.wantWriter(WriterWaiting, "another program (key 0x0000000000000abc")
	_, err := b.operate("a", (*volumeAdmin).release)
	if wantError(t, err, "volume take"); len(b.ns.Registrants()) != 1 || b.ns.Registrants()[0] != stranger {
		t.Fatalf("the registrants are now %v", b.ns.Registrants())
	}
	if _, err := b.operate("a", (*volumeAdmin).take); err != nil {
		t.Fatal(err)
	}
	n.completes(req, 10*time.Second)
}

func TestVolumeTakeStopsARunningVM(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	status, err := b.operate("a", (*volumeAdmin).take)
	if err != nil || len(status.Registrants) != 1 || status.Registrants[0].Role != "grant" || !status.Registrants[0].Holder {
		t.Fatalf("%v; %+v", err, status)
	}
	n.waits(n.send(write(0)), time.Minute)
	next := b.boot("a2")
	next.completes(next.send(write(0)), backlogTime+2*time.Second)
}

func TestVolumeReleaseRemovesOnlyWhatTheDeadLeft(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		n := b.boot("a")
		_, err := b.operate("a", (*volumeAdmin).release)
		wantError(t, err, "is in use by", "stop its VM")
		n.writes('a')
		n.crash()
		if status, err := b.operate("a", (*volumeAdmin).release); err != nil || len(status.Registrants) != 0 || status.LockHolder != "" {
			t.Fatalf("%v; %+v", err, status)
		}
		b.boot("a2").writes('b')
	})
}

func TestOffAndReadOnlyTakeNothing(t *testing.T) {
	b := reservable(t)
	b.options.SingleWriter = SingleWriterOff
	one, two := b.boot("a"), b.boot("a2")
	one.writes('1')
	if two.writes('2'); len(b.ns.Registrants()) != 0 || one.host.Status().Writer.Protection != ProtectionNone {
		t.Errorf("%v; %+v", b.ns.Registrants(), one.host.Status().Writer)
	}

	b = reservable(t)
	b.boot("a")
	readers := []*node{b.node("a2", 1).start(block.Client{ReadOnly: true}), b.node("a3", 1)}
	readers[1].options.ReadOnly, readers[1].options.SingleWriter = true, SingleWriterRequire
	readers[1].start(block.Client{})
	for _, n := range readers {
		n.completes(n.send(request(block.OpRead, 0, 512)), time.Second)
		n.completes(n.send(request(block.OpFlush, 0, 0)), time.Second)
	}
	if len(b.ns.Registrants()) != 1 {
		t.Errorf("a reader has a key: %v", b.ns.Registrants())
	}
}

func TestRequireRefusesAVolumeWithoutReservations(t *testing.T) {
	for _, b := range []*bed{lockOnly(t), reservable(t)} {
		b.options.SingleWriter, b.subsystem.IOQueues = SingleWriterRequire, 1 // none to spare
		wantError(t, b.node("a", 1).tryOpen(), "no reservations", "resv_enable")
	}
}

func TestProtectionFollowsTheTarget(t *testing.T) {
	b := lockOnly(t)
	n := b.boot("a")
	if s := n.host.Status(); s.HostID != n.host.hostID.String() || s.Writer.Protection != ProtectionLock {
		t.Errorf("without reservations: %+v", s)
	}
	for i, want := range []string{ProtectionReservation, ProtectionLock} {
		b.ns.Reservations = want == ProtectionReservation
		b.rebootTarget()
		n.completes(n.send(write(uint64(i)*4096)), 5*time.Second)
		if _, held := b.ns.Holder(); held != b.ns.Reservations || n.host.Status().Writer.Protection != want {
			t.Errorf("want %s: %+v", want, n.host.Status().Writer)
		}
	}
}

func TestATargetThatInsistsOnTheMachinesHostID(t *testing.T) {
	b := reservable(t)
	n := b.node("a", 2)
	machine, _ := n.options.settle()
	b.subsystem.OnlyHostID = machine.hostID
	n.start(block.Client{}).writes('a')
	if holder, _ := b.ns.Holder(); holder.HostID != machine.hostID || n.host.Status().LateWrites != LateWritesTimer {
		t.Errorf("%+v; %+v", holder, n.host.Status())
	}
	n.wantLog("accepts only this machine's host ID")
}

func TestAHungPathLeavesNoChallengeUnanswered(t *testing.T) {
	b := reservable(t)
	owner := b.node("a", 2)
	owner.links[1].transport = "tcp"
	owner.start(block.Client{})
	owner.links[0].hanging, owner.options.IOTimeout = true, time.Hour
	rival := b.boot("b")
	rival.waits(rival.send(write(0)), 10*time.Minute)
}

func TestAProgramThatNeverCallsStartTakesTheVolumeWithItsFirstWrite(t *testing.T) {
	b := reservable(t)
	owner, plain := b.boot("a"), b.node("b", 1).connect()
	plain.quickly(request(block.OpRead, 0, 512))
	req := write(0)
	if plain.submit(req); plain.work(time.Minute, req) {
		t.Error("it wrote beside the owner")
	}
	if owner.leave(); !plain.work(5*time.Second, req) || req.Err != nil {
		t.Errorf("it did not get the volume: %v", req.Err)
	}
}

func TestNothingIsSentForAVMThatHasHungUp(t *testing.T) {
	for name, hold := range map[string]func(*node){
		"its path was down":      func(n *node) { n.links[0].refusing = true; n.links[0].cut() },
		"its process was frozen": func(n *node) { n.process.frozenUntil = n.now + 2*time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			b := lockOnly(t)
			n := b.boot("a")
			n.writes('0')
			hold(n)
			b.pass(100 * time.Millisecond)
			req := n.send(filled(0, 'a'))
			b.pass(time.Second)
			n.gone, n.links[0].refusing = true, false
			n.waits(req, time.Minute)
			b.wantBlock('0')
		})
	}
}

func TestInheritedNeedsThePredecessorsUndisputedReservation(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(*bed, *node)
		want      bool
	}{
		"crashed":            {func(*bed, *node) {}, true},
		"released":           {func(_ *bed, n *node) { n.terminate() }, false},
		"a destination asks": {func(b *bed, _ *node) { b.boot("b") }, false},
	} {
		b := reservable(t)
		n := b.boot("a")
		run := n.host.Run()
		c.meanwhile(b, n)
		n.crash()
		before := b.ns.Registrants()
		n.connect().run(func() {
			if n.host.Inherited(context.Background(), run) != c.want || n.host.Inherited(context.Background(), run+1) {
				t.Errorf("%s: want %v, and only for that run", name, c.want)
			}
		})
		if b.pass(time.Second); len(b.ns.Registrants()) != len(before) || b.ns.Registrants()[0] != before[0] {
			t.Errorf("%s: a process with no VM changed the keys", name)
		}
	}
}

func TestADeletedLockFileIsTakenAgain(t *testing.T) {
	b := lockOnly(t)
	first := b.boot("a")
	delete(b.files, first.host.lockPath())
	b.pass(challengePeriod)
	second := b.boot("a2")
	second.waits(second.send(write(0)), time.Minute)
}

func TestLockFiles(t *testing.T) {
	sys, dir := newRealSystem(), filepath.Join(t.TempDir(), "new")
	path := filepath.Join(dir, "lock")
	var first, second hostLock
	defer first.close()
	defer second.close()
	note := lockNote{Process: 7, PID: 8, Name: "vm\n1.sock", Running: true}
	if err := sys.CheckLockDir(dir); err != nil {
		t.Fatal(err)
	}
	if held, err := first.take(sys, path); !held || err != nil || first.write(writerNote, note) != nil {
		t.Fatal(held, err)
	}
	if held, err := second.take(sys, path); held || err != nil || second.read(writerNote) != note || second.read(waiterNote) != (lockNote{}) {
		t.Errorf("held %v, %v; read %+v", held, err, second.read(writerNote))
	}
	first.release()
	if held, _ := second.take(sys, path); !held {
		t.Error("the lock was not released")
	}
	if info, _ := os.Stat(path); info.Mode().Perm() != 0o666 {
		t.Errorf("other users cannot share a file with mode %v", info.Mode())
	}
	for name, link := range map[string]func(string, string) error{"soft": os.Symlink, "hard": os.Link} {
		if err := link(path, path+name); err != nil {
			t.Fatal(err)
		}
		_, err := new(hostLock).take(sys, path+name)
		wantError(t, err, "--lock-dir")
	}
	wantError(t, sys.CheckLockDir(path), "not a directory")
}

// Sidecars of all releases read each other's keys.
func TestKeyLayout(t *testing.T) {
	id := newRegistrantID(0xdeadbeef).next()
	k := id.key(rolePaused, 0x34)
	if k != 0x7662_deadbeef_0634 || k.id() != id || id.process() != 0xdeadbeef || k.role() != rolePaused || grantee(testHost) != 0x91602a26 {
		t.Errorf("the key is %v, and the grantee %#x", k, grantee(testHost))
	}
	for range 64 {
		if id = id.next(); id.process() != 0xdeadbeef {
			t.Fatalf("a change of host ID changed the process: %#x", id)
		}
	}
	name, _ := os.Hostname()
	if got := describeRegistrant(spec.Registrant{HostID: id.hostID(), Key: uint64(id.key(roleRunning, 0))}); !strings.Contains(got, " on host "+name[:1]) {
		t.Errorf("a host ID of ours is described as %q", got)
	}
}
