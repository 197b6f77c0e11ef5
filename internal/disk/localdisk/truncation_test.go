package localdisk

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

const filledSize = 1 << 20

// truncatedDuringChange returns a disk full of X whose file is cut just after the
// first change has checked its length. written runs when that change has reached the file.
func truncatedDuringChange(t *testing.T, path string, o Options, written func()) *disk {
	check(t, os.WriteFile(path, bytes.Repeat([]byte{'X'}, filledSize), 0o600))
	d, err := openFile(path, o)
	check(t, err)
	t.Cleanup(func() { check(t, d.Close()) })
	var calls atomic.Int32
	d.length = func() (uint64, error) {
		call := calls.Add(1)
		if call == 2 {
			written()
		}
		length, err := d.measure()
		if call == 1 {
			err = os.Truncate(path, 4096)
		}
		return length, err
	}
	return d
}

func TestDataLostToATruncationNeverReadsAsZeroes(t *testing.T) {
	for name, change := range map[string]block.Request{
		"write":                   *transfer(block.OpWrite, filledSize/2, make([]byte, 4096), 4096),
		"write up to the end":     *transfer(block.OpWrite, filledSize-8192, make([]byte, 8192), 1000),
		"write of the last block": *transfer(block.OpWrite, filledSize-512, make([]byte, 512), 512),
		"zeroing":                 {Op: block.OpWriteZeroes, Offset: filledSize / 2, Length: 4096},
		"zeroing up to the end":   {Op: block.OpWriteZeroes, Offset: filledSize / 2, Length: filledSize / 2},
		"discard up to the end":   {Op: block.OpDiscard, Offset: filledSize / 2, Length: filledSize / 2},
	} {
		// tmpfs zeroes by writing.
		for path, o := range map[string]Options{newFile(t, 0): {}, newFile(t, 0): {NoRing: true}, memoryFile(t, 0).Name(): {}} {
			w := newWorker(t, truncatedDuringChange(t, path, o, func() {}))
			if err := w.do(&change); change.Op == block.OpWrite && !errors.Is(err, errTruncated) {
				t.Errorf("%s on %s: %v", name, path, err)
			}
			if err := w.do(transfer(block.OpRead, 8192, make([]byte, 4096), 4096)); err == nil {
				t.Errorf("%s on %s: a read of what was cut off succeeded", name, path)
			}
		}
	}
}

func TestAReadWaitsForTheWriteThatRegrewTheFile(t *testing.T) {
	eachEngine(t, func(t *testing.T, o Options) {
		regrown, release := make(chan struct{}), make(chan struct{})
		path := newFile(t, 0)
		d := truncatedDuringChange(t, path, o, func() { close(regrown); <-release })
		writer, reader := newWorker(t, d), newWorker(t, d)
		var writing sync.WaitGroup
		writing.Go(func() { _ = writer.do(transfer(block.OpWrite, filledSize/2, pages(t, 4096), 4096)) })
		<-regrown
		_, err := os.ReadFile(path) // so that the worker finds the hole in the page cache
		check(t, err)
		time.AfterFunc(50*time.Millisecond, func() { close(release) })
		if err := reader.do(transfer(block.OpRead, 8192, pages(t, 4096), 4096)); !errors.Is(err, errTruncated) {
			t.Errorf("a read of the hole: %v", err)
		}
		writing.Wait()
		if err := writer.do(&block.Request{Op: block.OpFlush}); !errors.Is(err, errTruncated) {
			t.Errorf("a flush afterwards: %v", err)
		}
	})
}

func TestWritesUpToTheEndAreStored(t *testing.T) {
	for _, blockSize := range []int{512, 4096, maxBlockSize} {
		for _, segmentSize := range []int{7, 512, filledSize} {
			for _, blocks := range []int{1, 3} {
				size, data := filledSize+blockSize, bytes.Repeat([]byte("0123456789a"), filledSize/11)[:blocks*blockSize]
				path := newFile(t, int64(size))
				check(t, newWorker(t, open(t, path, Options{BlockSize: uint32(blockSize)})).do(transfer(block.OpWrite, size-len(data), data, segmentSize)))
				if stored, _ := os.ReadFile(path); !bytes.Equal(stored, append(make([]byte, size-len(data)), data...)) {
					t.Errorf("%d blocks of %d bytes in segments of %d: the file differs", blocks, blockSize, segmentSize)
				}
			}
		}
	}
}
