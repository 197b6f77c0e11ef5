// Package sector512 gives a disk with larger blocks the 512-byte sectors that
// SeaBIOS and most existing images need.
//
// A request that covers whole blocks goes down as it is. Any other is padded to
// whole blocks, with its own buffers still in the middle; so nothing here touches
// guest memory. For a write, the padding is the old data, read first:
//
//	blocks    |-------|-------|-------|
//	request        [==============]
//	reads     [-------]       [-------]
//	write     [old ][==============][old]   flagged block.Merged
//
// Such a read-modify-write has its blocks to itself, under a range lock that all the
// disk's workers share. The package has no goroutine and no clock.
package sector512

import (
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

const sectorSize = 512

// Layer is a layer of package disk.
type Layer struct {
	blockSize uint64
	ranges    rangelock.Lock
	hidReplay atomic.Bool
}

// New returns the layer for storage with blocks of the given size.
func New(blockSize uint32) *Layer { return &Layer{blockSize: uint64(blockSize)} }

// Info describes the disk as it looks from above.
func (*Layer) Info(info block.Info) block.Info {
	// To a running guest, the same blocks in another size are another disk.
	info.Identity += " in 512-byte sectors"
	info.DiscardAlignment = max(info.DiscardAlignment, info.BlockSize)
	info.BlockSize = sectorSize
	return info
}

// OpenQueue returns the layer's part of a worker's queue.
func (l *Layer) OpenQueue(below block.Queue, w block.Waiter) block.Queue {
	return &queue{layer: l, below: below, blockSize: l.blockSize, lock: l.ranges.NewClient(w)}
}

// HidReplay tells whether storage has not seen, at once and in its true extent, a change
// that an earlier process may have sent.
func (l *Layer) HidReplay() bool { return l.hidReplay.Load() }
