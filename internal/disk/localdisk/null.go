// Package localdisk has the disks that need no fabric: a raw file or block
// device, and a null disk for benchmarks. Its queue of threads also serves
// other storage whose calls block.
package localdisk

import (
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

const (
	sectorSize = 512
	// The limits are constants because a guest keeps them across a migration.
	maxDiscard     = 1 << 30
	maxWriteZeroes = 64 << 20 // which may have to be written out
)

// OpenNull returns a disk that completes every request after latency, which may be 0. It moves no
// data: a read leaves its buffers as they were.
func OpenNull(size uint64, latency time.Duration) (block.Device, error) {
	if size == 0 || size%sectorSize != 0 {
		return nil, fmt.Errorf("a null disk of %d bytes is not a whole number of 512-byte sectors: use a size like null:1G", size)
	}
	return null{size, latency}, nil
}

type null struct {
	size    uint64
	latency time.Duration
}

func (d null) Info() block.Info {
	return block.Info{
		Identity: fmt.Sprintf("null:%d", d.size),
		Size:     d.size, BlockSize: sectorSize, PhysicalBlockSize: sectorSize,
		MaxDiscard: maxDiscard, MaxWriteZeroes: maxWriteZeroes,
	}
}

func (d null) OpenQueue(w block.Waiter) (block.Queue, error) {
	if d.latency > 0 {
		return newSlowQueue(d.latency, w)
	}
	return new(nullQueue), nil
}

func (null) Close() error { return nil }

type nullQueue struct{ done fifo.Queue[*block.Request] }

func (q *nullQueue) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		r.Err = nil
	}
	q.done.PushAll(reqs)
}

func (q *nullQueue) Poll(done []*block.Request) int { return q.done.Drain(done) }

func (q *nullQueue) Arm() time.Duration {
	if q.done.Len() > 0 {
		return 0
	}
	return block.Forever
}

func (*nullQueue) Cancel(func(*block.Request) bool) {}

func (*nullQueue) Close() error { return nil }
