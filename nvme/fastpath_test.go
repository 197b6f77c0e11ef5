package nvme

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// withoutFlushes is a bed on which a write is one command.
func withoutFlushes(t *testing.T) *bed {
	b := newBed(t, "rdma")
	b.options.FUA = FUATrust
	return b
}

func TestTheUsualRequestTakesTheFastPath(t *testing.T) {
	b := withoutFlushes(t).open()
	b.quickly(write(0))
	b.quickly(request(block.OpRead, 0, 16<<10))
	if s := b.host.Status(); b.links[0].resolves != 0 || s.BytesZeroCopy != 20<<10 || s.Commands != 2 {
		t.Errorf("%d calls of Resolve; %+v", b.links[0].resolves, s.Counters)
	}
}

func TestAFastWriteMeetsAFenceRaisedOnItsWay(t *testing.T) {
	b := withoutFlushes(t).open()
	req := write(0)
	b.submit(req)
	// Another worker's loss, of which this one hears only with the response in hand.
	b.run(func() {
		b.process.sleep(100 * time.Millisecond)
		_ = b.host.addFences([]fence{{length: 512, until: b.now + time.Minute}}, func(fence) bool { return false })
	})
	if b.work(59*time.Second, req) || !b.work(2*time.Second, req) || b.commands["port0"] != 2 {
		t.Errorf("the write ended at %v, after %d commands", b.ended[req], b.commands["port0"])
	}
}

func TestRefusalsKeepIdentifiersInTurn(t *testing.T) {
	b := withoutFlushes(t).open()
	b.links[0].refusesWhole = func() bool { return true }
	l := b.host.snapshot.Load().usable[0].ioQueues[0]
	next := l.free.At(0)
	b.submit(write(0))
	if b.wait(time.Second); l.free.At(l.free.Len()-1) != next || b.commands["port0"] != 1 {
		t.Errorf("command %d was skipped", next.id)
	}
}

func TestTheFastPathDoesNotOvertakeARequestThatWaits(t *testing.T) {
	b := withoutFlushes(t).open()
	q := b.queue.(*queue)
	q.waiting.Push(q.newTask(request(block.OpDiscard, 0, 512)))
	if b.quickly(write(0)); b.links[0].resolves == 0 {
		t.Error("the write did not join the line")
	}
}

func TestAFastCommandCanFailOnThisSide(t *testing.T) {
	b, req := newBed(t, "rdma").open(), write(0)
	b.submit(req)
	b.run(func() { b.process.sleep(100 * time.Millisecond) })
	b.links[0].conns[1].received[0].Err = io.ErrUnexpectedEOF
	if !b.work(time.Second, req) || !errors.Is(req.Err, io.ErrUnexpectedEOF) {
		t.Errorf("the write ended with %v", req.Err)
	}
}
