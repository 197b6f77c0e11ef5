package frontend

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/backendtest"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dial(t testing.TB, socket string, o Options) *VM {
	t.Helper()
	vm, err := Dial(socket, o)
	check(t, err)
	t.Cleanup(func() { check(t, vm.Close()) })
	return vm
}

// pretend writes a completion into a stopped ring.
func pretend(q *Queue, head uint16) {
	q.used[int(q.UsedIndex())%len(q.used)] = usedElem{id: uint32(head)}
	q.usedHead.Add(1 << 16)
}

func TestWrongCompletionsAreCaught(t *testing.T) {
	vm := dial(t, backendtest.Serve(t, backendtest.Execute).Socket, Options{Stopped: true})
	q, done := vm.Queue(0), make([]*Request, 2)
	check(t, q.Submit(&Request{Type: TypeFlush}))
	pretend(q, 0)
	pretend(q, 0)
	n, err := q.Poll(done)
	if n != 1 || !errors.Is(done[0].Err(), StatusUnset) || err == nil {
		t.Errorf("a double completion without a status: %d requests, %v", n, err)
	}
}

func TestPlainIO(t *testing.T) {
	vm := dial(t, backendtest.Serve(t, backendtest.Execute).Socket, Options{})
	want, got := bytes.Repeat([]byte("sixteen bytes..."), 2*scratchSize/16), make([]byte, 2*scratchSize)
	_, err := vm.WriteAt(want, 4096)
	check(t, errors.Join(err, vm.WriteZeroes(4096, 512, true), vm.Discard(0, 4096), vm.Flush(), vm.StartLogging()))
	clear(want[:512])
	if _, err := vm.ReadAt(got, 4096); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the data differs, with %v", err)
	}
	if pages := vm.DirtyPages(); !slices.Contains(pages, vm.scratch.Addr) || len(vm.DirtyPages()) > 1 {
		t.Errorf("the log lacks the buffer, or was not cleared: %x", pages)
	}
	if serial, err := vm.Serial(); serial != "backendtest" || err != nil || vm.Config().Size != backendtest.Size {
		t.Errorf("serial %q, %v, %+v", serial, err, vm.Config())
	}
	if _, err := vm.ReadAt(got, backendtest.Size); !errors.Is(err, StatusIOError) {
		t.Errorf("a read past the end: %v", err)
	}
}

func TestQueueDoesNotAllocate(t *testing.T) {
	vm := dial(t, backendtest.Serve(t, backendtest.Execute).Socket, Options{Stopped: true})
	q, done := vm.Queue(0), make([]*Request, 1)
	r := &Request{Buffers: []Buffer{vm.Memory().At(GuestBase, 512)}}
	if n := testing.AllocsPerRun(100, func() {
		check(t, q.Submit(r))
		q.Kick()
		pretend(q, r.Head())
		_, _ = q.Poll(done)
	}); n != 0 {
		t.Errorf("%v allocations for a request", n)
	}
}
