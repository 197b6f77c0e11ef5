package nvme

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/fifo"
)

// cancelTime is what a canceled command gets, before its controller is dropped to
// shut the NIC out of its memory.
const cancelTime = 500 * time.Millisecond

// clientCheckEvery is how long a worker goes on sending without a look at whether the
// VM is still there. So a process that was frozen looks before it sends anything.
const clientCheckEvery = 50 * time.Millisecond

var errUnanswered = errors.New("a ring had to stop while its commands were unanswered")

// queue is a worker's side of the host. A request goes through it the express way,
// or as a task:
//
//	waiting ─▶ current ─▶ commands outstanding ─▶ over ─▶ done
//	 ▲   └─▶ held ◀────────────────────────────────┤
//	 └────────┴────────────────────────────────────┘
type queue struct {
	host   *Host
	index  int
	waiter block.Waiter
	tally  *tally

	view   *view
	lanes  []*lane // attached, or lost and not closed yet
	usable []*lane // in the order of view.usable
	turn   int     // for equal paths
	now    instant // read once a batch

	tasks   []*task
	spare   []*task
	waiting fifo.Queue[*task] // for a path or for credit
	current *task             // has some of its commands out, and waits for credit for the rest
	held    []*task           // behind a fence, or before a retry
	over    []*task           // their attempt has ended
	done    fifo.Queue[*block.Request]
	replays []replayResult // of those that are done

	expressed int // commands without a task
	others    []*block.Request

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

func (q *queue) idle() bool { return q.expressed == 0 && len(q.spare) == len(q.tasks) }

// Submit reads the view after the requests were fetched, so a write that the guest
// made after a replay completed always meets that replay's fence.
func (q *queue) Submit(reqs []*block.Request) {
	if len(reqs) == 0 {
		return
	}
	q.now = q.host.sys.Now()
	q.refresh()
	q.checkClient()
	reqs = q.express(reqs)
	for _, req := range reqs {
		t := q.newTask(req)
		if req.Flags&block.Replay != 0 && req.Op.Modifies() {
			t.owner = q.host.noteReplay(req.Offset, req.Length)
		}
		q.waiting.Push(t)
	}
	q.refresh()
	if len(reqs) > 1 && len(q.usable) > 0 {
		if conn, ok := q.usable[0].conn.(Prefetcher); ok {
			conn.Prefetch(reqs)
		}
	}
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
	if q.nextCheck = q.now + clientCheckEvery; q.view.gone != nil && q.view.gone() {
		q.host.noteHangUp()
		q.refresh()
	}
}

func (q *queue) work() {
	q.now = q.host.sys.Now()
	for _, l := range q.lanes {
		if l.busy() {
			q.reap(l)
		}
	}
	if q.now >= q.nextDeadline {
		q.expire()
	}
	// After reaping: see task.fencedUntil.
	q.refresh()
	q.checkClient()
	for _, t := range q.over {
		q.settle(t)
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
	if q.done.Len() > 0 || len(q.over) > 0 || q.view != q.host.view.Load() {
		return 0
	}
	if q.idle() {
		return block.Forever
	}
	for _, l := range q.lanes {
		if l.busy() && !l.conn.Arm() {
			return 0
		}
	}
	due := min(q.nextRelease, q.nextDeadline, q.nextSurvey)
	if len(q.usable) == 0 && q.waiting.Len() > 0 {
		due = min(due, q.view.failAt)
	}
	return max(due-q.host.sys.Now(), 0)
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	q.now = q.host.sys.Now()
	q.giveTasks()
	for _, t := range q.tasks {
		if t.req != nil && t.group == nil && match(t.req) {
			t.canceled = true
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
	for _, l := range q.lanes {
		for i := range l.commands {
			if cmd := &l.commands[i]; cmd.task != nil && cmd.task.canceled {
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
	for _, l := range q.lanes {
		if l.attached {
			q.detach(l)
		}
	}
	h.queues[q.index] = nil
	return nil
}

// refresh follows the host to its latest view.
func (q *queue) refresh() {
	for q.view != q.host.view.Load() {
		q.giveTasks()
		q.chargeWaiting()
		for _, l := range q.adopt() {
			q.reclaim(l)
		}
		if t := q.current; t != nil && !t.flushing && !slices.Contains(q.usable, t.lane) {
			q.abort(t, errLost)
		}
		// Fences may have been narrowed, and a new path means that requests are sent again.
		q.nextRelease, q.nextCheck = min(q.nextRelease, 0), 0
	}
}

// adopt lets go of lost lanes and takes up new ones. It returns those whose
// controller has been closed.
func (q *queue) adopt() (closed []*lane) {
	h := q.host
	h.mu.Lock()
	defer h.mu.Unlock()
	q.view = h.view.Load()
	q.lanes = slices.DeleteFunc(q.lanes, func(l *lane) bool {
		if l.attached && l.controller.lost != nil {
			q.abandon(l)
		}
		if l.controller.closed {
			closed = append(closed, l)
		}
		return l.controller.closed
	})
	clear(q.usable)
	q.usable = q.usable[:0]
	for _, c := range q.view.usable {
		l := c.lanes[q.index]
		if !l.attached {
			if err := l.conn.Attach(q.waiter); err != nil {
				h.loseLocked(c, err)
				break
			}
			l.attached = true
			q.lanes = append(q.lanes, l)
		}
		q.usable = append(q.usable, l)
	}
	return closed
}

// abandon lists a lost lane's open writes for its control loop. It needs Host.mu.
func (q *queue) abandon(l *lane) {
	c := l.controller
	if t := q.current; t != nil && t.lane == l {
		q.abort(t, errLost)
	}
	c.unanswered = c.unanswered || l.outstanding() > 0
	listed := map[*task]bool{}
	for i := range l.commands {
		cmd := &l.commands[i]
		if t := cmd.task; t != nil && cmd.modifies() && !listed[t] {
			if listed[t] = true; t.owner == 0 {
				t.owner = q.host.newOwner()
			}
			c.orphans = append(c.orphans, fence{offset: t.req.Offset, length: t.req.Length, owner: t.owner})
		} else if t != nil && cmd.cleans {
			c.unflushed.Store(true)
		}
	}
	q.detach(l)
}

// detach needs Host.mu.
func (q *queue) detach(l *lane) {
	l.conn.Detach()
	l.attached = false
	l.controller.path.sleeper.Wake()
}

// reclaim ends the commands of a closed lane.
func (q *queue) reclaim(l *lane) {
	for i := range l.commands {
		if cmd := &l.commands[i]; cmd.task != nil {
			q.complete(l, cmd, errLost)
		}
	}
}

// expire drops the controllers on which a command is overdue.
func (q *queue) expire() {
	q.giveTasks()
	q.nextDeadline = never
	for _, l := range q.lanes {
		for i := 0; l.attached && i < len(l.commands); i++ {
			switch cmd := &l.commands[i]; {
			case cmd.task == nil:
			case cmd.deadline > q.now:
				q.nextDeadline = min(q.nextDeadline, cmd.deadline)
			case cmd.task.canceled:
				q.host.lose(l.controller, errUnanswered)
			default:
				q.host.lose(l.controller, commandTimeout(q.timeout(cmd.task)))
			}
		}
	}
}
