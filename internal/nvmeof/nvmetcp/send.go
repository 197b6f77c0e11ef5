package nvmetcp

import (
	"hash/crc32"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// outgoing is a slot's PDU. There is at most one: the target can ask for data
// only after it has the command, and for more only after it has that data.
type outgoing struct {
	queued bool
	next   *slot // in the send queue

	// What is left to send: a header, the bytes [from, slot.moved), a digest.
	head    []byte
	from    int
	trailer []byte

	asked int    // the end of the data that the target has asked for
	tag   uint16 // of its R2T

	headBuffer    [maxAlignment + commandBytes]byte
	trailerBuffer [crc32.Size]byte
}

// sender is the queue of PDUs that the kernel has yet to take.
type sender struct {
	first, last *slot
	blocked     bool // the socket is full, and will wake the waiter
}

// sendBytes ends a batch. A socket seldom has room for more.
const sendBytes = 2 << 20

// stage replaces a write's pieces with a copy.
func (c *conn) stage(s *slot) error {
	buffer := c.staging[int(s.id&c.slotMask)*copyBytes:][:s.length:copyBytes]
	rest := buffer
	for i := range s.pieces {
		if err := guestmem.Copy(rest, s.pieces[i].Data); err != nil {
			return err
		}
		rest = rest[len(s.pieces[i].Data):]
	}
	s.staged[0].Data = buffer
	s.pieces = s.staged[:]
	return nil
}

// probe touches each page of a write. A fault in the middle of a PDU can only end
// the connection, and the replay would end the next one.
func probe(pieces []nvme.Piece) error {
	const page = 4096
	var one [1]byte
	for i := range pieces {
		data := pieces[i].Data
		for at := 0; at < len(data)+page-1; at += page {
			if err := guestmem.Copy(one[:], data[min(at, len(data)-1):]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *conn) queueCommand(s *slot, entry *nvmespec.SQE) {
	room := c.limits.CapsuleBytes
	if entry.Opcode() == nvmespec.OpFabrics {
		room = fabricsCapsuleBytes
	}
	kind, data := uint8(nvmespec.SGLTransport), 0
	if s.toTarget && s.length > 0 && s.length <= room {
		kind, data = nvmespec.SGLInCapsule, s.length
	}
	wire := (*nvmespec.SQE)(s.headBuffer[commonBytes:])
	*wire = *entry
	wire.SGL().SetUnkeyed(kind, uint32(s.length))
	s.asked = data
	c.queue(s, c.seal(s.headBuffer[:], pduCommand, 0, commandBytes, data), data)
}

// queueData queues the next PDU of the data that the target asked for.
func (c *conn) queueData(s *slot) {
	data, flags := min(s.asked-s.moved, c.maxData), uint8(0)
	if s.moved+data == s.asked {
		flags = flagLast
	}
	h := s.headBuffer[:]
	le.PutUint16(h[8:], s.id)
	le.PutUint16(h[10:], s.tag)
	le.PutUint32(h[12:], uint32(s.moved))
	le.PutUint64(h[16:], uint64(data)) // and four reserved bytes
	c.queue(s, c.seal(h, pduH2CData, flags, headerBytes, data), data)
}

func (c *conn) queue(s *slot, head []byte, data int) {
	s.queued, s.next, s.head, s.from, s.trailer = true, nil, head, s.moved, nil
	s.moved += data
	if data > 0 && c.dataDigest != 0 {
		s.trailer = le.AppendUint32(s.trailerBuffer[:0], crc32.Checksum(s.staged[0].Data[s.from:s.moved], castagnoli))
	}
	if c.first == nil {
		c.first = s
	} else {
		c.last.next = s
	}
	c.last = s
}

func (c *conn) Flush() {
	for c.first != nil && c.err == nil {
		v := &c.vector
		v.reset()
		for s := c.first; s != nil && v.bytes < sendBytes; s = s.next {
			if !v.add(s.head) || !v.addRange(s.pieces, s.from, s.moved) || !v.add(s.trailer) {
				break
			}
		}
		n, errno := v.transfer(unix.SYS_SENDMSG, c.fd)
		c.blocked = errno == unix.EAGAIN
		switch errno {
		case 0:
			c.sent(n)
		case unix.EAGAIN:
			return
		case unix.EFAULT:
			c.err = guestmem.ErrFault
		default:
			c.err = lost(errno)
		}
	}
}

// sent takes n bytes off the queue.
func (c *conn) sent(n int) {
	take := func(most int) int {
		most = min(most, n)
		n -= most
		return most
	}
	for n > 0 {
		s := c.first
		s.head = s.head[take(len(s.head)):]
		s.from += take(s.moved - s.from)
		s.trailer = s.trailer[take(len(s.trailer)):]
		if len(s.head) > 0 || s.from < s.moved || len(s.trailer) > 0 {
			return
		}
		s.queued, c.first = false, s.next
		if s.moved < s.asked {
			c.queueData(s)
		}
	}
}
