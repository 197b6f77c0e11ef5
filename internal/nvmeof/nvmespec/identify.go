package nvmespec

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
)

// MaxBlockSize is the largest logical block that we serve.
const MaxBlockSize = 64 << 10

// ErrShort is the result of parsing data that ends too soon.
var ErrShort = errors.New("the target's data is cut short")

// Controller is what we use of Identify Controller.
type Controller struct {
	Serial, Model, Firmware string
	OUI                     uint32 // of its maker
	Subsystem               string

	TransferBytes int  // the most in one command; 0 for any number
	Commands      int  // the most outstanding on a queue; 0 if unstated
	CapsuleBytes  int  // of data in an I/O command's capsule
	Descriptors   int  // keyed ones in a command; 0 for any number
	DwordAligned  bool // a descriptor's address and length must be multiples of 4

	Events        uint32 // OAES
	VolatileCache bool
	Discard       bool
	WriteZeroes   bool
	Reservations  bool

	KeepAliveStep     time.Duration // KAS, the granularity of its timer
	TrafficKeepsAlive bool          // TBKAS
	QuiesceTime       time.Duration // CQT
	RetryDelays       [3]time.Duration

	ANA           bool // it reports asymmetric access
	ANAChangeTime time.Duration
}

// ParseController decodes Identify Controller.
func ParseController(d []byte, caps Capabilities) (Controller, error) {
	if len(d) < IdentifyBytes {
		return Controller{}, ErrShort
	}
	oncs := le.Uint16(d[520:])
	c := Controller{
		Serial: text(d[4:24]), Model: text(d[24:64]), Firmware: text(d[64:72]), Subsystem: text(d[768:1024]),
		OUI:               le.Uint32(d[72:]) >> 8,
		Reservations:      oncs&(1<<5) != 0,
		KeepAliveStep:     time.Duration(le.Uint16(d[320:])) * 100 * time.Millisecond,
		TransferBytes:     pages(d[77], caps),
		Commands:          int(le.Uint16(d[514:])),
		Descriptors:       int(d[1803]),
		DwordAligned:      d[536]&2 != 0,
		Events:            le.Uint32(d[92:]),
		VolatileCache:     d[525]&1 != 0,
		Discard:           oncs&(1<<2) != 0,
		WriteZeroes:       oncs&(1<<3) != 0,
		TrafficKeepsAlive: d[96]&(1<<6) != 0,
		QuiesceTime:       time.Duration(le.Uint16(d[386:])) * time.Millisecond,
	}
	for i := range c.RetryDelays {
		c.RetryDelays[i] = time.Duration(le.Uint16(d[128+2*i:])) * 100 * time.Millisecond
	}
	// Data at an offset in the capsule is a dialect that we do without.
	const addressIsOffset, mostCapsuleBytes = 1 << 20, 1 << 20
	if le.Uint32(d[536:])&addressIsOffset != 0 && le.Uint16(d[1800:]) == 0 {
		c.CapsuleBytes = int(min(max(int64(le.Uint32(d[1792:]))*16-64, 0), mostCapsuleBytes))
	}
	if c.ANA = d[76]&(1<<3) != 0; c.ANA {
		c.ANAChangeTime = time.Duration(d[342]) * time.Second
	}
	return c, nil
}

// pages decodes a limit in the form of MDTS. One past a gigabyte is no limit.
func pages(exponent uint8, caps Capabilities) int {
	shift := uint(exponent) + caps.PageShift()
	if exponent == 0 || shift > 30 {
		return 0
	}
	return 1 << shift
}

// CommandLimits is what we use of the NVM command set's Identify Controller. A
// zero is no limit.
type CommandLimits struct {
	WriteZeroesBytes int
	DiscardBlocks    uint32
}

// ParseCommandLimits decodes IdentifyControllerNVM.
func ParseCommandLimits(d []byte, caps Capabilities) (CommandLimits, error) {
	if len(d) < IdentifyBytes {
		return CommandLimits{}, ErrShort
	}
	l := CommandLimits{WriteZeroesBytes: pages(d[1], caps), DiscardBlocks: le.Uint32(d[4:])}
	if total := le.Uint64(d[8:]); total != 0 && total <= math.MaxUint32 && (l.DiscardBlocks == 0 || uint32(total) < l.DiscardBlocks) {
		l.DiscardBlocks = uint32(total)
	}
	return l, nil
}

