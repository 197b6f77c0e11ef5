package job

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nbd"
)

// Import lets an NBD client fill a volume. The volume stays marked as unfinished until
// Finish, and the true start of the disk waits in memory. It is an [nbd.Writer].
type Import struct {
	filling
	ctx     context.Context
	fail    context.CancelCauseFunc
	buffers *blockio.Pool
	release func()

	mu    sync.Mutex
	start [mark.Size]byte
}

// NewImport changes nothing yet. The import fails when ctx ends.
func NewImport(ctx context.Context, to Destination, force bool) (i *Import, err error) {
	i = &Import{filling: filling{Destination: to, force: force}, release: func() {}}
	i.ctx, i.fail = context.WithCancelCause(ctx)
	if i.volume, err = blockio.Open(to.Storage); err != nil {
		return nil, err
	}
	if i.buffers, err = blockio.NewPool(clientBuffers, nbd.ChunkSize+2*maxBlock, i.volume); err != nil {
		i.volume.Close()
		return nil, err
	}
	return i, nil
}

// Close gives the volume up, once no other call is under way.
func (i *Import) Close() {
	i.fail(errClosed)
	i.volume.Close()
	i.buffers.Close()
	i.release()
}

// Scanned is how much of the volume Begin has found blank so far.
func (i *Import) Scanned() float64 { return float64(i.scanned.Load()) / float64(i.volume.Size) }

// Begin takes the volume for an image of so many bytes, and tells whether it reads as zeroes.
// What lies past the image does so in any case.
func (i *Import) Begin(size uint64) (blank bool, err error) {
	err = i.take(i.ctx, func() error {
		release, err := disk.Take(i.Storage, func() { i.fail(errTaken) })
		if err == nil {
			i.release = release
		}
		return err
	})
	if err == nil {
		err = i.checkBlank(i.ctx)
	}
	if err == nil {
		err = i.markUnfinished(i.ctx)
	}
	if tail := size &^ uint64(i.volume.BlockSize-1); err == nil && !i.blank && tail < i.volume.Size {
		err = i.WriteZeroes(i.ctx, tail, i.volume.Size-tail)
	}
	return i.blank, err
}

// Export is the whole volume.
func (i *Import) Export() nbd.Export {
	return nbd.Export{Size: i.volume.Size, BlockSize: i.volume.BlockSize, Device: i}
}

// Err says why the import has failed, which its client may not.
func (i *Import) Err() error { return context.Cause(i.ctx) }

func (i *Import) check(err error) error {
	if err != nil {
		i.fail(fmt.Errorf("the destination failed: %w", err))
	}
	return err
}

// Read implements [nbd.Device].
func (i *Import) Read(ctx context.Context, offset uint64, length int) ([]byte, func(), error) {
	return readWidened(i.ctx, ctx, i.buffers, i.volume.BlockSize, offset, length, func(ctx context.Context, offset uint64, b blockio.Buffer) error {
		err := i.volume.Read(ctx, offset, b)
		if offset == 0 {
			i.mu.Lock()
			defer i.mu.Unlock()
			copy(b.Data, i.start[:])
		}
		return i.check(err)
	})
}

// Allocation implements [nbd.Device].
func (*Import) Allocation(_, length uint64) (uint64, bool, error) { return length, false, nil }

// Write implements [nbd.Writer].
func (i *Import) Write(ctx context.Context, offset uint64, data []byte) error {
	buffer, err := i.buffers.Get(ctx)
	if err != nil {
		return err
	}
	defer i.buffers.Put(buffer)
	b := buffer.Slice(0, copy(buffer.Data, data))
	if offset == 0 {
		i.mu.Lock()
		defer i.mu.Unlock()
		copy(i.start[:], data)
		copy(b.Data, i.unfinished())
	}
	return i.check(i.volume.Write(i.ctx, offset, b))
}

// WriteZeroes implements [nbd.Writer].
func (i *Import) WriteZeroes(ctx context.Context, offset, length uint64) error {
	if first := uint64(i.volume.BlockSize); offset == 0 {
		if err := i.Write(ctx, 0, make([]byte, first)); err != nil {
			return err
		}
		offset, length = first, length-first
	}
	return i.check(i.volume.WriteZeroes(i.ctx, offset, length))
}

// Flush implements [nbd.Writer].
func (i *Import) Flush(context.Context) error { return i.check(i.volume.Flush(i.ctx)) }

// Finish makes the data durable, and then removes the mark.
func (i *Import) Finish() error {
	err := cmp.Or(i.Flush(i.ctx), confirm(i.ctx, i.Storage, takePatience))
	var first blockio.Buffer
	if err == nil {
		first, err = i.volume.ReadFirst(i.ctx)
	}
	if err == nil {
		err = i.volume.WriteFirst(i.ctx, first, i.start[:])
	}
	return err
}
