package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestTheReservationIsKeptWhileAWriteMayLand(t *testing.T) {
	b := reservable(t)
	first := b.boot("a")
	land := first.leaveGhost('o')
	first.leave()
	b.boot("b").outlasts(min(challengeTime, latestWrite()), land)
}

// overtaken is a VM that has found the volume free, and whose Acquire runs only when
// the test says so. The owner has started and written meanwhile.
func overtaken(t *testing.T) (slow, owner *node, acquire func()) {
	b := reservable(t)
	last := b.boot("z")
	slow = b.boot("b")
	last.leave()
	acquire = b.intercept(slow.links[0], spec.IOReservationAcquire)
	owner = b.boot("a")
	owner.writes('a')
	return slow, owner, acquire
}

func TestAReservationAcquiredDuringTheOwnersRestartIsGivenBack(t *testing.T) {
	slow, owner, acquire := overtaken(t)
	req := slow.send(filled(0, 'b'))
	owner.terminate()
	acquire()
	slow.waits(req, time.Second)
	owner.restart().writes('A')
	slow.waits(req, time.Minute)
}

func TestALateAcquireStillRemovesThePausedKey(t *testing.T) {
	slow, owner, acquire := overtaken(t)
	owner.pause()
	acquire()
	slow.completes(slow.send(filled(0, 'b')), handOverTime+time.Second)
	slow.leave()
	owner.resume()
	owner.waits(owner.send(filled(0, 'A')), time.Minute)
}

func TestATakeoverWaitsForWritesSentUnderAnEarlierHostID(t *testing.T) {
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true})
	b.options.FenceTime = time.Minute
	first := b.boot("a")
	land := first.leaveGhost('o') // the target gives up on its drain
	first.crash()
	b.boot("b").outlasts(50*time.Second, land)
}

func TestARegisterThatRunsLateDoesNotHideAnotherWriter(t *testing.T) {
	for _, hostID := range []string{"", machineHostID} {
		b := reservable(t)
		b.options.HostID = hostID
		first := b.boot("a")
		b.rebootTarget()
		register := b.intercept(first.links[0], spec.IOReservationRegister)
		second := b.boot("b")
		second.writes('b')
		second.leave()
		register()
		first.waits(first.send(filled(0, 'A')), time.Minute)
		first.wantWriter(WriterLost, "taken by")
	}
}

// Under some types of reservation, a mere key lets its host write.
func TestNoKeyIsKeptUnderAStrangersReservation(t *testing.T) {
	b := reservable(t)
	owner := b.boot("a")
	b.boot("b")
	owner.leave()
	b.ns.Reserve(faketarget.Registrant{HostID: [16]byte{9}, Key: 0xabc})
	if b.pass(5 * time.Second); len(b.ns.Registrants()) != 1 {
		t.Errorf("want only the stranger's key: %v", b.ns.Registrants())
	}
}

func TestAResumedVMThatFindsAStrangersReservationHasLostTheVolume(t *testing.T) {
	b := reservable(t)
	b.ns.Reserve(faketarget.Registrant{HostID: [16]byte{9}, Key: 0xabc})
	n := b.node("a", 1).start(block.Client{Resumed: true, Run: 77})
	b.rebootTarget() // which frees the volume
	n.waits(n.send(write(0)), 2*time.Minute)
	n.wantWriter(WriterLost, "another program")
}

// A worker that is held up keeps its controller open, so the writes on that have no fence yet.
func TestACrashDuringAChangeOfHostIDLeavesNoWriteUnfenced(t *testing.T) {
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true})
	n := b.node("a", 2)
	first, second := n.links[0], n.links[1]
	second.transport = "tcp"
	n.connect().attach(block.Client{})
	first.refusing = true
	n.orphan(write(4096)) // the host ID changes one fence time later

	second.hanging = true
	n.submit(filled(0, 'o'))
	n.wait(10 * time.Millisecond)
	land := b.intercept(second, spec.IOWrite)
	first.refusing, second.hanging = false, false
	b.pass(fenceTime() + 2*time.Second)
	n.restart().outlasts(10*time.Second, land)
}

func TestATakeoverIsNotMistakenForServersThatDoNotShareReservations(t *testing.T) {
	b := reservable(t)
	first := b.node("a", 2)
	first.links[1].transport = "tcp"
	first.start(block.Client{})
	report := b.intercept(first.links[1], spec.IOReservationReport)
	first.process.frozenUntil = b.now + time.Minute
	second := b.boot("b")
	second.completes(second.send(filled(0, 'b')), takeoverLimit())
	second.leave()
	report()
	b.pass(time.Minute)
	first.waits(first.send(filled(0, 'A')), time.Minute)
	first.wantWriter(WriterLost, "taken by")
}

func TestATakeoverThatKeepsFailingDoesNotPileUpFences(t *testing.T) {
	b := reservable(t)
	b.boot("a").crash()
	n := b.boot("b")
	n.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue != 0 && (e.Opcode() == spec.IOReservationAcquire || e.Opcode() == spec.IORead) {
			return spec.StatusPathError
		}
		return spec.StatusOK
	}
	b.pass(40 * time.Second)
	before := len(n.host.Status().Fences)
	if b.pass(20 * time.Second); before == 0 || len(n.host.Status().Fences) > before+10 {
		t.Errorf("%d fences have become %d", before, len(n.host.Status().Fences))
	}
}

func TestATakeoversFenceShortensNoOther(t *testing.T) {
	for name, raise := range map[string]func(*Host, instant){
		"it ends sooner": func(h *Host, now instant) { _ = h.fenceWholeDisk(now-fenceTime(), 0, 0) },
		"it is drained": func(h *Host, now instant) {
			_ = h.fenceWholeDisk(now, 0, newRegistrantID(1))
			h.noteDrained(newRegistrantID(1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := reservable(t).boot("a")
			n.run(func() {
				_ = n.host.fenceWholeDisk(n.now, 0, 0)
				raise(n.host, n.now)
			})
			n.waits(n.send(write(0)), fenceTime()-time.Second)
		})
	}
}

func TestATakeoverIsNoticedOnAControllerWithOneQueue(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	n.writes('a')
	mend := n.outage()
	other := b.boot("b")
	other.completes(other.send(filled(0, 'b')), takeoverLimit())
	other.leave()
	b.pass(time.Minute)
	b.subsystem.IOQueues = 1
	mend()
	n.waits(n.send(filled(0, 'c')), time.Minute)
}

// The target takes two machines with one host ID for one host, so it refuses neither's writes.
func TestAnOwnerThatCannotReadTheReportStopsBeforeACloneOfItsHostTakesOver(t *testing.T) {
	b := reservable(t)
	b.options.HostID, b.options.IOTimeout = machineHostID, 5*time.Minute
	owner := b.boot("a")
	b.intercept(owner.links[0], spec.IOReservationReport)
	clone := b.boot("b")
	clone.completes(clone.send(filled(0, 'b')), time.Minute)
	owner.waits(owner.send(filled(0, 'A')), time.Minute)
}
