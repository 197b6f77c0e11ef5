package localdisk

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

const patience = time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newFile(t *testing.T, size int64) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "disk.raw")
	check(t, os.WriteFile(path, nil, 0o600))
	check(t, os.Truncate(path, size))
	return path
}

func open(t *testing.T, path string, o Options) *disk {
	t.Helper()
	dev, err := OpenFile(path, o)
	check(t, err)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev.(*disk)
}

// worker drives a queue as the contract says.
type worker struct {
	block.Queue
	t      *testing.T
	poller *poller.Poller
}

func newWorker(t *testing.T, dev block.Device) worker {
	t.Helper()
	p, err := poller.New()
	check(t, err)
	q, err := dev.OpenQueue(p)
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(q.Close(), p.Close())) })
	return worker{q, t, p}
}

func (w worker) await(n int) {
	var done [7]*block.Request
	for deadline := time.Now().Add(patience); ; w.poller.Wait(min(w.Arm(), time.Until(deadline))) {
		if time.Now().After(deadline) {
			w.t.Fatalf("%d requests did not complete, or did not wake the worker", n)
		}
		if n -= w.Poll(done[:]); n == 0 {
			return
		}
	}
}

func (w worker) do(reqs ...*block.Request) error {
	w.Submit(reqs)
	w.await(len(reqs))
	for _, r := range reqs {
		if r.Err != nil {
			return r.Err
		}
	}
	return nil
}

func transfer(op block.Op, offset int, data []byte, segmentSize int) *block.Request {
	r := &block.Request{Op: op, Offset: uint64(offset), Length: uint64(len(data)), Err: errors.New("stale")}
	for ; len(data) > 0; data = data[min(segmentSize, len(data)):] {
		r.Segments = append(r.Segments, block.Segment{Data: data[:min(segmentSize, len(data))]})
	}
	return r
}

// exercise runs batches of random changes against a model, reading all back.
func exercise(t *testing.T, dev block.Device, path string) {
	const zones, zoneSize = 40, 32 << 10
	source := rand.NewChaCha8([32]byte{1})
	rng, w := rand.New(source), newWorker(t, dev)
	unit, model := int(dev.Info().BlockSize), make([]byte, zones*zoneSize)
	for round := range 6 {
		var changes, reads []*block.Request
		got := make([]byte, len(model))
		for at := 0; at < len(model); at += zoneSize {
			from := unit * rng.IntN(zoneSize/unit)
			data := model[at+from:][:unit*(1+rng.IntN((zoneSize-from)/unit))]
			_, _ = source.Read(data)
			r := transfer(block.OpWrite, at+from, data, []int{7, 1000, 4096}[rng.IntN(3)]) // 7 exceeds IOV_MAX
			if round > 0 && rng.IntN(3) == 0 {
				clear(data)
				r.Op, r.Segments, r.Flags = block.OpWriteZeroes, nil, block.Unmap*block.Flags(rng.IntN(2))
			}
			changes = append(changes, r)
			reads = append(reads, transfer(block.OpRead, at, got[at:][:zoneSize], []int{13, 4096}[rng.IntN(2)]))
		}
		check(t, w.do(changes...))
		check(t, w.do(&block.Request{Op: block.OpFlush}))
		check(t, w.do(reads...))
		stored, err := os.ReadFile(path)
		check(t, err)
		if !bytes.Equal(got, model) || !bytes.Equal(stored[:len(model)], model) {
			t.Fatalf("round %d: the disk differs from the model", round)
		}
	}
}

func TestFileKeepsWhatIsWritten(t *testing.T) {
	eachEngine(t, func(t *testing.T, o Options) {
		path := newFile(t, 2<<20)
		exercise(t, open(t, path, o), path)
	})
}

// tmpfs has neither RWF_NOWAIT nor FALLOC_FL_ZERO_RANGE.
func TestFileOnTmpfs(t *testing.T) {
	file := memoryFile(t, 2<<20)
	exercise(t, open(t, file.Name(), Options{BlockSize: 4096}), file.Name())
}

func memoryFile(t *testing.T, size int64) *os.File {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	check(t, err)
	file := os.NewFile(uintptr(fd), fmt.Sprintf("/proc/self/fd/%d", fd))
	t.Cleanup(func() { _ = file.Close() })
	check(t, file.Truncate(size))
	return file
}

