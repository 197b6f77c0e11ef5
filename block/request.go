package block

import (
	"errors"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Op is what a request does.
type Op uint8

// The operations. Only OpRead and OpWrite have segments; OpFlush has no range.
const (
	OpRead Op = iota
	OpWrite
	OpFlush // makes every write durable that completed before it, on any queue
	OpDiscard
	OpWriteZeroes
)

// Modifies tells whether the operation changes the disk's contents.
func (o Op) Modifies() bool { return o == OpWrite || o == OpDiscard || o == OpWriteZeroes }

func (o Op) String() string {
	if o > OpWriteZeroes {
		return "unknown"
	}
	return [...]string{"read", "write", "flush", "discard", "write_zeroes"}[o]
}

// Flags refine an operation.
type Flags uint8

const (
	// Durable asks that the change survive a power loss once it has completed.
	Durable Flags = 1 << iota
	// Unmap lets OpWriteZeroes free the blocks.
	Unmap
	// Replay marks a request that an earlier process left open, and may have
	// sent to storage already. See [Fencer].
	Replay
	// Merged marks a write that carries old data around the new, from a
	// read-modify-write. If its fate becomes unknown, it is not sent again
	// while the first attempt can still land.
	Merged
)

// Segment is one contiguous piece of a request's buffer. It is never empty.
type Segment struct {
	Data []byte
	// Region holds Data, at Offset bytes from the region's start. It is nil
	// for the process's own memory, which is never shown to a NIC.
	Region *guestmem.Region
	Offset uint64
}

// Request is one operation on a disk. From Submit until Poll returns it, it
// belongs to the queue, which changes only Err, Stamp and Waits.
//
// The submitter has checked it: the range is not empty, is aligned to the block
// size, and lies within the disk and the device's limits; the segments add up to
// Length; and the device supports the operation. A device that learns otherwise
// from trying a discard or zeroing sets an Err that wraps [errors.ErrUnsupported].
type Request struct {
	Op       Op
	Flags    Flags
	Source   uint16 // the virtqueue that it came from; a limit is shared fairly among these
	Tag      uint32 // the submitter's own
	Offset   uint64 // in bytes
	Length   uint64 // in bytes
	Segments []Segment
	Err      error // nil on success; the queue always sets it
	Stamp    int64 // for a queue that times requests; others leave it alone
	Waits    Waits // a queue that holds it back adds to these; the one that times it clears them
}

// ErrCanceled is the result of a request that [Queue.Cancel] cut short. Any part
// of it may have happened, and it is safe to submit it again.
var ErrCanceled = errors.New("request canceled")
