package iodisk_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/iodisk"
)

var errStore = errors.New("the store failed")

func TestLongRequestsAreSplit(t *testing.T) {
	store := newMemory(3 * mib)
	write := store.write
	store.write = func(p []byte, offset int64) (int, error) {
		if len(p) > mib || len(p)%512 != 0 || offset%512 != 0 {
			t.Errorf("a write of %d bytes at %d", len(p), offset)
		}
		return write(p, offset)
	}
	w, data, got := newWorker(t, store.disk(t)), make([]byte, 2*mib+512), make([]byte, 2*mib+512)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	must(t, w.do(request(block.OpWrite, 512, data[:7], data[7:mib+9], data[mib+9:])))
	must(t, w.do(request(block.OpRead, 512, got[:mib], got[mib:mib+1], got[mib+1:])))
	if !bytes.Equal(store.data[512:][:len(data)], data) || !bytes.Equal(got, data) {
		t.Error("the data changed on its way")
	}
}

func TestResultsOfTheStore(t *testing.T) {
	for _, c := range []struct {
		op        block.Op
		n         int
		err, want error
	}{
		{block.OpRead, 512, io.EOF, nil},
		{block.OpRead, 511, io.EOF, io.ErrUnexpectedEOF},
		{block.OpRead, 511, nil, io.ErrUnexpectedEOF},
		{block.OpRead, 512, errStore, errStore},
		{block.OpWrite, 511, nil, io.ErrShortWrite},
		{block.OpWrite, 512, io.EOF, io.EOF},
		{block.OpWrite, 0, errStore, errStore},
		{block.OpWriteZeroes, 512, nil, errors.ErrUnsupported},
	} {
		store := newMemory(0)
		store.read = func([]byte, int64) (int, error) { return c.n, c.err }
		store.write = store.read
		core, log := observer.New(zap.WarnLevel)
		disk, err := iodisk.New(store, iodisk.Options{Identity: "a", Size: mib, Logger: zap.New(core)})
		must(t, err)
		if err := newWorker(t, disk).do(request(c.op, 0, sector())); !errors.Is(err, c.want) || (log.Len() > 0) != (err != nil) {
			t.Errorf("a %v that returns %d, %v: got %v and %d log lines, want %v", c.op, c.n, c.err, err, log.Len(), c.want)
		}
	}
}

func TestWhatSyncsAndThatAFailureStands(t *testing.T) {
	store, syncs := newMemory(mib), 0
	var synced byte
	store.sync = func() error {
		if syncs, synced = syncs+1, store.data[0]; syncs == 4 {
			return errStore
		}
		return nil
	}
	disk := store.disk(t)
	w, durable := newWorker(t, disk), request(block.OpWrite, 0, bytes.Repeat([]byte{1}, 512))
	durable.Flags = block.Durable
	want := func(n int, after string) {
		t.Helper()
		if syncs != n || n > 0 && synced != 1 {
			t.Fatalf("%d syncs after %s, want %d; the last covered data %d", syncs, after, n, synced)
		}
	}
	must(t, w.do(request(block.OpWrite, 0, sector())))
	want(0, "a plain write")
	must(t, w.do(durable))
	want(1, "a durable write")
	must(t, w.do(request(block.OpFlush, 0)))
	want(2, "a flush")
	disk.(block.Starter).Stop()
	want(3, "a stop")
	for i, err := range []error{w.do(request(block.OpFlush, 0)), w.do(request(block.OpFlush, 0)), w.do(durable), disk.Close()} {
		if !errors.Is(err, errStore) {
			t.Errorf("step %d after lost writes: %v", i, err)
		}
	}
}

func TestStoreNeedsNoSync(t *testing.T) {
	disk, err := iodisk.New(struct{ iodisk.Store }{newMemory(mib)}, iodisk.Options{Identity: "a", Size: mib})
	must(t, err)
	must(t, newWorker(t, disk).do(request(block.OpFlush, 0)))
	must(t, disk.Close())
}

