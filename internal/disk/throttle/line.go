package throttle

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// line holds the requests of one source and direction, in order.
type line struct {
	fifo.Queue[entry]
	due     time.Duration // when the first may go, once it is charged
	arrived int           // how many at its end are from the batch being submitted
}

// entry is a request, and when it joined its line.
type entry struct {
	*block.Request
	since time.Duration
}

// leave books the time in the line.
func (e entry) leave(now time.Duration) *block.Request {
	if now > e.since {
		e.Waits.Add(block.WaitLimit, now-e.since)
	}
	return e.Request
}

// lineHeap is a [container/heap.Interface] with the line that is due first on top.
type lineHeap []*line

func (h lineHeap) Len() int           { return len(h) }
func (h lineHeap) Less(i, j int) bool { return h[i].due < h[j].due }
func (h lineHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *lineHeap) Push(l any)        { *h = append(*h, l.(*line)) }

func (h *lineHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
