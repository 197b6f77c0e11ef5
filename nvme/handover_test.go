package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestAPauseWaitsForASlowFlush(t *testing.T) {
	b := lockOnly(t)
	b.options.Writeback = true
	n := b.boot("a")
	n.writes('a')
	b.stalledUntil = b.now + 3*stopPatience
	if n.pause(); b.ns.Unflushed() != 0 {
		t.Errorf("%d blocks are unflushed", b.ns.Unflushed())
	}
}

func TestTheVolumeOfAVMThatHasLeftIsKeptUntilItIsFlushed(t *testing.T) {
	b := reservable(t)
	b.options.Writeback = true
	n := b.boot("a")
	n.writes('a')
	n.run(func() { n.host.Detach(false) })
	b.pass(time.Second)
	if n.run(n.host.Stop); b.ns.Unflushed() != 0 {
		t.Errorf("%d blocks are unflushed", b.ns.Unflushed())
	}
}

// Its key is gone because the sidecar removed it, and not because another VM did.
func TestAPausedVMThatIsDroppedGoesOnAfterACrash(t *testing.T) {
	n := reservable(t).boot("a")
	n.pause()
	n.run(func() { n.host.Detach(false) })
	n.pass(time.Second)
	n.restart().writes('a')
}

func TestAPathThatReturnsJustAfterAHangUpGetsNoWrite(t *testing.T) {
	n := lockOnly(t).node("a", 1)
	n.connect().attach(block.Client{})
	n.links[0].port.SetState(faketarget.Inaccessible)
	n.notify()
	n.submit(filled(0, 'a'))
	n.gone = true
	n.links[0].port.SetState(faketarget.Optimized)
	n.notify()
	n.wantBlock(0)
}

// Linux's target answers so while it drains a host that is being preempted.
func TestInternalErrorsDuringATakeoverDoNotReachTheGuest(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	// With no holder left, the fake target lets the write get as far as this answer.
	for _, act := range []func(*volumeAdmin) error{(*volumeAdmin).take, (*volumeAdmin).release} {
		if _, err := b.operate("b", act); err != nil {
			t.Fatal(err)
		}
	}
	n.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue != 0 && e.Opcode() == spec.IOWrite {
			return spec.StatusInternal
		}
		return spec.StatusOK
	}
	n.waits(n.send(write(0)), time.Minute)
}

// One path has failed with a write open, so the pause begins with a change of host ID.
func TestAPauseThatHurriesADrainStillFlushes(t *testing.T) {
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true, PTPL: true})
	b.options.Writeback = true
	n, old := b.node("a", 2), write(8192)
	n.links[1].transport = "tcp"
	land := n.start(block.Client{}).strand(old)
	n.links[0].refusing = true
	n.links[0].cut()
	n.completes(old, time.Second)
	land()
	n.writes('a')
	n.pause()
	if losses := n.host.Status().UnflushedLosses; losses != 0 {
		t.Errorf("%d controllers count as lost with writes unflushed", losses)
	}
	b.subsystem.PowerLoss()
	b.wantBlock('a')
}
