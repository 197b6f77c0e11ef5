package frontend

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

// checkInterval is how often a long wait looks up from the ring.
const checkInterval = 100 * time.Millisecond

// ErrBroken means that the backend has signalled a ring's error event.
var ErrBroken = errors.New("the backend reports the ring as broken")

// Waiter sleeps until one of several queues interrupts.
type Waiter struct {
	// Naps has it sleep by [poller.Poller.Nap], so that the Go runtime adds no
	// wake-ups to those that a guest would have.
	Naps bool

	queues []*Queue
	poller *poller.Poller
	timer  int
}

// NewWaiter watches queues that the calling goroutine works.
func NewWaiter(queues ...*Queue) (*Waiter, error) {
	p, err := poller.New()
	if err != nil {
		return nil, err
	}
	w := &Waiter{queues: queues, poller: p}
	if w.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK); err == nil {
		err = p.Watch(w.timer, false)
	}
	for _, q := range queues {
		if err == nil {
			err = p.Watch(q.callFD, false)
		}
	}
	if err != nil {
		w.Close()
		return nil, fmt.Errorf("wait for interrupts: %w", err)
	}
	return w, nil
}

// Wait sleeps until an interrupt, and tells whether one came within limit. A
// completion that precedes the call counts as one. There may be none to poll all
// the same, because backends interrupt more often than they must.
func (w *Waiter) Wait(limit time.Duration) bool {
	return w.wait(limit, nil) == nil
}

// wait is Wait with a check that runs now and then, and can end it. Like a guest
// it does not look at the rings again, so it shows up a forgotten interrupt.
func (w *Waiter) wait(limit time.Duration, check func() error) error {
	defer w.disarm()
	for _, q := range w.queues {
		if q.arm() {
			return nil
		}
	}
	deadline := time.Now().Add(limit)
	for !w.sleep(min(limit, checkInterval)) {
		if limit = time.Until(deadline); limit <= 0 {
			return ErrTimeout
		}
		if check != nil {
			if err := check(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Await is Wait for a VM whose queues have been silent for so long already. It ends with
// an error at the VM's timeout, or if the backend halts a ring.
func (w *Waiter) Await(vm *VM, silence time.Duration) error {
	err := w.wait(vm.options.Timeout-silence, func() error {
		for _, q := range vm.queues {
			if q.WaitBroken(0) {
				return fmt.Errorf("queue %d: %w", q.index, ErrBroken)
			}
		}
		return nil
	})
	if errors.Is(err, ErrTimeout) {
		return vm.stalled(vm.queues...)
	}
	return err
}

func (w *Waiter) disarm() {
	for _, q := range w.queues {
		q.disarm()
	}
}

func (w *Waiter) sleep(limit time.Duration) (interrupted bool) {
	if limit > 0 && limit < checkInterval {
		// epoll counts in milliseconds, too coarse for pacing requests.
		_ = unix.TimerfdSettime(w.timer, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(limit.Nanoseconds())}, nil)
		limit = checkInterval
	}
	wait := w.poller.Wait
	if w.Naps {
		wait = w.poller.Nap
	}
	for _, event := range wait(limit) {
		interrupted = interrupted || int(event.Fd) != w.timer
	}
	return interrupted
}

// Close releases the waiter.
func (w *Waiter) Close() {
	_ = w.poller.Close()
	closeFDs(w.timer)
}

// Wait tells whether there is a completion for Poll within limit.
func (q *Queue) Wait(limit time.Duration) bool { return q.wait(limit, nil) == nil }

func (q *Queue) wait(limit time.Duration, check func() error) (err error) {
	if q.waiter == nil {
		q.waiter, err = NewWaiter(q)
	}
	for deadline := time.Now().Add(limit); err == nil && q.UsedIndex() == q.usedIndex; {
		err = q.waiter.wait(time.Until(deadline), check)
	}
	return err
}

// Await kicks, and polls until r has completed. Requests that complete before
// it get their results too. It returns r's error, or why r did not complete.
func (q *Queue) Await(r *Request) error {
	q.Kick()
	var done [1]*Request
	for r.open {
		err := q.wait(q.vm.options.Timeout, func() error {
			if q.WaitBroken(0) {
				return ErrBroken
			}
			if !q.vm.options.Reconnect && !q.vm.Connected() {
				return ErrDisconnected
			}
			return nil
		})
		if errors.Is(err, ErrTimeout) {
			return q.vm.stalled(q)
		} else if err != nil {
			return fmt.Errorf("%v: %w", r, err)
		}
		if _, err := q.Poll(done[:]); err != nil {
			return err
		}
	}
	return r.Err()
}

// Do submits r and awaits it.
func (q *Queue) Do(r *Request) error {
	if err := q.Submit(r); err != nil {
		return err
	}
	return q.Await(r)
}

// stalled explains why nothing completed on these queues.
func (vm *VM) stalled(queues ...*Queue) error {
	detail := ""
	for _, q := range queues {
		for _, r := range q.requests {
			if r != nil {
				detail += fmt.Sprintf("; queue %d has %d open, such as a %v", q.index, q.open, r)
				break
			}
		}
		if q.UsedIndex() != q.usedIndex {
			detail += fmt.Sprintf("; queue %d has completions without an interrupt", q.index)
		}
		if q.WaitBroken(0) {
			detail += fmt.Sprintf("; queue %d was reported broken", q.index)
		}
	}
	if !vm.Connected() {
		detail += "; it is disconnected"
	}
	if err := vm.lastFailure.Load(); err != nil {
		detail += fmt.Sprintf("; a reconnect failed with: %v", *err)
	}
	return fmt.Errorf("%w within %v%s", ErrTimeout, vm.options.Timeout, detail)
}
