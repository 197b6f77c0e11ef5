package nvme

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// issue turns waiting tasks into commands, in order, as far as the credit goes, and
// sends them with one doorbell a lane.
func (q *queue) issue() {
	for (q.current != nil || q.begin()) && q.advance(q.current) {
		t := q.current
		if q.current = nil; t.open == 0 {
			q.endAttempt(t)
		}
	}
	for _, l := range q.lanes {
		if l.unsent && l.attached {
			l.unsent = false
			l.conn.Flush()
		}
	}
	if stalled := q.current != nil || q.waiting.Len() > 0 && len(q.usable) > 0; stalled || q.stalledSince != never {
		q.countStalls(stalled)
	}
}

// begin makes the first waiting task that can start the current one.
func (q *queue) begin() bool {
	for q.waiting.Len() > 0 {
		t := q.waiting.At(0)
		req := t.req
		switch {
		case t.flushing:
		case req.Op == block.OpFlush && q.view.readOnly:
			// There is nothing of ours to flush, and another's reservation would refuse it.
			q.finish(q.take(), nil)
			continue
		case req.Op != block.OpRead && q.view.unclaimed:
			q.host.demand()
			return false
		case len(q.usable) == 0 && q.now < q.view.failAt:
			return false
		case len(q.usable) == 0:
			q.host.reportFailing(q.view.failure)
			q.finish(q.take(), q.view.failure)
			continue
		case req.Op != block.OpFlush && req.Offset+req.Length > q.view.size:
			q.finish(q.take(), errPastEnd)
			continue
		case q.hold(t):
			q.take()
			continue
		case req.Op == block.OpFlush && !q.cachesReachable():
			t.notBefore = q.now + leastRecheck
			continue
		case req.Op == block.OpFlush:
			q.chooseFlushLanes(t)
		default:
			if t.lane = q.chooseLane(t); t.lane == nil {
				return false
			}
		}
		q.current, t.began, t.issued = q.take(), q.now, t.progress
		return true
	}
	return false
}

// chooseFlushLanes does not trust controllers to share their caches. But a standby that
// has cached nothing is left out, so that it cannot delay the flush.
func (q *queue) chooseFlushLanes(t *task) {
	t.flushLanes = t.flushLanes[:0]
	for i, l := range q.usable {
		if c := l.controller; c.identity.VolatileCache && (i == 0 || c.hasCached.Load()) {
			t.flushLanes = append(t.flushLanes, l)
		}
	}
	t.flushing, t.flushes = true, t.flushLanes
}

// chooseLane returns nil if the best paths have no credit.
func (q *queue) chooseLane(t *task) *lane {
	best := q.usable[:q.view.best]
	if t.avoid != nil {
		for i, l := range q.usable {
			if l.controller.path != t.avoid {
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

// balance chooses among equal lanes. It returns nil if none has credit.
func (q *queue) balance(best []*lane) (chosen *lane) {
	q.turn++
	for i := range best {
		l := best[(q.turn+i)%len(best)]
		if l.credit() > 0 && (chosen == nil || !q.host.RoundRobin && l.outstanding() < chosen.outstanding()) {
			chosen = l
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
func (l *lane) transferCodes(req *block.Request) (opcode uint8, control uint32) {
	switch {
	case req.Op == block.OpRead:
		return spec.IORead, 0
	case l.controller.durable(req):
		return spec.IOWrite, spec.ForceUnitAccess
	}
	return spec.IOWrite, 0
}

func (q *queue) advanceTransfer(t *task, write bool) bool {
	l := t.lane
	if !t.holding && !q.resolve(t, write) {
		return false
	}
	opcode, control := l.transferCodes(t.req)
	for t.cursor.left > 0 {
		cmd := l.prepare(opcode)
		if cmd == nil {
			return false
		}
		s, whole := l.planner.whole(&t.cursor, write)
		if whole {
			cmd.Pieces = cmd.Pieces[:1]
			cmd.Pieces[0].set(&t.cursor.pieces[0])
		} else {
			s = l.planner.next(t.cursor, write)
			cmd.Pieces = t.cursor.take(cmd.Pieces, s.length)
		}
		cmd.Transfer, cmd.ToTarget, cmd.Length, cmd.reason = s.transfer, write, s.length, s.reason
		cmd.entry().SetRange(l.blocks(t.req.Offset+t.issued), uint32(l.blocks(uint64(s.length))), control)
		if !q.submit(l, cmd, t) {
			return false
		}
		if t.issued += uint64(s.length); s.length == t.cursor.left {
			break
		}
		t.cursor = t.cursor.advance(s.length)
	}
	return true
}

func (q *queue) resolve(t *task, write bool) bool {
	pieces, ok := t.lane.conn.Resolve(t.resolved[:0], t.req.Segments, write)
	if !ok {
		t.lane.blocked = true
		return false
	}
	t.resolved, t.holding = pieces, true
	if len(pieces) > 1 {
		t.joined = join(t.joined[:0], pieces)
		pieces = t.joined
	}
	t.cursor.pieces, t.cursor.skip, t.cursor.left = pieces, 0, int(t.req.Length)
	if t.issued > 0 {
		t.cursor = t.cursor.advance(int(t.issued))
	}
	return true
}

// advanceRange is for discards and zeroings.
func (q *queue) advanceRange(t *task, discard bool) bool {
	l, c := t.lane, t.lane.controller
	opcode, most := uint8(spec.IOWriteZeroes), c.zeroesBytes
	if discard {
		opcode, most = spec.IODataset, c.discardBytes
	}
	for t.issued < t.req.Length {
		cmd := l.prepare(opcode)
		if cmd == nil {
			return false
		}
		length := min(t.req.Length-t.issued, most)
		lba, blocks := l.blocks(t.req.Offset+t.issued), uint32(l.blocks(length))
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
		if !q.submit(l, cmd, t) {
			return false
		}
		t.issued += length
	}
	return true
}

func (q *queue) advanceFlush(t *task) bool {
	for ; len(t.flushes) > 0; t.flushes = t.flushes[1:] {
		l := t.flushes[0]
		if !l.attached {
			if t.failure == nil {
				t.failure = errLost
			}
			return true
		}
		cmd := l.prepare(spec.IOFlush)
		if cmd == nil || !q.submit(l, cmd, t) {
			return false
		}
		// Nothing has been sent yet, so the flush covers every write that set the mark.
		cmd.cleans = l.controller.beginCleaning()
		if g := t.group; g != nil {
			g.sent, g.next = t, nil
		}
	}
	return true
}

// submit hands over the command that prepare returned.
func (q *queue) submit(l *lane, cmd *command, t *task) bool {
	if !l.conn.Submit(&cmd.Command) {
		l.blocked = true
		return false
	}
	l.free.Pop()
	cmd.task, cmd.start, cmd.deadline, l.unsent = t, t.issued, after(q.now, q.timeout(t)), true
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