func TestTruncatedGuestMemoryGivesAnError(t *testing.T) {
	page := unix.Getpagesize()
	fd := memtest.File(t, uint64(2*page))
	mapping, err := unix.Mmap(fd, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(mapping)) }()
	must(t, unix.Ftruncate(fd, int64(page)))
	guest := mapping[page-4096 : page+4096]
	w := newWorker(t, newMemory(mib).disk(t))
	for _, op := range []block.Op{block.OpRead, block.OpWrite} {
		if err := w.do(request(op, 0, guest)); !errors.Is(err, guestmem.ErrFault) {
			t.Errorf("%v: %v", op, err)
		}
		must(t, w.do(request(op, 0, guest[:4096])))
	}
}

func TestWritesOverlapNothingInTheStore(t *testing.T) {
	store := newMemory(mib)
	var calls atomic.Int32
	store.read = func(p []byte, _ int64) (int, error) {
		calls.Add(1)
		defer calls.Add(-1)
		time.Sleep(100 * time.Microsecond)
		return len(p), nil
	}
	store.write = func(p []byte, _ int64) (int, error) {
		defer calls.Add(-1)
		if calls.Add(1) > 1 {
			t.Error("a write began during another call")
		}
		time.Sleep(100 * time.Microsecond)
		return len(p), nil
	}
	disk := store.disk(t)
	workers := []worker{newWorker(t, disk), newWorker(t, disk)}
	for i := range 200 {
		workers[i%2].submit(request([]block.Op{block.OpWrite, block.OpWrite, block.OpRead}[i%3], 0, sector()))
	}
	for i := range 200 {
		must(t, workers[i%2].next().Err)
	}
}

// hang makes a store's method wait for release, and signal entered first.
func hang(t *testing.T) (wait func(), entered chan struct{}, release func()) {
	entered, released := make(chan struct{}, 100), make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	context.AfterFunc(t.Context(), release)
	return func() { entered <- struct{}{}; <-released }, entered, release
}

func everything(*block.Request) bool { return true }

func TestCancelAbandonsWhatCannotChangeTheDisk(t *testing.T) {
	store := newMemory(mib)
	wait, entered, release := hang(t)
	store.sync = func() error { wait(); return nil }
	store.read = func(p []byte, _ int64) (int, error) { wait(); return copy(p, bytes.Repeat([]byte{1}, len(p))), nil }
	w, guest := newWorker(t, store.disk(t)), sector()
	spared := request(block.OpRead, 512, sector())
	w.submit(request(block.OpRead, 0, guest), request(block.OpFlush, 0), spared)
	for range 3 {
		<-entered
	}
	w.submit(request(block.OpWrite, 0, bytes.Repeat([]byte{2}, 1024))) // waits for the reads
	for range 100 {
		runtime.Gosched() // so that a thread has usually taken it
	}
	w.Cancel(func(r *block.Request) bool { return r != spared })
	for range 3 {
		if r := w.next(); r == spared || !errors.Is(r.Err, block.ErrCanceled) {
			t.Errorf("the %v at %d ended with %v", r.Op, r.Offset, r.Err)
		}
	}
	release()
	must(t, w.next().Err)
	must(t, w.do(request(block.OpWrite, 0, sector()))) // waits for the abandoned read
	if store.data[512] != 0 {
		t.Error("a canceled write was made")
	}
	if !bytes.Equal(guest, sector()) {
		t.Error("a read changed guest memory after it had been canceled")
	}
}

func TestQueueClosesDuringAnAbandonedRead(t *testing.T) {
	store := newMemory(mib)
	wait, entered, _ := hang(t)
	store.read = func([]byte, int64) (int, error) { wait(); return 0, errStore }
	w := newWorker(t, store.disk(t))
	w.submit(request(block.OpRead, 0, sector()))
	<-entered
	w.Cancel(everything)
	w.next()
	closed := make(chan error, 1)
	go func() { closed <- w.Close() }()
	select {
	case err := <-closed:
		must(t, err)
	case <-time.After(patience):
		t.Error("Close waits for the store")
	}
}

func TestCancelWaitsForAWriteThatIsUnderWay(t *testing.T) {
	store := newMemory(mib)
	wait, entered, release := hang(t)
	store.write = func(p []byte, _ int64) (int, error) { wait(); return len(p), nil }
	w := newWorker(t, store.disk(t))
	w.submit(request(block.OpWrite, 0, sector()))
	<-entered
	w.Cancel(everything)
	if w.Poll(make([]*block.Request, 1)) > 0 {
		t.Fatal("a write was given up while it could still land")
	}
	release()
	must(t, w.next().Err)
}
