package nvme

import (
	"runtime/debug"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// FuzzCompletions has the target send any completion entries, on the admin queue and
// on an I/O queue, while requests are open. Each request must still end once, and the
// host must work when the target has come to its senses.
func FuzzCompletions(f *testing.F) {
	for id := range uint16(4) {
		for _, status := range []spec.Status{spec.StatusOK, spec.StatusANAChanging, spec.StatusInternal | 3<<11} {
			cqe := spec.NewCQE(id, status, 2)
			f.Add(append(append([]byte{0}, cqe[:]...), append([]byte{1}, cqe[:]...)...))
		}
	}
	// The live heap is tiny, so the collector would run, and shrink the stacks, every few inputs.
	defer debug.SetGCPercent(debug.SetGCPercent(1000))
	f.Fuzz(func(t *testing.T, script []byte) {
		b := newBed(t, "rdma")
		b.options.QueueSize, b.options.IOTimeout = 4, time.Second
		l := b.open().links[0]
		l.hanging = true
		reqs := []*block.Request{
			write(0), request(block.OpRead, 0, 512), request(block.OpFlush, 0, 0),
			request(block.OpWriteZeroes, 8192, 512), request(block.OpDiscard, 0, 512),
		}
		b.submit(reqs...)
		const step = 1 + len(spec.CQE{})
		for script = script[:min(len(script), 32*step)]; len(script) >= step; script = script[step:] {
			if queue := int(script[0] & 1); queue < len(l.conns) {
				c := l.conns[queue]
				c.received = append(c.received, Completion{Entry: spec.CQE(script[1:])})
				c.wake()
			}
			b.wait(time.Duration(script[0]>>1) * time.Millisecond)
		}
		l.hanging = false
		l.cut()
		for _, req := range reqs {
			if !b.work(time.Minute, req) {
				t.Fatalf("the %v never ended", req.Op)
			}
		}
		last := write(1 << 20)
		if b.submit(last); !b.work(4*time.Second, last) || last.Err != nil {
			t.Fatalf("the host did not recover: %v", last.Err)
		}
		b.quickly(write(2 << 20))
	})
}
