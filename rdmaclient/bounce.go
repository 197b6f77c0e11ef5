package rdmaclient

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

const (
	firstPool     = 2 * units.MiB   // of a domain's first I/O queue
	maxQueuePools = 16 * units.MiB  // 64 of the largest copies
	maxPools      = 256 * units.MiB // of all queues
)

// bouncePools are a queue's pools. They double in size each time that they run out.
type bouncePools struct {
	all atomic.Pointer[[]*pool] // replaced in the background
	// growAfter is when to ask for more, since epoch. It is never while a pool is being made.
	growAfter atomic.Int64

	// The rest is guarded by Client.mu.
	bytes  int // the queue's share of Client.pooled
	closed bool
}

// queueAllowance is the part of the locked-memory limit that guest memory cannot take.
func (c *Client) queueAllowance() uint64 {
	limit, unlimited := c.env.limit()
	if !unlimited && slices.ContainsFunc(c.modes, Mode.pins) {
		limit -= min(limit, c.budget)
	}
	return min(limit, 2*maxPools)
}

// poolRoom is how much more may be locked for pools. A pool can be small and a queue's
// rings cannot, so it first sets aside those of two paths with four workers.
func (q *conn) poolRoom() int {
	c := q.client
	room := c.queueAllowance()
	return int(room - min(room, c.pooled+c.rings+min(8*q.shape.ringBytes(), room/4*3)))
}

// growthRoom leaves half of the allowance to disks and paths that are yet to come.
func (q *conn) growthRoom() int {
	c := q.client
	half := c.queueAllowance() / 2
	return min(q.poolRoom()/2, int(half-min(half, c.pooled)))
}

// firstPoolSize leaves room for more queues. Most queues of a sidecar with many disks or
// paths copy little, so all but the first start with what their largest command needs.
func (q *conn) firstPoolSize() int {
	most := firstPool
	if slices.ContainsFunc(q.domain.conns, func(other *conn) bool { return other.pools.bytes > minPool }) {
		most = poolRun
	}
	return min(max(q.poolRoom()/6/minPool*minPool, minPool), most)
}

// setAside changes the queue's share of the memory for pools. The caller holds Client.mu.
func (q *conn) setAside(bytes int) {
	q.pools.bytes += bytes
	q.client.pooled += uint64(bytes)
}

// openPools registers the first pool, and returns the most bytes in one copy.
func (q *conn) openPools(size int) (largest int, err error) {
	p, err := newPool(q.dev, size, q.domain.profile.access())
	if err != nil {
		return 0, err
	}
	q.pools.all.Store(&[]*pool{&p})
	q.client.mu.Lock()
	defer q.client.mu.Unlock()
	q.setAside(len(p.mem) - size)
	if len(p.mem) >= poolRun && q.growthRoom() >= poolRun {
		return poolRun, nil
	}
	return min(len(p.mem)/2, poolRun), nil // so that two fit
}

// takeBounce gives a slot a buffer of n bytes, and tells whether one was free.
func (q *conn) takeBounce(s *slot, n int) bool {
	for _, s.pool = range *q.pools.all.Load() {
		if s.bounce = s.pool.get(n); s.bounce != nil {
			return true
		}
	}
	if int64(time.Since(epoch)) >= q.pools.growAfter.Load() {
		q.growPools()
	}
	return false
}

// growPools adds a pool in the background. Without it the queue is slower, and still works.
func (q *conn) growPools() {
	c, dev, access := q.client, q.dev, q.domain.profile.access()
	c.mu.Lock()
	defer c.mu.Unlock()
	size := min(max(q.pools.bytes, poolRun), maxQueuePools-q.pools.bytes, q.growthRoom()) / minPool * minPool
	if size <= 0 || !dev.hasRegions(1) {
		q.pools.growAfter.Store(int64(time.Since(epoch) + time.Second))
		return
	}
	q.pools.growAfter.Store(math.MaxInt64)
	c.pooled += uint64(size)
	dev.users++
	dev.promised++
	c.addChore(func() {
		p, err := newPool(dev, size, access)
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case err != nil:
			c.sayOnce(c.log.Warn, "cannot grow a bounce pool; raise the locked-memory limit", zap.String("reason", err.Error()))
			q.pools.growAfter.Store(int64(time.Since(epoch) + time.Minute))
		case q.pools.closed:
			c.unlocked(func() { c.complain(p.close(dev)) })
		default:
			q.setAside(len(p.mem))
			q.pools.all.Store(new(append(slices.Clone(*q.pools.all.Load()), &p)))
			q.pools.growAfter.Store(0)
			q.wake()
		}
		c.pooled -= uint64(size)
		dev.promised--
		c.releaseDevice(dev)
	})
}

// closePools comes after pools.closed has been set.
func (q *conn) closePools() (err error) {
	if all := q.pools.all.Load(); all != nil {
		for _, p := range *all {
			err = errors.Join(err, p.close(q.dev))
		}
	}
	return err
}
