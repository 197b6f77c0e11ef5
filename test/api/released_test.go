package api

import (
	"context"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// The device and the calls that serve it are the example of release af1661a. They stand
// for other people's programs, so a change that needs them edited is incompatible.

// ramDisk is a block.Device in memory.
type ramDisk []byte

func (d ramDisk) Info() block.Info {
	return block.Info{Identity: "ram", Size: uint64(len(d)), BlockSize: 512, PhysicalBlockSize: 512}
}
func (d ramDisk) OpenQueue(block.Waiter) (block.Queue, error) { return &ramQueue{disk: d}, nil }
func (d ramDisk) Close() error                                { return nil }

// ramQueue finishes each request as it is submitted.
type ramQueue struct {
	disk ramDisk
	done []*block.Request
}

func (q *ramQueue) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		r.Err = q.transfer(r)
	}
	q.done = append(q.done, reqs...)
}

func (q *ramQueue) transfer(r *block.Request) error {
	place := q.disk[r.Offset:]
	for _, s := range r.Segments { // a flush has none
		dst, src := s.Data, []byte(place)
		if r.Op == block.OpWrite {
			dst, src = src, dst
		}
		if err := guestmem.Copy(dst, src); err != nil { // guest memory can vanish
			return err
		}
		place = place[len(s.Data):]
	}
	return nil
}

func (q *ramQueue) Poll(done []*block.Request) int {
	n := copy(done, q.done)
	q.done = append(q.done[:0], q.done[n:]...)
	return n
}

func (q *ramQueue) Arm() time.Duration               { return block.Forever }
func (q *ramQueue) Cancel(func(*block.Request) bool) {}
func (q *ramQueue) Close() error                     { return nil }

func serveAsReleased(ctx context.Context, disk ramDisk, socket string) error {
	server, err := vhostuser.NewServer(disk, vhostuser.Options{Serial: "ram0"})
	if err != nil {
		return err
	}
	listener, err := vhostuser.Listen(socket, vhostuser.ListenOptions{})
	if err != nil {
		return err
	}
	return server.Serve(ctx, listener)
}

func TestProgramForTheLastReleaseStillServes(t *testing.T) {
	disk, socket := make(ramDisk, 1<<20), servetest.Socket(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	served := make(chan error, 1)
	go func() { served <- serveAsReleased(ctx, disk, socket) }()

	vm := servetest.Attach(t, socket)
	if serial, err := vm.Serial(); serial != "ram0" {
		t.Errorf("the serial number is %q: %v", serial, err)
	}
	if _, err := loadtest.Verify(ctx, vm, loadtest.Load{Requests: 500, Length: uint64(len(disk))}); err != nil {
		t.Error(err)
	}
	stop()
	if err := <-served; err != nil {
		t.Error(err)
	}
}
