// Package nvmespec holds the wire formats of NVMe and NVMe over Fabrics. All
// fields are little-endian. Its parsers take bytes from an untrusted target.
package nvmespec

import (
	"encoding/binary"
	"math/bits"
)

var le = binary.LittleEndian

// Admin opcodes.
const (
	AdminGetLogPage  = 0x02
	AdminIdentify    = 0x06
	AdminSetFeatures = 0x09
	AdminGetFeatures = 0x0a
	AdminAsyncEvent  = 0x0c
	AdminKeepAlive   = 0x18
)

// I/O opcodes.
const (
	IOFlush       = 0x00
	IOWrite       = 0x01
	IORead        = 0x02
	IOWriteZeroes = 0x08
	IODataset     = 0x09
)

// OpFabrics is the opcode of all fabrics commands, on any queue.
const OpFabrics = 0x7f

// Fabrics command types.
const (
	FabricsPropertySet = 0x00
	FabricsConnect     = 0x01
	FabricsPropertyGet = 0x04
	FabricsAuthSend    = 0x05
	FabricsAuthReceive = 0x06
)

// Controller properties, and their bits.
const (
	PropCAP  = 0x00
	PropCC   = 0x14
	PropCSTS = 0x1c

	CCEnable       = 1<<0 | 6<<16 | 4<<20 // with 64-byte commands and 16-byte completions
	CCShutdown     = 1 << 14
	CSTSReady      = 1 << 0
	CSTSFatal      = 1 << 1
	CSTSShutdown   = 3 << 2
	CSTSShutdownOK = 2 << 2
)

// Feature identifiers.
const (
	FeatureQueues       = 0x07
	FeatureEvents       = 0x0b
	FeatureKeepAlive    = 0x0f
	FeatureHostBehavior = 0x16
)

// Identify data structures (CNS).
const (
	IdentifyNamespace      = 0x00
	IdentifyController     = 0x01
	IdentifyActiveList     = 0x02
	IdentifyDescriptors    = 0x03
	IdentifyControllerNVM  = 0x06
	IdentifyBytes          = 4096
	ChangedNamespacesBytes = 4096
)

// Log pages.
const (
	LogChangedNamespaces = 0x04
	LogANA               = 0x0c
	LogDiscovery         = 0x70
)

// Bits of OAES and of FeatureEvents.
const (
	EventNamespace = 1 << 8
	EventANA       = 1 << 11
	EventDiscovery = 1 << 31
)

// Bits of command dword 12 in writes and zeroings.
const (
	Deallocate      = 1 << 25
	ForceUnitAccess = 1 << 30
)

// SGL descriptor types, with their subtypes.
const (
	SGLInCapsule       = 0x01
	SGLList            = 0x31 // descriptors that follow the command in its capsule
	SGLKeyed           = 0x40
	SGLKeyedInvalidate = 0x4f
	SGLTransport       = 0x5a // data in NVMe/TCP PDUs
)

// MaxKeyedBytes is the most that a keyed descriptor's 24-bit length can say.
const MaxKeyedBytes = 1<<24 - 1

// SGL is one scatter-gather descriptor.
type SGL [16]byte

// SetKeyed describes remote memory.
func (s *SGL) SetKeyed(kind uint8, addr uint64, length, key uint32) {
	le.PutUint64(s[0:], addr)
	le.PutUint64(s[8:], uint64(length&MaxKeyedBytes)|uint64(key)<<24|uint64(kind)<<56)
}

// Keyed is the reverse of SetKeyed.
func (s *SGL) Keyed() (addr uint64, length, key uint32) {
	return le.Uint64(s[0:]), le.Uint32(s[8:]) & MaxKeyedBytes, le.Uint32(s[11:])
}

// SetUnkeyed describes data or descriptors that the transport carries.
func (s *SGL) SetUnkeyed(kind uint8, length uint32) {
	le.PutUint64(s[0:], 0)
	le.PutUint64(s[8:], uint64(length)|uint64(kind)<<56)
}

// Length is that of an unkeyed descriptor.
func (s *SGL) Length() uint32 { return le.Uint32(s[8:]) }

// Kind is the type and subtype.
func (s *SGL) Kind() uint8 { return s[15] }

// SQE is a submission queue entry.
type SQE [64]byte

// Reset starts a new command. Fabrics want the SGL flag even without data.
func (e *SQE) Reset(opcode uint8, nsid uint32) {
	*e = SQE{0: opcode, 1: 0x40}
	le.PutUint32(e[4:], nsid)
}

// Opcode is the command's opcode.
func (e *SQE) Opcode() uint8 { return e[0] }

// FabricsType is the type of an OpFabrics command.
func (e *SQE) FabricsType() uint8 { return e[4] }

// ID is the command identifier.
func (e *SQE) ID() uint16 { return le.Uint16(e[2:]) }

// SlotMask selects the bits of a command identifier that tell apart the open commands
// of a queue with so many entries. The bits above them count a slot's uses.
func SlotMask(entries int) uint16 { return uint16(1<<bits.Len(uint(entries-1)) - 1) }

// SetID sets the command identifier.
func (e *SQE) SetID(id uint16) { le.PutUint16(e[2:], id) }

// NSID is the namespace.
func (e *SQE) NSID() uint32 { return le.Uint32(e[4:]) }

// SGL is the data pointer.
func (e *SQE) SGL() *SGL { return (*SGL)(e[24:40]) }

// Dword is command dword n, from 10 to 15.
func (e *SQE) Dword(n int) uint32 { return le.Uint32(e[4*n:]) }

// SetDword sets command dword n.
func (e *SQE) SetDword(n int, v uint32) { le.PutUint32(e[4*n:], v) }

// Range is the blocks of a read, write or zeroing.
func (e *SQE) Range() (lba uint64, blocks uint32) {
	return le.Uint64(e[40:]), uint32(le.Uint16(e[48:])) + 1
}

// MaxBlocks is the most blocks that SetRange can say.
const MaxBlocks = 1 << 16

// SetRange sets the blocks of a read, write or zeroing, and the rest of dword 12.
func (e *SQE) SetRange(lba uint64, blocks, control uint32) {
	le.PutUint64(e[40:], lba)
	le.PutUint32(e[48:], (blocks-1)|control)
}

// CQE is a completion queue entry.
type CQE [16]byte

// NewCQE builds a completion.
func NewCQE(id uint16, status Status, result uint64) (e CQE) {
	le.PutUint64(e[0:], result)
	le.PutUint16(e[12:], id)
	le.PutUint16(e[14:], uint16(status)<<1)
	return e
}

// Result is the command-specific dwords 0 and 1.
func (e *CQE) Result() uint64 { return le.Uint64(e[0:]) }

// ID is the command identifier.
func (e *CQE) ID() uint16 { return le.Uint16(e[12:]) }

// Status is the status field.
func (e *CQE) Status() Status { return Status(le.Uint16(e[14:]) >> 1) }
