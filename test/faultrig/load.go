package faultrig

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// Load checks every read against a model, in the background. While it runs, the
// VM's queues are its own.
type Load struct {
	disk     *Disk
	verifier *loadtest.Verifier
	cancel   context.CancelFunc
	running  sync.WaitGroup
	failure  atomic.Pointer[error]
	pause    atomic.Int64
	report   loadtest.Report
}

// StartLoad fills the load's range, and returns with the load running.
func (d *Disk) StartLoad(options loadtest.Load) *Load {
	d.t.Helper()
	verifier, err := loadtest.NewVerifier(d.VM, options)
	d.Must(err)
	l := &Load{disk: d, verifier: verifier}
	ctx, cancel := context.WithCancel(context.Background())
	l.cancel = cancel
	l.running.Go(func() {
		var err error
		if l.report, err = verifier.Run(ctx); err != nil {
			l.failure.Store(&err)
		}
	})
	l.running.Go(func() { l.timePauses(ctx) })
	d.t.Cleanup(l.abandon)
	// Only once the range is full does the load read.
	rig.Eventually(d.t, "the load's first read", func() bool {
		l.Check()
		return d.Now().Operations["read"].Requests > 0
	})
	return l
}

// abandon makes sure that a failed test does not unmap memory under the load.
func (l *Load) abandon() {
	l.cancel()
	if l.disk.t.Failed() {
		l.disk.t.Logf("the sidecar's log:\n%s", l.disk.Log())
	}
	l.running.Wait()
}

func (l *Load) timePauses(ctx context.Context) {
	for seen, since := uint64(0), time.Now(); ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if now := l.verifier.Completed(); now != seen {
			seen, since = now, time.Now()
		} else if pause := int64(time.Since(since)); pause > l.pause.Load() {
			l.pause.Store(pause)
		}
	}
}

// TakePause returns the longest time without a completion since the last call,
// to within 10 ms.
func (l *Load) TakePause() time.Duration { return time.Duration(l.pause.Swap(0)) }

// Age returns how long the oldest open request has been open.
func (l *Load) Age() time.Duration {
	if submitted := l.verifier.Oldest(); !submitted.IsZero() {
		return time.Since(submitted)
	}
	return 0
}

// Check fails the test if the load has met a wrong byte or a failed request, or
// its Watcher a wrong status.
func (l *Load) Check() {
	l.disk.t.Helper()
	if err := l.failure.Load(); err != nil {
		l.disk.t.Fatal(*err)
	}
}

// Advance waits for that many more requests.
func (l *Load) Advance(requests uint64) {
	l.disk.t.Helper()
	goal := l.verifier.Completed() + requests
	rig.Eventually(l.disk.t, "the load to advance", func() bool {
		l.Check()
		return l.verifier.Completed() >= goal
	})
}

// Finish ends the load, and compares the model with the disk and with its store.
func (l *Load) Finish(store io.ReaderAt) loadtest.Report {
	l.disk.t.Helper()
	l.cancel()
	l.running.Wait()
	l.Check()
	l.disk.Must(errors.Join(l.verifier.Check(l.disk.VM), l.verifier.Check(store)))
	return l.report
}
