package nvme

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"
)

const (
	firstReconnectDelay = 50 * time.Millisecond
	// A controller that lasted this long was no fluke, and resets the backoff.
	stableAfter = 2 * time.Second
	// drainTime lets a removed path finish its commands, which saves their fences.
	drainTime = time.Second
)

var errLeaving = errors.New("the path is being closed")

// planned tells a controller's end that is no fault of the path.
func planned(cause error) bool { return errors.Is(cause, errLeaving) || errors.Is(cause, errNewHostID) }

// path is one address of the target, and the control loop that keeps a controller
// connected there.
type path struct {
	host    *Host
	dialer  Dialer
	log     *zap.Logger
	sleeper sleeper

	// Guarded by Host.mu.
	controller *controller // nil unless it is live, or being torn down
	joining    *controller // is being stored in the record, before it goes live
	problem    error       // why the last controller or attempt failed
	downSince  instant
	tried      bool    // the first attempt has ended
	looked     bool    // lookForOwn has run
	connects   uint64  // that succeeded
	probation  instant // until then it ranks last, because I/O hung on it
	leftCached bool    // a controller of it was lost with writes unflushed
	removed    bool
	failed     bool // the control loop gave up
}

func (p *path) String() string { return p.dialer.Transport() + " " + p.dialer.Address() }

// leaving interrupts the control loop when the path or the host is closed.
func (p *path) leaving() error {
	p.host.mu.Lock()
	defer p.host.mu.Unlock()
	if p.removed || p.host.closing {
		return errLeaving
	}
	return nil
}

// run is the control loop.
func (p *path) run() {
	h := p.host
	defer h.change(func() {
		_ = p.sleeper.Close()
		if h.loops--; p.removed {
			h.paths = slices.DeleteFunc(h.paths, func(other *path) bool { return other == p })
		}
	})
	for delay := time.Duration(0); ; delay = min(max(2*delay, firstReconnectDelay), h.ReconnectDelay) {
		if p.liveOnce() >= stableAfter {
			delay = 0
		}
		if !p.backOff(delay) {
			return
		}
	}
}

// liveOnce connects a controller and serves it to its end. It returns how long it
// was live.
func (p *path) liveOnce() time.Duration {
	h := p.host
	s, c, err := p.connect()
	if err != nil {
		p.reportFailure(err)
		return 0
	}
	start := h.sys.Now()
	err = p.monitor(s, c)
	if errors.Is(err, errLeaving) && h.hasQueues() {
		s.interrupted = func() error { return h.lossOf(c) }
		if s.pause(drainTime) == nil {
			p.flushBeforeLeaving(s, c)
		}
	}
	lived := h.sys.Now() - start
	if p.tearDown(s, c, err); errors.Is(err, errNewHostID) {
		return stableAfter
	}
	return lived
}

// connect makes one attempt, which starts again whenever the host ID has changed.
func (p *path) connect() (*adminQueue, *controller, error) {
	h := p.host
	for p.lookForOwn(); ; {
		h.mu.Lock()
		s := &adminQueue{settings: h.settings, sys: h.sys, dialer: p.dialer, sleeper: p.sleeper, interrupted: p.leaving, initiator: h.initiator}
		h.mu.Unlock()
		c, err := p.setUp(s)
		if err == nil {
			s.control, s.idle = c.control, c.idle
			return s, c, nil
		}
		s.shutDown()
		s.close()
		if !errors.Is(err, errNewHostID) && (!errors.As(err, new(connectRefusal)) || !h.hostIDRefused(s, err)) {
			return nil, nil, err
		}
	}
}

func (p *path) setUp(aq *adminQueue) (*controller, error) {
	h := p.host
	if err := aq.open(func(string) {}); err != nil {
		return nil, err
	}
	want, workers := h.wanted()
	c, err := aq.newController(want)
	if err != nil {
		return nil, err
	}
	c.path = p
	err = aq.connectQueues(h, c, workers)
	if err == nil {
		err = h.admit(c)
	}
	if err != nil {
		return nil, errors.Join(err, c.closeQueues())
	}
	return c, nil
}

// reportFailure logs a failed attempt, unless it failed like the last one, or Open
// is about to return the error.
func (p *path) reportFailure(err error) {
	if errors.Is(err, errLeaving) {
		return
	}
	h := p.host
	h.change(func() {
		news := p.problem == nil || p.problem.Error() != err.Error()
		if news && (h.opened || h.ConnectLater) {
			p.log.Warn("cannot connect; retrying", zap.Error(err))
		}
		if news && errors.As(err, new(unusable)) {
			h.revalidateOthers(p)
		}
		p.problem, p.tried = err, true
	})
}

// tearDown follows the steps in the package comment.
func (p *path) tearDown(aq *adminQueue, c *controller, cause error) {
	h := p.host
	h.lose(c, cause)
	for h.attached(c) {
		p.sleeper.Sleep(never)
	}
	if errors.Is(cause, errNewHostID) {
		c.flushBeforeClosing(aq)
	}
	aq.control, aq.idle = nil, nil
	if err := c.closeQueues(); err != nil {
		p.log.Error("the adapter failed to close a queue; unless it was removed, reset it, since it may still reach guest memory", zap.Error(err))
	}
	// Requests that wait for this teardown must not wait for a silent target too.
	if errors.Is(cause, errLeaving) && !c.unanswered {
		aq.shutDown()
	}
	aq.close()
	// Only now has the target heard the last of us.
	h.raiseFences(c)
}

// backOff waits before the next attempt, and tells whether to make one.
func (p *path) backOff(delay time.Duration) bool {
	h := p.host
	for end := h.sys.Now() + delay; p.leaving() == nil; {
		h.mu.Lock()
		giveUp := p.giveUpAt()
		h.mu.Unlock()
		switch now := h.sys.Now(); {
		case now >= giveUp:
			h.change(func() {
				p.failed = true
				p.problem = fmt.Errorf("gave up after %v (--ctrl-loss-tmo): %w", h.LossTimeout.Round(time.Millisecond), p.problem)
				p.log.Error("path failed; add it again or restart to retry", zap.Error(p.problem))
			})
			return false
		case now >= end:
			return true
		default:
			p.sleeper.Sleep(min(end, giveUp) - now)
		}
	}
	return false
}

// giveUpAt is when a path that stays down is abandoned. It needs Host.mu.
func (p *path) giveUpAt() instant {
	if p.host.LossTimeout == 0 {
		return never
	}
	return after(p.downSince, p.host.LossTimeout)
}
