package vhostuser

import (
	"errors"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtioblk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtq"
)

const (
	// fetchBatch is the most that one ring gives in one pass, so that it cannot
	// starve another.
	fetchBatch = virtq.MaxPeek
	// passBatch keeps the slots of one pass in the cache, however many rings are busy.
	passBatch = 64
	pollBatch = 128
	// maxOpen bounds a worker's memory. Beyond it, only rings with less than a
	// batch open are served.
	maxOpen = 4096
)

// slot is a request with its place in a ring. Slots are made when the number of
// open requests reaches a new height, and then reused.
type slot struct {
	virtioblk.Request
	ring    *ring // nil while the slot is free
	head    uint16
	awaited bool
}

// step is one pass: fetch, submit, poll, publish. It tells whether anything moved.
func (w *worker) step() bool {
	w.fetch()
	moved := len(w.batch) > 0
	if moved {
		w.queue.Submit(w.batch)
		w.batch = w.batch[:0]
	}
	for n := pollBatch; n == pollBatch; {
		n = w.queue.Poll(w.done[:])
		for w.finished = w.done[:n]; len(w.finished) > 0; moved = true {
			w.finish()
		}
	}
	if !moved && len(w.touched) == 0 {
		return false
	}
	w.publish()
	return true
}

func (w *worker) open() int { return len(w.slots) - len(w.free) }

func (w *worker) full(r *ring) bool { return w.open() >= maxOpen && r.open >= fetchBatch }

// fetch fills the batch from the hot rings, in turns.
func (w *worker) fetch() {
	defer w.catch()
	for n := len(w.hot); n > 0 && len(w.batch) < passBatch; n-- {
		if w.turn >= len(w.hot) {
			w.turn = 0
		}
		r := w.hot[w.turn]
		w.current = r
		w.turn++
		if r.halted == 0 && (len(r.again) > 0 || r.vq.Ready()) {
			if next := w.hot[w.turn%len(w.hot)]; next != r && next.halted == 0 {
				next.vq.WarmAvail()
			}
			if err := w.fetchFrom(r); err != nil {
				w.breakRing(r, err)
			}
		}
	}
	if w.passes++; w.passes%sweepEvery == 0 {
		w.sweep()
	}
}

func (w *worker) fetchFrom(r *ring) error {
	r.quiet, r.virgin = 0, false
	if len(r.again) > 0 {
		return w.fetchAgain(r)
	}
	if w.full(r) {
		return nil
	}
	r.vq.Mute()
	heads, err := r.vq.Peek(w.heads[:])
	for _, head := range heads {
		s := w.spare()
		submit, err := w.parse(r, head, s)
		if !submit && w.postpone(r, err) {
			return nil
		}
		if err == nil {
			err = r.vq.Take(head)
		}
		if err != nil {
			return err
		}
		w.dispatch(r, s, submit)
	}
	return err
}

// fetchAgain submits the requests that the ring counts as taken already.
func (w *worker) fetchAgain(r *ring) error {
	for len(r.again) > 0 {
		s := w.spare()
		submit, err := w.parse(r, r.again[0], s)
		if !submit && w.postpone(r, err) {
			return nil
		}
		if err != nil {
			return err
		}
		r.again = r.again[1:]
		if r.replays > 0 {
			r.replays--
			s.Flags |= block.Replay
			w.counters.replayed.Add(1)
			if submit || w.chain.Fault == nil {
				r.unreplayed--
			}
		}
		w.dispatch(r, s, submit)
	}
	return nil
}

// spare returns the slot that dispatch will use next.
func (w *worker) spare() *slot {
	if len(w.free) == 0 {
		w.grow()
	}
	return w.free[len(w.free)-1]
}

func (w *worker) grow() {
	fresh := make([]slot, fetchBatch)
	segments := make([]block.Segment, len(fresh))
	for i := range fresh {
		s := &fresh[i]
		s.Tag, s.Segments = uint32(len(w.slots)), segments[i:i:i+1]
		w.slots, w.free = append(w.slots, s), append(w.free, s)
	}
}

