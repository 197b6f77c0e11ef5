package frontend

import (
	"bytes"
	"fmt"
)

const (
	scratchSize = 256 << 10
	serialSize  = 20
)

// ReadAt reads whole sectors through queue 0.
func (vm *VM) ReadAt(p []byte, offset int64) (int, error) { return vm.transfer(TypeRead, p, offset) }

// WriteAt writes whole sectors through queue 0.
func (vm *VM) WriteAt(p []byte, offset int64) (int, error) { return vm.transfer(TypeWrite, p, offset) }

func (vm *VM) transfer(t RequestType, p []byte, offset int64) (done int, err error) {
	if offset%SectorSize != 0 {
		return 0, fmt.Errorf("offset %d is not at the start of a sector", offset)
	}
	for done < len(p) {
		b, err := vm.scratchBuffer(len(p) - done)
		if err != nil {
			return done, err
		}
		if t == TypeWrite {
			copy(b.Data, p[done:])
		} else {
			copy(b.Data, bytes.Repeat([]byte{0xa5}, len(b.Data))) // shows a read that moves nothing
		}
		if err := vm.Queue(0).Do(&Request{Type: t, Offset: uint64(offset) + uint64(done), Buffers: []Buffer{b}}); err != nil {
			return done, err
		}
		if t == TypeRead {
			copy(p[done:], b.Data)
		}
		done += len(b.Data)
	}
	return done, nil
}

// scratchBuffer is up to n bytes of guest memory, aligned to a page.
func (vm *VM) scratchBuffer(n int) (_ Buffer, err error) {
	if vm.scratch.Data == nil {
		if vm.scratch, err = vm.memory.Alloc(scratchSize, pageSize); err != nil {
			return Buffer{}, err
		}
	}
	if limit := int(vm.Config().MaxSegmentSize); limit >= pageSize {
		n = min(n, limit/pageSize*pageSize)
	}
	return vm.scratch.Slice(0, min(n, scratchSize)), nil
}

// Flush sends a flush through queue 0.
func (vm *VM) Flush() error { return vm.Queue(0).Do(&Request{Type: TypeFlush}) }

// Discard sends one discard through queue 0.
func (vm *VM) Discard(offset, length uint64) error {
	return vm.Queue(0).Do(&Request{Type: TypeDiscard, Offset: offset, Length: length})
}

// WriteZeroes sends one write-zeroes through queue 0.
func (vm *VM) WriteZeroes(offset, length uint64, unmap bool) error {
	return vm.Queue(0).Do(&Request{Type: TypeWriteZeroes, Offset: offset, Length: length, Unmap: unmap})
}

// Serial asks for the disk's serial number through queue 0.
func (vm *VM) Serial() (string, error) {
	b, err := vm.scratchBuffer(serialSize)
	if err != nil {
		return "", err
	}
	clear(b.Data)
	err = vm.Queue(0).Do(&Request{Type: TypeGetID, Buffers: []Buffer{b}})
	serial, _, _ := bytes.Cut(b.Data, []byte{0})
	return string(serial), err
}
