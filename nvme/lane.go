package nvme

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/fifo"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// lane is one worker's I/O queue on one controller. Its commands are the credit
// that the target granted.
type lane struct {
	controller *controller
	conn       Conn
	planner    planner
	namespace  uint32
	blockShift uint8
	// attached is written by the worker under Host.mu. While it is set the worker
	// has conn to itself, and otherwise leaves it alone until the controller is closed.
	attached bool

	commands  []command
	firstSlot int // of commands; not 0 only on a shared queue
	ids       commandIDs
	// free is first in, first out, so that an identifier comes round as late as it can.
	free    fifo.Queue[*command]
	unsent  bool // Submit has been called since Flush
	blocked bool // conn has refused something, and needs polling even if idle

	groups flushGroups
	// listsEnded is when the target refused an SGL list here, if it has.
	listsEnded instant

	batcher      Batcher // conn, if it is one
	expressBytes uint64  // the longest request for it; 0 if there is none
	batch        []Whole // the first of free, while they are being filled in
}

// command is one slot of a lane.
type command struct {
	Command
	id       uint16
	task     *task          // nil when free, and on the express way
	express  *block.Request // set on the express way
	deadline instant
	start    uint64 // in its task's request
	reason   CopyReason
	discard  spec.DiscardRange
	// cleans marks a flush that took over its controller's unflushed mark.
	cleans bool
}

func newLane(c *controller, conn Conn, firstSlot, slots int) *lane {
	limits := conn.Limits()
	l := &lane{
		controller: c, conn: conn, ids: newCommandIDs(limits), commands: make([]command, slots), firstSlot: firstSlot,
		planner:   planner{Limits: limits, blockBytes: int(c.ns.BlockSize), transferBytes: c.transferBytes},
		namespace: c.ns.id, blockShift: uint8(bits.TrailingZeros32(c.ns.BlockSize)),
	}
	if batcher, ok := conn.(Batcher); ok {
		l.batcher, l.expressBytes = batcher, uint64(min(c.transferBytes, cmp.Or(limits.DirectBytes, c.transferBytes)))
	}
	const usualPieces = 2
	pieces := make([]Piece, usualPieces*len(l.commands))
	for i := range l.commands {
		cmd := &l.commands[i]
		cmd.id, cmd.Pieces = uint16(firstSlot+i), pieces[i*usualPieces:][:0:usualPieces]
		l.free.Push(cmd)
	}
	return l
}

func (l *lane) credit() int { return l.free.Len() - len(l.batch) }

func (l *lane) outstanding() int { return len(l.commands) - l.credit() }

// busy tells whether conn needs polling. An idle standby path costs nothing.
func (l *lane) busy() bool { return l.attached && (l.outstanding() > 0 || l.blocked) }

// prepare resets the next free command, which submit takes. It is nil without credit.
func (l *lane) prepare(opcode uint8) *command {
	if l.free.Len() == 0 {
		return nil
	}
	cmd := l.free.At(0)
	l.reset(cmd, opcode)
	cmd.Transfer, cmd.ToTarget, cmd.Length, cmd.Pieces = NoData, false, 0, cmd.Pieces[:0]
	return cmd
}

func (l *lane) reset(cmd *command, opcode uint8) {
	cmd.entry().Reset(opcode, l.namespace)
	cmd.entry().SetID(cmd.id)
}

// find returns the outstanding command with an identifier, or nil.
func (l *lane) find(id uint16) *command {
	if slot := uint(l.ids.slot(id) - l.firstSlot); slot < uint(len(l.commands)) {
		if cmd := &l.commands[slot]; cmd.id == id && (cmd.task != nil || cmd.express != nil) {
			return cmd
		}
	}
	return nil
}

// recycle frees a command that is over.
func (l *lane) recycle(cmd *command) {
	cmd.id = l.ids.next(cmd.id)
	l.free.Push(cmd)
}

// blocks converts bytes.
func (l *lane) blocks(bytes uint64) uint64 { return bytes >> (l.blockShift & 63) }

func (cmd *command) entry() *spec.SQE { return (*spec.SQE)(&cmd.Entry) }

// modifies tells whether the command could change the disk if it ran late.
func (cmd *command) modifies() bool {
	op := cmd.entry().Opcode()
	return op != spec.IORead && op != spec.IOFlush
}

// commandIDs numbers the commands of one queue. See [Limits.Generations].
type commandIDs struct{ slotMask uint16 }

func newCommandIDs(limits Limits) commandIDs {
	if limits.Generations {
		return commandIDs{spec.SlotMask(limits.Size)}
	}
	return commandIDs{math.MaxUint16}
}

func (c commandIDs) slot(id uint16) int { return int(id & c.slotMask) }

// next is the identifier of a slot's next command. It is never FFFFh, which is
// reserved, because a queue's last entry has no slot.
func (c commandIDs) next(id uint16) uint16 { return id + c.slotMask + 1 }

// commandTimeout is why a controller that did not finish a command was dropped.
type commandTimeout time.Duration

func (d commandTimeout) Error() string {
	return fmt.Sprintf("a command got no answer within %v (--io-timeout); check the target's disks", time.Duration(d))
}
