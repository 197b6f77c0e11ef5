// Package rangelock orders the requests of a disk where they overlap, across all its
// workers. Nobody blocks: a request that has to wait is handed back to its worker when
// its turn has come.
package rangelock

import (
	"sync"
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Lock is the ranges of one disk that are held or awaited. The zero value is ready.
type Lock struct {
	mu       sync.Mutex
	newest   *Range // the end of the list, which is in order of arrival
	ordering int    // ranges that order others; while 0, a new shared one compares nothing
}

// Range is a request's claim to some bytes.
//
// An exclusive range waits for every earlier one that overlaps it, and every later one
// waits for it. Shared ones ignore each other, except that none overtakes one that has
// had to wait, if either of the two writes.
type Range struct {
	From, To  uint64
	Exclusive bool
	Writes    bool
	Tag       uint32 // the client's own

	client         *Client
	previous, next *Range
	waited         bool
	blockers       int // earlier ranges that it waits for
	dependents     int // later ranges that wait for it
}

// Waited tells whether the last Acquire did not grant the range at once.
func (r *Range) Waited() bool { return r.waited }

func (r *Range) orders() bool { return r.Exclusive || r.waited }

// blocks tells whether a later range must wait for r. The answer never changes.
func (r *Range) blocks(later *Range) bool {
	if max(r.From, later.From) >= min(r.To, later.To) {
		return false
	}
	return r.Exclusive || later.Exclusive || r.waited && (r.Writes || later.Writes)
}

// Client is one worker's side of a lock.
type Client struct {
	lock    *Lock
	waiter  block.Waiter
	granted []*Range    // after a wait; guarded by lock.mu
	any     atomic.Bool // granted is not empty
}

// NewClient returns a client that wakes w when another client's release grants it a range.
func (l *Lock) NewClient(w block.Waiter) *Client { return &Client{lock: l, waiter: w} }

// Acquire takes the ranges in order. Those that [Range.Waited] come back from Granted.
func (c *Client) Acquire(ranges []*Range) {
	l := c.lock
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range ranges {
		if r.Exclusive || l.ordering > 0 {
			for earlier := l.newest; earlier != nil; earlier = earlier.previous {
				if earlier.blocks(r) {
					earlier.dependents++
					r.blockers++
				}
			}
		}
		if r.waited = r.blockers > 0; r.orders() {
			l.ordering++
		}
		if r.client, r.previous, r.next = c, l.newest, nil; l.newest != nil {
			l.newest.next = r
		}
		l.newest = r
	}
}

// HasGranted tells whether Granted would return anything. It takes no lock.
func (c *Client) HasGranted() bool { return c.any.Load() }

// Granted appends the ranges whose wait has ended since the last call.
func (c *Client) Granted(dst []*Range) []*Range {
	c.lock.mu.Lock()
	defer c.lock.mu.Unlock()
	dst, c.granted = append(dst, c.granted...), c.granted[:0]
	c.any.Store(false)
	return dst
}

// Release gives up ranges that were granted.
func (c *Client) Release(ranges []*Range) {
	c.lock.mu.Lock()
	defer c.lock.mu.Unlock()
	for _, r := range ranges {
		c.remove(r)
	}
}

// Withdraw gives up a range if it is still waiting, and tells whether it was.
func (c *Client) Withdraw(r *Range) bool {
	c.lock.mu.Lock()
	defer c.lock.mu.Unlock()
	if r.blockers == 0 {
		return false
	}
	for earlier := r.previous; r.blockers > 0; earlier = earlier.previous {
		if earlier.blocks(r) {
			earlier.dependents--
			r.blockers--
		}
	}
	c.remove(r)
	return true
}

// remove unlists a range, and grants those that waited only for it.
func (c *Client) remove(r *Range) {
	for later := r.next; r.dependents > 0; later = later.next {
		if !r.blocks(later) {
			continue
		}
		r.dependents--
		if later.blockers--; later.blockers == 0 {
			owner := later.client
			if owner.granted = append(owner.granted, later); !owner.any.Swap(true) && owner != c {
				owner.waiter.Wake()
			}
		}
	}
	l := c.lock
	if r.previous != nil {
		r.previous.next = r.next
	}
	if r.next != nil {
		r.next.previous = r.previous
	} else {
		l.newest = r.previous
	}
	if r.orders() {
		l.ordering--
	}
}