func TestDiscardAndUnmapFreeSpace(t *testing.T) {
	file := memoryFile(t, 3<<20)
	w := newWorker(t, open(t, file.Name(), Options{}))
	check(t, w.do(transfer(block.OpWrite, 0, make([]byte, 3<<20), 1<<20)))
	check(t, w.do(
		&block.Request{Op: block.OpDiscard, Length: 1 << 20},
		&block.Request{Op: block.OpWriteZeroes, Offset: 1 << 20, Length: 1 << 20, Flags: block.Unmap},
		&block.Request{Op: block.OpWriteZeroes, Offset: 2 << 20, Length: 1 << 20},
	))
	var st unix.Stat_t
	check(t, unix.Fstat(int(file.Fd()), &st))
	if st.Blocks*512 != 1<<20 || st.Size != 3<<20 {
		t.Errorf("%d of %d bytes are allocated, want 1 of 3 MiB", st.Blocks*512, st.Size)
	}
}

func TestDurableChangesSyncAndAFailureStands(t *testing.T) {
	d := open(t, newFile(t, 1<<20), Options{})
	var syncs atomic.Int32
	d.fdatasync = func(int) error {
		if syncs.Add(1) == 4 {
			return unix.EIO
		}
		return nil
	}
	w, write := newWorker(t, d), transfer(block.OpWrite, 0, make([]byte, 512), 512)
	check(t, w.do(write))
	write.Flags = block.Durable
	check(t, w.do(write))
	check(t, w.do(&block.Request{Op: block.OpWriteZeroes, Length: 512, Flags: block.Durable}))
	d.Stop()
	if syncs.Load() != 3 {
		t.Fatalf("%d syncs, want one for each durable change and one for the stop", syncs.Load())
	}
	for _, r := range []*block.Request{{Op: block.OpFlush}, {Op: block.OpFlush}, write} {
		if err := w.do(r); !errors.Is(err, unix.EIO) {
			t.Errorf("%v after lost writes: %v, want EIO", r.Op, err)
		}
	}
}

func TestHungStorageBlocksNoWorkerAndCancelEndsWhatWaits(t *testing.T) {
	d := open(t, newFile(t, 1<<20), Options{})
	release := make(chan struct{})
	d.fdatasync = func(int) error { <-release; return nil }
	w := newWorker(t, d)
	var flushes []*block.Request
	for i := range MaxThreads + 10 {
		flushes = append(flushes, &block.Request{Op: block.OpFlush, Tag: uint32(i)})
	}
	w.Submit(flushes)
	doomed := func(r *block.Request) bool { return r.Tag >= MaxThreads+5 }
	w.Cancel(doomed)
	w.await(5)
	close(release)
	w.await(MaxThreads + 5)
	for _, r := range flushes {
		if doomed(r) != errors.Is(r.Err, block.ErrCanceled) {
			t.Errorf("flush %d ended with %v", r.Tag, r.Err)
		}
	}
}

