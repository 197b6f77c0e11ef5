package nbd

import (
	"context"
	"fmt"
)

// borrow is Device.Read, but refuses data of another length, which would shift every
// later byte of the connection.
func (t *transmission) borrow(ctx context.Context, offset uint64, length int) ([]byte, func(), error) {
	data, release, err := t.export.Device.Read(ctx, offset, length)
	if err == nil && len(data) != length {
		release()
		err = fmt.Errorf("the device returned %d of %d bytes at offset %d", len(data), length, offset)
	}
	return data, release, err
}

// readChunk serves one chunk of a structured read.
func (t *transmission) readChunk(ctx context.Context, c chunk) error {
	r := c.request
	var data []byte
	if !r.failed() {
		lent, release, err := t.borrow(ctx, c.offset, c.length)
		if r.fail(deviceFailure(err)); err == nil {
			defer release()
			data = lent
		}
	}
	t.out.Lock()
	defer t.out.Unlock()
	// Counting under the lock makes the chunk that is marked done the last one sent.
	last := r.finishChunk()
	switch {
	case !r.failed():
		header := appendChunkHeader(t.out.header(), r.cookie, replyTypeOffsetData, last, 8+len(data))
		return t.out.send(be.AppendUint64(header, c.offset), data)
	case last:
		return t.replyLocked(r, r.failure.Load())
	}
	return nil
}

// readSimple serves a read whose data must follow its header in one piece.
//
// A read of several chunks therefore keeps the sender locked while it waits for buffers.
// It runs alone: another read could hold the last buffer and be waiting for the sender.
func (t *transmission) readSimple(ctx context.Context, r *request) error {
	weight := 1
	if r.length > ChunkSize {
		weight = workersPerConnection
	}
	t.simpleReads.acquire(weight)
	defer t.simpleReads.release(weight)

	offset, end := r.offset, r.offset+uint64(r.length)
	data, release, err := t.borrow(ctx, offset, int(min(end-offset, ChunkSize)))
	if err != nil {
		return t.reply(r, deviceFailure(err))
	}
	t.out.Lock()
	defer t.out.Unlock()
	for header := appendSimpleReply(t.out.header(), r.cookie, 0); ; header = nil {
		err = t.out.send(header, data)
		offset += uint64(len(data))
		release()
		if err != nil || offset == end {
			return err
		}
		if data, release, err = t.borrow(ctx, offset, int(min(end-offset, ChunkSize))); err != nil {
			return t.out.poison(fmt.Errorf("a read failed after its reply had reported success: %w", err))
		}
	}
}
