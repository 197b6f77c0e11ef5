package nvme

import (
	"fmt"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// retaking is what an owner sends to a target that has forgotten its reservation.
var retaking = []uint8{spec.IOReservationRegister, spec.IOReservationRegister, spec.IOReservationAcquire}

// outage reboots the target, and leaves the nodes cut off.
func (b *bed) outage(d time.Duration, nodes ...*node) {
	for _, n := range nodes {
		n.links[0].refusing = true
	}
	b.rebootTarget()
	b.pass(d)
}

func letBack(nodes ...*node) {
	for _, n := range nodes {
		n.links[0].refusing = false
	}
}

func (n *node) untilHoldingBack() {
	n.t.Helper()
	if !n.runUntil(time.Minute, func() bool { return n.logs.FilterMessageSnippet("leaving time").Len() > 0 }) {
		n.t.Fatal("it never held back")
	}
}

// rebootDuringContest leaves both sidecars cut off, and the rival with a write waiting.
func (b *bed) rebootDuringContest(down time.Duration) (owner, rival *node, waiting *block.Request) {
	owner, rival = b.boot("a"), b.boot("b")
	waiting = rival.send(filled(0, 'b'))
	b.pass(5 * time.Second)
	b.outage(down, owner, rival)
	return owner, rival, waiting
}

func TestATargetsRebootIsAPauseForTheOwner(t *testing.T) {
	for _, down := range []time.Duration{0, time.Minute} {
		b := reservable(t)
		owner, rival, waiting := b.rebootDuringContest(down)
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

// registerAndFreeze leaves a sidecar's first key, which says "waiting", on show for a time.
func (b *bed) registerAndFreeze(n *node, d time.Duration) {
	b.t.Helper()
	register := b.intercept(n.links[0], spec.IOReservationRegister)
	n.process.frozenUntil = b.now + d
	register()
}

func TestAnOwnerThatIsSlowToTakeTheVolumeAgainStillComesFirst(t *testing.T) {
	for _, down := range []time.Duration{0, time.Minute} {
		for _, rivalBackFirst := range []bool{true, false} {
			b := reservable(t)
			owner, rival, waiting := b.rebootDuringContest(down)
			owner.links[0].refusing, rival.links[0].refusing = false, !rivalBackFirst
			b.registerAndFreeze(owner, 3*time.Second)
			rival.links[0].refusing = false
			owner.completes(owner.send(filled(0, 'a')), 10*time.Second)
			rival.waits(waiting, 2*time.Minute)
		}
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
	b.registerAndFreeze(successor, 3*time.Second)
	successor.completes(successor.send(filled(0, 'b')), 6*time.Second)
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

// freezeBeforeReplace stops a sidecar once it has read the report that shows its waiting key.
func (b *bed) freezeBeforeReplace(n *node, until instant) {
	b.t.Helper()
	b.intercept(n.links[0], spec.IOReservationRegister)()
	report := b.intercept(n.links[0], spec.IOReservationReport)
	n.process.frozenUntil = max(until, b.now+time.Second)
	report()
}

func TestAKeyThatLeavesWaitingAfterANewcomerHasWrittenProvesNothing(t *testing.T) {
	b := reservable(t)
	owner := b.boot("a")
	owner.writes('a')
	b.rebootTarget()
	b.freezeBeforeReplace(owner, 0)
	newcomer := b.boot("b")
	newcomer.writes('b')
	stale := owner.send(filled(0, 'A'))
	b.pass(time.Minute)
	newcomer.pause()
	owner.waits(stale, time.Minute)
	owner.wantWriter(WriterLost, "taken by")
}

func TestAKeyThatLeavesWaitingAfterTheWaiterHasWrittenProvesNothing(t *testing.T) {
	b := reservable(t)
	owner, rival, waiting := b.rebootDuringContest(time.Minute)
	letBack(rival)
	rival.untilHoldingBack()
	rivalStarts := b.now + waiterHoldBack
	b.pass(waiterHoldBack - ownerHoldBack - 4*time.Second)
	letBack(owner)
	b.freezeBeforeReplace(owner, rivalStarts+time.Second)
	rival.completes(waiting, 10*time.Second)
	stale := owner.send(filled(0, 'A'))
	b.pass(time.Minute)
	rival.leave()
	owner.waits(stale, time.Minute)
}

func TestAnOwnerThatRestartsWhileItHoldsBackStillComesFirst(t *testing.T) {
	for _, rivalName := range []string{"b", "a2"} {
		b := reservable(t)
		owner, rival := b.boot("a"), b.boot(rivalName)
		waiting := rival.send(filled(0, 'b'))
		b.pass(5 * time.Second)
		b.outage(time.Minute, owner, rival)
		letBack(owner, rival)
		owner.untilHoldingBack()
		b.pass(3 * time.Second)
		owner.terminate()
		owner.restart().completes(owner.send(filled(0, 'a')), time.Minute)
		rival.waits(waiting, time.Minute)
	}
}

func TestAnOwnerThatRestartsAtEachStepOfRetakingStillComesFirst(t *testing.T) {
	for _, down := range []time.Duration{0, time.Minute} {
		for sent := range len(retaking) + 1 {
			t.Run(fmt.Sprintf("down %v, sent %d", down, sent), func(t *testing.T) {
				b := reservable(t)
				owner, rival, waiting := b.rebootDuringContest(down)
				letBack(owner)
				for _, opcode := range retaking[:sent] {
					b.intercept(owner.links[0], opcode)()
				}
				letBack(rival)
				owner.restart().completes(owner.send(filled(0, 'a')), time.Minute)
				rival.waits(waiting, time.Minute)
			})
		}
	}
}

func TestAPredecessorsLateKeyIsNotTakenForARivals(t *testing.T) {
	b := reservable(t)
	owner := b.boot("a")
	owner.writes('a')
	b.rebootTarget()
	b.intercept(owner.links[0], spec.IOReservationRegister)()
	replace := b.intercept(owner.links[0], spec.IOReservationRegister)
	owner.restart()
	b.pass(time.Second)
	replace()
	owner.completes(owner.send(filled(0, 'a')), 2*time.Minute)
}

func TestTheOwnerComesFirstAfterASecondOutage(t *testing.T) {
	b := reservable(t)
	owner, rival, waiting := b.rebootDuringContest(time.Minute)
	letBack(owner, rival)
	b.pass(challengeTime / 2)
	b.outage(time.Minute, owner, rival)
	letBack(owner)
	b.pass(3 * time.Second)
	letBack(rival)
	owner.completes(owner.send(filled(0, 'a')), time.Minute)
	rival.waits(waiting, time.Minute)
}

func TestOneOfTwoWaitersSucceedsAnOwnerThatDiesWhileRetaking(t *testing.T) {
	for _, hostID := range []string{"", machineHostID} {
		for sent := range len(retaking) + 1 {
			b := reservable(t)
			b.options.HostID = hostID
			owner, one, two := b.boot("a"), b.boot("b"), b.boot("c")
			first, second := one.send(filled(0, 'b')), two.send(filled(0, 'c'))
			b.pass(5 * time.Second)
			b.outage(time.Minute, owner, one, two)
			letBack(owner, one, two)
			for _, opcode := range retaking[:sent] {
				b.intercept(owner.links[0], opcode)()
			}
			owner.crash()
			if b.pass(2 * time.Minute); (one.ended[first] != 0) == (two.ended[second] != 0) {
				t.Errorf("host ID %q, %d sent: %+v and %+v", hostID, sent, one.host.Status().Writer, two.host.Status().Writer)
			}
		}
	}
}

func TestAVMMigratesWhileItsSidecarHoldsBack(t *testing.T) {
	for _, registered := range []bool{false, true} {
		b := reservable(t)
		source, rival, waiting := b.rebootDuringContest(time.Minute)
		letBack(source, rival)
		if source.untilHoldingBack(); registered {
			b.registerAndFreeze(source, time.Second)
		}
		source.pause()
		destination := b.node("c", 1).start(block.Client{Migrated: true})
		destination.completes(destination.send(filled(0, 'c')), 2*time.Second)
		source.resume()
		source.waits(source.send(filled(0, 'A')), time.Minute)
		rival.waits(waiting, 0)
	}
}

func TestAVMThatIsPausedThroughARebootResumesOnlyIfNobodyCame(t *testing.T) {
	for _, taken := range []bool{false, true} {
		b := reservable(t)
		owner := b.boot("a")
		owner.pause()
		if b.outage(time.Minute, owner); taken {
			other := b.boot("b")
			other.writes('b')
			other.leave()
		}
		letBack(owner)
		owner.resume()
		if req := owner.send(filled(0, 'A')); taken {
			owner.waits(req, time.Minute)
		} else {
			owner.completes(req, time.Minute)
		}
	}
}

func TestARegisterThatRunsTwiceDoesNotLookLikeAnotherVM(t *testing.T) {
	b := reservable(t)
	owner := b.boot("a")
	link := owner.links[0]
	b.rebootTarget()
	b.intercept(link, spec.IOReservationReport)()
	var late func()
	b.runUntil(time.Minute, func() bool {
		for _, c := range link.conns {
			for _, a := range c.pending {
				if !a.done && a.entry.Opcode() == spec.IOReservationRegister {
					a.done, late = true, func() { c.queue.Execute(&a.entry, a.data) }
				}
			}
		}
		return late != nil
	})
	link.cut()
	again := b.intercept(link, spec.IOReservationRegister)
	late()
	again()
	owner.completes(owner.send(filled(0, 'a')), time.Minute)
}

func TestAFullDiskWhileRetakingDoesNotCostTheOwnerItsVolume(t *testing.T) {
	b := reservable(t)
	owner := b.boot("a")
	b.rebootTarget()
	b.intercept(owner.links[0], spec.IOReservationRegister)()
	b.full = true
	b.pass(5 * time.Second)
	owner.process.kill()
	b.full = false
	owner.restart().completes(owner.send(filled(0, 'a')), time.Minute)
}
