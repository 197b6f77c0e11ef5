package rdmaclient

import (
	"errors"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const (
	commandBytes    = len(nvmespec.SQE{})
	responseBytes   = len(nvmespec.CQE{})
	descriptorBytes = len(nvmespec.SGL{})
	maxDescriptors  = 16
)

// conn is one NVMe queue on one queue pair. It implements nvme.Conn.
type conn struct {
	// Any goroutine may use these.
	failure atomic.Pointer[error]
	waiter  atomic.Pointer[block.Waiter]
	waiting atomic.Bool // it is in Client.waiting

	client   *Client
	endpoint verbs.Endpoint
	dev      *device
	domain   *domain
	qp       verbs.QueuePair
	path     verbs.Path
	limits   nvme.Limits
	shape    shape
	inline   int

	control   buffer // a capsule for each command, then the responses
	pools     bouncePools
	pooled    int    // its share of Client.pooled
	slots     []slot // by the low bits of the command identifier
	slotMask  uint16
	recvSlots []recvSlot
	// Windows take turns, which puts off the day when a key comes round again.
	windows fifo.Queue[verbs.Window]

	// Work requests are numbered from 1 as they are queued.
	queued, flushed, signaled, retired uint64
	awaited                            fifo.Queue[awaited] // in order
	promised                           int                 // room kept for revoking windows
	sends                              []verbs.SendWR
	receives                           []verbs.Receive
	polled                             [128]verbs.Completion
	ready                              fifo.Queue[*slot]
	broken                             bool // completions can no longer be believed

	// For Resolve.
	copyReason nvme.CopyReason
	alignMask  uint64 // the bits that must be clear in a descriptor's address and length
	holds      []hold // by registration
	views      *regionViews
	lastRegion *guestmem.Region
	lastView   *view
	mustWait   bool
	refusals   []*chunk
	pages      []guestmem.Page // to be checked at once

	places []place // for SubmitWhole
}

// slot is the state of one command.
type slot struct {
	cmd      *nvme.Command // nil while free
	capsule  []byte
	bounce   []byte
	pool     *pool         // that it came from
	held     *registration // of a whole segment
	windows  []verbs.Window
	number   uint64 // of its send
	answered bool
	awaited  int // work requests
	response nvmespec.CQE
	err      error // on this side
}

// recvSlot is a receive with its buffer.
type recvSlot struct {
	verbs.Receive
	response *nvmespec.CQE
}

// awaited is a work request before whose end a command cannot finish.
type awaited struct {
	number uint64
	slot   *slot
}

// shape is the sizes that are settled before connecting.
type shape struct {
	entries, descriptors, windows int
	signalEvery                   uint64
	verbs.QueueSize
}

// shapeFor is as much of spec as the device has room for.
func shapeFor(spec nvme.QueueSpec, info verbs.Info, protect Protection) shape {
	s := shape{entries: spec.Size, descriptors: max(min(spec.Descriptors, spec.CapsuleBytes/descriptorBytes, maxDescriptors), 1)}
	s.SGEs, s.Inline = min(info.MaxSGEs, verbs.MaxSGEs), commandBytes
	for ; ; s.entries /= 2 {
		switch {
		case !info.Windows || protect == ProtectRegion:
		case spec.ID == 0:
			s.windows = 4
		case s.descriptors == 1:
			s.windows = s.entries
		default:
			s.windows = max(4*s.entries, s.descriptors)
		}
		s.signalEvery = uint64(s.entries+1) / 2
		// Beside one send for each command, and a bind and a revocation for each
		// window, there is the run of finished work that nothing has reported yet.
		s.Sends, s.Receives = s.entries+2*s.windows+int(s.signalEvery)+s.descriptors+1, s.entries
		if s.entries < 4 || s.Sends <= info.MaxWork && s.Sends+s.Receives <= info.MaxCompletions {
			return s
		}
	}
}

// ringBytes is what hardware locks for the send and completion queues, whose
// sizes it rounds up to powers of two. Software devices lock nothing for them.
func (s shape) ringBytes() uint64 {
	const completionBytes = 64
	return 1<<bits.Len(uint(s.Sends*verbs.WorkBytes-1)) + completionBytes<<bits.Len(uint(s.Sends+s.Receives))
}

// equip allocates what the queue needs. Only its bounce pools may grow later.
func (q *conn) equip(spec nvme.QueueSpec, size int, startSmall bool) (err error) {
	p, s := q.domain.profile, q.shape
	capsule := int(roundUp(uint64(commandBytes+s.descriptors*descriptorBytes), 64))
	if s.descriptors == 1 {
		capsule = commandBytes
	}
	if q.control, err = newBuffer(q.dev, size*(capsule+responseBytes), verbs.LocalWrite); err != nil {
		return err
	}
	largestCopy, err := q.openPools(startSmall)
	if err != nil {
		return err
	}
	for p.windows && q.windows.Len() < s.windows {
		w, err := q.qp.NewWindow()
		if err != nil {
			return err
		}
		q.windows.Push(w)
	}
	q.limits = nvme.Limits{
		Size: size, Descriptors: s.descriptors, DirectBytes: (nvmespec.MaxKeyedBytes + 1) / 2,
		CopyBytes: largestCopy, Generations: true,
	}
	if s.SGEs > 1 {
		q.limits.CapsuleBytes, q.limits.CapsuleParts = spec.CapsuleBytes, s.SGEs-1
	}
	if spec.DwordAligned {
		q.alignMask = 3
	}
	q.copyReason = nvme.CopyUnregistered
	switch q.client.opts.Copy {
	case CopyAuto:
		q.limits.CopyBelow = min(p.copyBelow, q.limits.CopyBytes)
	case CopyAlways:
		q.copyReason = nvme.CopyPolicy
	}
	q.inline = q.qp.Inline()
	q.sends, q.receives = make([]verbs.SendWR, 0, s.Sends), make([]verbs.Receive, 0, size)
	q.slotMask = nvmespec.SlotMask(size)
	q.slots, q.recvSlots = make([]slot, size), make([]recvSlot, size)
	q.places, q.pages = make([]place, size), make([]guestmem.Page, 0, size)
	windows := make([]verbs.Window, size*s.descriptors)
	for i := range q.slots {
		q.slots[i].capsule = q.control.mem[i*capsule:][:capsule]
		q.slots[i].windows = windows[i*s.descriptors:][:0:s.descriptors]
		response := q.control.mem[size*capsule+i*responseBytes:][:responseBytes]
		q.recvSlots[i] = recvSlot{verbs.Receive{ID: idReceive | uint64(i), SGE: q.control.sge(response)}, (*nvmespec.CQE)(response)}
		q.expect(&q.recvSlots[i])
	}
	q.Flush()
	return q.err()
}

// expect queues a recvSlot's receive, for which there is always room.
func (q *conn) expect(in *recvSlot) {
	q.receives = q.receives[:len(q.receives)+1]
	q.receives[len(q.receives)-1] = in.Receive
}

func (q *conn) Limits() nvme.Limits { return q.limits }

func (q *conn) Attach(w block.Waiter) error {
	if err := w.Watch(q.qp.FD(), false); err != nil {
		return err
	}
	q.waiter.Store(&w)
	return nil
}

func (q *conn) Detach() {
	if w := q.waiter.Swap(nil); w != nil {
		(*w).Unwatch(q.qp.FD())
	}
}

func (q *conn) wake() {
	if w := q.waiter.Load(); w != nil {
		(*w).Wake()
	}
}

// fail ends the queue, with the first reason given. Any goroutine may call it.
func (q *conn) fail(err error) {
	if q.failure.CompareAndSwap(nil, &err) {
		q.wake()
	}
}

func (q *conn) err() error {
	if err := q.failure.Load(); err != nil {
		return *err
	}
	return nil
}

var errConnClosed = errors.New("the queue is closed")

func (q *conn) Close() error {
	if q.endpoint == nil {
		return nil
	}
	q.fail(errConnClosed)
	q.broken = true
	err := q.endpoint.Close()
	q.endpoint = nil
	for i := range q.slots {
		q.dropHold(&q.slots[i])
	}
	if q.dev == nil {
		return err
	}
	err = errors.Join(err, q.closePools(), q.control.close(q.dev))

	c := q.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if d := q.domain; d != nil {
		c.pooled -= uint64(q.pooled)
		c.rings -= q.shape.ringBytes()
		d.conns = slices.DeleteFunc(d.conns, func(other *conn) bool { return other == q })
		d.idleSince = time.Now()
	}
	c.releaseDevice(q.dev)
	return err
}
