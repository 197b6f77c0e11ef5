package vhostuser

import (
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
)

func TestDisksOnOneWorkerFailApart(t *testing.T) {
	group, err := NewGroup(Options{Workers: 1})
	must(t, err)
	o := Options{Group: group, StopTimeout: soon}
	healthy, hung, broken := serve(t, o), serve(t, o), serve(t, o)
	hung.disk.holdIf(func(*block.Request) bool { return true })

	stuck := hung.dial(frontend.Options{}).Queue(0)
	must(t, stuck.Submit(&frontend.Request{Type: frontend.TypeFlush}))
	stuck.Kick()
	corrupt := broken.dial(frontend.Options{}).Queue(0)
	corrupt.SetAvailIndex(1000)
	corrupt.Notify()
	eventually(t, "both faults", func() bool { return hung.Stats().InFlight == 1 && broken.Stats().BrokenRings == 1 })

	// The other two come and go meanwhile, and their descriptors' numbers are used again.
	var churn sync.WaitGroup
	churn.Go(func() {
		hung.end()
		broken.end()
	})
	vm := healthy.dial(frontend.Options{Queues: 2, Memory: frontend.MemoryOptions{Size: 32 << 20}})
	for range 2 {
		_, err = loadtest.Verify(t.Context(), vm, loadtest.Load{Requests: 500, Length: 256 << 10, MaxSize: 8 << 10})
		must(t, err)
		churn.Wait()
	}
	if s := healthy.Stats(); s.Workers != 1 || s.Problem != "" {
		t.Errorf("got %+v", s)
	}
}
