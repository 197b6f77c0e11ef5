// Package servetest serves a device, or runs an example that does, and attaches a VM to it.
package servetest

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// Socket returns an unused path that is short enough for a socket.
func Socket(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "vbr")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "disk.sock")
}

// ServeDevice serves a device on two workers, until stop is called or the test ends.
func ServeDevice(t testing.TB, dev block.Device, socket string) (stop func()) {
	t.Helper()
	server, err := vhostuser.NewServer(dev, vhostuser.Options{Workers: 2, Poll: vhostuser.PollNever})
	if err != nil {
		t.Fatal(err)
	}
	listener, err := vhostuser.Listen(socket, vhostuser.ListenOptions{})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(ctx, listener); err != nil {
			t.Error(err)
		}
	})
	stop = func() { cancel(); serving.Wait() }
	t.Cleanup(stop)
	return stop
}

// Attach waits for a socket to listen, and attaches a small VM with two queues.
func Attach(t testing.TB, socket string) *frontend.VM {
	t.Helper()
	o := frontend.Options{Queues: 2, Memory: frontend.MemoryOptions{Size: 16 << 20}}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		vm, err := frontend.Dial(socket, o)
		if err == nil {
			t.Cleanup(func() { _ = vm.Close() })
			return vm
		}
		if !errors.Is(err, os.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED) || time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// RunExample runs an example that serves disk.sock in the working directory until it is
// interrupted. It attaches a VM for guest to use, and then interrupts the example.
func RunExample(t testing.TB, example func(), guest func(*frontend.VM)) {
	t.Helper()
	var running sync.WaitGroup
	running.Go(example)
	vm := Attach(t, "disk.sock")
	defer func() {
		if err := errors.Join(vm.Close(), syscall.Kill(os.Getpid(), syscall.SIGINT)); err != nil {
			t.Fatal(err)
		}
		running.Wait()
	}()
	guest(vm)
}
