package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
)

const (
	// takePatience lets a destination be taken over from a job that has crashed, and its fences end.
	takePatience = time.Minute
	// rivalPatience is longer than a holder that has crashed keeps its volume.
	rivalPatience = 20 * time.Second

	scanChunk, scanners = 1 << 20, 4
)

var errTaken = errors.New("another writer has taken the destination")

// Destination is a volume that a job is to fill. It accepts a mark on itself.
type Destination struct {
	Storage block.Device
	// Adapters make it look to a VM as the disk does.
	Adapters []disk.Layer
	// CheckFree refuses a volume that is in use. A marked one is nobody's disk, so there
	// the keys that a crash has left do not count.
	CheckFree func(ctx context.Context, marked bool) error
}

// filling is the first steps of a move or an import.
type filling struct {
	Destination
	volume  *blockio.Volume
	force   bool
	scanned atomic.Uint64

	first blockio.Buffer // as it was found
	blank bool
}

// take gets the volume by the given means, unless it is in use.
func (f *filling) take(ctx context.Context, take func() error) (err error) {
	if f.volume.ReadOnly {
		return errors.New("the destination is read-only; make it writable on its target")
	}
	if f.first, err = f.volume.ReadFirst(ctx); err != nil {
		return fmt.Errorf("the destination failed: %w", err)
	}
	marked := f.mark() != ""
	if err := f.CheckFree(ctx, marked); err != nil {
		return err
	}
	if readers, writers := otherVMs(f.Storage); readers || writers {
		return errAttached
	}
	if err := take(); err != nil {
		return err
	}
	if err = confirm(ctx, f.Storage, rivalPatience); err != nil && rival(f.Storage) == "" {
		err = confirm(ctx, f.Storage, takePatience)
	}
	if err != nil {
		return fmt.Errorf("cannot take the destination: %w", err)
	}
	if f.first, err = f.volume.ReadFirst(ctx); err == nil && marked && f.mark() == "" {
		return errors.New("another job has just finished filling the destination; check that it is the right volume")
	}
	return err
}

func (f *filling) mark() mark.Mark {
	found, _ := mark.Find(f.first.Data, volumeNames(f.Storage))
	return found
}

// checkBlank reads all of a volume, unless its data may be overwritten.
func (f *filling) checkBlank(ctx context.Context) error {
	switch {
	case f.force || f.mark() == mark.Unfinished:
		return nil
	case f.mark() == mark.Moved:
		return errors.New("the destination holds the old data of a disk that was moved away from it; add --force to overwrite that")
	}
	buffers, err := blockio.NewPool(scanners, scanChunk, f.volume)
	if err != nil {
		return err
	}
	defer buffers.Close()
	// A canceled read could cost the connection, so the others are left to finish.
	var cursor atomic.Uint64
	var failures [scanners]error
	var scanning sync.WaitGroup
	for i := range failures {
		scanning.Go(func() {
			buffer, _ := buffers.Get(context.Background()) // there is one for each
			for from := cursor.Add(scanChunk) - scanChunk; from < f.volume.Size; from = cursor.Add(scanChunk) - scanChunk {
				if failures[i] = f.scan(ctx, from, buffer.Slice(0, int(min(scanChunk, f.volume.Size-from)))); failures[i] != nil {
					cursor.Store(f.volume.Size)
					return
				}
			}
		})
	}
	scanning.Wait()
	err = cmp.Or(failures[:]...)
	f.blank = err == nil
	return err
}

func (f *filling) scan(ctx context.Context, offset uint64, b blockio.Buffer) error {
	length := uint64(len(b.Data))
	defer f.scanned.Add(length)
	if f.volume.IsHole(offset, length) {
		return context.Cause(ctx)
	}
	if err := f.volume.Read(ctx, offset, b); err != nil {
		return fmt.Errorf("the destination failed: %w", err)
	}
	if !blockio.IsZero(b.Data) {
		return errors.New("the destination holds data; check that it is the right volume, and add --force to overwrite it")
	}
	return nil
}

// unfinished is the mark that the volume has while it is being filled.
func (f *filling) unfinished() []byte { return mark.Unfinished.Sector(volumeNames(f.Storage), 0) }

func (f *filling) markUnfinished(ctx context.Context) error {
	if err := f.volume.WriteFirst(ctx, f.first, f.unfinished()); err != nil {
		return fmt.Errorf("the destination failed: %w", err)
	}
	return nil
}
