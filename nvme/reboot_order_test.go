package nvme

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// beats wants this VM to get the volume, and the rival's request to wait.
func (n *node) beats(rival *node, waiting *block.Request) {
	n.t.Helper()
	n.completes(n.send(filled(0, 'a')), time.Minute)
	rival.waits(waiting, time.Minute)
}

// rebootAfterTakeover leaves a sidecar that has not noticed its successor, and both cut off.
func (b *bed) rebootAfterTakeover() (old, successor *node) {
	old = b.boot("a")
	old.writes('a')
	old.links[0].refusing = true
	old.links[0].cut()
	successor = b.boot("b")
	successor.completes(successor.send(filled(0, 'b')), 2*time.Minute)
	b.pass(b.upTo(5 * time.Second))
	b.outage(time.Minute+b.upTo(5*time.Second), old, successor)
	return old, successor
}

func TestTheSuccessorComesFirstWhenBothReturnWithTheTarget(t *testing.T) {
	for seed := range uint64(12) {
		b := reservable(t)
		b.Rand = rand.New(rand.NewPCG(seed, 0))
		old, successor := b.rebootAfterTakeover()
		if letBack(old, successor); seed%2 == 0 {
			successor.restart()
		}
		successor.beats(old, old.send(filled(0, 'A')))
	}
}

func TestASidecarThatLosesTheRaceLeavesTheWinnersProofWhole(t *testing.T) {
	b := reservable(t)
	old, successor := b.rebootAfterTakeover()
	letBack(old)
	b.pass(ownerHoldBack - successorHoldBack - 3*time.Second)
	letBack(successor)
	b.intercept(successor.links[0], spec.IOReservationRegister)()
	replace := b.intercept(successor.links[0], spec.IOReservationRegister)
	register := b.intercept(old.links[0], spec.IOReservationRegister)
	replace()
	report := b.intercept(successor.links[0], spec.IOReservationReport)
	register()
	b.pass(50 * time.Millisecond)
	report()
	successor.beats(old, old.send(filled(0, 'A')))
}

func TestAnOwnerThatRestartsLateInItsHoldBackStillComesFirst(t *testing.T) {
	for _, c := range []struct{ at, down time.Duration }{{14 * time.Second, 3 * time.Second}, {8 * time.Second, 10 * time.Second}} {
		b := reservable(t)
		owner, rival, waiting := b.rebootDuringContest(time.Minute)
		letBack(owner, rival)
		owner.untilHoldingBack()
		b.pass(c.at)
		owner.terminate()
		b.pass(c.down)
		owner.restart().beats(rival, waiting)
	}
}

func TestTheOwnerComesFirstAfterOutagesThatAreLongOnlyForIt(t *testing.T) {
	b := reservable(t)
	owner, rival, waiting := b.rebootDuringContest(time.Minute)
	letBack(owner, rival)
	owner.untilHoldingBack()
	for range 2 {
		b.pass(5 * time.Second)
		b.outage(13*time.Second, owner, rival)
		letBack(rival)
		b.pass(3 * time.Second)
		letBack(owner)
	}
	owner.beats(rival, waiting)
}

func TestTheOwnerComesFirstAfterAShortPauseAcrossAReboot(t *testing.T) {
	b := reservable(t)
	owner, rival := b.boot("a"), b.boot("b")
	waiting := rival.send(filled(0, 'b'))
	b.pass(5 * time.Second)
	owner.pause()
	b.pass(time.Second / 2)
	b.outage(time.Second/2, owner, rival)
	owner.resume()
	b.pass(time.Minute)
	letBack(owner, rival)
	owner.beats(rival, waiting)
}

func TestADestinationThatMeetsItsSourcesLockComesBeforeAWaiter(t *testing.T) {
	b := reservable(t)
	source, rival, waiting := b.rebootDuringContest(time.Minute)
	letBack(source, rival)
	source.untilHoldingBack()
	b.pass(3 * time.Second)
	destination := b.node("a2", 1).start(block.Client{Migrated: true})
	source.pause()
	destination.beats(rival, waiting)
}
