package nbd

import (
	"context"
	"fmt"
	"math/bits"
	"strconv"
	"strings"
)

// Device holds an export's data, and is safe for concurrent use. Offsets and lengths
// are within the export, never empty, and may be unaligned.
//
// A call's context ends when its connection does.
type Device interface {
	// Read lends a buffer with the data, and the server calls release once it has sent
	// it. Read may block until a buffer is free. After an error nothing is released.
	Read(ctx context.Context, offset uint64, length int) (data []byte, release func(), err error)
	// Allocation tells whether the bytes from offset are known to be a hole that reads
	// as zeroes, and how far (1..length) that answer holds.
	Allocation(offset, length uint64) (run uint64, hole bool, err error)
}

// Writer makes an export writable, if its Device is one. Offsets and lengths are
// multiples of [Export.BlockSize].
type Writer interface {
	// Write must not keep data.
	Write(ctx context.Context, offset uint64, data []byte) error
	WriteZeroes(ctx context.Context, offset, length uint64) error
	// Flush makes durable every write that has returned, on any connection.
	Flush(ctx context.Context) error
}

// Bitmap is a dirty bitmap, and is safe for concurrent use.
type Bitmap interface {
	// Run tells whether the bytes from offset are dirty, and how far (1..length) that holds.
	Run(offset, length uint64) (run uint64, dirty bool)
}

// Export is a disk that clients select by name.
type Export struct {
	Name      string
	Size      uint64
	BlockSize uint32 // a power of two, up to 64 KiB; a read-only export may leave it 0
	Device    Device
	Bitmaps   map[string]Bitmap // each is the context qemu:dirty-bitmap:NAME
}

func (e *Export) validate() error {
	if _, writable := e.Device.(Writer); !writable && e.BlockSize == 0 {
		return nil
	}
	if bits.OnesCount32(e.BlockSize) != 1 || e.BlockSize > maxMinimumBlockSize {
		return fmt.Errorf("NBD export %q: block size %d is not a power of two up to %d", e.Name, e.BlockSize, maxMinimumBlockSize)
	}
	return nil
}

func (e *Export) transmissionFlags() uint16 {
	if _, writable := e.Device.(Writer); writable {
		return flagHasFlags | flagCanMultiConn | flagSendFlush | flagSendWriteZeroes
	}
	return flagHasFlags | flagCanMultiConn | flagReadOnly
}

// minimumBlockSize is 1 for a read-only export, because libnbd refuses to send a request
// that is not aligned to it, and extents would have to be aligned too.
func (e *Export) minimumBlockSize() uint32 {
	if _, writable := e.Device.(Writer); writable {
		return e.BlockSize
	}
	return 1
}

func (s *Server) findExport(name string) (*Export, error) {
	if name == "" && len(s.Exports) == 1 {
		return &s.Exports[0], nil
	}
	names := make([]string, len(s.Exports))
	for i := range s.Exports {
		if s.Exports[i].Name == name {
			return &s.Exports[i], nil
		}
		names[i] = strconv.Quote(s.Exports[i].Name)
	}
	return nil, fmt.Errorf("no export is named %.64q; the exports are: %s", name, strings.Join(names, ", "))
}
