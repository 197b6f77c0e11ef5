package nvme

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// cancelTime is what a canceled command gets, before its controller is dropped to
// shut the NIC out of its memory.
const cancelTime = 500 * time.Millisecond

// clientCheckEvery is how long a worker goes on sending without a look at whether the
// VM is still there. So a process that was frozen looks before it sends anything.
const clientCheckEvery = 50 * time.Millisecond

var errUnanswered = errors.New("a ring had to stop while its commands were unanswered")

// queue is a worker's side of the host. Each open request is a task, which moves on
// like this:
//
//	waiting ─▶ current ─▶ commands outstanding ─▶ over ─▶ done
//	 ▲   └─▶ held ◀────────────────────────────────┤
//	 └────────┴────────────────────────────────────┘
type queue struct {
	host   *Host
	index  int
	waiter block.Waiter
	tally  *tally

	snapshot *snapshot
	ioQueues []*ioQueue // attached, or lost and not closed yet
	usable   []*ioQueue // in the order of snapshot.usable
	turn     int        // for equal paths
	now      instant    // read once a batch

	tasks   []*task
	spare   []*task
	waiting fifo.Queue[*task] // for a path or for credit
	current *task             // has some of its commands out, and waits for credit for the rest
	held    []*task           // behind a fence, or before a retry
	over    []*task           // their attempt has ended
	done    fifo.Queue[*block.Request]
	replays []replayResult // of those that are done

	slow []*block.Request // what the fast path has left of a batch

	nextRelease  instant // of a held task
	nextDeadline instant // of a command; it may be early
	nextCheck    instant // of the client
	nextSurvey   instant
	stalledSince instant
	completions  []Completion
}

// OpenQueue implements [block.Device].
func (h *Host) OpenQueue(w block.Waiter) (block.Queue, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	index := slices.Index(h.queues, nil)
	if index < 0 || h.closing {
		return nil, fmt.Errorf("all %d I/O queues are taken, or the disk is not open", len(h.queues))
	}
	q := &queue{
		host: h, index: index, waiter: w, tally: &h.tallies[index],
		nextRelease: never, nextDeadline: never, stalledSince: never,
		completions: make([]Completion, h.QueueSize),
	}
	h.queues[index] = q
	return q, nil
}

func (q *queue) idle() bool { return len(q.spare) == len(q.tasks) }

// Submit reads the snapshot after the requests were fetched, so a write that the guest
// made after a replay completed always meets that replay's fence.
func (q *queue) Submit(reqs []*block.Request) {
	if len(reqs) == 0 {
		return
	}
	q.now = q.host.sys.Now()
	q.refresh()
	q.checkClient()
	for _, req := range q.postFast(reqs) {
		t := q.newTask(req)
		if req.Flags&block.Replay != 0 && req.Op.Modifies() {
			t.owner = q.host.noteReplay(req.Offset, req.Length)
		}
		q.waiting.Push(t)
	}
	q.refresh()
	q.issue()
}

func (q *queue) Poll(done []*block.Request) int {
	if q.idle() {
		q.refresh()
	} else {
		q.work()
	}
	if len(q.replays) > 0 {
		q.host.endReplays(q.replays)
		q.replays = q.replays[:0]
	}
	return q.done.Drain(done)
}

// checkClient stops all I/O if the VM has gone, since another may have the volume by now.
func (q *queue) checkClient() {
	if q.now < q.nextCheck {
		return
	}
	if q.nextCheck = q.now + clientCheckEvery; q.snapshot.gone != nil && q.snapshot.gone() {
		q.host.noteHangUp()
		q.refresh()
	}
}

func (q *queue) work() {
	q.now = q.host.sys.Now()
	for _, qp := range q.ioQueues {
		if qp.busy() {
			q.reap(qp)
		}
	}
	if q.now >= q.nextDeadline {
		q.expire()
	}
	// After reaping: see task.fencedUntil.
	q.refresh()
	q.checkClient()
	for _, t := range q.over {
		q.finishAttempt(t)
	}
	q.over = q.over[:0]
	if q.now >= q.nextRelease {
		q.release()
	}
	if q.issue(); q.now >= q.nextSurvey {
		q.takeSurvey()
	}
}

