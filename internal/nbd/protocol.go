package nbd

import (
	"encoding/binary"
	"strings"
)

// The names follow the NBD protocol document, less the prefix NBD_.

var be = binary.BigEndian

const (
	magicInit            = 0x4e42444d41474943 // "NBDMAGIC"
	magicOption          = 0x49484156454f5054 // "IHAVEOPT"
	magicOptionReply     = 0x0003e889045565a9
	magicRequest         = 0x25609513
	magicSimpleReply     = 0x67446698
	magicStructuredReply = 0x668e33ef
)

// Handshake flags, the server's and the client's alike.
const (
	flagFixedNewstyle = 1 << 0
	flagNoZeroes      = 1 << 1
)

// Transmission flags.
const (
	flagHasFlags        = 1 << 0
	flagReadOnly        = 1 << 1
	flagSendFlush       = 1 << 2
	flagSendWriteZeroes = 1 << 6
	flagCanMultiConn    = 1 << 8
)

const (
	optExportName      = 1
	optAbort           = 2
	optList            = 3
	optStartTLS        = 5
	optInfo            = 6
	optGo              = 7
	optStructuredReply = 8
	optListMetaContext = 9
	optSetMetaContext  = 10
)

const (
	repAck         = 1
	repServer      = 2
	repInfo        = 3
	repMetaContext = 4
	repErrUnsup    = 1<<31 + 1
	repErrInvalid  = 1<<31 + 3
	repErrUnknown  = 1<<31 + 6
	repErrTooBig   = 1<<31 + 9
)

const (
	infoExport    = 0
	infoName      = 1
	infoBlockSize = 3
)

const (
	cmdRead        = 0
	cmdWrite       = 1
	cmdDisc        = 2
	cmdFlush       = 3
	cmdTrim        = 4
	cmdWriteZeroes = 6
	cmdBlockStatus = 7

	cmdFlagNoHole = 1 << 1
	cmdFlagReqOne = 1 << 3
)

const (
	replyTypeOffsetData  = 1
	replyTypeBlockStatus = 5
	replyTypeError       = 1<<15 + 1

	replyFlagDone = 1 << 0
)

const (
	stateHole  = 1 << 0 // of base:allocation
	stateZero  = 1 << 1
	stateDirty = 1 << 0 // of qemu:dirty-bitmap:
)

// errno is an error value on the wire, whatever the host's numbers are.
type errno uint32

const (
	errPerm    errno = 1
	errIO      errno = 5
	errInvalid errno = 22
	errNoSpace errno = 28
)

const (
	optionHeaderSize    = 16
	requestSize         = 28
	exportNamePadding   = 124
	maxMinimumBlockSize = 64 << 10
	maxString           = 4096
	// QEMU drops the connection if an error chunk has more than 1000 bytes.
	maxErrorMessage = 900
)

func appendSimpleReply(b []byte, cookie uint64, code errno) []byte {
	b = be.AppendUint32(b, magicSimpleReply)
	b = be.AppendUint32(b, uint32(code))
	return be.AppendUint64(b, cookie)
}

func appendChunkHeader(b []byte, cookie uint64, replyType uint16, done bool, length int) []byte {
	var flags uint16
	if done {
		flags = replyFlagDone
	}
	b = be.AppendUint32(b, magicStructuredReply)
	b = be.AppendUint16(b, flags)
	b = be.AppendUint16(b, replyType)
	b = be.AppendUint64(b, cookie)
	return be.AppendUint32(b, uint32(length))
}

// wireString makes s what the protocol calls a string: UTF-8 without NUL.
func wireString(s string, limit int) string {
	return strings.ToValidUTF8(strings.ReplaceAll(s[:min(len(s), limit)], "\x00", ""), "")
}

// decoder takes fields from an option's data. Past the end it yields zeroes.
type decoder struct {
	data      []byte
	truncated bool
}

func (d *decoder) bytes(n uint32) []byte {
	if uint64(n) > uint64(len(d.data)) {
		d.data, d.truncated = nil, true
		return nil
	}
	field := d.data[:n]
	d.data = d.data[n:]
	return field
}

func (d *decoder) uint16() uint16 {
	if b := d.bytes(2); b != nil {
		return be.Uint16(b)
	}
	return 0
}

func (d *decoder) uint32() uint32 {
	if b := d.bytes(4); b != nil {
		return be.Uint32(b)
	}
	return 0
}

func (d *decoder) string() string { return string(d.bytes(d.uint32())) }

// complete tells whether the fields have filled the data exactly.
func (d *decoder) complete() bool { return !d.truncated && len(d.data) == 0 }
