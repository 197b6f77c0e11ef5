package faultrig

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// Sequence writes blank disks in the background, one request at a time. So at any instant
// they are as some number of its writes have left them. While it runs, the VMs are its own.
type Sequence struct {
	t       testing.TB
	disks   []*Disk
	size    int
	done    atomic.Uint64
	stop    atomic.Bool
	running sync.WaitGroup
}

// StartSequence writes to the first size bytes of each disk. Stop it before the test ends.
func StartSequence(t testing.TB, size int, disks ...*Disk) *Sequence {
	s := &Sequence{t: t, disks: disks, size: size}
	s.running.Go(func() {
		for n := uint64(0); !s.stop.Load(); n = s.done.Add(1) {
			disk, offset, data := s.write(n)
			var err error
			if vm := disks[disk].VM; data[0] == 0 {
				err = vm.WriteZeroes(uint64(offset), uint64(len(data)), true)
			} else {
				_, err = vm.WriteAt(data, int64(offset))
			}
			if err != nil {
				t.Errorf("write %d failed: %v", n, err)
				return
			}
		}
	})
	return s
}

// write describes the request with a number. Its data is zeroes for one in eight.
func (s *Sequence) write(n uint64) (disk, offset int, data []byte) {
	rng := rand.New(rand.NewPCG(n, 1))
	data = make([]byte, Block<<rng.IntN(3)<<(rng.IntN(32)/31*4))
	for i := 0; i < len(data) && n%8 != 7; i += 512 {
		binary.BigEndian.PutUint64(data[i:], 1<<63|n)
	}
	if offset = rng.IntN((s.size-len(data))/Block+1) * Block; rng.IntN(50) == 0 {
		offset = 0 // where marks go
	}
	return rng.IntN(len(s.disks)), offset, data
}

// Done is the number of writes that have ended.
func (s *Sequence) Done() uint64 { return s.done.Load() }

// Advance waits for that many more.
func (s *Sequence) Advance(writes uint64) {
	s.t.Helper()
	goal := s.Done() + writes
	rig.Eventually(s.t, "more writes", func() bool { return s.Done() >= goal || s.t.Failed() })
}

// Stop waits for the open write.
func (s *Sequence) Stop() {
	s.stop.Store(true)
	s.running.Wait()
}

// WantInstant checks that the images, one for each disk, are as some number of writes from
// least to most have left them.
func (s *Sequence) WantInstant(least, most uint64, images ...[]byte) {
	s.t.Helper()
	model := make([][]byte, len(images))
	for i := range model {
		model[i] = make([]byte, len(images[i]))
	}
	// Comparing all after each write would be slow, so it counts the blocks that differ.
	differing := func(disk, from, to int) (n int) {
		for ; from < to; from += Block {
			if !bytes.Equal(model[disk][from:from+Block], images[disk][from:from+Block]) {
				n++
			}
		}
		return n
	}
	wrong := 0
	for i := range images {
		wrong += differing(i, 0, len(images[i]))
	}
	fewest := wrong
	for n := uint64(0); n <= most; n++ {
		if n >= least {
			if fewest = min(fewest, wrong); wrong == 0 {
				return
			}
		}
		disk, offset, data := s.write(n)
		wrong -= differing(disk, offset, offset+len(data))
		copy(model[disk][offset:], data)
		wrong += differing(disk, offset, offset+len(data))
	}
	s.t.Fatalf("the images are of no instant from write %d to write %d: at least %d blocks are wrong", least, most, fewest)
}