// Namespace is what we use of Identify Namespace and of its descriptors.
type Namespace struct {
	Size              uint64 // in bytes
	BlockSize         uint32
	PhysicalBlockSize uint32
	OptimalIOSize     uint32 // 0 if unstated
	DiscardAlignment  uint32 // 0 if unstated
	MetadataBytes     uint16
	ReadOnly          bool
	ZeroesMayUnmap    bool
	ANAGroup          uint32
	WriteExclusive    bool // it offers that type of reservation
	CanPersist        bool // its reservations can survive a power loss

	CommandSet  uint8 // 0 for plain blocks
	UUID, NGUID [16]byte
	EUI64       [8]byte
}

// ErrInactive is the result of parsing a namespace that does not exist.
var ErrInactive = errors.New("the namespace is not active")

// ParseNamespace decodes Identify Namespace.
func ParseNamespace(d []byte) (Namespace, error) {
	if len(d) < IdentifyBytes {
		return Namespace{}, ErrShort
	}
	blocks := le.Uint64(d)
	if blocks == 0 {
		return Namespace{}, ErrInactive
	}
	index := int(d[26] & 0xf)
	if d[25] >= 16 {
		index |= int(d[26]>>5&3) << 4
	}
	format := d[128+4*index:]
	shift := format[2]
	if shift < 9 || shift > 16 {
		return Namespace{}, fmt.Errorf("its blocks are 2^%d bytes long; format it with blocks of 512 to %d bytes", shift, MaxBlockSize)
	}
	if blocks > math.MaxInt64>>shift {
		return Namespace{}, fmt.Errorf("it claims %d blocks, more than can be addressed", blocks)
	}
	ns := Namespace{
		Size: blocks << shift, BlockSize: 1 << shift, PhysicalBlockSize: 1 << shift,
		MetadataBytes:  le.Uint16(format),
		ReadOnly:       d[99]&1 != 0,
		ZeroesMayUnmap: d[33]&15 == 9,
		ANAGroup:       le.Uint32(d[92:]),
		WriteExclusive: d[31]&2 != 0, CanPersist: d[31]&1 != 0,
		NGUID: [16]byte(d[104:]), EUI64: [8]byte(d[120:]),
	}
	if d[24]&(1<<4) != 0 {
		// These count blocks from zero, and are hints: an odd one is dropped.
		hint := func(at int) uint32 { return uint32(min((uint64(le.Uint16(d[at:]))+1)<<shift, 1<<30)) }
		// Guests take a physical block to be written whole or not at all, so it is no
		// larger than the atomic unit (NAWUPF). Some refuse one above 4 KiB.
		const mostPhysical = 4096
		granularity, atomic := hint(64), ns.BlockSize
		if d[24]&(1<<1) != 0 {
			atomic = hint(36)
		}
		if size := min(granularity, atomic, mostPhysical); size&(size-1) == 0 && granularity%size == 0 {
			ns.PhysicalBlockSize = max(size, ns.BlockSize)
		}
		if size := hint(72); size > ns.BlockSize {
			ns.OptimalIOSize = size
		} else if granularity > ns.PhysicalBlockSize && granularity&(granularity-1) == 0 {
			ns.OptimalIOSize = granularity
		}
		ns.DiscardAlignment = hint(68)
	}
	return ns, nil
}

// ParseDescriptors adds the namespace's identification descriptors.
func (ns *Namespace) ParseDescriptors(d []byte) error {
	for len(d) >= 4 && d[1] != 0 {
		kind, length := d[0], int(d[1])
		if 4+length > len(d) {
			return ErrShort
		}
		var commandSet [1]byte
		field := map[uint8][]byte{1: ns.EUI64[:], 2: ns.NGUID[:], 3: ns.UUID[:], 4: commandSet[:]}[kind]
		if field != nil && len(field) != length {
			return fmt.Errorf("its identifier of type %d is %d bytes long instead of %d", kind, length, len(field))
		}
		copy(field, d[4:])
		ns.CommandSet = max(ns.CommandSet, commandSet[0])
		d = d[4+length:]
	}
	return nil
}

// ParseNamespaceList decodes a list of namespace identifiers.
func ParseNamespaceList(d []byte) (ids []uint32) {
	for ; len(d) >= 4 && le.Uint32(d) != 0; d = d[4:] {
		ids = append(ids, le.Uint32(d))
	}
	return ids
}

// text decodes a padded string, and keeps the target from writing control
// characters into our logs.
func text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return strings.Map(func(r rune) rune {
		if r < ' ' || r >= 0x7f && r < 0xa0 {
			return '?'
		}
		return r
	}, strings.TrimSpace(string(field)))
}
