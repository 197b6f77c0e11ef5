package nvme

import (
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

func refuseWrites(n *node, status spec.Status) (mend func()) {
	n.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue != 0 && e.Opcode() == spec.IOWrite {
			return status
		}
		return spec.StatusOK
	}
	return func() { n.links[0].answer = nil }
}

func TestStatusSaysWhatTheOldestRequestWaitsFor(t *testing.T) {
	const forever = time.Hour
	for name, c := range map[string]struct {
		cause, detail string
		lasts         time.Duration
		begin         func(*node) (mend func())
	}{
		"a hung disk": {WaitTarget, "rdma a0", 100 * time.Second, func(n *node) func() {
			n.stalledUntil = n.now + 100*time.Second
			return func() {}
		}},
		"a temporary error": {WaitRefused, "not ready", time.Minute, func(n *node) func() { return refuseWrites(n, spec.StatusNotReady) }},
		"a full pool":       {WaitSpace, "", time.Minute, func(n *node) func() { return refuseWrites(n, spec.StatusCapacityExceeded) }},
		"an outage": {WaitPath, "", time.Minute, func(n *node) func() {
			n.links[0].refusing = true
			n.links[0].cut()
			return func() { n.links[0].refusing = false }
		}},
		"an outage after a timeout": {WaitPath, "", time.Minute, func(n *node) func() {
			n.strand(write(8192))
			n.links[0].refusing = true
			n.pass(40 * time.Second)
			return func() { n.links[0].refusing = false }
		}},
		"a fence": {WaitFence, "", fenceTime() - fenceMargin, func(n *node) func() {
			n.leaveGhost('o')
			return func() {}
		}},
		"another VM": {WaitOwner, "", time.Minute, func(n *node) func() {
			n.leave()
			other := n.boot("a2")
			n.attach(block.Client{})
			return other.leave
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := lockOnly(t).node("a", 1)
			n.options.WaitForSpace = true
			mend := c.begin(n.start(block.Client{}))
			req := n.send(write(0))
			n.pass(5 * time.Second)
			for age := 5 * time.Second; age < c.lasts-time.Second; age += 100 * time.Millisecond {
				if w := n.host.Status().Oldest; w.Cause != c.cause || w.Seconds < age.Seconds()-0.1 || age < 20*time.Second && !strings.Contains(w.Detail, c.detail) {
					t.Fatalf("after %v: %+v", age, w)
				}
				n.pass(100 * time.Millisecond)
			}
			mend()
			n.completes(req, forever)
			if n.pass(3 * time.Second); n.host.Status().Oldest != (WaitStatus{}) {
				t.Errorf("afterwards: %+v", n.host.Status().Oldest)
			}
		})
	}
}

func TestARequestBooksEachWait(t *testing.T) {
	n := lockOnly(t).node("a", 1)
	n.options.QueueSize = 2
	n.start(block.Client{}).leaveGhost('o')
	req := n.send(write(0))
	n.pass(fenceTime() - time.Second)

	// Another request has the only credit, before and after an outage.
	n.links[0].delay = func(e *spec.SQE) time.Duration {
		if lba, _ := e.Range(); e.Opcode() == spec.IORead && lba != 0 {
			return 4 * time.Second
		}
		return 0
	}
	n.send(request(block.OpRead, 8192, 512))
	n.pass(3 * time.Second)
	n.links[0].refusing = true
	n.links[0].cut()
	n.pass(20 * time.Second)
	n.links[0].refusing = false
	n.completes(req, time.Minute)
	for kind, want := range map[block.Wait][2]time.Duration{
		block.WaitLimit: {0, 0}, block.WaitFence: {fenceTime() / time.Second, fenceTime()/time.Second + 1}, block.WaitCredit: {2, 7}, block.WaitPath: {20, 25},
	} {
		if got := req.Waits.Of(kind).Round(time.Second) / time.Second; got < want[0] || got > want[1] {
			t.Errorf("wait %d lasted %d s, want %d", kind, got, want)
		}
	}
}
