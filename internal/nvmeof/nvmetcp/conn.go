package nvmetcp

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const (
	// directBytes stays below the 4 MiB that Linux's target takes while it
	// reports no limit.
	directBytes = 1 << 20
	copyBytes   = 128 << 10
	// fabricsCapsuleBytes is what every target takes with an admin or fabrics
	// command.
	fabricsCapsuleBytes = 8 << 10
	// smallRead is the largest read that is cheaper to receive in bulk and copy
	// than to give a system call of its own. See BenchmarkRead.
	smallRead = 16 << 10
)

// slot is the state of one command identifier.
type slot struct {
	open     bool
	toTarget bool
	direct   bool // a read that the kernel scatters
	id       uint16
	pieces   []nvme.Piece
	length   int
	moved    int   // bytes received, or put into PDUs
	err      error // guest memory faulted

	outgoing
	staged [1]nvme.Piece // stands in for the pieces of a copied write
}

// conn implements [nvme.Conn].
type conn struct {
	terms
	fd      int
	options Options
	limits  nvme.Limits
	waiter  block.Waiter
	err     error // final

	slotMask uint16
	slots    []slot
	open     int
	refused  []*slot // never sent, and not yet reported
	staging  []byte  // copyBytes for each slot
	vector   vector
	sender
	receiver
}

// newConn takes over fd, even if it fails.
func newConn(fd int, agreed terms, spec nvme.QueueSpec, options Options) (*conn, error) {
	// Only the pages that copied writes touch cost memory.
	staging, err := unix.Mmap(-1, 0, spec.Size*copyBytes, unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("allocate buffers for %d commands: %w", spec.Size, err)
	}
	_ = unix.Madvise(staging, unix.MADV_NOHUGEPAGE)
	_ = unix.Madvise(staging, unix.MADV_DONTDUMP)

	capsule := min(spec.CapsuleBytes, directBytes)
	if spec.ID == 0 {
		capsule = fabricsCapsuleBytes
	}
	return &conn{
		terms: agreed, fd: fd, options: options,
		limits: nvme.Limits{
			Size: spec.Size, Descriptors: maxVectors, DirectBytes: directBytes,
			CapsuleBytes: capsule, CapsuleParts: maxVectors, CopyBytes: copyBytes, Generations: true,
		},
		slotMask: nvmespec.SlotMask(spec.Size),
		slots:    make([]slot, spec.Size),
		refused:  make([]*slot, 0, spec.Size),
		staging:  staging,
		receiver: receiver{buffer: make([]byte, bufferBytes)},
	}, nil
}

func (c *conn) Limits() nvme.Limits { return c.limits }

func (c *conn) Attach(w block.Waiter) error {
	if err := w.Watch(c.fd, true); err != nil {
		return err
	}
	c.waiter = w
	return nil
}

func (c *conn) Detach() {
	if c.waiter != nil {
		c.waiter.Unwatch(c.fd)
		c.waiter = nil
	}
}

func (c *conn) Resolve(dst []nvme.Piece, segs []block.Segment, toTarget bool) ([]nvme.Piece, bool) {
	reason := nvme.NoCopy
	switch {
	case c.options.CopyAlways:
		reason = nvme.CopyPolicy
	case c.dataDigest != 0:
		reason = nvme.CopyDigest
	case !toTarget && !c.options.AvoidCopies && small(segs):
		reason = nvme.CopyCheaper
	}
	for i := range segs {
		dst = append(dst, nvme.Piece{Data: segs[i].Data, Copy: reason})
	}
	return dst, true
}

func small(segs []block.Segment) bool {
	length := 0
	for i := range segs {
		if length += len(segs[i].Data); length > smallRead {
			return false
		}
	}
	return true
}

func (*conn) Release([]nvme.Piece) {}

func (c *conn) Submit(cmd *nvme.Command) bool {
	if c.err != nil {
		return true // lost with the queue, as Poll will say
	}
	entry := (*nvmespec.SQE)(&cmd.Entry)
	s := &c.slots[entry.ID()&c.slotMask]
	s.open, s.id, s.toTarget, s.direct = true, entry.ID(), cmd.ToTarget, false
	s.pieces, s.length, s.moved, s.err = cmd.Pieces, cmd.Length, 0, nil
	c.open++

	copied := cmd.Transfer == nvme.Copy || c.dataDigest != 0
	switch {
	case s.length == 0:
	case s.toTarget && copied:
		s.err = c.stage(s)
	case s.toTarget:
		s.err = probe(s.pieces)
	case !copied:
		s.direct = true
		c.directReads++
	}
	if s.err != nil {
		c.refused = append(c.refused, s)
	} else {
		c.queueCommand(s, entry)
	}
	return true
}

func (c *conn) finish(s *slot, entry nvmespec.CQE) nvme.Completion {
	if s.direct {
		c.directReads--
	}
	s.open, s.pieces = false, nil
	c.open--
	return nvme.Completion{Entry: entry, Err: s.err}
}

func (c *conn) Poll(done []nvme.Completion) (n int, err error) {
	for ; n < len(done) && len(c.refused) > 0; n++ {
		last := len(c.refused) - 1
		s := c.refused[last]
		done[n], c.refused = c.finish(s, nvmespec.NewCQE(s.id, 0, 0)), c.refused[:last]
	}
	if c.err == nil {
		var received int
		received, c.err = c.receive(done[n:])
		n += received
	}
	c.Flush()
	return n, c.err
}

func (c *conn) Arm() bool {
	if c.err != nil || len(c.refused) > 0 || c.first != nil && !c.blocked {
		return false
	}
	// Edges tell of new bytes only, so the old ones must be gone.
	c.pending = c.pending || !c.drained && readable(c.fd)
	return !c.pending
}

// Close resets the connection. The kernel has copied all that it was given, and
// drops what it has not sent.
func (c *conn) Close() error {
	if c.fd < 0 {
		return nil
	}
	err := errors.Join(unix.Close(c.fd), unix.Munmap(c.staging))
	c.fd, c.staging, c.err = -1, nil, net.ErrClosed
	return err
}
