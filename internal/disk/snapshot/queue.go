package snapshot

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

var (
	errStalled  = fmt.Errorf("a guest's write waited %v for old data to be copied aside; check the disk's paths and the scratch folder", Patience)
	errInTheWay = errors.New("the VM or the sidecar was stopping, and waited for a write that the backup held; repeat the backup")
)

type queue struct {
	*Snapshot
	below block.Queue
	wait  *blockio.Wait

	held, ready []*block.Request
	canceled    fifo.Queue[*block.Request]
}

// OpenQueue returns the layer's part of a worker's queue.
func (s *Snapshot) OpenQueue(below block.Queue, w block.Waiter) block.Queue {
	return &queue{Snapshot: s, below: below, wait: s.workers.Join(w)}
}

func (q *queue) mayPass(r *block.Request) bool {
	return !r.Op.Modifies() || q.saved.All(r.Offset, r.Length) || q.ctx.Err() != nil
}

func (q *queue) Submit(reqs []*block.Request) {
	q.pacer.NoteGuest()
	for _, r := range reqs {
		if q.mayPass(r) {
			q.ready = append(q.ready, r)
			continue
		}
		q.wait.Begin()
		q.held = append(q.held, r)
		q.want(extent{r.Offset &^ (chunk - 1), min(r.Offset+r.Length, q.source.Size)})
	}
	q.send()
}

func (q *queue) send() {
	if len(q.ready) > 0 {
		q.below.Submit(q.ready)
		q.ready = q.ready[:0]
	}
}

func (q *queue) Poll(done []*block.Request) int {
	if len(q.held) > 0 {
		if q.wait.Stalled(Patience) {
			q.fail(errStalled)
		}
		q.held = slices.DeleteFunc(q.held, func(r *block.Request) bool {
			passes := q.mayPass(r)
			if passes {
				q.ready = append(q.ready, r)
			}
			return passes
		})
		q.send()
	}
	if len(q.held) == 0 {
		q.wait.End()
	}
	n := q.canceled.Drain(done)
	return n + q.below.Poll(done[n:])
}

// Drain implements [block.Drainer]. Saving all that lies under a discard can take minutes.
func (q *queue) Drain() {
	if len(q.held) > 0 {
		q.fail(errInTheWay)
	}
}

func (q *queue) Arm() time.Duration {
	if q.canceled.Len() > 0 {
		return 0
	}
	return min(q.wait.Arm(Patience), q.below.Arm())
}

func (q *queue) Cancel(match func(*block.Request) bool) {
	q.held = slices.DeleteFunc(q.held, func(r *block.Request) bool {
		if !match(r) {
			return false
		}
		r.Err = block.ErrCanceled
		q.canceled.Push(r)
		return true
	})
	q.below.Cancel(match)
}

func (q *queue) Close() error {
	q.wait.Leave()
	return nil
}
