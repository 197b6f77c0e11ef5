package blockio

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// guestMemory is how long a guest counts as busy after a request.
const guestMemory = 100 * time.Millisecond

// Pacer has a job's bulk requests yield to the guest: while that is busy, they go one at a
// time. It also keeps them to a rate.
type Pacer struct {
	guest atomic.Bool // it has sent a request since the last look
	rate  atomic.Uint64
	turn  chan struct{}

	mu        sync.Mutex
	busyUntil time.Time
	paidUntil time.Time
}

// NewPacer returns a pacer with no rate.
func NewPacer() *Pacer { return &Pacer{turn: make(chan struct{}, 1)} }

// NoteGuest is for a worker, at each batch.
func (p *Pacer) NoteGuest() {
	if !p.guest.Load() {
		p.guest.Store(true)
	}
}

// SetRate takes bytes a second, or 0 for no limit.
func (p *Pacer) SetRate(rate uint64) { p.rate.Store(rate) }

// Rate is what SetRate took.
func (p *Pacer) Rate() uint64 { return p.rate.Load() }

// Do runs a request of so many bytes when its time has come.
func (p *Pacer) Do(ctx context.Context, bytes uint64, request func() error) error {
	for wait := p.charge(bytes); wait > 0; wait = p.charge(bytes) {
		select {
		case <-time.After(min(wait, time.Second)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	if p.guestBusy() {
		select {
		case p.turn <- struct{}{}:
			defer func() { <-p.turn }()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return request()
}

// charge pays for the bytes, or says how long the last ones take to be paid off.
func (p *Pacer) charge(bytes uint64) (wait time.Duration) {
	// Credit for a short while makes up for timers that fire late.
	const credit = 50 * time.Millisecond
	rate := p.rate.Load()
	if rate == 0 || bytes == 0 {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if wait = time.Until(p.paidUntil); wait <= 0 {
		p.paidUntil = time.Now().Add(max(wait, -credit) + time.Duration(bytes*uint64(time.Second)/rate))
	}
	return wait
}

func (p *Pacer) guestBusy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if p.guest.Swap(false) {
		p.busyUntil = now.Add(guestMemory)
	}
	return now.Before(p.busyUntil)
}
