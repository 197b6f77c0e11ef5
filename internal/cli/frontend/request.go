package frontend

import "fmt"

// RequestType is what a virtio-blk request does (virtio 1.2, 5.2.6).
type RequestType uint32

// The types of request.
const (
	TypeRead        RequestType = 0
	TypeWrite       RequestType = 1
	TypeFlush       RequestType = 4
	TypeGetID       RequestType = 8
	TypeDiscard     RequestType = 11
	TypeWriteZeroes RequestType = 13
)

var requestNames = map[RequestType]string{
	TypeRead: "read", TypeWrite: "write", TypeFlush: "flush", TypeGetID: "get-id",
	TypeDiscard: "discard", TypeWriteZeroes: "write-zeroes",
}

func (t RequestType) String() string {
	if name, ok := requestNames[t]; ok {
		return name
	}
	return fmt.Sprintf("request type %d", uint32(t))
}

// Status is a request's last byte. Any but StatusOK serves as an error.
type Status uint8

// The statuses. StatusUnset is what the byte holds until the backend writes it.
const (
	StatusOK          Status = 0
	StatusIOError     Status = 1
	StatusUnsupported Status = 2
	StatusUnset       Status = 0xff
)

func (s Status) Error() string {
	switch s {
	case StatusOK:
		return "success"
	case StatusIOError:
		return "I/O error"
	case StatusUnsupported:
		return "unsupported"
	case StatusUnset:
		return "completed without a status"
	}
	return fmt.Sprintf("status %d", uint8(s))
}

// Request is one virtio-blk request. Nothing here checks it against the disk,
// so that tests can see the backend do that.
type Request struct {
	Type    RequestType
	Offset  uint64   // in bytes
	Buffers []Buffer // of a read, write or get-id
	Length  uint64   // of a discard or write-zeroes, in bytes
	Unmap   bool
	Tag     int // the caller's own

	// The result. After [Queue.Post] the status byte is the caller's, and Status
	// is StatusOK.
	Status     Status
	UsedLength uint32

	head, descs uint16
	open, raw   bool
}

// Head is the request's first descriptor, while it is open.
func (r *Request) Head() uint16 { return r.head }

// Err is the result of a completed request.
func (r *Request) Err() error {
	if r.Status == StatusOK {
		return nil
	}
	return fmt.Errorf("%v: %w", r, r.Status)
}

func (r *Request) String() string {
	length := r.Length
	for _, b := range r.Buffers {
		length += uint64(len(b.Data))
	}
	return fmt.Sprintf("%v of %d bytes at %d", r.Type, length, r.Offset)
}

// HeaderSize is the length of what PutHeader writes.
const HeaderSize = 16

// PutHeader writes a request's header at the start of b.
func PutHeader(b Buffer, t RequestType, sector uint64) {
	le.PutUint64(b.Data, uint64(t))
	le.PutUint64(b.Data[8:], sector)
}

// frame is the guest memory that a request needs beside its data. There is one
// for each head, a cache line long.
type frame struct {
	kind, _      uint32
	sector       uint64
	rangeSector  uint64
	rangeSectors uint32
	rangeFlags   uint32
	status       Status
	_            [31]byte
}

const (
	frameSize         = 64
	frameRangeOffset  = 16
	frameRangeSize    = 16
	frameStatusOffset = 32
)
