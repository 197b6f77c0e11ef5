package nvme

import (
	"cmp"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// The fast path is for the usual request in quiet times: one segment, which one command
// moves in place, with no fence standing and nobody waiting for credit. It leaves the task
// and the command that issue would, so cancels, timeouts and retries know nothing of it.
// docs/performance.md has its measured gain.

// fastPath is an I/O queue's share of that.
type fastPath struct {
	batcher   Batcher // the queue's conn, if it is one
	mostBytes uint64  // in a request; 0 without a batcher
	batch     []Whole // the first free commands, while they are being filled in
}

func newFastPath(conn Conn, p planner) (f fastPath) {
	if batcher, ok := conn.(Batcher); ok {
		f.batcher, f.mostBytes = batcher, uint64(min(p.transferBytes, cmp.Or(p.DirectBytes, p.transferBytes)))
	}
	return f
}

// postFast posts the requests that can take the fast path, and returns the others.
func (q *queue) postFast(reqs []*block.Request) []*block.Request {
	if q.current != nil || q.waiting.Len() > 0 || len(q.usable) == 0 || q.usable[0].fast.batcher == nil || q.now < q.snapshot.fencesEnd {
		return reqs
	}
	snapshot, now := q.snapshot, q.now
	best, size := q.usable[:snapshot.best], snapshot.size
	deadline := after(now, q.host.IOTimeout)
	lastOp := block.OpWrite
	if q.host.ReadOnly {
		lastOp = block.OpRead
	}
	q.slow = q.slow[:0]
	for _, req := range reqs {
		qp := best[0]
		if len(best) > 1 {
			qp = q.balance(best)
		}
		if req.Op > lastOp || len(req.Segments) != 1 || req.Flags&block.Replay != 0 || req.Offset+req.Length > size ||
			qp == nil || req.Length > qp.fast.mostBytes || qp.credit() == 0 {
			q.slow = append(q.slow, req)
			continue
		}
		cmd := qp.free.At(len(qp.fast.batch))
		t := q.newTask(req)
		t.fastUnder, t.ioQueue, t.began, t.issued, t.open = snapshot, qp, now, req.Length, 1
		cmd.task, cmd.start, cmd.deadline = t, 0, deadline
		cmd.Transfer, cmd.ToTarget, cmd.Length = Direct, req.Op == block.OpWrite, int(req.Length)
		if cmd.ToTarget && cmd.Length <= qp.planner.CapsuleBytes && qp.planner.CapsuleParts > 0 {
			cmd.Transfer = Capsule
		}
		opcode, control := qp.transferCodes(req)
		qp.reset(cmd, opcode)
		cmd.entry().SetRange(qp.blocks(req.Offset), uint32(qp.blocks(req.Length)), control)
		qp.fast.batch = append(qp.fast.batch, Whole{&cmd.Command, &req.Segments[0]})
	}
	for _, qp := range best {
		if len(qp.fast.batch) > 0 {
			q.postBatch(qp)
			q.nextDeadline = min(q.nextDeadline, deadline)
		}
	}
	if len(best) > 1 {
		q.turn -= len(q.slow) // they will take one again
	}
	return q.slow
}

// postBatch takes back the commands that the transport refuses.
func (q *queue) postBatch(qp *ioQueue) {
	n := qp.fast.batcher.SubmitWhole(qp.fast.batch)
	qp.unsent = qp.unsent || n > 0
	qp.free.Drop(n)
	for i := range len(qp.fast.batch) - n {
		refused := qp.free.At(i)
		q.slow = append(q.slow, refused.task.req)
		q.recycle(refused.task)
		refused.task = nil
	}
	qp.fast.batch = qp.fast.batch[:0]
}

// finishFast ends the request of a command that has succeeded, and tells whether it could:
// nothing has changed since postFast, and no flush has to follow.
func (q *queue) finishFast(qp *ioQueue, cmd *command) bool {
	t, c := cmd.task, qp.controller
	if t.fastUnder != q.snapshot || cmd.ToTarget && c.needsFlush(t.req) {
		return false
	}
	if cmd.ToTarget && c.staysCached(t.req) {
		c.markUnflushed()
	}
	t.req.Err, cmd.task = nil, nil
	qp.recycle(cmd)
	q.done.Push(t.req)
	// Only these fields were set, and clearing the whole task would touch more cache lines.
	t.req, t.fastUnder, t.ioQueue, t.issued, t.open = nil, nil, nil, 0, 0
	q.spare = append(q.spare, t)
	return true
}
