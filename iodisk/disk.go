// Package iodisk makes a [block.Device] of an [io.ReaderAt], or of one that is also an
// [io.WriterAt], for package vhostuser to serve.
//
// The store's methods may block. Each worker calls them from up to 32 goroutines at
// once, but a write never overlaps another read or write that is under way. A call
// covers whole blocks and at most 1 MiB, in a buffer that the guest cannot reach.
//
// A canceled read is abandoned, so ReadAt may still be running after the disk has been
// closed. WriteAt is waited for, since it could otherwise land on a later write, and so
// is the Sync when the VM stops. Give those two a time limit if they can hang.
//
// Keeping other writers off the store is up to the caller.
package iodisk

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

// Store is what a writable disk keeps its data in. If it has a method Sync() error, that
// is called to make completed writes durable, while others may be under way. Without
// one, a write must be durable when WriteAt returns.
type Store interface {
	io.ReaderAt
	io.WriterAt
}

// Options describe a disk. Identity and Size are required.
type Options struct {
	// Identity names the data. It must be the same each time that this store is served,
	// and differ between stores: a running VM is refused a disk with another identity.
	Identity  string
	Size      int64  // in bytes, a multiple of BlockSize
	BlockSize uint32 // a power of two from 512 to 64 KiB; 512 by default
	// Logger is told of the store's errors, which the guest sees only as I/O errors.
	Logger *zap.Logger
}

// New returns a writable disk. Closing it syncs the store, and does not close it.
func New(store Store, o Options) (block.Device, error) { return newDisk(store, store, o) }

// NewReadOnly returns a disk that the guest cannot write to. Closing it does not close store.
func NewReadOnly(store io.ReaderAt, o Options) (block.Device, error) { return newDisk(store, nil, o) }

type disk struct {
	reader io.ReaderAt
	writer io.WriterAt // nil if the disk is read-only
	info   block.Info
	log    *zap.Logger
	ranges rangelock.Lock
	syncer localdisk.Syncer
}

var _ block.Starter = (*disk)(nil)

func newDisk(reader io.ReaderAt, writer io.WriterAt, o Options) (block.Device, error) {
	if err := localdisk.CheckBlockSize(o.BlockSize); err != nil {
		return nil, err
	}
	blockSize := cmp.Or(o.BlockSize, 512)
	switch {
	case reader == nil:
		return nil, errors.New("the store is nil: pass one that holds the disk's data")
	case o.Identity == "":
		return nil, errors.New("the disk has no identity: set Options.Identity to a name that this store keeps across restarts")
	case o.Size <= 0 || o.Size%int64(blockSize) != 0:
		return nil, fmt.Errorf("a disk of %d bytes is impossible: set Options.Size to a positive multiple of %d", o.Size, blockSize)
	}
	info := block.Info{
		Identity: "io:" + o.Identity, Size: uint64(o.Size),
		BlockSize: blockSize, PhysicalBlockSize: blockSize, ReadOnly: writer == nil,
	}
	return &disk{reader: reader, writer: writer, info: info, log: localdisk.SampledLogger(o.Logger)}, nil
}

func (d *disk) Info() block.Info { return d.info }

func (d *disk) OpenQueue(w block.Waiter) (block.Queue, error) {
	return localdisk.NewQueue(w, d.newExecutor), nil
}

// Start has nothing to prepare. It makes the disk a [block.Starter], for Stop's sake.
func (d *disk) Start() error { return nil }

// Stop syncs, so that the destination of a migration finds the data.
func (d *disk) Stop() {
	if err := d.sync(); err != nil {
		d.log.Error("the guest's last writes may not have reached storage", zap.Error(err))
	}
}

func (d *disk) Close() error { return d.sync() }

func (d *disk) sync() error {
	if store, ok := d.writer.(interface{ Sync() error }); ok {
		return d.syncer.Sync(store.Sync)
	}
	return nil
}
