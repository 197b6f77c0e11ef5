package checkpoint

import (
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/bitmap"
)

// Layer is a layer of package disk. It marks each write in every map, the newest last. So
// a chunk that the newest has needs no more work, however many there are.
type Layer struct {
	maps []*Checkpoint // oldest first
}

// Layer returns the layer for the intact checkpoints: nil if there is none, and current
// if that is the one.
func (s *Set) Layer(current *Layer) *Layer {
	s.mu.Lock()
	defer s.mu.Unlock()
	intact := slices.DeleteFunc(slices.Clone(s.all), func(c *Checkpoint) bool { return c.Broken() != Intact })
	switch {
	case len(intact) == 0:
		return nil
	case current != nil && slices.Equal(current.maps, intact):
		return current
	}
	return &Layer{intact}
}

// OpenQueue returns the layer's part of a worker's queue.
func (l *Layer) OpenQueue(below block.Queue, _ block.Waiter) block.Queue {
	return &queue{Queue: below, newest: l.maps[len(l.maps)-1].changed, maps: l.maps}
}

type queue struct {
	block.Queue
	newest bitmap.Map
	maps   []*Checkpoint
}

func (q *queue) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		if r.Op != block.OpRead && (r.Offset%Granularity+r.Length > Granularity || !q.newest.Has(r.Offset)) {
			q.mark(r)
		}
	}
	q.Queue.Submit(reqs)
}

func (q *queue) mark(r *block.Request) {
	if !r.Op.Modifies() || q.newest.All(r.Offset, r.Length) {
		return
	}
	for _, c := range q.maps {
		c.touch(func() { c.changed.Set(r.Offset, r.Length) })
	}
}

func (*queue) Close() error { return nil }
