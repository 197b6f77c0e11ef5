package nvme

import "github.com/vhost-blk-rdma/vhost-blk-rdma/block"

// A write that FUA does not make durable is acknowledged only after a flush on the same
// controller, which also proves that the target kept its power in between. If the flush
// fails, the write is sent again. An I/O queue has one such flush outstanding, and the writes
// that complete meanwhile share the next.

// flushGroups is an I/O queue's share of that.
type flushGroups struct {
	request block.Request // stands in for a guest's in the flushes' tasks
	sent    *task
	next    *task // not sent yet, so more writes can join it
}

// joinFlush makes a task whose commands have succeeded wait for a flush.
func (q *queue) joinFlush(t *task) {
	qp := t.ioQueue
	g := &qp.groups
	if g.next == nil {
		g.request.Op = block.OpFlush
		g.next = q.newTask(&g.request)
		g.next.flushQueues = append(g.next.flushQueues[:0], qp)
		g.next.group, g.next.flushing, g.next.flushes = g, true, g.next.flushQueues
		if g.sent == nil {
			q.waiting.Push(g.next)
		}
	}
	g.next.members, g.next.timeouts = append(g.next.members, t), max(g.next.timeouts, t.timeouts)
}

// endGroup passes a shared flush's result on to the writes that waited for it.
func (q *queue) endGroup(flush *task, err error) {
	switch g := flush.group; flush {
	case g.next:
		g.next = nil
	case g.sent:
		if g.sent = nil; g.next != nil {
			q.waiting.Push(g.next)
		}
	}
	for _, t := range flush.members {
		t.flushed, t.failure, t.failedOn = true, err, flush.failedOn
		q.finishAttempt(t)
	}
	clear(flush.members)
	flush.members = flush.members[:0]
	q.recycle(flush)
}

// cancelGroup cuts a shared flush short if one of its writes was canceled. The others
// are sent again.
func (q *queue) cancelGroup(flush *task) {
	for _, t := range flush.members {
		flush.canceled = flush.canceled || t.canceled
	}
	if g := flush.group; flush.canceled && flush == g.next && g.sent != nil {
		q.endGroup(flush, errLost)
	}
}