func (w *worker) parse(r *ring, head uint16, s *slot) (submit bool, err error) {
	if err := r.vq.Walk(head, &w.chain); err != nil {
		return false, err
	}
	s.head = head
	return w.disk.Parse(&w.chain, &s.Request)
}

// postpone halts the ring if the request just parsed lacks memory that may be
// about to come back.
func (w *worker) postpone(r *ring, err error) bool {
	if !w.inFlux || !errors.Is(err, virtq.ErrUnmapped) && !errors.Is(w.chain.Fault, virtq.ErrUnmapped) {
		return false
	}
	r.halted |= haltMemory
	return true
}

// dispatch adds a request to the batch, or completes one that has its result.
func (w *worker) dispatch(r *ring, s *slot, submit bool) {
	if submit {
		w.free = w.free[:len(w.free)-1]
		s.ring, s.Source = r, uint16(r.index)
		r.open++
		w.batch = append(w.batch, &s.Request.Request)
		return
	}
	if s.Err != nil && !errors.Is(s.Err, virtioblk.ErrUnsupported) {
		w.counters.invalid.Add(1)
		if entry := w.log.Check(zap.WarnLevel, "the guest sent a bad request"); entry != nil {
			entry.Write(zap.Int("ring", r.index), zap.Error(s.Err))
		}
	}
	w.complete(r, s)
}

// finish handles the requests that the device has returned.
func (w *worker) finish() {
	defer w.catch()
	for len(w.finished) > 0 {
		s := w.slots[w.finished[0].Tag]
		w.finished = w.finished[1:]
		r := s.ring
		w.current, s.ring = r, nil
		r.open--
		w.free = append(w.free, s)
		if s.awaited && w.arrived(r, s) {
			continue
		}
		w.count(s)
		w.complete(r, s)
	}
}

// arrived notes the return of an awaited request, and tells whether it stays open
// in its ring. The session's next call comes after this pass has published.
func (w *worker) arrived(r *ring, s *slot) bool {
	s.awaited = false
	if w.awaited--; w.awaited == 0 && w.draining {
		w.draining = false
		w.drained <- struct{}{}
	}
	if !errors.Is(s.Err, block.ErrCanceled) {
		return false
	}
	r.again = append(r.again, s.head)
	if w.dirty != nil {
		s.Log(w.dirty)
	}
	return true
}

func (w *worker) count(s *slot) {
	t := &w.tally[s.Op]
	t.Requests++
	if s.Err == nil {
		t.Bytes += s.Length
		return
	}
	t.Errors++
	if entry := w.log.Check(zap.ErrorLevel, "a request failed"); entry != nil {
		entry.Write(zap.Stringer("op", s.Op), zap.Uint64("offset", s.Offset), zap.Uint64("bytes", s.Length), zap.Error(s.Err))
	}
}

// complete writes, then logs, then pushes: a page that is logged before its last
// write could reach a migration's destination without it.
func (w *worker) complete(r *ring, s *slot) {
	s.Finish()
	if w.dirty != nil {
		s.Log(w.dirty)
	}
	r.vq.Push(s.head, s.Written)
	w.touch(r)
}

// publish shows this pass's results to Stats and then to the guest.
func (w *worker) publish() {
	if len(w.touched) > 1 {
		for _, r := range w.touched {
			r.vq.WarmUsed()
		}
	}
	w.counters.add(&w.tally)
	if open := uint64(w.open()); open != w.counters.inFlight.Load() {
		w.counters.inFlight.Store(open)
	}
	for len(w.touched) > 0 {
		w.publishRings()
	}
}

func (w *worker) publishRings() {
	defer w.catch()
	for len(w.touched) > 0 {
		r := w.touched[len(w.touched)-1]
		w.touched = w.touched[:len(w.touched)-1]
		w.current, r.touched = r, false
		if r.vq.Publish() || r.owed {
			r.owed = false
			r.call.signal()
		}
	}
}
