package localdisk

import (
	"errors"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/uring"
)

const (
	ringSize = 128
	// RingThreads is the most threads that the kernel may start for a queue whose storage hangs.
	RingThreads = ringSize
	// cancelID is that of every cancellation. A transfer has the index of its slot.
	cancelID = math.MaxUint64
	// longCopy is the read that takes longer to copy than to hand to another thread.
	longCopy = 64 << 10
)

// ringQueue sends plain reads and writes through io_uring. All else goes to the threads, and
// so does a transfer that fails or falls short: they repeat it, and know what its errors mean.
type ringQueue struct {
	disk    *disk
	ring    *uring.Ring
	waiter  block.Waiter
	threads *queue

	slots     [ringSize]ringSlot
	free      []uint64
	cancels   int                        // that are open
	writes    int                        // likewise
	elsewhere int                        // long copies that the kernel's threads have
	waiting   fifo.Queue[*block.Request] // for a slot
	done      fifo.Queue[*block.Request]

	slow        []*block.Request // scratch
	completions [ringSize]uring.Completion
}

type ringSlot struct {
	request   *block.Request // nil if it is free
	vectors   []unix.Iovec
	size      uint64 // of the disk, when the transfer began
	elsewhere bool
	canceled  bool
}

// isLocal tells whether a worker can ask for the file's length without blocking.
func (d *disk) isLocal() bool {
	var fs unix.Statfs_t
	return d.isDevice || unix.Fstatfs(d.fd, &fs) == nil && slices.Contains([]uint32{
		unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
	}, uint32(fs.Type))
}

func newRingQueue(d *disk, w block.Waiter, threads *queue) (*ringQueue, error) {
	ring, err := uring.New(ringSize)
	if err != nil {
		return nil, err
	}
	if err := w.Watch(ring.FD(), false); err != nil {
		return nil, errors.Join(err, ring.Close())
	}
	q := &ringQueue{disk: d, ring: ring, waiter: w, threads: threads}
	for id := range uint64(ringSize) {
		q.free = append(q.free, id)
	}
	return q, nil
}

func (q *ringQueue) Submit(reqs []*block.Request) {
	q.waiting.PushAll(reqs)
	q.start()
}

// start fills the free slots.
func (q *ringQueue) start() {
	d := q.disk
	var whole, looked bool
	for size := d.size.Load(); q.waiting.Len() > 0 && len(q.free) > 0; {
		r := q.waiting.Pop()
		plain := (r.Op == block.OpRead || r.Op == block.OpWrite && r.Flags&block.Durable == 0) &&
			len(r.Segments) <= maxVectors && r.Length <= math.MaxInt32 && d.aligned(r.Segments) && !d.truncated.Load()
		if plain && r.Op == block.OpWrite {
			if plain = r.Offset+r.Length < size; plain && !looked {
				whole, looked = d.hasLength(size), true
			}
			plain = plain && whole && q.beginWrite()
		}
		if plain {
			q.queue(r, size)
		} else {
			q.slow = append(q.slow, r)
		}
	}
	q.ring.Submit()
	q.passOn()
}

// beginWrite does for all of the queue's open writes what [executor.write] does for one.
func (q *ringQueue) beginWrite() bool {
	if d := q.disk; q.writes == 0 {
		if !d.writing.TryRLock() {
			return false
		}
		d.openWrites.Add(1)
		d.dirty.Store(true)
	}
	q.writes++
	return true
}

func (q *ringQueue) queue(r *block.Request, size uint64) {
	id := q.free[len(q.free)-1]
	q.free = q.free[:len(q.free)-1]
	s := &q.slots[id]
	s.request, s.vectors, s.size, s.canceled = r, vectorsOf(r.Segments, s.vectors), size, false
	if s.elsewhere = q.copiesElsewhere(r); s.elsewhere {
		q.elsewhere++
	}
	q.ring.Queue(id, uring.Transfer{FD: q.disk.fd, Write: r.Op == block.OpWrite, Offset: r.Offset, Vectors: s.vectors, Elsewhere: s.elsewhere})
}

// copiesElsewhere has other CPUs share the copying out of the page cache, which is all the
// work of a long read. The worker keeps the last of a batch, unless that would hold up its other disks.
func (q *ringQueue) copiesElsewhere(r *block.Request) bool {
	if r.Op != block.OpRead || r.Length < longCopy || q.disk.direct() {
		return false
	}
	return r.Length > maxFastRead || q.waiting.Len() > 0 && q.elsewhere <= q.waiting.Len()
}

func (q *ringQueue) passOn() {
	if len(q.slow) > 0 {
		q.threads.Submit(q.slow)
		q.slow = q.slow[:0]
	}
}

func (q *ringQueue) Poll(done []*block.Request) int {
	if len(q.free) < ringSize || q.cancels > 0 {
		if q.ring.Submit(); q.ring.Ready() {
			q.reap()
			q.start()
		}
	}
	n := q.threads.Poll(done)
	return n + q.done.Drain(done[n:])
}

// reap looks at the file's length once, after all these transfers have ended.
func (q *ringQueue) reap() {
	d, completions, writes := q.disk, q.ring.Reap(q.completions[:]), q.writes
	length, known := uint64(math.MaxUint64), true
	if !d.isDevice && d.openWrites.Load() > 0 {
		now, err := d.length()
		length, known = now, err == nil
	}
	for _, c := range completions {
		if c.ID == cancelID {
			q.cancels--
			continue
		}
		s := &q.slots[c.ID]
		r := s.request
		if s.request, q.free = nil, append(q.free, c.ID); s.elsewhere {
			q.elsewhere--
		}
		if r.Op == block.OpWrite {
			if q.writes--; known && length < s.size {
				d.noteTruncation()
			}
		}
		switch {
		case uint64(c.Result) == r.Length && known && length >= s.size && !d.truncated.Load():
			q.finish(r, nil)
		case s.canceled:
			q.finish(r, block.ErrCanceled)
		default:
			q.slow = append(q.slow, r)
		}
	}
	if writes > 0 && q.writes == 0 {
		d.openWrites.Add(-1)
		d.writing.RUnlock()
	}
}

func (q *ringQueue) finish(r *block.Request, err error) {
	r.Err = err
	q.done.Push(r)
}

func (q *ringQueue) Arm() time.Duration {
	switch {
	case q.done.Len() > 0 || q.ring.Ready():
		return 0
	case q.ring.Unsent():
		return min(time.Millisecond, q.threads.Arm())
	}
	return q.threads.Arm()
}

// Cancel ends the transfers that the kernel has not begun.
func (q *ringQueue) Cancel(match func(*block.Request) bool) {
	for range q.waiting.Len() {
		if r := q.waiting.Pop(); match(r) {
			q.finish(r, block.ErrCanceled)
		} else {
			q.waiting.Push(r)
		}
	}
	for id := range q.slots {
		if s := &q.slots[id]; s.request != nil && !s.canceled && match(s.request) {
			if s.canceled = true; q.cancels < ringSize {
				q.cancels++
				q.ring.QueueCancel(cancelID, uint64(id))
			}
		}
	}
	q.ring.Submit()
	q.threads.Cancel(match)
}

func (q *ringQueue) Close() error {
	q.waiter.Unwatch(q.ring.FD())
	return errors.Join(q.ring.Close(), q.threads.Close())
}
