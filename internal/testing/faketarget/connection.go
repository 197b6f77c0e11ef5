package faketarget

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// PDU types.
const (
	pduICReq    = 0
	pduICResp   = 1
	pduCommand  = 4
	pduResponse = 5
	pduH2CData  = 6
	pduC2HData  = 7
	pduR2T      = 9
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errHost    = errors.New("the host breaks the NVMe/TCP protocol")
)

// connection is one queue's socket.
type connection struct {
	listener *Listener
	socket   *net.TCPConn
	queue    *Queue

	in                       *bufio.Reader
	headerDigest, dataDigest bool
	writes                   map[uint16]*transfer // that wait for data
}

// transfer is a write's progress.
type transfer struct {
	*Call
	received, asked int
}

func (c *connection) reset() {
	_ = c.socket.SetLinger(0)
	_ = c.socket.Close()
}

// send is atomic: Go finishes one Write on a socket before it starts the next.
func (c *connection) send(raw []byte) { _, _ = c.socket.Write(raw) }

func (c *connection) serve() {
	c.in = bufio.NewReader(c.socket)
	err := c.handshake()
	for err == nil {
		err = c.next()
	}
	if errors.Is(err, errHost) {
		c.listener.server.t.Error(err)
	}
}

func (c *connection) read(n int) ([]byte, error) {
	b := make([]byte, n)
	_, err := io.ReadFull(c.in, b)
	return b, err
}

func (c *connection) handshake() error {
	framing := c.listener.server.framing
	h, err := c.read(128)
	if err != nil {
		return err
	}
	if h[0] != pduICReq || h[2] != 128 || le.Uint32(h[4:]) != 128 || le.Uint16(h[8:]) != 0 {
		return fmt.Errorf("%w: ICReq is % x", errHost, h[:16])
	}
	if framing.NoDigests {
		h[11] = 0
	}
	c.headerDigest, c.dataDigest = h[11]&1 != 0, h[11]&2 != 0
	h[0], h[10] = pduICResp, byte(framing.Alignment/4-1)
	le.PutUint32(h[12:], uint32(framing.MaxH2CData))
	c.send(h)
	return nil
}

// next handles one PDU.
func (c *connection) next() error {
	common, err := c.in.Peek(8)
	if err != nil {
		return err
	}
	kind, size, dataOffset, total := common[0], int(common[2]), int(common[3]), int(le.Uint32(common[4:]))
	known := kind == pduCommand && size == 72 || kind == pduH2CData && size == 24
	if !known || total < size || total > 8<<20 {
		return fmt.Errorf("%w: a PDU starts with % x", errHost, common)
	}
	pdu, err := c.read(total)
	if err != nil {
		return err
	}
	var data []byte
	if end := total - int(bit(c.dataDigest, 2)); dataOffset != 0 && dataOffset < end {
		data = pdu[dataOffset:end]
	}
	// Flags, lengths, padding and digests are right if we would frame it the same.
	if string(pdu) != string(c.pdu(kind, pdu[1]&Last, pdu[8:size], data)) {
		return fmt.Errorf("%w: a PDU with the header % x is badly framed", errHost, pdu[:size])
	}
	if kind == pduCommand {
		return c.command(spec.SQE(pdu[8:]), data)
	}
	return c.data(pdu[:size], data)
}

func (c *connection) command(entry spec.SQE, data []byte) error {
	call := &Call{Entry: entry, Data: data, Listener: c.listener, connection: c}
	room := 8192
	c.listener.server.Do(func(s *Subsystem) {
		if call.Queue = c.queue.ID(); call.Queue != 0 && entry.Opcode() != spec.OpFabrics {
			room = int(s.IOCCSZ)*16 - 64
		}
	})
	switch kind, length := entry.SGL().Kind(), int(entry.SGL().Length()); {
	case kind == spec.SGLInCapsule && length == len(data) && length <= room && !call.toHost():
	case kind != spec.SGLTransport || len(data) != 0 || length > 4<<20:
		return fmt.Errorf("%w: descriptor %#x of %d bytes comes with %d", errHost, kind, length, len(data))
	case length > 0 && !call.toHost():
		call.Data = make([]byte, length)
		c.writes[entry.ID()] = &transfer{Call: call}
		c.askForData(c.writes[entry.ID()])
		return nil
	default:
		call.Data = make([]byte, length)
	}
	c.dispatch(call)
	return nil
}

func (c *connection) askForData(w *transfer) {
	w.asked = min(w.received+cmp.Or(c.listener.server.framing.R2TBytes, len(w.Data)), len(w.Data))
	c.send(w.R2TPDU(w.received, w.asked-w.received))
}

func (c *connection) data(h, data []byte) error {
	id := le.Uint16(h[8:])
	w := c.writes[id]
	if w == nil || string(h[8:]) != string(transferFields(id, ^id, w.received, len(data))) ||
		len(data) > min(w.asked-w.received, c.listener.server.framing.MaxH2CData) ||
		(h[1]&Last != 0) != (w.received+len(data) == w.asked) {
		return fmt.Errorf("%w: nobody asked for the data behind % x", errHost, h)
	}
	switch w.received += copy(w.Data[w.received:], data); w.received {
	case len(w.Data):
		delete(c.writes, id)
		c.dispatch(w.Call)
	case w.asked:
		c.askForData(w)
	}
	return nil
}

func (c *connection) dispatch(call *Call) {
	s := c.listener.server
	s.mu.Lock()
	hook, dead := s.hook, c.queue.Dead()
	var refusal spec.Status
	if !dead {
		refusal = c.queue.Admit(&call.Entry)
	}
	s.mu.Unlock()
	switch {
	case dead: // ghosts come from hooks alone, not from what was still in the socket
	case refusal != spec.StatusOK:
		call.Fail(refusal)
	case hook == nil || !hook(call):
		call.Finish()
	}
}

func transferFields(id, tag uint16, offset, length int) []byte {
	fields := le.AppendUint16(le.AppendUint16(nil, id), tag)
	return le.AppendUint64(le.AppendUint32(fields, uint32(offset)), uint64(length))
}

func (c *connection) responsePDU(cqe spec.CQE) []byte { return c.pdu(pduResponse, 0, cqe[:], nil) }

func (c *connection) pdu(kind, flags uint8, fields, data []byte) []byte {
	size, digested := 8+len(fields), c.dataDigest && len(data) > 0
	start := size + int(bit(c.headerDigest, 2))
	for len(data) > 0 && start%c.listener.server.framing.Alignment != 0 {
		start++
	}
	pdu := append(make([]byte, start, start+len(data)+4), data...)
	if digested {
		pdu = le.AppendUint32(pdu, crc32.Checksum(data, castagnoli))
	}
	pdu[0], pdu[1], pdu[2] = kind, flags|bit(c.headerDigest, 0)|bit(digested, 1), byte(size)
	if len(data) > 0 {
		pdu[3] = byte(start)
	}
	le.PutUint32(pdu[4:], uint32(len(pdu)))
	copy(pdu[8:], fields)
	if c.headerDigest {
		le.PutUint32(pdu[size:], crc32.Checksum(pdu[:size], castagnoli))
	}
	return pdu
}
