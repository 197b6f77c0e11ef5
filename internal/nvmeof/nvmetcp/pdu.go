package nvmetcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// PDU types.
const (
	pduICReq     = 0
	pduICResp    = 1
	pduTerminate = 3
	pduCommand   = 4
	pduResponse  = 5
	pduH2CData   = 6
	pduC2HData   = 7
	pduR2T       = 9
)

// PDU flags. The first two are also the digest bits of ICReq and ICResp.
const (
	flagHeaderDigest = 1 << 0
	flagDataDigest   = 1 << 1
	flagLast         = 1 << 2
	flagSuccess      = 1 << 3
)

const (
	commonBytes  = 8
	headerBytes  = 24 // of every PDU but the next two
	commandBytes = commonBytes + 64
	initialBytes = 128 // ICReq and ICResp
	// maxAlignment is the most that a target may ask data to be aligned to.
	maxAlignment = 128
)

// header is the start of a PDU. The fields from id on are those of data PDUs and
// of R2T.
type header []byte

func (h header) kind() uint8     { return h[0] }
func (h header) flags() uint8    { return h[1] }
func (h header) size() int       { return int(h[2]) }
func (h header) dataOffset() int { return int(h[3]) }
func (h header) total() int64    { return int64(le.Uint32(h[4:])) }
func (h header) id() uint16      { return le.Uint16(h[8:]) }
func (h header) tag() uint16     { return le.Uint16(h[10:]) }
func (h header) offset() int64   { return int64(le.Uint32(h[12:])) }
func (h header) length() int64   { return int64(le.Uint32(h[16:])) }

// terms is what the two sides agreed on when they connected.
type terms struct {
	headerDigest, dataDigest int // bytes of each: 0 or 4
	alignment                int // of the data in our PDUs
	maxData                  int // in one H2CData PDU
}

func (o Options) digests() (bits uint8) {
	if o.HeaderDigest {
		bits |= flagHeaderDigest
	}
	if o.DataDigest {
		bits |= flagDataDigest
	}
	return bits
}

// initialRequest asks for no alignment, and for one R2T at a time per command.
func initialRequest(digests uint8) []byte {
	return (&[initialBytes]byte{0: pduICReq, 2: initialBytes, 4: initialBytes, 11: digests})[:]
}

var errNotNVMe = errors.New("it does not speak NVMe/TCP: check the port (usually 4420), and that the target does not require TLS")

// checkInitialHeader needs only the common header, which is all that a server of
// another protocol may ever send.
func checkInitialHeader(h header) error {
	switch {
	case h.kind() == pduTerminate && h.size() == headerBytes:
		return errors.New("it refused the NVMe/TCP handshake: see its log, and check that it does not require TLS")
	case h.kind() != pduICResp || h.size() != initialBytes || h.total() != initialBytes:
		return errNotNVMe
	}
	return nil
}

func parseInitialResponse(h header, digests uint8) (terms, error) {
	version, alignment, granted, maxData := le.Uint16(h[8:]), 4*(int(h[10])+1), h[11]&3, le.Uint32(h[12:])
	switch missing := digests &^ granted; {
	case version != 0:
		return terms{}, violation("it speaks version %d instead of 0", version)
	case missing&flagHeaderDigest != 0:
		return terms{}, errors.New("it refuses header digests: enable them there, or leave out --hdr-digest")
	case missing&flagDataDigest != 0:
		return terms{}, errors.New("it refuses data digests: enable them there, or leave out --data-digest")
	case granted != digests:
		return terms{}, errors.New("it insists on digests: add --hdr-digest and --data-digest")
	case alignment > maxAlignment:
		return terms{}, violation("it wants data aligned to %d bytes", alignment)
	case maxData < 4096 || maxData%4 != 0:
		return terms{}, violation("it takes %d bytes in a PDU", maxData)
	}
	return terms{
		headerDigest: crc32.Size * int(granted&1),
		dataDigest:   crc32.Size * int(granted>>1),
		alignment:    alignment,
		maxData:      int(min(maxData, directBytes)),
	}, nil
}

// seal completes a PDU header whose own fields are in buf, and returns it with
// its digest and padding.
func (t terms) seal(buf []byte, kind, flags uint8, size, data int) []byte {
	end, dataOffset, trailer := size+t.headerDigest, 0, 0
	if t.headerDigest != 0 {
		flags |= flagHeaderDigest
	}
	if data > 0 {
		end = (end + t.alignment - 1) / t.alignment * t.alignment
		dataOffset, trailer = end, t.dataDigest
		clear(buf[size:end])
	}
	if trailer != 0 {
		flags |= flagDataDigest
	}
	buf[0], buf[1], buf[2], buf[3] = kind, flags, uint8(size), uint8(dataOffset)
	le.PutUint32(buf[4:], uint32(end+data+trailer))
	if t.headerDigest != 0 {
		le.PutUint32(buf[size:], crc32.Checksum(buf[:size], castagnoli))
	}
	return buf[:end]
}

// nextHeader returns the header at the start of buf with its digest and padding,
// or nil if part of that has yet to arrive. Its lengths agree with each other.
func (t terms) nextHeader(buf []byte) (header, error) {
	if len(buf) < headerBytes {
		return nil, nil
	}
	h, end := header(buf), headerBytes+t.headerDigest
	switch kind := h.kind(); {
	case kind == pduTerminate:
		return nil, terminated(le.Uint16(h[8:]))
	case kind != pduResponse && kind != pduC2HData && kind != pduR2T:
		return nil, violation("it sent a PDU of type %d", kind)
	case h.size() != headerBytes:
		return nil, violation("a PDU of type %d has a header of %d bytes", kind, h.size())
	case (h.flags()&flagHeaderDigest != 0) != (t.headerDigest != 0):
		return nil, violation("a PDU's header digest is not as agreed")
	case len(buf) < end:
		return nil, nil
	case t.headerDigest != 0 && le.Uint32(h[headerBytes:]) != crc32.Checksum(h[:headerBytes], castagnoli):
		return nil, errHeaderDigest
	case kind != pduC2HData && h.total() != int64(end):
		return nil, violation("a PDU of type %d has %d bytes", kind, h.total())
	case kind != pduC2HData:
		return h[:end], nil
	case (h.flags()&flagDataDigest != 0) != (t.dataDigest != 0):
		return nil, violation("a PDU's data digest is not as agreed")
	case h.dataOffset() < end || h.total() != int64(h.dataOffset()+t.dataDigest)+h.length():
		return nil, violation("a PDU of %d bytes has %d bytes of data at byte %d", h.total(), h.length(), h.dataOffset())
	case len(buf) < h.dataOffset():
		return nil, nil
	}
	return h[:h.dataOffset()], nil
}

var (
	errHeaderDigest = errors.New("a header digest from the target is wrong: the network corrupts data")
	errDataDigest   = errors.New("a data digest from the target is wrong: the network corrupts data")
	errViolation    = errors.New("the target breaks the NVMe/TCP protocol")
)

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errViolation, fmt.Sprintf(format, args...))
}

func terminated(status uint16) error {
	reasons := [...]string{
		"no reason", "invalid header field", "PDU out of sequence", "wrong header digest",
		"data out of range", "too much data", "unsupported parameter",
	}
	if int(status) >= len(reasons) {
		return fmt.Errorf("the target ended the connection with status %#x", status)
	}
	return fmt.Errorf("the target ended the connection: %s", reasons[status])
}
