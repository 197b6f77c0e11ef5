package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestTheRestOfALongWriteDoesNotReachAnotherVolume(t *testing.T) {
	const length = 64 << 10
	b := newBed(t, "rdma")
	b.options.QueueSize, b.subsystem.MDTS = 2, 1 // one command of 8 KiB at a time
	b.open().submit(request(block.OpWrite, 0, length))
	b.pass(10 * time.Millisecond)
	other := b.replaceVolume(0)
	b.deliverEvents()
	b.pass(100 * time.Millisecond)
	if b.wait(time.Second); other.Read(length-512, 512)[0] != 0 {
		t.Error("a write reached another volume")
	}
}

func TestACheckThatBeganBeforeAMismatchDoesNotClearItsPath(t *testing.T) {
	b := newBed(t, "tcp", "rdma").open()
	b.wait(time.Second)
	// The ANA log is read last, after the namespace.
	finish := b.intercept(b.links[1], spec.AdminGetLogPage)
	other := b.replaceVolume(0)
	b.links[1].conns[0].queue.TakeEvent() // this path misses its event
	b.notify()
	b.submit(filled(0, 'x'))
	finish()
	b.wait(time.Second)
	b.wantUntouched(other)
}

func TestNoWriteFollowsANamespaceEventBeforeTheReportHasBeenRead(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	exported := b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: simVolume, Reservations: true})
	n.links[0].changed = func(*vm) {
		if _, held := exported.Holder(); !held {
			t.Error("a write ran with no reservation")
		}
	}
	b.deliverEvents()
	b.pass(100 * time.Millisecond)
	n.writes('a')
}

func TestARepeatedCompletionAnswersNoOtherAdminCommand(t *testing.T) {
	b := newBed(t, "rdma").open()
	l := b.links[0]
	var answered uint16
	l.answer = func(_ uint16, e *spec.SQE) spec.Status {
		answered = e.ID()
		return spec.StatusOK
	}
	b.intercept(l, spec.AdminKeepAlive)()
	repeated := spec.NewCQE(answered, spec.StatusOK, 0)
	b.intercept(l, spec.AdminKeepAlive)
	l.conns[0].respond(repeated)
	b.wait(time.Second)
	b.wantLog("not outstanding")
}
