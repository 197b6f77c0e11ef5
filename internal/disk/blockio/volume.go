// Package blockio gives a job blocking calls on a block device, through a queue of its
// own and buffers that a NIC can reach.
package blockio

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

const (
	// Timeout is how long one request may take.
	Timeout = 30 * time.Second
	// sparseUnit is the least run of zeroes that WriteSparse leaves out.
	sparseUnit = 64 << 10
	maxZeroes  = 64 << 20
)

// ErrTimeout ends a request after [Timeout].
var ErrTimeout = fmt.Errorf("storage did not answer within %v", Timeout)

// The optional interfaces of a device.
type (
	// executor serves a request on the caller's goroutine, and cannot be interrupted.
	executor interface{ Execute(*block.Request) error }
	// allocator tells how many bytes from offset, up to length, are a hole, or are none.
	allocator interface {
		Hole(offset, length uint64) uint64
		Data(offset, length uint64) uint64
	}
)

// Volume is a device that is open for a job. Its methods are safe for concurrent use, and
// take ranges that are aligned to the device's blocks.
type Volume struct {
	block.Info // when it was opened
	dev        block.Device
	pump       *pump // nil for an executor
	changes    block.Flags
	noZeroes   atomic.Bool
}

// Open does not take the right to write.
func Open(dev block.Device) (v *Volume, err error) {
	v = &Volume{Info: dev.Info(), dev: dev}
	v.noZeroes.Store(v.MaxWriteZeroes == 0)
	if _, direct := dev.(executor); !direct {
		// A target can lose its cache with a path, and still confirm the next flush.
		v.changes = block.Durable
		if v.pump, err = startPump(dev); err != nil {
			return nil, err
		}
	}
	return v, nil
}

// Close gives up the queue, once no call is under way. It leaves the device open.
func (v *Volume) Close() {
	if v.pump != nil {
		v.pump.close()
	}
}

func (v *Volume) do(ctx context.Context, r block.Request) (err error) {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case v.pump == nil:
		err = v.dev.(executor).Execute(&r)
	default:
		err = v.pump.do(ctx, &r)
	}
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("%v at byte %d: %w", r.Op, r.Offset, err)
	}
	return err
}

// Read fills b.
func (v *Volume) Read(ctx context.Context, offset uint64, b Buffer) error {
	return v.do(ctx, b.request(block.OpRead, 0, offset))
}

// Write stores b. A later Flush makes it durable.
func (v *Volume) Write(ctx context.Context, offset uint64, b Buffer) error {
	return v.do(ctx, b.request(block.OpWrite, v.changes, offset))
}

// Flush makes every write durable that has ended.
func (v *Volume) Flush(ctx context.Context) error {
	return v.do(ctx, block.Request{Op: block.OpFlush})
}

// ReadFirst returns the first block.
func (v *Volume) ReadFirst(ctx context.Context) (Buffer, error) {
	b := Buffer{Data: make([]byte, v.BlockSize)}
	return b, v.Read(ctx, 0, b)
}

// WriteFirst durably writes the first blocks, which hold b, with another start.
func (v *Volume) WriteFirst(ctx context.Context, b Buffer, start []byte) error {
	b = Buffer{Data: slices.Concat(start, b.Data[len(start):])}
	return v.do(ctx, b.request(block.OpWrite, block.Durable, 0))
}

// zeroes is only ever read, so it takes no memory.
var zeroes [1 << 20]byte

// IsZero tells whether every byte is.
func IsZero(data []byte) bool {
	for ; len(data) > len(zeroes); data = data[len(zeroes):] {
		if !IsZero(data[:len(zeroes)]) {
			return false
		}
	}
	return bytes.Equal(data, zeroes[:len(data)])
}

// WriteZeroes frees the range where the device can, and otherwise writes it.
func (v *Volume) WriteZeroes(ctx context.Context, offset, length uint64) (err error) {
	for end := offset + length; offset < end && err == nil; offset += length {
		if v.noZeroes.Load() {
			length = min(end-offset, uint64(len(zeroes)))
			err = v.Write(ctx, offset, Buffer{Data: zeroes[:length]})
			continue
		}
		if length = min(end-offset, maxZeroes); !v.SplitsRanges {
			length = min(length, v.MaxWriteZeroes)
		}
		err = v.do(ctx, block.Request{Op: block.OpWriteZeroes, Flags: block.Unmap | v.changes, Offset: offset, Length: length})
		if errors.Is(err, errors.ErrUnsupported) {
			v.noZeroes.Store(true)
			length, err = 0, nil
		}
	}
	return err
}

// WriteSparse is Write with holes for the runs of zeroes. It skips those if the range is
// known to be blank.
func (v *Volume) WriteSparse(ctx context.Context, offset uint64, b Buffer, blank bool) (err error) {
	zeroAt := func(i int) bool { return IsZero(b.Data[i:min(i+sparseUnit, len(b.Data))]) }
	for from, to := 0, 0; from < len(b.Data) && err == nil; from = to {
		zero := zeroAt(from)
		for to += sparseUnit; to < len(b.Data) && zeroAt(to) == zero; {
			to += sparseUnit
		}
		switch to = min(to, len(b.Data)); {
		case !zero:
			err = v.Write(ctx, offset+uint64(from), b.Slice(from, to))
		case !blank:
			err = v.WriteZeroes(ctx, offset+uint64(from), uint64(to-from))
		}
	}
	return err
}

// Allocation tells whether the bytes from offset are known to be a hole, and for how many,
// up to length, that answer holds. The range need not be aligned.
func (v *Volume) Allocation(offset, length uint64) (run uint64, hole bool) {
	dev, ok := v.dev.(allocator)
	if !ok {
		return length, false
	}
	if run = dev.Hole(offset, length); run > 0 {
		return run, true
	}
	return dev.Data(offset, length), false
}

// IsHole tells whether the whole range is known to read as zeroes.
func (v *Volume) IsHole(offset, length uint64) bool {
	dev, ok := v.dev.(allocator)
	return ok && dev.Hole(offset, length) == length
}
