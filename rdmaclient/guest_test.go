//go:build e2e

package rdmaclient

import (
	"flag"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

var record = flag.Bool("record", false, "write "+demoShapes+" again")

// recorder notes the shape of each read and write.
type recorder struct {
	*nvme.Host
	mu    sync.Mutex
	lines strings.Builder
}

type recordingQueue struct {
	block.Queue
	*recorder
}

func (r *recorder) OpenQueue(w block.Waiter) (block.Queue, error) {
	q, err := r.Host.OpenQueue(w)
	return recordingQueue{q, r}, err
}

func (q recordingQueue) Close() error { return q.Queue.Close() }

func (q recordingQueue) Submit(reqs []*block.Request) {
	q.mu.Lock()
	for _, req := range reqs {
		s := requestShape{op: req.Op, offset: int(req.Offset)}
		for _, seg := range req.Segments {
			s.spans = append(s.spans, span{int(seg.Region.Offset + seg.Offset), len(seg.Data)})
		}
		if len(s.spans) > 0 {
			q.lines.WriteString(s.String())
		}
	}
	q.mu.Unlock()
	q.Queue.Submit(reqs)
}

// The guest does the demo's work, on memory that is not pinned yet.
func TestARealGuestOnEachDriver(t *testing.T) {
	for _, driver := range []string{"mlx5", "irdma", "bnxt_re"} {
		t.Run(driver, func(t *testing.T) {
			f := newFixtureOn(t, driver)
			f.machine.Accept, f.env.sweep = newServer().accept, thisMachine().sweep
			disk := &recorder{Host: f.start(Options{}).openHost(f.client.Dialer("192.0.2.1", 4420), nvme.Options{Subsystem: testNQN, Queues: 1})}
			guest := rig.StartGuest(t, rig.GuestOptions{Disks: []string{f.listen(disk, vhostuser.Options{Workers: 1})}, Memory: demoMemory})
			guest.FileSystem("vda")
			s := disk.Status()
			t.Logf("%.1f%% of %d bytes zero-copy; copied: %v", zeroCopyShare(s.Counters), s.BytesZeroCopy+s.BytesCopied, s.CopiedByReason)
			if driver == "mlx5" && s.CopiedByReason["cheaper"]+s.CopiedByReason["unaligned"] > s.BytesZeroCopy/100 || s.Reconnects > 0 {
				t.Errorf("counters %+v", s.Counters)
			}
			if disk.mu.Lock(); *record && driver == "mlx5" {
				f.must(os.WriteFile(demoShapes, []byte(disk.lines.String()), 0o644))
			}
			disk.mu.Unlock()
		})
	}
}
