package rdmaclient

import (
	"errors"
	"sync/atomic"

	"go.uber.org/zap"
)

// bouncePools are a queue's pools. Most queues of a sidecar with many disks or paths
// copy little, so all but the first start small, and get the rest of their share when
// they run out.
type bouncePools struct {
	first   pool
	second  atomic.Pointer[pool] // set in the background
	missing int                  // bytes of the share that nobody has asked for yet
}

// openPools registers all of the queue's share, or only what its largest command needs.
func (q *conn) openPools(startSmall bool) (largest int, err error) {
	size := q.pooled
	if startSmall && size >= 2*poolRun {
		size, q.pools.missing = poolRun, size-poolRun
	}
	if q.pools.first, err = newPool(q.dev, size, q.domain.profile.access()); err != nil {
		return 0, err
	}
	if q.pools.missing > 0 && len(q.pools.first.mem) == poolRun {
		return poolRun, nil
	}
	return q.pools.first.largest(), nil
}

// takeBounce gives a slot a buffer of n bytes, and tells whether one was free.
func (q *conn) takeBounce(s *slot, n int) bool {
	s.pool = &q.pools.first
	if s.bounce = s.pool.get(n); s.bounce != nil {
		return true
	}
	if s.pool = q.pools.second.Load(); s.pool != nil {
		s.bounce = s.pool.get(n)
	} else if q.pools.missing > 0 {
		q.growPools(q.pools.missing)
		q.pools.missing = 0
	}
	return s.bounce != nil
}

// growPools adds the second pool. Without it the queue is slower, and still works.
func (q *conn) growPools(size int) {
	c, dev, access := q.client, q.dev, q.domain.profile.access()
	c.mu.Lock()
	defer c.mu.Unlock()
	dev.users++
	c.addChore(func() {
		p, err := newPool(dev, size, access)
		if err != nil {
			c.log.Warn("cannot grow a bounce pool; raise the locked-memory limit", zap.Error(err))
		} else if !q.pools.second.CompareAndSwap(nil, &p) {
			c.complain(p.close(dev)) // the queue has been closed
		}
		q.wake()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.releaseDevice(dev)
	})
}

func (q *conn) closePools() error {
	err := q.pools.first.close(q.dev)
	if second := q.pools.second.Swap(new(pool)); second != nil {
		err = errors.Join(err, second.close(q.dev))
	}
	return err
}
