package frontend

import (
	"cmp"
	"sync/atomic"
	"unsafe"
)

// Desc is a split ring's descriptor (virtio 1.2, 2.7.5).
type Desc struct {
	Addr  uint64
	Len   uint32
	Flags uint16
	Next  uint16
}

// The flags of a descriptor.
const (
	DescNext     = 1
	DescWrite    = 2
	DescIndirect = 4
)

const (
	descSize = 16

	availNoInterrupt = 1
	usedNoNotify     = 1
)

var _ [descSize]byte = [unsafe.Sizeof(Desc{})]byte{}

// Readable is a descriptor through which the backend reads b.
func (b Buffer) Readable() Desc { return Desc{Addr: b.Addr, Len: uint32(len(b.Data))} }

// Writable is a descriptor through which the backend writes b.
func (b Buffer) Writable() Desc {
	return Desc{Addr: b.Addr, Len: uint32(len(b.Data)), Flags: DescWrite}
}

// PutDescs writes an indirect table at the start of b, exactly as given.
func PutDescs(b Buffer, descs ...Desc) { copy(b.Data, Payload(descs)) }

type usedElem struct{ id, length uint32 }

// ring is the driver's view of a split ring in guest memory.
type ring struct {
	descArea, availArea, usedArea Buffer

	desc  []Desc
	avail []uint16
	used  []usedElem
	// Go has no 16-bit atomics. A head is a ring's flags and index together, and
	// each event index has padding after it.
	availHead, usedHead   *atomic.Uint32
	usedEvent, availEvent *atomic.Uint32
}

func newRing(m *Memory, size int) (ring, error) {
	descArea, err1 := m.Alloc(size*descSize, pageSize)
	availArea, err2 := m.Alloc(4+2*size+4, cacheLinePair)
	usedArea, err3 := m.Alloc(4+8*size+4, cacheLinePair)
	if err := cmp.Or(err1, err2, err3); err != nil {
		return ring{}, err
	}
	return ring{
		descArea: descArea, availArea: availArea, usedArea: usedArea,
		desc:       view[Desc](descArea.Data),
		avail:      view[uint16](availArea.Data[4:])[:size],
		used:       view[usedElem](usedArea.Data[4:])[:size],
		availHead:  &view[atomic.Uint32](availArea.Data)[0],
		usedHead:   &view[atomic.Uint32](usedArea.Data)[0],
		usedEvent:  &view[atomic.Uint32](availArea.Data[4+2*size:])[0],
		availEvent: &view[atomic.Uint32](usedArea.Data[4+8*size:])[0],
	}, nil
}

// cacheLinePair keeps what each side writes apart; CPUs fetch lines in pairs.
const cacheLinePair = 128

// view is b as values of a type without pointers. The caller has aligned b.
func view[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))/unsafe.Sizeof(*new(T)))
}
