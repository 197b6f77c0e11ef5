package nvme

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// takeoverLimit() covers a challenge, and a fence where the target does not drain.
func takeoverLimit() time.Duration { return challengeTime + fenceTime() + 5*time.Second }

func TestASecondVMWaitsUntilTheFirstHasLeft(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		first := b.boot("a")
		first.writes('a')
		second := b.boot(rival)
		read, written := second.send(request(block.OpRead, 0, 512)), second.send(filled(0, 'b'))
		second.waits(read, longWait(10*time.Minute))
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
			first.completes(first.send(filled(0, 'a')), fenceTime()+5*time.Second)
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
		second.completes(req, takeoverLimit())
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
		second.waits(req, challengeTime+fenceTime()-3*time.Second)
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
		second.completes(second.send(filled(0, 'b')), takeoverLimit())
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
			first.completes(req, takeoverLimit())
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
	b := lockOnly(t)
	b.options.SingleWriter = SingleWriterRequire
	wantError(t, b.node("a", 1).tryOpen(), "no reservations", "resv_enable")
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
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true})
	n := b.node("a", 2)
	machine, _ := n.options.resolve()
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

// A wrapper that was written for an earlier release passes on Start and Stop, but not Attach and Detach.
func TestAVMMigratesBackBehindAnOldWrapper(t *testing.T) {
	b := reservable(t)
	home := b.node("a", 1).connect()
	home.resume()
	home.quickly(write(0))
	home.pause()
	away := b.node("b", 1).start(block.Client{Migrated: true})
	away.writes('b')
	away.pause()
	away.leave()
	home.resume()
	req := write(0)
	if home.submit(req); !home.work(5*time.Minute, req) {
		t.Errorf("the VM is held: %+v", home.host.Status().Writer)
	}
}

func TestFastIOFailSparesAVMWhoseTargetIsUp(t *testing.T) {
	b := reservable(t)
	n := b.node("a", 1)
	n.options.FailTimeout = 30 * time.Second
	n.start(block.Client{}).writes('a')
	n.links[0].refusing = true
	b.rebootTarget()
	req := n.send(filled(0, 'b'))
	b.pass(18 * time.Second)
	n.links[0].refusing = false
	if b.pass(time.Minute); req.Err != nil || n.ended[req] == 0 {
		t.Errorf("an outage of 18s, with a limit of 30s: %v", req.Err)
	}
}

// SPDK has room for 16 registrants.
func TestKeysOfDeadWaitersAreRemoved(t *testing.T) {
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true, PTPL: true})
	owner := b.boot("a")
	for i := range 15 {
		waiter := b.boot("b" + string(rune('a'+i)))
		waiter.crash()
	}
	b.pass(10 * time.Minute)
	owner.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue != 0 && e.Opcode() == spec.IOReservationRegister && e.Dword(10)&7 == spec.RegisterKey && len(b.ns.Registrants()) >= 16 {
			return spec.StatusInternal
		}
		return spec.StatusOK
	}
	owner.terminate()
	owner.restart().completes(owner.send(filled(0, 'a')), 5*time.Minute)
}
