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
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/zerocopy"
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

// bootOn starts a real guest on a fake device, with the default settings.
func bootOn(t *testing.T, driver string) (*rig.Guest, *recorder) {
	f := newFixtureOn(t, driver)
	f.machine.Accept, f.env.sweep = newServer().accept, thisMachine().sweep
	disk := &recorder{Host: f.start(Options{}).openHost(f.client.Dialer("192.0.2.1", 4420), nvme.Options{Subsystem: testNQN, Queues: 1})}
	return rig.StartGuest(t, rig.GuestOptions{Disks: []string{f.listen(disk, vhostuser.Options{Workers: 1})}, Memory: demoMemory}), disk
}

func TestZeroCopyShareOfARealGuest(t *testing.T) {
	for _, driver := range []string{"mlx5", "irdma", "bnxt_re"} {
		for _, job := range zerocopy.Jobs {
			t.Run(driver+"/"+job.Name, func(t *testing.T) {
				guest, disk := bootOn(t, driver)
				share := job.Measure(guest, func() nvme.Counters { return disk.Status().Counters })
				t.Log(share)
				if driver == "mlx5" && share.Copied["cheaper"]+share.Copied["unaligned"] > 1 || disk.Status().Reconnects > 0 {
					t.Errorf("status %+v", disk.Status())
				}
			})
		}
	}
}

func TestRecordTheDemosGuest(t *testing.T) {
	if !*record {
		t.Skip("it rewrites test data; give -record")
	}
	guest, disk := bootOn(t, "mlx5")
	guest.FileSystem("vda")
	disk.mu.Lock()
	defer disk.mu.Unlock()
	if err := os.WriteFile(demoShapes, []byte(disk.lines.String()), 0o644); err != nil {
		t.Fatal(err)
	}
}