func (q *queue) Arm() time.Duration {
	if q.done.Len() > 0 || len(q.over) > 0 || q.snapshot != q.host.snapshot.Load() {
		return 0
	}
	if q.idle() {
		return block.Forever
	}
	for _, qp := range q.ioQueues {
		if qp.busy() && !qp.conn.Arm() {
			return 0
		}
	}
	due := min(q.nextRelease, q.nextDeadline, q.nextSurvey)
	if len(q.usable) == 0 && q.waiting.Len() > 0 {
		due = min(due, q.snapshot.failAt)
	}
	return max(due-q.host.sys.Now(), 0)
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	q.now = q.host.sys.Now()
	for _, t := range q.tasks {
		if t.req != nil && t.group == nil && match(t.req) {
			t.canceled, t.fastUnder = true, nil
		}
	}
	for _, t := range q.tasks {
		if t.group != nil {
			q.cancelGroup(t)
		}
	}
	if t := q.current; t != nil && t.canceled {
		q.abort(t, block.ErrCanceled)
	}
	q.release()
	for range q.waiting.Len() {
		if t := q.take(); t.canceled {
			q.finish(t, block.ErrCanceled)
		} else {
			q.waiting.Push(t)
		}
	}
	for _, qp := range q.ioQueues {
		for i := range qp.commands {
			if cmd := &qp.commands[i]; cmd.task != nil && cmd.task.canceled {
				cmd.deadline = min(cmd.deadline, q.now+cancelTime)
				q.nextDeadline = min(q.nextDeadline, cmd.deadline)
			}
		}
	}
}

func (q *queue) Close() error {
	if !q.idle() {
		return errors.New("the queue still has open requests")
	}
	h := q.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, qp := range q.ioQueues {
		if qp.attached {
			q.detach(qp)
		}
	}
	h.queues[q.index] = nil
	return nil
}

// refresh follows the host to its latest snapshot.
func (q *queue) refresh() {
	for q.snapshot != q.host.snapshot.Load() {
		q.chargeWaiting()
		for _, qp := range q.adopt() {
			q.reclaim(qp)
		}
		if t := q.current; t != nil && !t.flushing && !slices.Contains(q.usable, t.ioQueue) {
			q.abort(t, errLost)
		}
		// Fences may have been narrowed, and a new path means that requests are sent again.
		q.nextRelease, q.nextCheck = min(q.nextRelease, 0), 0
	}
}

// adopt lets go of lost I/O queues and takes up new ones. It returns those whose
// controller has been closed.
func (q *queue) adopt() (closed []*ioQueue) {
	h := q.host
	h.mu.Lock()
	defer h.mu.Unlock()
	q.snapshot = h.snapshot.Load()
	q.ioQueues = slices.DeleteFunc(q.ioQueues, func(qp *ioQueue) bool {
		if qp.attached && qp.controller.lost != nil {
			q.abandon(qp)
		}
		if qp.controller.closed {
			closed = append(closed, qp)
		}
		return qp.controller.closed
	})
	clear(q.usable)
	q.usable = q.usable[:0]
	for _, c := range q.snapshot.usable {
		qp := c.ioQueues[q.index]
		if !qp.attached {
			if err := qp.conn.Attach(q.waiter); err != nil {
				h.loseLocked(c, err)
				break
			}
			qp.attached = true
			q.ioQueues = append(q.ioQueues, qp)
		}
		q.usable = append(q.usable, qp)
	}
	return closed
}

// abandon lists a lost I/O queue's open writes for its control loop. It needs Host.mu.
func (q *queue) abandon(qp *ioQueue) {
	c := qp.controller
	if t := q.current; t != nil && t.ioQueue == qp {
		q.abort(t, errLost)
	}
	c.unanswered = c.unanswered || qp.outstanding() > 0
	listed := map[*task]bool{}
	for i := range qp.commands {
		cmd := &qp.commands[i]
		if t := cmd.task; t != nil && cmd.modifies() && !listed[t] {
			if listed[t] = true; t.owner == 0 {
				t.owner = q.host.newOwner()
			}
			c.orphans = append(c.orphans, fence{offset: t.req.Offset, length: t.req.Length, owner: t.owner})
		} else if t != nil && cmd.cleans {
			c.unflushed.Store(true)
		}
	}
	q.detach(qp)
}

// detach needs Host.mu.
func (q *queue) detach(qp *ioQueue) {
	qp.conn.Detach()
	qp.attached = false
	qp.controller.path.sleeper.Wake()
}

// reclaim ends the commands of a closed I/O queue.
func (q *queue) reclaim(qp *ioQueue) {
	for i := range qp.commands {
		if cmd := &qp.commands[i]; cmd.task != nil {
			q.complete(qp, cmd, errLost)
		}
	}
}

// expire drops the controllers on which a command is overdue.
func (q *queue) expire() {
	q.nextDeadline = never
	for _, qp := range q.ioQueues {
		for i := 0; qp.attached && i < len(qp.commands); i++ {
			switch cmd := &qp.commands[i]; {
			case cmd.task == nil:
			case cmd.deadline > q.now:
				q.nextDeadline = min(q.nextDeadline, cmd.deadline)
			case cmd.task.canceled:
				q.host.lose(qp.controller, errUnanswered)
			default:
				q.host.lose(qp.controller, commandTimeout(q.timeout(cmd.task)))
			}
		}
	}
}
