package vhostuser

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

func TestMemorySlotsRunOut(t *testing.T) {
	vm := serve(t, Options{}).dial(frontend.Options{MemSlots: true})
	file := memtest.File(t, 4096)
	for n := uint64(1); n <= virtq.MaxRegions; n++ {
		err := vm.Conn().Set(frontend.AddMemReg, frontend.Payload(uint64(0), n<<12, uint64(4096), n<<12, uint64(0)), file)
		if errors.Is(err, frontend.ErrRefused) != (n == virtq.MaxRegions) {
			t.Fatalf("region %d: %v", n+1, err)
		}
	}
	roundTrip(t, vm)
}

func TestMemorySlotsCanBeWithheld(t *testing.T) {
	vm := serve(t, Options{NoMemorySlots: true}).dial(frontend.Options{MemSlots: true})
	if vm.Protocol()&frontend.ProtocolMemSlots != 0 {
		t.Error("they were offered")
	}
	roundTrip(t, vm)
}

// stingy is a disk with only so many queues and regions to give.
type stingy struct {
	*fakeDisk
	queuesLeft, regionsLeft atomic.Int32
}

var errNoMore = errors.New("no more")

func (d *stingy) OpenQueue(w block.Waiter) (block.Queue, error) {
	if d.queuesLeft.Add(-1) < 0 {
		return nil, errNoMore
	}
	return d.fakeDisk.OpenQueue(w)
}

func (d *stingy) AddMemory(r *guestmem.Region) error {
	if d.regionsLeft.Add(-1) < 0 {
		return errNoMore
	}
	return d.fakeDisk.AddMemory(r)
}

func TestADiskThatRunsOutOfQueuesOrMemory(t *testing.T) {
	for name, c := range map[string]struct {
		queues, regions int32
		served          bool
	}{"fewer queues than workers": {2, 2, true}, "no queue": {0, 2, false}, "half the memory": {3, 1, false}} {
		disk := &stingy{fakeDisk: newFakeDisk(t)}
		disk.queuesLeft.Store(c.queues)
		disk.regionsLeft.Store(c.regions)
		b := serveAt(t, socketPath(t), disk, Options{Workers: 3})
		b.disk = disk.fakeDisk // to be checked for leftovers
		vm := b.dial(frontend.Options{Queues: 4, Stopped: true, Memory: frontend.MemoryOptions{Regions: 2}})
		if err := vm.Start(); errors.Is(err, frontend.ErrRefused) == c.served {
			t.Errorf("%s: %v", name, err)
		} else if c.served {
			for _, q := range vm.Queues() {
				must(t, q.Do(&frontend.Request{Type: frontend.TypeFlush}))
			}
		}
	}
}

func TestAMisplacedRingDoesNotCostTheConnection(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	desc, avail, used := s.vm.Queue(0).Areas()
	fault := newEvent(t, 0)
	s.play(qemuRealize + "features add num base")
	must(t, s.conn.Set(frontend.SetVringErr, frontend.Payload(uint64(0)), fault))
	must(t, s.conn.Set(frontend.SetVringAddr, frontend.Payload(uint64(0), hostAddr(desc), hostAddr(used)+2, hostAddr(avail), uint64(0))))
	s.play("kick enable")
	eventually(t, "the error event", func() bool { return eventFD(fault).take() > 0 })
	s.play(qemuStop + "addr kick enable post done")
}
