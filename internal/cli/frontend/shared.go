package frontend

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// sharedFile is memory that we share with the backend, beside the guest's.
type sharedFile struct {
	fd      int
	mapping []byte
	data    []byte
	payload []byte // of the message that hands it over
}

// mapShared takes over fd.
func mapShared(fd int, offset, size uint64, payload []byte) (*sharedFile, error) {
	mapping, err := unix.Mmap(fd, 0, int(offset+size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		closeFDs(fd)
		return nil, fmt.Errorf("map %d shared bytes at offset %d: %w", size, offset, err)
	}
	return &sharedFile{fd, mapping, mapping[min(offset, uint64(len(mapping))):], payload}, nil
}

func (f *sharedFile) close() {
	if f != nil {
		_ = unix.Munmap(f.mapping)
		closeFDs(f.fd)
	}
}

// sendInflight hands over the inflight area, after asking for one if we hold none.
func (vm *VM) sendInflight() error {
	if vm.inflight == nil {
		shape := Payload(uint16(len(vm.queues)), uint16(vm.options.QueueSize), uint32(0))
		reply, err := vm.Conn().Call(GetInflightFD, Payload(uint64(0), uint64(0), shape))
		if err != nil {
			return err
		}
		if len(reply.Payload) != 24 || len(reply.FDs) != 1 {
			closeFDs(reply.FDs...)
			return fmt.Errorf("%v: the reply has %d bytes and %d descriptors, not 24 and 1", GetInflightFD, len(reply.Payload), len(reply.FDs))
		}
		size, offset := le.Uint64(reply.Payload), le.Uint64(reply.Payload[8:])
		if vm.inflight, err = mapShared(reply.FDs[0], offset, size, Payload(size, offset, shape)); err != nil {
			return err
		}
	}
	return vm.Conn().Set(SetInflightFD, vm.inflight.payload, vm.inflight.fd)
}

func (vm *VM) dropInflight() {
	vm.inflight.close()
	vm.inflight = nil
}

// Inflight is the backend's inflight area, or nil. It is valid until Reset,
// MoveTo or Close.
func (vm *VM) Inflight() []byte {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if vm.inflight == nil {
		return nil
	}
	return vm.inflight.data
}

// StartLogging has the backend log the pages that it writes, as at the start of
// a migration. The log covers the memory that is plugged at this time.
func (vm *VM) StartLogging() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if vm.protocol&ProtocolLog == 0 || vm.offered&FeatureLogAll == 0 {
		return errors.New("the backend cannot log dirty pages")
	}
	regions := vm.memory.Regions()
	size := roundUp(int(regions[len(regions)-1].End()/pageSize), 64) / 8
	fd, err := newMemoryFile("dirty-log", size, false)
	if err != nil {
		return err
	}
	log, err := mapShared(fd, 0, uint64(size), Payload(uint64(size), uint64(0)))
	if err != nil {
		return err
	}
	return vm.switchLog(log)
}

// StopLogging ends logging, as when a migration is cancelled.
func (vm *VM) StopLogging() error {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	return vm.switchLog(nil)
}

func (vm *VM) switchLog(log *sharedFile) error {
	vm.log.close()
	vm.log = log
	if !vm.running {
		return nil
	}
	s := script{conn: vm.Conn()}
	if log != nil {
		s.do(vm.sendLog)
	}
	s.set(SetFeatures, vm.featurePayload())
	for _, q := range vm.queues {
		s.set(SetVringAddr, q.addresses(log != nil))
	}
	s.get(GetFeatures)
	return s.err
}

func (vm *VM) sendLog() error {
	_, err := vm.Conn().Call(SetLogBase, vm.log.payload, vm.log.fd)
	return err
}

// DirtyPages clears the log, and returns the guest addresses of the 4 KiB pages
// that were in it, in rising order.
func (vm *VM) DirtyPages() (pages []uint64) {
	vm.mu.Lock()
	defer vm.mu.Unlock()
	if vm.log == nil {
		return nil
	}
	words := view[atomic.Uint64](vm.log.data)
	for i := range words {
		if words[i].Load() == 0 {
			continue
		}
		for word := words[i].Swap(0); word != 0; word &= word - 1 {
			pages = append(pages, uint64(i*64+bits.TrailingZeros64(word))*pageSize)
		}
	}
	return pages
}
