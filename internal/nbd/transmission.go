package nbd

import (
	"context"
	"errors"
	"io"
	"sync"
)

// workersPerConnection bounds a connection's chunks in flight, and so the buffers that
// one slow client can keep from the others. Further requests wait in the socket.
const workersPerConnection = 4

// transmission is a connection after its handshake. An error that one of its methods
// returns ends the connection.
type transmission struct {
	agreement
	writer Writer // nil if the export is read-only
	in     receiver
	out    *sender

	simpleReads semaphore // see readSimple
}

// transmit serves requests until the client disconnects or ctx ends.
func transmit(ctx context.Context, abort context.CancelCauseFunc, agreed agreement, in io.Reader, out *sender) {
	t := &transmission{
		agreement:   agreed,
		in:          receiver{mu: newMutex(), agreement: &agreed, in: in},
		out:         out,
		simpleReads: newSemaphore(workersPerConnection),
	}
	t.writer, _ = agreed.export.Device.(Writer)
	var workers sync.WaitGroup
	for range workersPerConnection {
		workers.Go(func() {
			// After NBD_CMD_DISC, the other workers still finish their requests.
			if err := t.work(ctx); !errors.Is(err, errDisconnected) {
				abort(err)
			}
		})
	}
	workers.Wait()
}

func (t *transmission) work(ctx context.Context) error {
	for ctx.Err() == nil {
		c, err := t.in.next()
		if err != nil {
			return err
		}
		if err := t.serve(ctx, c); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (t *transmission) serve(ctx context.Context, c chunk) error {
	r := c.request
	switch {
	case r.command == cmdWrite:
		return t.writeChunk(ctx, c)
	case c.length > 0:
		return t.readChunk(ctx, c)
	case r.failed():
		return t.reply(r, r.failure.Load())
	case r.command == cmdRead:
		return t.readSimple(ctx, r)
	case r.command == cmdBlockStatus:
		return t.blockStatus(r)
	case r.command == cmdWriteZeroes:
		return t.reply(r, deviceFailure(t.writer.WriteZeroes(ctx, r.offset, uint64(r.length))))
	case t.writer != nil:
		return t.reply(r, deviceFailure(t.writer.Flush(ctx)))
	default: // a flush, of an export that has no writes
		return t.reply(r, nil)
	}
}

func (t *transmission) writeChunk(ctx context.Context, c chunk) error {
	r := c.request
	if !r.failed() {
		r.fail(deviceFailure(t.writer.Write(ctx, c.offset, c.payload[:c.length])))
	}
	writeBuffers.Put(c.payload)
	if !r.finishChunk() {
		return nil
	}
	return t.reply(r, r.failure.Load())
}

// reply ends a request without data. A nil failure is success.
func (t *transmission) reply(r *request, f *failure) error {
	t.out.Lock()
	defer t.out.Unlock()
	return t.replyLocked(r, f)
}

func (t *transmission) replyLocked(r *request, f *failure) error {
	switch {
	case f == nil:
		return t.out.send(appendSimpleReply(t.out.header(), r.cookie, 0), nil)
	case !t.structured:
		return t.out.send(appendSimpleReply(t.out.header(), r.cookie, f.code), nil)
	}
	message := wireString(f.message, maxErrorMessage)
	payload := be.AppendUint32(nil, uint32(f.code))
	payload = append(be.AppendUint16(payload, uint16(len(message))), message...)
	return t.out.send(appendChunkHeader(t.out.header(), r.cookie, replyTypeError, true, len(payload)), payload)
}
