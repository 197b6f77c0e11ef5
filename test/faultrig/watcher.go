package faultrig

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const (
	// stuckTime is the manual's figure, so that a change to the sidecar's shows.
	stuckTime = 10 * time.Second
	// margin covers the way from the load to the sidecar, and back.
	margin      = 2 * time.Second
	watchPeriod = 500 * time.Millisecond
)

// Watcher holds what status says about the oldest request against the load's own
// clock. What it finds fails the load.
type Watcher struct {
	load *Load
	stop func()

	mu      sync.Mutex
	fault   string
	causes  []string
	changes int // of the two above
	tally   Tally
}

// Tally counts the readings that a Watcher found right.
type Tally struct {
	Flowing int            // No request was near the age, and status said so.
	Stuck   map[string]int // One was past it; by the cause that status gave.
}

// reading is a status, and what the load knew around it.
type reading struct {
	control.Oldest
	submitted   time.Time     // of the oldest request before the question
	least, most time.Duration // its age then; the greatest age of any until the answer
	fault       string
	causes      []string
	changes     int
}

// Watch starts a Watcher. Until Expect, no cause fits.
func (l *Load) Watch() *Watcher {
	w := &Watcher{load: l, fault: "no fault", tally: Tally{Stuck: map[string]int{}}}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := w.run(ctx); err != nil && ctx.Err() == nil {
			l.failure.CompareAndSwap(nil, &err)
		}
	})
	w.stop = func() {
		cancel()
		running.Wait()
	}
	l.disk.t.Cleanup(w.stop)
	return w
}

func (w *Watcher) run(ctx context.Context) error {
	for {
		r, err := w.read(ctx)
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchPeriod):
		}
		if err := w.judge(r); err != nil {
			return fmt.Errorf("%s: %w: status has %+v", r.fault, err, r.Oldest)
		}
	}
}

func (w *Watcher) read(ctx context.Context) (reading, error) {
	w.mu.Lock()
	r := reading{fault: w.fault, causes: w.causes, changes: w.changes}
	w.mu.Unlock()
	since := time.Now()
	if r.submitted = w.load.verifier.Oldest(); !r.submitted.IsZero() && r.submitted.Before(since) {
		r.least, since = since.Sub(r.submitted), r.submitted
	}
	ctx, cancel := context.WithTimeout(ctx, rig.Patience)
	defer cancel()
	status, err := control.NewClient(w.load.disk.Socket).Status(ctx)
	r.Oldest, r.most = status.Oldest, time.Since(since)
	return r, err
}

// judge comes a while after the reading, when the load has seen every completion
// that the sidecar had made by then.
func (w *Watcher) judge(r reading) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case r.most < stuckTime-margin && r.Stuck:
		return fmt.Errorf("no request is over %v old", r.most)
	case r.most < stuckTime-margin:
		w.tally.Flowing++
	case r.least < stuckTime+margin || !w.load.verifier.Oldest().Equal(r.submitted):
		// Either answer is right.
	case !r.Stuck:
		return fmt.Errorf("a request is %v old", r.least)
	case slices.Contains(r.causes, r.Cause):
		w.tally.Stuck[r.Cause]++
	case r.changes == w.changes || !slices.Contains(w.causes, r.Cause):
		return fmt.Errorf("a request is %v old, and should wait for one of %q", r.least, r.causes)
	}
	return nil
}

// Expect names the fault in progress, and the causes that fit it.
func (w *Watcher) Expect(fault string, causes ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.fault, w.causes = fault, causes
	w.changes++
}

// UntilStuck waits until a request is well past the age and status has said so
// twice. Meanwhile no other cause fits.
func (w *Watcher) UntilStuck(cause string) {
	w.load.disk.t.Helper()
	w.mu.Lock()
	fault, causes, goal := w.fault, w.causes, w.tally.Stuck[cause]+2
	w.mu.Unlock()
	w.Expect(fault, cause)
	defer w.Expect(fault, causes...)
	rig.Eventually(w.load.disk.t, "a request to be stuck on "+cause, func() bool {
		w.load.Check()
		w.mu.Lock()
		defer w.mu.Unlock()
		return w.tally.Stuck[cause] >= goal
	})
}

// UntilFlowing waits until no request is near the age, so that the next fault is
// not blamed for the last.
func (w *Watcher) UntilFlowing() {
	w.load.disk.t.Helper()
	rig.Eventually(w.load.disk.t, "the old requests to end", func() bool {
		w.load.Check()
		return w.load.Age() < stuckTime/2
	})
}

// Finish ends the watch.
func (w *Watcher) Finish() Tally {
	w.load.disk.t.Helper()
	w.stop()
	w.load.Check()
	if w.tally.Flowing == 0 {
		w.load.disk.t.Error("the watcher never saw I/O flow")
	}
	return w.tally
}