func TestVanishedGuestMemoryGivesAnError(t *testing.T) {
	eachEngine(t, func(t *testing.T, o Options) {
		page := os.Getpagesize()
		memory := memoryFile(t, int64(2*page))
		data, err := unix.Mmap(int(memory.Fd()), 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		check(t, err)
		defer func() { check(t, unix.Munmap(data)) }()
		check(t, memory.Truncate(int64(page)))
		w := newWorker(t, open(t, newFile(t, 1<<20), o))
		for _, op := range []block.Op{block.OpWrite, block.OpRead} {
			if err := w.do(transfer(op, 0, data[page-4096:page+4096], 4096)); !errors.Is(err, guestmem.ErrFault) {
				t.Errorf("%v: %v, want ErrFault", op, err)
			}
		}
	})
}

func TestGrowingAndShrinking(t *testing.T) {
	path := newFile(t, 1<<20)
	core, logs := observer.New(zap.ErrorLevel)
	d := open(t, path, Options{Logger: zap.New(core)})
	check(t, os.Truncate(path, 2<<20+100))
	select {
	case <-d.Resized():
	case <-time.After(patience):
		t.Fatal("the growth went unnoticed")
	}

	check(t, os.Truncate(path, 4096))
	w := newWorker(t, d)
	for _, op := range []block.Op{block.OpWrite, block.OpRead} {
		if err := w.do(transfer(op, 0, make([]byte, 8192), 4096)); !errors.Is(err, errShrunk) {
			t.Errorf("%v across the new end: %v", op, err)
		}
	}
	check(t, w.do(transfer(block.OpWrite, 0, make([]byte, 4096), 4096)))
	d.checkSize()
	d.checkSize()
	if length, _ := d.length(); length != 4096 || d.Info().Size != 2<<20 || logs.FilterMessageSnippet("shrunk").Len() != 1 {
		t.Errorf("the file has %d bytes and the disk %d, with the log %v", length, d.Info().Size, logs.All())
	}
}

func TestLock(t *testing.T) {
	for _, c := range []struct{ firstReadOnly, secondReadOnly bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
		path := newFile(t, 1<<20)
		first, second := open(t, path, Options{ReadOnly: c.firstReadOnly}), open(t, path, Options{ReadOnly: c.secondReadOnly})
		check(t, first.Start())
		second.lockWait = 0
		if err := second.Start(); errors.Is(err, errLocked) == (c.firstReadOnly && c.secondReadOnly) {
			t.Errorf("%+v: the second start gave %v", c, err)
		}
		second.Stop()
		second.lockWait = patience
		stopped := make(chan struct{})
		time.AfterFunc(20*time.Millisecond, func() { first.Stop(); close(stopped) })
		check(t, second.Start())
		<-stopped
	}
}

func TestAFileIsSharedOnlyIfBothAgree(t *testing.T) {
	writer, reader := Options{Shared: true}, Options{Shared: true, ReadOnly: true}
	for _, c := range []struct {
		first, second Options
		refused       bool
	}{
		{writer, writer, false}, {writer, reader, false}, {reader, Options{}, false},
		{writer, Options{}, true}, {Options{}, writer, true}, {writer, Options{ReadOnly: true}, true},
	} {
		path := newFile(t, 1<<20)
		first, second := open(t, path, c.first), open(t, path, c.second)
		check(t, first.Start())
		second.lockWait = 0
		if err := second.Start(); errors.Is(err, errLocked) != c.refused {
			t.Errorf("%+v: the second start gave %v", c, err)
		}
	}
}

func TestIdentityFollowsTheFileAndNotItsName(t *testing.T) {
	path := newFile(t, 1<<20)
	identity := open(t, path, Options{}).Info().Identity
	check(t, os.Rename(path, path+".moved"))
	check(t, os.Truncate(path+".moved", 2<<20))
	check(t, os.Rename(newFile(t, 1<<20), path))
	if got := open(t, path+".moved", Options{ReadOnly: true}).Info().Identity; got != identity {
		t.Errorf("the same file is %q and %q", identity, got)
	}
	if open(t, path, Options{}).Info().Identity == identity {
		t.Errorf("another file is %q too", identity)
	}
}

func TestBadFilesAreRefusedWithACure(t *testing.T) {
	dir := t.TempDir()
	qcow := append([]byte("QFI\xfb"), make([]byte, 1020)...)
	check(t, errors.Join(unix.Mkfifo(dir+"/fifo", 0o600), os.WriteFile(dir+"/a.QCOW2", qcow, 0o600), os.WriteFile(dir+"/a.raw", qcow, 0o600)))
	for path, cure := range map[string]string{
		dir + "/missing": "create the file", dir: "name a raw image", dir + "/fifo": "name a raw image",
		"/dev/null": "name a raw image", newFile(t, 0): "truncate -s", newFile(t, 511): "truncate -s",
		dir + "/a.QCOW2": "qemu-img convert",
	} {
		if _, err := OpenFile(path, Options{}); err == nil || !strings.Contains(err.Error(), cure) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: %v, want the path and %q", path, err, cure)
		}
	}
	if _, err := OpenFile(dir+"/a.raw", Options{BlockSize: 1000}); err == nil {
		t.Error("a block size of 1000 was taken")
	}
	open(t, dir+"/a.raw", Options{}) // a guest may write any header
}

func TestNull(t *testing.T) {
	for _, size := range []uint64{0, 1000} {
		if _, err := OpenNull(size, 0); err == nil {
			t.Errorf("a size of %d was taken", size)
		}
	}
	dev, err := OpenNull(1<<30, 0)
	check(t, err)
	w := newWorker(t, dev)
	var reqs []*block.Request
	for range 20 {
		reqs = append(reqs, transfer(block.OpRead, 0, make([]byte, 512), 512))
	}
	check(t, w.do(reqs...))
	done := make([]*block.Request, len(reqs))
	if n := testing.AllocsPerRun(100, func() { w.Submit(reqs); w.Poll(done) }); n != 0 || w.Arm() != block.Forever {
		t.Errorf("%v allocations for a batch, and a sleep of %v afterwards", n, w.Arm())
	}
}
