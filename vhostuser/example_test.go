package vhostuser_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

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

// This serves a disk of one's own. QEMU attaches it with
//
//	-chardev socket,id=disk,path=SOCKET -device vhost-user-blk-pci,chardev=disk
func Example() {
	disk := make(ramDisk, 1<<20)
	copy(disk, "hello, guest")
	socket := filepath.Join(os.TempDir(), fmt.Sprint("ram-", os.Getpid(), ".sock"))

	server, err := vhostuser.NewServer(disk, vhostuser.Options{Serial: "ram0"})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := vhostuser.Listen(socket, vhostuser.ListenOptions{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background()) // or signal.NotifyContext
	go func() {
		defer stop()
		playGuest(socket)
	}()
	if err := server.Serve(ctx, listener); err != nil {
		log.Fatal(err)
	}
	// Output: hello, guest
}

// playGuest stands in for the VM.
func playGuest(socket string) {
	vm, err := frontend.Dial(socket, frontend.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer vm.Close()
	sector := make([]byte, 512)
	if _, err := vm.ReadAt(sector, 0); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.12s\n", sector)
}
