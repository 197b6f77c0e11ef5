package nvme

import "github.com/vhost-blk-rdma/vhost-blk-rdma/block"

// The express way is for the usual request in quiet times: one segment, which one
// command moves in place, with no fence standing and nobody waiting for credit. Such
// a command has no task. It gets one as soon as anything but success happens to it
// or to the disk, and from then on is like any other.

// express sends the requests that can go that way, and returns the others.
func (q *queue) express(reqs []*block.Request) []*block.Request {
	if q.current != nil || q.waiting.Len() > 0 || len(q.usable) == 0 || q.usable[0].batcher == nil || q.now < q.view.fencesEnd {
		return reqs
	}
	best, size := q.usable[:q.view.best], q.view.size
	deadline := after(q.now, q.host.IOTimeout)
	q.others = q.others[:0]
	for _, req := range reqs {
		l := best[0]
		if len(best) > 1 {
			l = q.balance(best)
		}
		if req.Op > block.OpWrite || len(req.Segments) != 1 || req.Flags&block.Replay != 0 || req.Offset+req.Length > size ||
			l == nil || req.Length > l.expressBytes || l.credit() == 0 {
			q.others = append(q.others, req)
			continue
		}
		cmd := l.free.At(len(l.batch))
		cmd.Transfer, cmd.ToTarget, cmd.Length = Direct, req.Op == block.OpWrite, int(req.Length)
		if cmd.ToTarget && l.planner.fitsCapsule(cmd.Length) {
			cmd.Transfer = Capsule
		}
		opcode, control := l.transferCodes(req)
		l.reset(cmd, opcode)
		cmd.entry().SetRange(l.blocks(req.Offset), uint32(l.blocks(req.Length)), control)
		cmd.express, cmd.deadline = req, deadline
		l.batch = append(l.batch, Whole{&cmd.Command, &req.Segments[0]})
	}
	for _, l := range best {
		if len(l.batch) > 0 {
			q.submitBatch(l)
			q.nextDeadline = min(q.nextDeadline, deadline)
		}
	}
	if len(best) > 1 {
		q.turn -= len(q.others) // they will take one again
	}
	return q.others
}

func (q *queue) submitBatch(l *lane) {
	n := l.batcher.SubmitWhole(l.batch)
	q.expressed += n
	l.unsent = l.unsent || n > 0
	l.free.Drop(n)
	for i := range len(l.batch) - n {
		refused := l.free.At(i)
		q.others, refused.express = append(q.others, refused.express), nil
	}
	l.batch = l.batch[:0]
}

// giveTask takes a command off the express way.
func (q *queue) giveTask(l *lane, cmd *command) {
	t := q.newTask(cmd.express)
	t.lane, t.issued, t.open, t.began = l, t.req.Length, 1, cmd.deadline-q.host.IOTimeout
	t.arrived = t.began
	cmd.task, cmd.express, cmd.start = t, nil, 0
	q.expressed--
}

// giveTasks must precede anything that looks through the outstanding commands.
func (q *queue) giveTasks() {
	for _, l := range q.lanes {
		for i := 0; q.expressed > 0 && i < len(l.commands); i++ {
			if cmd := &l.commands[i]; cmd.express != nil {
				q.giveTask(l, cmd)
			}
		}
	}
}
