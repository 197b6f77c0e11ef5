package rangelock

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

type wakeUps struct {
	block.Waiter
	count int
}

func (w *wakeUps) Wake() { w.count++ }

// The tests of package sector512 check the order at random. This is the hand-over itself.
func TestAReleaseWakesTheWorkerWhoseTurnItIs(t *testing.T) {
	var lock Lock
	var woken wakeUps
	first, second := lock.NewClient(nil), lock.NewClient(&woken)
	held, withdrawn := &Range{To: 8, Exclusive: true}, &Range{To: 8, Exclusive: true}
	waiting, apart := &Range{From: 7, To: 9}, &Range{From: 9, To: 10, Exclusive: true}
	first.Acquire([]*Range{held})
	second.Acquire([]*Range{withdrawn, waiting, apart})
	if !waiting.Waited() || apart.Waited() || !second.Withdraw(withdrawn) || second.Withdraw(apart) || second.HasGranted() {
		t.Fatal("the wrong ranges wait")
	}
	first.Release([]*Range{held})
	if got := second.Granted(nil); woken.count != 1 || len(got) != 1 || got[0] != waiting || second.HasGranted() {
		t.Errorf("%d wake-ups, and %d ranges granted", woken.count, len(got))
	}
}
