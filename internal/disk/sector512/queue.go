package sector512

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

type queue struct {
	layer     *Layer
	below     block.Queue
	blockSize uint64

	jobs       []*job // by id
	spareJobs  []*job
	spareEdges [][]byte

	lock         *rangelock.Client
	batch, ended []*rangelock.Range // to take and to release at once

	ready    fifo.Queue[*job]
	outgoing []*block.Request
	incoming [64]*block.Request
	done     fifo.Queue[*block.Request]
}

func (q *queue) Submit(reqs []*block.Request) {
	q.batch = q.batch[:0]
	for _, r := range reqs {
		q.batch = append(q.batch, &q.newJob(r).Range)
	}
	q.lock.Acquire(q.batch)
	for _, claim := range q.batch {
		j := q.jobs[claim.Tag]
		if j.req.Flags&block.Replay != 0 && j.Writes && (j.Waited() || j.partial()) {
			q.layer.hidReplay.Store(true)
		}
		if !j.Waited() {
			q.ready.Push(j)
		}
	}
	q.send()
}

func (q *queue) newJob(r *block.Request) *job {
	if len(q.spareJobs) == 0 {
		j := new(job)
		j.Tag = uint32(len(q.jobs))
		q.jobs, q.spareJobs = append(q.jobs, j), append(q.spareJobs, j)
	}
	j := pop(&q.spareJobs)
	j.req, j.err, j.reading, j.canceled = r, nil, false, false
	j.measure(q.blockSize)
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
	for q.ready.Len() > 0 || q.passLockOn() {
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

// passLockOn releases the ranges of the jobs that have ended, and tells whether that, or
// another worker, has made any job ready.
func (q *queue) passLockOn() bool {
	if len(q.ended) > 0 {
		q.lock.Release(q.ended)
		q.ended = q.ended[:0]
	}
	if !q.lock.HasGranted() {
		return false
	}
	q.batch = q.lock.Granted(q.batch[:0])
	for _, claim := range q.batch {
		q.ready.Push(q.jobs[claim.Tag])
	}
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
	case r.Op == block.OpDiscard && j.From == j.To:
	case r.Op == block.OpDiscard || r.Op == block.OpFlush || !j.partial():
		j.addPart(r.Op, r.Flags, j.From, j.To, r.Segments)
	default:
		if len(q.spareEdges) == 0 {
			q.spareEdges = append(q.spareEdges, make([]byte, 2*q.blockSize))
		}
		j.edges = pop(&q.spareEdges)
		if j.reading = j.Exclusive; j.reading {
			j.planEdges(block.OpRead, 0)
		} else {
			j.planPadded(r.Flags)
		}
	}
}

// finish completes a job that has its range. The next send releases that.
func (q *queue) finish(j *job) {
	q.ended = append(q.ended, &j.Range)
	q.complete(j)
}

func (q *queue) complete(j *job) {
	if j.edges != nil {
		q.spareEdges, j.edges = append(q.spareEdges, j.edges), nil
	}
	j.req.Err = j.err
	q.done.Push(j.req)
	j.req, q.spareJobs = nil, append(q.spareJobs, j)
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
	if q.done.Len() > 0 || q.lock.HasGranted() {
		return 0
	}
	return q.below.Arm()
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	for _, j := range q.jobs {
		if j.req == nil {
			continue
		}
		// One that waits ends at once, however long those before it may take.
		if j.canceled = j.canceled || match(j.req); j.canceled && q.lock.Withdraw(&j.Range) {
			j.err = block.ErrCanceled
			q.complete(j)
		}
	}
	q.send()
	q.below.Cancel(func(part *block.Request) bool { return q.jobs[part.Tag].canceled })
}

func (*queue) Close() error { return nil }
