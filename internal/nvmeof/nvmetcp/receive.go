package nvmetcp

import (
	"hash/crc32"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const (
	bufferBytes = 128 << 10
	// lookahead is how far we read past known data while the next PDU may belong
	// in guest memory: a few headers, and so at most this much of its data.
	lookahead = 256
	// callsPerPoll lets completions reach the guest while data still streams in.
	callsPerPoll = 8
)

// receiver is the state of the incoming stream.
type receiver struct {
	buffer []byte
	unread []byte // within buffer

	// The C2HData PDU whose header has been read.
	current   *slot
	remaining int // of its data
	completes bool
	digest    uint32

	directReads int  // that are open
	drained     bool // the last Poll ended on an empty socket
	pending     bool // the next Poll has something to look at
}

// receive reads and parses until the socket is empty or done is full.
func (c *conn) receive(done []nvme.Completion) (n int, err error) {
	c.drained = false
	// A standby path must not cost a spinning worker system calls. Arm looks out
	// for the end of an idle connection.
	if c.open == 0 && !c.pending {
		return 0, nil
	}
	for calls, more := 0, true; ; calls++ {
		parsed, err := c.parse(done[n:])
		n += parsed
		c.pending = n == len(done)
		if err != nil || c.pending || !more || calls == callsPerPoll {
			return n, err
		}
		if more, err = c.fill(); err != nil {
			return n, err
		}
	}
}

// fill makes one system call, and tells whether another is worthwhile.
func (c *conn) fill() (more bool, err error) {
	kept := copy(c.buffer, c.unread) // part of a header or digest
	c.unread = c.buffer[:kept]

	v, s, room := &c.vector, c.current, c.buffer[kept:]
	v.reset()
	switch {
	case s != nil && s.direct && s.err == nil:
		if !v.addRange(s.pieces, s.moved, s.moved+c.remaining) {
			room = nil
		}
		room = room[:min(len(room), lookahead)]
	case c.directReads > 0:
		room = room[:min(len(room), c.remaining+lookahead)]
	}
	direct := v.bytes
	v.add(room)

	n, errno := v.transfer(unix.SYS_RECVMSG, c.fd)
	switch {
	case errno == unix.EAGAIN:
		c.drained = true
		return false, nil
	case errno == unix.EFAULT && direct > 0:
		s.err = guestmem.ErrFault // the bytes are still there, to be skipped
		return true, nil
	case errno != 0:
		return false, lost(errno)
	case n == 0:
		return false, errHungUp
	}
	if direct = min(direct, n); direct > 0 {
		s.moved += direct
		c.remaining -= direct
	}
	c.unread = c.buffer[:kept+n-direct]
	return n == v.bytes, nil
}

// parse consumes what has been read, as far as it is whole and done has room.
func (c *conn) parse(done []nvme.Completion) (n int, err error) {
	for n < len(done) {
		var entry nvmespec.CQE
		if s := c.current; s != nil {
			if whole, err := c.takeData(s); !whole {
				return n, err
			}
			if c.current = nil; !c.completes {
				continue
			}
			entry = nvmespec.NewCQE(s.id, nvmespec.StatusOK, 0)
		} else {
			h, err := c.nextHeader(c.unread)
			if h == nil {
				return n, err
			}
			c.unread = c.unread[len(h):]
			if h.kind() != pduResponse {
				if err := c.startTransfer(h); err != nil {
					return n, err
				}
				continue
			}
			entry = nvmespec.CQE(h[commonBytes:])
		}
		s, err := c.awaiting(entry.ID())
		if err != nil {
			return n, err
		}
		if entry.Status().Code() == nvmespec.StatusOK && s.moved != s.length {
			return n, violation("command %d succeeded after %d of its %d bytes", s.id, s.moved, s.length)
		}
		done[n] = c.finish(s, entry)
		n++
	}
	return n, nil
}

// awaiting returns a command of which the target can rightly speak.
func (c *conn) awaiting(id uint16) (*slot, error) {
	index := int(id & c.slotMask)
	if index >= len(c.slots) || !c.slots[index].open || c.slots[index].id != id {
		return nil, violation("it names command %d, which is not open", id)
	}
	s := &c.slots[index]
	if s.queued || s.toTarget && s.err != nil {
		return nil, violation("it answers command %d before it has all of it", id)
	}
	return s, nil
}

// startTransfer handles the header of an R2T or C2HData PDU.
func (c *conn) startTransfer(h header) error {
	s, err := c.awaiting(h.id())
	switch {
	case err != nil:
		return err
	case s.toTarget != (h.kind() == pduR2T):
		return violation("it moves the data of command %d the wrong way", s.id)
	case h.offset() != int64(s.moved) || h.length() == 0 || h.length() > int64(s.length-s.moved):
		return violation("it moves %d bytes at byte %d of command %d, which has moved %d of %d",
			h.length(), h.offset(), s.id, s.moved, s.length)
	case s.toTarget:
		s.asked, s.tag = s.moved+int(h.length()), h.tag()
		c.queueData(s)
	case h.flags()&(flagSuccess|flagLast) == flagSuccess:
		return violation("command %d succeeds before its last PDU", s.id)
	default:
		c.current, c.remaining, c.completes, c.digest = s, int(h.length()), h.flags()&flagSuccess != 0, 0
	}
	return nil
}

// takeData moves buffered data to its place, and tells whether the PDU is whole.
func (c *conn) takeData(s *slot) (whole bool, err error) {
	data := c.unread[:min(c.remaining, len(c.unread))]
	if c.dataDigest != 0 {
		c.digest = crc32.Update(c.digest, castagnoli, data)
	}
	if s.err == nil {
		s.err = scatter(s.pieces, s.moved, data)
	}
	s.moved += len(data)
	c.remaining -= len(data)
	c.unread = c.unread[len(data):]
	if c.remaining > 0 || len(c.unread) < c.dataDigest {
		return false, nil
	}
	if c.dataDigest != 0 && le.Uint32(c.unread) != c.digest {
		return false, errDataDigest
	}
	c.unread = c.unread[c.dataDigest:]
	return true, nil
}

func scatter(pieces []nvme.Piece, offset int, data []byte) error {
	for i := 0; len(data) > 0; i++ {
		dst := pieces[i].Data
		if offset >= len(dst) {
			offset -= len(dst)
			continue
		}
		if err := guestmem.Copy(dst[offset:], data); err != nil {
			return err
		}
		data, offset = data[min(len(dst)-offset, len(data)):], 0
	}
	return nil
}
