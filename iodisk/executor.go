package iodisk

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

// maxTransfer bounds a thread's buffer, however long a guest's request is. Every block size divides it.
const maxTransfer = 1 << 20

// executor makes one thread's calls to the store. The data passes through a buffer,
// because guest memory can change or vanish while the store is using it.
type executor struct {
	*disk
	thread  *localdisk.Thread
	buffer  []byte
	locker  *rangelock.Client
	held    rangelock.Range
	granted signal
}

func (d *disk) newExecutor(t *localdisk.Thread) localdisk.Executor {
	e := &executor{disk: d, thread: t, granted: make(signal, 1)}
	e.locker = d.ranges.NewClient(e.granted)
	return e.execute
}

func (e *executor) execute(r *block.Request) (err error) {
	op, offset, length := r.Op, r.Offset, r.Length // r is not ours after a cancellation
	switch {
	case op == block.OpRead:
		err = e.transfer(r, e.read)
	case op == block.OpWrite && e.writer != nil:
		if err = e.transfer(r, e.write); err == nil && r.Flags&block.Durable != 0 {
			err = e.flush()
		}
	case op == block.OpFlush:
		err = e.flush()
	default:
		err = errors.ErrUnsupported
	}
	if err != nil && !errors.Is(err, block.ErrCanceled) {
		e.log.Warn("a request failed", zap.Stringer("op", op), zap.Uint64("offset", offset), zap.Uint64("length", length), zap.Error(err))
	}
	return err
}

// transfer moves a request's data, one buffer at a time.
func (e *executor) transfer(r *block.Request, move func(guest *cursor, buffer []byte, offset uint64) error) error {
	guest := cursor{segments: r.Segments}
	for offset, end := r.Offset, r.Offset+r.Length; offset < end; offset += maxTransfer {
		n := int(min(end-offset, maxTransfer))
		e.buffer = slices.Grow(e.buffer[:0], n)
		if err := move(&guest, e.buffer[:n:n], offset); err != nil {
			return err
		}
	}
	return nil
}

func (e *executor) read(guest *cursor, buffer []byte, offset uint64) error {
	var n int
	var err error
	open := e.thread.Abandonable(func() {
		e.lock(offset, len(buffer), false)
		defer e.unlock()
		n, err = e.reader.ReadAt(buffer, int64(offset))
	})
	switch {
	case !open:
		return block.ErrCanceled
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case n != len(buffer):
		return fmt.Errorf("the store returned %d of %d bytes: %w; check that it holds Options.Size bytes", n, len(buffer), io.ErrUnexpectedEOF)
	}
	return guest.copy(buffer, func(ours, theirs []byte) int { return copy(theirs, ours) })
}

func (e *executor) write(guest *cursor, buffer []byte, offset uint64) error {
	if err := guest.copy(buffer, func(ours, theirs []byte) int { return copy(ours, theirs) }); err != nil {
		return err
	}
	open := e.thread.Abandonable(func() { e.lock(offset, len(buffer), true) })
	defer e.unlock()
	if !open {
		return block.ErrCanceled
	}
	n, err := e.writer.WriteAt(buffer, int64(offset))
	if err == nil && n != len(buffer) {
		return fmt.Errorf("the store took %d of %d bytes: %w; check that it has room for Options.Size bytes", n, len(buffer), io.ErrShortWrite)
	}
	return err
}

func (e *executor) flush() (err error) {
	if !e.thread.Abandonable(func() { err = e.sync() }) {
		return block.ErrCanceled
	}
	return err
}

// lock waits for earlier calls that conflict. A guest may overlap its writes, which
// [io.WriterAt] forbids.
func (e *executor) lock(offset uint64, n int, write bool) {
	e.held = rangelock.Range{From: offset, To: offset + uint64(n), Exclusive: write, Writes: write}
	if e.locker.Acquire([]*rangelock.Range{&e.held}); e.held.Waited() {
		<-e.granted
		e.locker.Granted(nil) // rearms the wake-up
	}
}

func (e *executor) unlock() { e.locker.Release([]*rangelock.Range{&e.held}) }

// signal is the [block.Waiter] of a thread that waits for one range.
type signal chan struct{}

func (s signal) Wake()               { s <- struct{}{} }
func (signal) Watch(int, bool) error { return errors.ErrUnsupported }
func (signal) Unwatch(int)           {}

// cursor is a position in a request's segments.
type cursor struct {
	segments []block.Segment
	done     int // within the first
}

// copy applies move to all of buffer and as many of the guest's next bytes.
func (c *cursor) copy(buffer []byte, move func(ours, theirs []byte) int) error {
	return guestmem.Guard(func() {
		for len(buffer) > 0 {
			n := move(buffer, c.segments[0].Data[c.done:])
			buffer, c.done = buffer[n:], c.done+n
			if c.done == len(c.segments[0].Data) {
				c.segments, c.done = c.segments[1:], 0
			}
		}
	})
}
