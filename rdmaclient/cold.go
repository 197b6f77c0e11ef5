package rdmaclient

import "time"

// This file is about memory that is not pinned yet.

// pinAhead has chunks pinned that the guest has filled, or that have lost the key of their run,
// before a request names them. It is given the file's allocation. The caller holds Client.mu.
func (v *view) pinAhead(blocks int64) {
	s := &v.sweep
	if blocks < s.blocks {
		// A balloon is at work, and a pin would fill what it discards meanwhile.
		s.least = min(s.least, blocks)
		return
	}
	grown := v.mode() == Direct && (blocks-s.least)*512 >= int64(v.chunkSize())
	if (grown || s.split) && v.domain.client.later.Len() == 0 {
		s.least, s.split = blocks, false
		v.registerAhead(v.chunks)
	}
}

// notePin keeps a moving average. The caller holds mu.
func (c *Client) notePin(bytes uint64, took time.Duration) {
	cost := int64(float64(took) * (1 << 20) / float64(bytes))
	if old := c.pinCost.Load(); old != 0 {
		cost = old + (cost-old)/4
	}
	c.pinCost.Store(max(cost, 1))
}

// coldWait limits how long the request at the head of a queue waits for pins by choice.
type coldWait struct {
	until time.Time // zero unless it is waiting
	timer *time.Timer
}

func (w *coldWait) end() {
	if !w.until.IsZero() {
		w.until = time.Time{}
		w.timer.Stop()
	}
}

// burst is how many requests like it usually follow one into the same chunk.
const burst = 16

// worthWaiting tells whether the request should wait for ch's pin.
func (q *conn) worthWaiting(ch *chunk) bool {
	if !q.cold.until.IsZero() {
		return time.Now().Before(q.cold.until)
	}
	pinning := time.Duration(q.client.pinCost.Load()) * time.Duration(ch.size()>>10) >> 10
	copying := q.domain.profile.costs.coldCopy * time.Duration(q.asked>>10) >> 10
	if pinning == 0 || pinning > burst*copying {
		return false
	}
	patience := 4 * burst * copying
	q.cold.until = time.Now().Add(patience)
	if q.cold.timer == nil {
		q.cold.timer = time.AfterFunc(patience, q.wake)
	} else {
		q.cold.timer.Reset(patience)
	}
	return true
}
