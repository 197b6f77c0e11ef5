// Package backendtest serves a disk in memory on a vhost-user socket, for the
// tests of the front end and of what is built on it.
package backendtest

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// Size is that of every disk.
const Size = 1 << 20

// Handler carries out a request, rightly or not. Calls never overlap.
type Handler func(disk []byte, r *block.Request) error

// Execute is the Handler of a disk that works.
func Execute(disk []byte, r *block.Request) error {
	data := disk[r.Offset:][:r.Length]
	if r.Op == block.OpWriteZeroes {
		clear(data)
	}
	for _, s := range r.Segments {
		if r.Op == block.OpRead {
			copy(s.Data, data)
		} else {
			copy(data, s.Data)
		}
		data = data[len(s.Data):]
	}
	return nil
}

// Backend is a disk, and the server that may be running on it.
type Backend struct {
	Socket string
	// Stop ends the server, and waits for that.
	Stop func()

	t       testing.TB
	null    block.Device // completes the requests
	mu      sync.Mutex
	disk    []byte
	handler Handler
}

// Serve starts a backend that lasts as long as the test.
func Serve(t testing.TB, handler Handler) *Backend {
	t.Helper()
	dir, err := os.MkdirTemp("", "vbr") // the test's own can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	b := &Backend{Socket: filepath.Join(dir, "disk.sock"), t: t, disk: make([]byte, Size), handler: handler}
	if b.null, err = localdisk.OpenNull(Size, 0); err != nil {
		t.Fatal(err)
	}
	b.Start()
	return b
}

// Start starts a new server on the same disk and socket.
func (b *Backend) Start() {
	b.t.Helper()
	server, err := vhostuser.NewServer(device{b.null, b}, vhostuser.Options{Serial: "backendtest", Poll: vhostuser.PollNever})
	if err != nil {
		b.t.Fatal(err)
	}
	listener, err := vhostuser.Listen(b.Socket, vhostuser.ListenOptions{})
	if err != nil {
		b.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(ctx, listener); err != nil {
			b.t.Error(err)
		}
	})
	b.Stop = func() { cancel(); serving.Wait() }
	b.t.Cleanup(b.Stop)
}

type device struct {
	block.Device
	backend *Backend
}

func (d device) OpenQueue(w block.Waiter) (block.Queue, error) {
	q, err := d.Device.OpenQueue(w)
	return queue{q, d.backend}, err
}

type queue struct {
	block.Queue
	*Backend
}

func (q queue) Poll(done []*block.Request) int {
	n := q.Queue.Poll(done)
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range done[:n] {
		r.Err = q.handler(q.disk, r)
	}
	return n
}
