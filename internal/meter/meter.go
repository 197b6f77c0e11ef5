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
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/layer"
)

// Ops is the number of block operations.
const Ops = int(block.OpWriteZeroes) + 1

// Latencies has a histogram for each [block.Op].
type Latencies [Ops]Histogram

// Device is a block device whose requests are timed.
type Device struct {
	layer.Device
	epoch time.Time

	mu     sync.Mutex
	open   map[*queue]struct{}
	closed Latencies // of the queues that are gone

	incidents []Incident
	slow      uint64
}

// Wrap times the requests of dev.
func Wrap(dev block.Device) *Device {
	return &Device{Device: layer.Device{Device: dev}, epoch: time.Now(), open: map[*queue]struct{}{}}
}

// Latencies covers every request that has ended. Any goroutine may call it.
func (d *Device) Latencies() *Latencies {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := d.closed
	for q := range d.open {
		q.addTo(&all)
	}
	return &all
}

// OpenQueue implements [block.Device].
func (d *Device) OpenQueue(w block.Waiter) (block.Queue, error) {
	below, err := d.Device.OpenQueue(w)
	if err != nil {
		return nil, err
	}
	q := &queue{Queue: below, dev: d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open[q] = struct{}{}
	return q, nil
}

type queue struct {
	block.Queue
	dev  *Device
	ages ages
	ops  [Ops]struct {
		ticks  atomic.Uint64
		counts [Buckets]atomic.Uint64
	}
}

func (q *queue) Submit(reqs []*block.Request) {
	if len(reqs) == 0 {
		return
	}
	now := int64(time.Since(q.dev.epoch))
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
	now := int64(time.Since(q.dev.epoch))
	for len(done) > 0 {
		op, stamp, n := done[0].Op, done[0].Stamp, 1
		if took := time.Duration(now - stamp); took >= SlowTime || done[0].Err != nil {
			q.dev.note(done[0], took)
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

// Drain implements [block.Drainer].
func (q *queue) Drain() {
	if below, ok := q.Queue.(block.Drainer); ok {
		below.Drain()
	}
}

func (q *queue) Close() error {
	q.dev.mu.Lock()
	if _, open := q.dev.open[q]; open {
		q.addTo(&q.dev.closed)
		delete(q.dev.open, q)
	}
	q.dev.mu.Unlock()
	return q.Queue.Close()
}

func (q *queue) addTo(sum *Latencies) {
	for op := range q.ops {
		sum[op].Ticks += q.ops[op].ticks.Load()
		for i := range Buckets {
			sum[op].Counts[i] += q.ops[op].counts[i].Load()
		}
	}
}
