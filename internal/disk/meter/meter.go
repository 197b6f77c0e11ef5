// Package meter times the requests of a block device, knows the age of the oldest, and
// remembers the latest that were slow or failed.
//
// Requests that are submitted together and end together have one latency, so a
// batch costs one clock reading on the way in, one on the way out, and two atomic
// additions to counters that no other worker writes.
package meter

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Ops is the number of block operations.
const Ops = int(block.OpWriteZeroes) + 1

// Latencies has a histogram for each [block.Op].
type Latencies [Ops]Histogram

// Layer is a layer of package disk.
type Layer struct {
	epoch time.Time

	mu     sync.Mutex
	open   map[*queue]struct{}
	closed Latencies // of the queues that are gone

	incidents []Incident
	slow      uint64
}

// New returns a meter that has seen no request.
func New() *Layer { return &Layer{epoch: time.Now(), open: map[*queue]struct{}{}} }

// Latencies covers every request that has ended. Any goroutine may call it.
func (l *Layer) Latencies() *Latencies {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := l.closed
	for q := range l.open {
		q.addTo(&all)
	}
	return &all
}

// OpenQueue returns the layer's part of a worker's queue.
func (l *Layer) OpenQueue(below block.Queue, _ block.Waiter) block.Queue {
	q := &queue{Queue: below, layer: l}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open[q] = struct{}{}
	return q
}

type queue struct {
	block.Queue
	layer *Layer
	ages  ages
	ops   [Ops]struct {
		ticks  atomic.Uint64
		counts [Buckets]atomic.Uint64
	}
}

func (q *queue) Submit(reqs []*block.Request) {
	if len(reqs) == 0 {
		return
	}
	now := int64(time.Since(q.layer.epoch))
	for _, r := range reqs {
		r.Stamp, r.Waits = now, block.Waits{}
	}
	q.ages.begin(now, len(reqs))
	q.Queue.Submit(reqs)
}

func (q *queue) Poll(done []*block.Request) int {
	n := q.Queue.Poll(done)
	if n > 0 {
		q.record(done[:n])
	} else if q.ages.idle++; q.ages.idle == idlePolls {
		q.ages.rest()
	}
	return n
}

func (q *queue) Arm() time.Duration {
	q.ages.rest()
	return q.Queue.Arm()
}

func (q *queue) record(done []*block.Request) {
	now := int64(time.Since(q.layer.epoch))
	for len(done) > 0 {
		op, stamp, n := done[0].Op, done[0].Stamp, 1
		if took := time.Duration(now - stamp); took >= SlowTime || done[0].Err != nil {
			q.layer.note(done[0], took)
		} else {
			for n < len(done) && done[n].Stamp == stamp && done[n].Op == op && done[n].Err == nil {
				n++
			}
		}
		q.ages.end(stamp, n)
		ticks := uint64(now-stamp+int64(tick/2)) / uint64(tick)
		q.ops[op].counts[bucketOf(ticks)].Add(uint64(n))
		q.ops[op].ticks.Add(ticks * uint64(n))
		done = done[n:]
	}
}

func (q *queue) Close() error {
	q.layer.mu.Lock()
	if _, open := q.layer.open[q]; open {
		q.addTo(&q.layer.closed)
		delete(q.layer.open, q)
	}
	q.layer.mu.Unlock()
	return nil
}

func (q *queue) addTo(sum *Latencies) {
	for op := range q.ops {
		sum[op].Ticks += q.ops[op].ticks.Load()
		for i := range Buckets {
			sum[op].Counts[i] += q.ops[op].counts[i].Load()
		}
	}
}
