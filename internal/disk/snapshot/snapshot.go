// Package snapshot keeps a disk readable as it was at one instant, by copy-before-write.
//
// Its layer holds a guest's write until the chunks under it have been saved in a scratch
// file. Goroutines of the snapshot do the saving, through a volume of their own. If they
// fail or stall, the snapshot ends, and the guest goes on.
package snapshot

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/bitmap"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

const (
	chunk = 64 << 10
	// savers is how many chunks are saved at once.
	savers = 8
	// Patience is how long a guest's write waits while no chunk gets saved.
	Patience = 5 * time.Second
)

// Scratch keeps the old data, each chunk at its offset in the disk. It reads as zeroes at first.
type Scratch interface {
	io.ReaderAt
	io.WriterAt
}

// Snapshot is a layer of package disk. Its instant is when the layer is put in place.
type Snapshot struct {
	ctx     context.Context
	fail    context.CancelCauseFunc
	source  *blockio.Volume
	scratch Scratch
	pacer   *blockio.Pacer
	buffers *blockio.Pool
	running sync.WaitGroup

	claimed bitmap.Map // a saver has begun
	saved   bitmap.Map
	workers blockio.Workers

	mu     sync.Mutex
	wanted fifo.Queue[extent]
	work   chan struct{} // wanted is not empty
}

type extent struct{ from, to uint64 }

// New returns a snapshot that lasts until ctx ends. It ends ctx itself, with fail.
func New(ctx context.Context, fail context.CancelCauseFunc, source *blockio.Volume, scratch Scratch, pacer *blockio.Pacer) (*Snapshot, error) {
	buffers, err := blockio.NewPool(savers, chunk, source)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{
		ctx: ctx, fail: fail, source: source, scratch: scratch, pacer: pacer, buffers: buffers,
		claimed: bitmap.New(source.Size, chunk), saved: bitmap.New(source.Size, chunk), work: make(chan struct{}, 1),
	}
	context.AfterFunc(ctx, s.workers.Progress)
	for range savers {
		s.running.Go(s.saveWanted)
	}
	return s, nil
}

// Close waits for the savers, once the context has ended.
func (s *Snapshot) Close() {
	s.running.Wait()
	s.buffers.Close()
}

func (s *Snapshot) want(e extent) {
	s.mu.Lock()
	s.wanted.Push(e)
	s.mu.Unlock()
	s.callSaver()
}

func (s *Snapshot) callSaver() {
	select {
	case s.work <- struct{}{}:
	default:
	}
}

// claim takes the requests in turns, so that a small write does not wait for a large discard.
func (s *Snapshot) claim() (offset uint64, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !found && s.wanted.Len() > 0 {
		e := s.wanted.Pop()
		if offset, found = e.from, !s.claimed.Swap(e.from, true); e.from+chunk < e.to {
			s.wanted.Push(extent{e.from + chunk, e.to})
		}
	}
	if s.wanted.Len() > 0 {
		s.callSaver()
	}
	return offset, found
}

func (s *Snapshot) saveWanted() {
	buffer, _ := s.buffers.Get(context.Background()) // there is one for each
	for s.ctx.Err() == nil {
		offset, found := s.claim()
		if !found {
			select {
			case <-s.work:
			case <-s.ctx.Done():
			}
		} else if err := s.save(offset, buffer.Slice(0, int(min(chunk, s.source.Size-offset)))); err != nil {
			s.fail(err)
		}
	}
}

func (s *Snapshot) save(offset uint64, b blockio.Buffer) error {
	if err := s.source.Read(s.ctx, offset, b); err != nil {
		return fmt.Errorf("the disk could not be read: %w", err)
	}
	if !blockio.IsZero(b.Data) {
		if _, err := s.scratch.WriteAt(b.Data, int64(offset)); err != nil {
			return err
		}
	}
	s.saved.Swap(offset, true)
	s.workers.Progress()
	return nil
}

// Read fills b with the disk as it was. The range is aligned to the source's blocks.
func (s *Snapshot) Read(ctx context.Context, offset uint64, b blockio.Buffer) error {
	length := uint64(len(b.Data))
	if !s.saved.All(offset, length) {
		if err := s.pacer.Do(ctx, length, func() error { return s.source.Read(ctx, offset, b) }); err != nil {
			return err
		}
	}
	// A chunk that is still not saved has not been written, so what was just read is old.
	for done := uint64(0); done < length; {
		run, saved := s.saved.Run(offset+done, length-done)
		if saved {
			if _, err := s.scratch.ReadAt(b.Data[done:done+run], int64(offset+done)); err != nil {
				return err
			}
		}
		done += run
	}
	// Last, since writes pass unsaved once the snapshot has ended.
	return context.Cause(s.ctx)
}

// Allocation tells whether the bytes from offset were a hole, and how far that holds.
func (s *Snapshot) Allocation(offset, length uint64) (run uint64, hole bool, err error) {
	if run, hole = s.source.Allocation(offset, length); hole {
		var saved bool
		run, saved = s.saved.Run(offset, run)
		hole = !saved
	}
	return run, hole, context.Cause(s.ctx)
}
