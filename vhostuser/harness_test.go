package vhostuser

import (
	"context"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

const (
	patience = time.Minute
	// soon is a stop timeout for tests whose storage never answers.
	soon = 20 * time.Millisecond
	// aWhile is how long a test watches for something that must not happen.
	aWhile = 30 * time.Millisecond
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func socketPath(t testing.TB) string {
	dir, err := os.MkdirTemp("", "vhost") // short enough for a socket
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir + "/disk.sock"
}

// backend is a running server.
type backend struct {
	*Server
	t    testing.TB
	path string
	disk *fakeDisk // if that is the device
	logs *observer.ObservedLogs
	end  func() // as SIGTERM does
}

func serve(t testing.TB, o Options) *backend { return serveAt(t, socketPath(t), newFakeDisk(t), o) }

func serveAt(t testing.TB, path string, dev block.Device, o Options) *backend {
	t.Helper()
	b := &backend{t: t, path: path}
	b.disk, _ = dev.(*fakeDisk)
	core, logs := observer.New(zap.InfoLevel)
	o.Logger, b.logs = zap.New(core), logs
	l, err := Listen(path, ListenOptions{})
	must(t, err)
	b.Server, err = NewServer(dev, o)
	must(t, err)

	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error)
	go func() { result <- b.Serve(ctx, l) }()
	b.end = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			t.Error(err)
		}
		if d := b.disk; d != nil && (d.started || d.client != nil || len(d.queues)+len(d.regions) > 0) {
			t.Errorf("left behind: started %v, client %v, %d queues, %d regions", d.started, d.client, len(d.queues), len(d.regions))
		}
	})
	t.Cleanup(b.end)
	return b
}

// successor ends the server, and starts another on the same socket and data.
func (b *backend) successor(change func(*fakeDisk)) *backend {
	b.end()
	next := newFakeDisk(b.t)
	next.run, next.data, next.info = b.disk.run+1, b.disk.data, b.disk.info
	if change != nil {
		change(next)
	}
	return serveAt(b.t, b.path, next, b.options)
}

func (b *backend) dial(o frontend.Options) *frontend.VM {
	b.t.Helper()
	if o.Memory.Size == 0 {
		o.Memory.Size = 4<<20 + o.Overhead()
	}
	vm, err := frontend.Dial(b.path, o)
	must(b.t, err)
	b.t.Cleanup(func() { _ = vm.Close() })
	return vm
}

func (b *backend) logged(text string) int { return b.logs.FilterMessageSnippet(text).Len() }

func (b *backend) waitLog(text string) {
	b.t.Helper()
	eventually(b.t, "the log to say: "+text, func() bool { return b.logged(text) > 0 })
}

func (b *backend) waitState(state string) {
	b.t.Helper()
	eventually(b.t, "the state "+state, func() bool { return b.Stats().State == state })
}

func (b *backend) wantHistory(want ...string) {
	b.t.Helper()
	if got := b.disk.history(); !slices.Equal(got, want) {
		b.t.Errorf("the disk saw %q, want %q", got, want)
	}
}

// wantCalls checks and forgets the calls that decide who may write.
func (b *backend) wantCalls(want ...string) {
	b.t.Helper()
	var got []string
	if b.disk.locked(func() { got, b.disk.calls = b.disk.calls, nil }); !slices.Equal(got, want) {
		b.t.Errorf("the disk saw %q, want %q", got, want)
	}
}

// wantService checks that the server is alive and takes the next front end.
func (b *backend) wantService() {
	b.t.Helper()
	vm := b.dial(frontend.Options{})
	roundTrip(b.t, vm)
	must(b.t, vm.Close())
}

func roundTrip(t testing.TB, vm *frontend.VM) {
	t.Helper()
	want, got := slices.Repeat([]byte(time.Now().Format("04:05.000000")[4:]), 512), make([]byte, 4096)
	_, err := vm.WriteAt(want, 1<<20)
	must(t, err)
	if _, err = vm.ReadAt(got, 1<<20); err != nil || !slices.Equal(got, want) {
		t.Fatalf("read other bytes than were written (%v)", err)
	}
}

func alloc(t testing.TB, vm *frontend.VM, n int) frontend.Buffer {
	t.Helper()
	b, err := vm.Memory().Alloc(n, 4096)
	must(t, err)
	return b
}

// post submits a request of one sector, by default with a buffer of its own.
func post(t testing.TB, vm *frontend.VM, queue int, kind frontend.RequestType, offset uint64, buffers ...frontend.Buffer) *frontend.Request {
	t.Helper()
	if buffers == nil {
		buffers = []frontend.Buffer{alloc(t, vm, 512)}
	}
	r := &frontend.Request{Type: kind, Offset: offset, Buffers: buffers}
	must(t, vm.Queue(queue).Submit(r))
	vm.Queue(queue).Kick()
	return r
}

// background runs f, and returns a function that waits for it and one that checks
// that it has not returned.
func background(t testing.TB, f func() error) (wait, wantBlocked func()) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() { t.Helper(); must(t, <-result) }, func() {
		t.Helper()
		if time.Sleep(aWhile); len(result) > 0 {
			t.Fatalf("it did not wait: %v", <-result)
		}
	}
}

func newEvent(t testing.TB, flags int) int {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|flags)
	must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}
