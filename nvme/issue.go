package nvme

import (
	"errors"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// issue turns waiting tasks into commands, in order, as far as the credit goes, and
// sends them with one doorbell for each I/O queue.
func (q *queue) issue() {
	for (q.current != nil || q.begin()) && q.advance(q.current) {
		t := q.current
		if q.current = nil; t.open == 0 {
			q.endAttempt(t)
		}
	}
	for _, qp := range q.ioQueues {
		if qp.unsent && qp.attached {
			qp.unsent = false
			qp.conn.Flush()
		}
	}
	if stalled := q.current != nil || q.waiting.Len() > 0 && len(q.usable) > 0; stalled || q.stalledSince != never {
		q.countStalls(stalled)
	}
}

// begin starts the oldest waiting request that has a path and credit.
func (q *queue) begin() bool {
	for q.waiting.Len() > 0 {
		t := q.waiting.At(0)
		req := t.req
		switch {
		case t.flushing:
		case req.Op > block.OpWriteZeroes:
			q.finish(q.take(), errors.ErrUnsupported)
			continue
		case req.Op.Modifies() && q.host.ReadOnly:
			q.finish(q.take(), errReadOnly)
			continue
		case req.Op == block.OpFlush && q.snapshot.readOnly:
			// There is nothing of ours to flush, and another's reservation would refuse it.
			q.finish(q.take(), nil)
			continue
		case req.Op != block.OpRead && q.snapshot.unclaimed:
			q.host.demand()
			return false
		case len(q.usable) == 0 && q.now < q.snapshot.failAt:
			return false
		case len(q.usable) == 0:
			q.host.reportFailing(q.snapshot.failure)
			q.finish(q.take(), q.snapshot.failure)
			continue
		case req.Op != block.OpFlush && req.Offset+req.Length > q.snapshot.size:
			q.finish(q.take(), errPastEnd)
			continue
		case q.hold(t):
			q.take()
			continue
		case req.Op == block.OpFlush && !q.cachesReachable():
			t.notBefore = q.now + leastRecheck
			continue
		case req.Op == block.OpFlush:
			q.chooseFlushQueues(t)
		default:
			if t.ioQueue = q.chooseIOQueue(t); t.ioQueue == nil {
				return false
			}
		}
		q.current, t.began, t.issued = q.take(), q.now, t.progress
		return true
	}
	return false
}

// chooseFlushQueues does not trust controllers to share their caches. But a standby that
// has cached nothing is left out, so that it cannot delay the flush.
func (q *queue) chooseFlushQueues(t *task) {
	t.flushQueues = t.flushQueues[:0]
	for i, qp := range q.usable {
		if c := qp.controller; c.identity.VolatileCache && (i == 0 || c.hasCached.Load()) {
			t.flushQueues = append(t.flushQueues, qp)
		}
	}
	t.flushing, t.flushes = true, t.flushQueues
}

// chooseIOQueue returns nil if the best paths have no credit.
func (q *queue) chooseIOQueue(t *task) *ioQueue {
	best := q.usable[:q.snapshot.best]
	if t.avoid != nil {
		for i, qp := range q.usable {
			if qp.controller.path != t.avoid {
				best = q.usable[i : i+1]
				break
			}
		}
	}
	if len(best) == 1 && best[0].free.Len() > 0 {
		return best[0]
	}
	return q.balance(best)
}

// balance chooses among equal I/O queues. It returns nil if none has credit.
func (q *queue) balance(best []*ioQueue) (chosen *ioQueue) {
	q.turn++
	for i := range best {
		qp := best[(q.turn+i)%len(best)]
		if qp.credit() > 0 && (chosen == nil || !q.host.RoundRobin && qp.outstanding() < chosen.outstanding()) {
			chosen = qp
		}
	}
	return chosen
}

// advance submits a task's remaining commands, and tells whether all are out.
func (q *queue) advance(t *task) bool {
	switch op := t.req.Op; {
	case t.flushing:
		return q.advanceFlush(t)
	case op == block.OpRead || op == block.OpWrite:
		return q.advanceTransfer(t, op == block.OpWrite)
	default:
		return q.advanceRange(t, op == block.OpDiscard)
	}
}

// transferCodes is the opcode and the control bits of a read or write.
func (qp *ioQueue) transferCodes(req *block.Request) (opcode uint8, control uint32) {
	switch {
	case req.Op == block.OpRead:
		return spec.IORead, 0
	case qp.controller.durable(req):
		return spec.IOWrite, spec.ForceUnitAccess
	}
	return spec.IOWrite, 0
}

func (q *queue) advanceTransfer(t *task, write bool) bool {
	qp := t.ioQueue
	if !t.holding && !q.resolve(t, write) {
		return false
	}
	opcode, control := qp.transferCodes(t.req)
	for t.cursor.left > 0 {
		cmd := qp.prepare(opcode)
		if cmd == nil {
			return false
		}
		s := qp.planner.next(&t.cursor, write)
		cmd.Pieces = t.cursor.take(cmd.Pieces, s.length)
		cmd.Transfer, cmd.ToTarget, cmd.Length, cmd.reason = s.transfer, write, s.length, s.reason
		cmd.entry().SetRange(qp.blocks(t.req.Offset+t.issued), uint32(qp.blocks(uint64(s.length))), control)
		if !q.submit(qp, cmd, t) {
			return false
		}
		t.issued += uint64(s.length)
		t.cursor.advance(s.length)
	}
	return true
}

func (q *queue) resolve(t *task, write bool) bool {
	pieces, ok := t.ioQueue.conn.Resolve(t.resolved[:0], t.req.Segments, write)
	if !ok {
		t.ioQueue.blocked = true
		return false
	}
	t.resolved, t.holding = pieces, true
	if len(pieces) > 1 {
		t.joined = join(t.joined[:0], pieces)
		pieces = t.joined
	}
	t.cursor.pieces, t.cursor.skip, t.cursor.left = pieces, 0, int(t.req.Length)
	if t.issued > 0 {
		t.cursor.advance(int(t.issued))
	}
	return true
}

// advanceRange is for discards and zeroings.
func (q *queue) advanceRange(t *task, discard bool) bool {
	qp, c := t.ioQueue, t.ioQueue.controller
	opcode, most := uint8(spec.IOWriteZeroes), c.zeroesBytes
	if discard {
		opcode, most = spec.IODataset, c.discardBytes
	}
	for t.issued < t.req.Length {
		cmd := qp.prepare(opcode)
		if cmd == nil {
			return false
		}
		length := min(t.req.Length-t.issued, most)
		lba, blocks := qp.blocks(t.req.Offset+t.issued), uint32(qp.blocks(length))
		switch {
		case discard:
			cmd.entry().SetDiscard(&cmd.discard, lba, blocks)
			cmd.Transfer, cmd.ToTarget, cmd.Length, cmd.reason = Copy, true, len(cmd.discard), NoCopy
			cmd.Pieces = append(cmd.Pieces, Piece{Data: cmd.discard[:]})
		case t.req.Flags&block.Unmap != 0 && c.ns.ZeroesMayUnmap:
			cmd.entry().SetRange(lba, blocks, spec.Deallocate)
		default:
			cmd.entry().SetRange(lba, blocks, 0)
		}
		if !q.submit(qp, cmd, t) {
			return false
		}
		t.issued += length
	}
	return true
}

func (q *queue) advanceFlush(t *task) bool {
	for ; len(t.flushes) > 0; t.flushes = t.flushes[1:] {
		qp := t.flushes[0]
		if !qp.attached {
			if t.failure == nil {
				t.failure = errLost
			}
			return true
		}
		cmd := qp.prepare(spec.IOFlush)
		if cmd == nil || !q.submit(qp, cmd, t) {
			return false
		}
		// Nothing has been sent yet, so the flush covers every write that set the mark.
		cmd.cleans = qp.controller.beginCleaning()
		if g := t.group; g != nil {
			g.sent, g.next = t, nil
		}
	}
	return true
}

// submit hands over the command that prepare returned.
func (q *queue) submit(qp *ioQueue, cmd *command, t *task) bool {
	if !qp.conn.Submit(&cmd.Command) {
		qp.blocked = true
		return false
	}
	qp.free.Pop()
	cmd.task, cmd.start, cmd.deadline, qp.unsent = t, t.issued, after(q.now, q.timeout(t)), true
	q.nextDeadline = min(q.nextDeadline, cmd.deadline)
	t.open++
	return true
}

// countStalls counts each request that has had to wait for credit once, and the
// time for which any has.
func (q *queue) countStalls(stalled bool) {
	if q.stalledSince < q.now {
		q.tally.stallTime.Add(uint64(q.now - q.stalledSince))
	}
	if q.stalledSince = never; !stalled {
		return
	}
	q.stalledSince = q.now
	var fresh uint64
	for i := q.waiting.Len() - 1; i >= 0 && !q.waiting.At(i).stalled; i-- {
		q.waiting.At(i).stalled = true
		fresh++
	}
	if t := q.current; t != nil && !t.stalled {
		t.stalled = true
		fresh++
	}
	q.tally.stalls.Add(fresh)
}
