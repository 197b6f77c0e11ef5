package verbs

import (
	"fmt"
	"unsafe"
)

// The types and constants here mirror those of libibverbs and of batch.h, so
// that slices of them cross to C as they are. queuepair.go asserts the sizes.

// Access is a set of rights to memory.
type Access uint32

// The rights.
const (
	LocalWrite      Access = 1 << 0
	RemoteWrite     Access = 1 << 1
	RemoteRead      Access = 1 << 2
	BindWindows     Access = 1 << 4
	OnDemand        Access = 1 << 6
	HugePages       Access = 1 << 7  // with OnDemand: all pages that will be used are huge
	RelaxedOrdering Access = 1 << 20 // ignored where it is unsupported
)

// Region is registered memory.
type Region struct {
	Handle              uintptr
	LocalKey, RemoteKey uint32
}

// Window is a key that can be bound to part of a region, and revoked.
type Window struct {
	Handle uintptr
	Key    uint32
}

// Rotate picks the key for the next bind. Only its low byte is ours to choose.
func (w *Window) Rotate() { w.Key = w.Key&^0xff | (w.Key+1)&0xff }

// MaxListEntries is the most ranges under one list key.
const MaxListEntries = 52

// ListKey is a key whose addresses count from 0 through a list of ranges, which may lie in
// any regions. It is rotated and revoked like a window, but any queue pair of the device may use it.
type ListKey struct {
	Window
	Entries *[MaxListEntries]SGE // read when OpConfigure is posted
}

// Address is where the device finds mem[0].
func Address(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

// SGE is a range of local memory.
type SGE struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// Receive is a buffer for one incoming message.
type Receive struct {
	ID  uint64
	SGE SGE
}

// Op is what a work request does.
type Op uint8

// The operations.
const (
	OpWrite          Op = 0 // SGEs to Addr and Key
	OpSend           Op = 2
	OpRead           Op = 4  // Addr and Key to SGEs
	OpInvalidate     Op = 7  // our own Key
	OpBind           Op = 8  // Window, as Key, to Addr and Length of Region, with Access
	OpSendInvalidate Op = 9  // and revoke the peer's Key
	OpConfigure      Op = 11 // the list key Window, as Key, over Count of its entries, with Access
)

// Flags refine a work request.
type Flags uint8

// The flags.
const (
	Signaled Flags = 1 << 1 // report success too, not only failure
	Inline   Flags = 1 << 3 // copy the only SGE during Post
)

// MaxSGEs is the most parts in one work request.
const MaxSGEs = 5

// SendWR is a request for the send queue.
type SendWR struct {
	ID             uint64
	Addr           uint64
	Window, Region uintptr
	Key, Length    uint32
	Access         Access
	Op             Op
	Flags          Flags
	Count          uint8 // of SGEs
	SGEs           [MaxSGEs]SGE
}

// Completion ends a SendWR or a Receive. After a failure only ID, Status and VendorError count.
type Completion struct {
	ID          uint64
	Status      Status
	_           uint32
	VendorError uint32
	Length      uint32 // of a received message
	Invalidated uint32 // the key that the message revoked
	_           [2]uint32
	Flags       uint32
	_           [2]uint32
}

// Err is nil after a success.
func (c *Completion) Err() error {
	switch {
	case c.Status == 0:
		return nil
	case c.VendorError == 0:
		return c.Status
	}
	return fmt.Errorf("%w, vendor error %#x", c.Status, c.VendorError)
}

// Bits of Completion.Flags that say a message revoked a key. Soft-RoCE passes
// on the kernel's value, which to every other device means a good checksum.
const (
	FlagInvalidated       = 1 << 3
	FlagInvalidatedKernel = 1 << 2
)

// Status is a completion's result; 0 is success.
type Status uint32

// The failures that have names here.
const (
	StatusLocalLength     Status = 1
	StatusLocalProtection Status = 4
	StatusFlushed         Status = 5
	StatusBind            Status = 6
	StatusRemoteInvalid   Status = 9
	StatusRemoteAccess    Status = 10
	StatusRemoteOperation Status = 11
	StatusRetries         Status = 12
	StatusNotReady        Status = 13
)

var statusNames = map[Status]string{
	StatusLocalLength:     "the peer sent an oversized message",
	StatusLocalProtection: "the device refused a local buffer",
	StatusFlushed:         "the queue pair was shut down",
	StatusBind:            "the device refused to bind a window",
	StatusRemoteInvalid:   "the peer found a request invalid",
	StatusRemoteAccess:    "the peer refused a key",
	StatusRemoteOperation: "the peer could not carry out a request",
	StatusRetries:         "the peer stopped acknowledging packets",
	StatusNotReady:        "the peer has no receive buffer",
}

func (s Status) Error() string {
	name, ok := statusNames[s]
	if !ok {
		name = "a work request failed"
	}
	return fmt.Sprintf("%s (RDMA status %d)", name, uint32(s))
}
