package iodisk_test

import (
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/iodisk"
)

const (
	mib      = 1 << 20
	patience = 20 * time.Second
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// memory is a store whose methods a test can replace. It has no lock, so the race
// detector reports calls that overlap.
type memory struct {
	data        []byte
	read, write func(p []byte, offset int64) (int, error)
	sync        func() error
}

func newMemory(size int) *memory {
	m := &memory{data: make([]byte, size), sync: func() error { return nil }}
	m.read = func(p []byte, offset int64) (int, error) { return copy(p, m.data[offset:]), nil }
	m.write = func(p []byte, offset int64) (int, error) { return copy(m.data[offset:], p), nil }
	return m
}

func (m *memory) ReadAt(p []byte, offset int64) (int, error)  { return m.read(p, offset) }
func (m *memory) WriteAt(p []byte, offset int64) (int, error) { return m.write(p, offset) }
func (m *memory) Sync() error                                 { return m.sync() }

func (m *memory) disk(t *testing.T) block.Device {
	t.Helper()
	disk, err := iodisk.New(m, iodisk.Options{Identity: "memory", Size: int64(len(m.data))})
	must(t, err)
	return disk
}

// worker drives a queue as the contract says.
type worker struct {
	block.Queue
	t      *testing.T
	poller *poller.Poller
}

func newWorker(t *testing.T, disk block.Device) worker {
	t.Helper()
	p, err := poller.New()
	must(t, err)
	q, err := disk.OpenQueue(p)
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(q.Close(), p.Close())) })
	return worker{q, t, p}
}

func (w worker) submit(reqs ...*block.Request) { w.Submit(reqs) }

// next returns the next request to complete.
func (w worker) next() *block.Request {
	w.t.Helper()
	var done [1]*block.Request
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); w.poller.Wait(min(w.Arm(), time.Until(deadline))) {
		if w.Poll(done[:]) == 1 {
			return done[0]
		}
	}
	w.t.Fatal("no request completed, or the worker was not woken")
	return nil
}

func (w worker) do(r *block.Request) error {
	w.t.Helper()
	w.submit(r)
	return w.next().Err
}

func request(op block.Op, offset uint64, segments ...[]byte) *block.Request {
	r := &block.Request{Op: op, Offset: offset}
	for _, data := range segments {
		r.Segments, r.Length = append(r.Segments, block.Segment{Data: data}), r.Length+uint64(len(data))
	}
	return r
}

func sector() []byte { return make([]byte, 512) }
