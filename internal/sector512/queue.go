package sector512

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/fifo"
)

type queue struct {
	device    *device
	below     block.Queue
	blockSize uint64

	jobs       []*job // by id
	spareJobs  []*job
	spareEdges [][]byte

	newest   *job // the end of the list of open jobs
	ordering int  // open jobs that order others; while 0, aligned I/O compares nothing

	ready    fifo.Queue[*job]
	outgoing []*block.Request
	incoming [64]*block.Request
	done     fifo.Queue[*block.Request]
}

func (q *queue) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		j := q.admit(r)
		if r.Flags&block.Replay != 0 && r.Op.Modifies() && (j.held || j.partial()) {
			q.device.hidReplay.Store(true)
		}
		if !j.held {
			q.ready.Push(j)
		}
	}
	q.send()
}

// admit makes a job, and counts the open ones that it must wait for.
func (q *queue) admit(r *block.Request) *job {
	if len(q.spareJobs) == 0 {
		q.spareJobs = append(q.spareJobs, &job{id: uint32(len(q.jobs))})
		q.jobs = append(q.jobs, q.spareJobs[0])
	}
	j := pop(&q.spareJobs)
	j.req, j.err, j.merges, j.reading, j.canceled = r, nil, false, false, false
	j.measure(q.blockSize)
	if j.merges || q.ordering > 0 {
		for earlier := q.newest; earlier != nil; earlier = earlier.previous {
			if earlier.blocks(j) {
				earlier.dependents++
				j.blockers++
			}
		}
	}
	if j.held = j.blockers > 0; j.orders() {
		q.ordering++
	}
	if j.previous, j.next = q.newest, nil; q.newest != nil {
		q.newest.next = j
	}
	q.newest = j
	return j
}

func pop[T any](stack *[]T) T {
	last := len(*stack) - 1
	top := (*stack)[last]
	*stack = (*stack)[:last]
	return top
}

// send starts the jobs whose turn has come, and tells whether anything went down.
func (q *queue) send() bool {
	for q.ready.Len() > 0 {
		j := q.ready.Pop()
		if j.err == nil {
			q.plan(j)
		}
		if j.open == 0 {
			q.finish(j)
		}
		for i := range j.open {
			q.outgoing = append(q.outgoing, &j.parts[i])
		}
	}
	if len(q.outgoing) == 0 {
		return false
	}
	q.below.Submit(q.outgoing)
	q.outgoing = q.outgoing[:0]
	return true
}

// plan makes the parts of a job's next step.
func (q *queue) plan(j *job) {
	r := j.req
	switch {
	case j.canceled:
		j.err = block.ErrCanceled
	case j.reading:
		j.reading = false
		j.planMerge()
	case r.Op == block.OpDiscard && j.from == j.to:
	case r.Op == block.OpDiscard || r.Op == block.OpFlush || !j.partial():
		j.addPart(r.Op, r.Flags, j.from, j.to, r.Segments)
	default:
		if len(q.spareEdges) == 0 {
			q.spareEdges = append(q.spareEdges, make([]byte, 2*q.blockSize))
		}
		j.edges = pop(&q.spareEdges)
		if j.reading = j.merges; j.reading {
			j.planEdges(block.OpRead, 0)
		} else {
			j.planPadded(r.Flags)
		}
	}
}

// finish completes a job, and readies those that waited only for it.
func (q *queue) finish(j *job) {
	for later := j.next; j.dependents > 0; later = later.next {
		if j.blocks(later) {
			j.dependents--
			if later.blockers--; later.blockers == 0 {
				q.ready.Push(later)
			}
		}
	}
	if j.previous != nil {
		j.previous.next = j.next
	}
	if j.next != nil {
		j.next.previous = j.previous
	} else {
		q.newest = j.previous
	}
	if j.orders() {
		q.ordering--
	}
	if j.edges != nil {
		q.spareEdges, j.edges = append(q.spareEdges, j.edges), nil
	}
	j.req.Err = j.err
	q.done.Push(j.req)
	q.spareJobs = append(q.spareJobs, j)
}

func (q *queue) Poll(done []*block.Request) int {
	// The queue below is owed a Poll after every Submit.
	for more := true; more; {
		n := q.below.Poll(q.incoming[:])
		for _, part := range q.incoming[:n] {
			q.partDone(part)
		}
		more = q.send() || n == len(q.incoming)
	}
	return q.done.Drain(done)
}

func (q *queue) partDone(part *block.Request) {
	j := q.jobs[part.Tag]
	if j.err == nil {
		j.err = part.Err
	}
	if j.open--; j.open > 0 {
		return
	}
	// Parts wait side by side, so the last one stands for all.
	for kind := range part.Waits {
		j.req.Waits[kind] += part.Waits[kind]
	}
	if j.reading {
		q.ready.Push(j)
	} else {
		q.finish(j)
	}
}

func (q *queue) Arm() time.Duration {
	if q.done.Len() > 0 {
		return 0
	}
	return q.below.Arm()
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	for j, previous := q.newest, (*job)(nil); j != nil; j = previous {
		previous = j.previous
		if j.canceled = j.canceled || match(j.req); j.canceled && j.blockers > 0 {
			q.withdraw(j)
		}
	}
	q.send()
	q.below.Cancel(func(part *block.Request) bool { return q.jobs[part.Tag].canceled })
}

// withdraw ends a job that waits, however long those before it may take.
func (q *queue) withdraw(j *job) {
	for earlier := j.previous; j.blockers > 0; earlier = earlier.previous {
		if earlier.blocks(j) {
			earlier.dependents--
			j.blockers--
		}
	}
	j.err = block.ErrCanceled
	q.finish(j)
}

func (q *queue) Close() error {
	defer q.device.hasQueue.Store(false)
	return q.below.Close()
}
