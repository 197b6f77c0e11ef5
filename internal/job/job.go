// Package job backs up, moves and fills disks.
//
// A [Runner] belongs to one disk. It keeps the disk's checkpoints, runs one job at a time on
// it, and ends that job as soon as the disk lets go of its volume. A job reads the volume
// through a connection of its own, so that nothing it does can cost the guest a path.
// docs/internals/backup.md and docs/internals/move.md give the protocols.
package job

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
)

var (
	// ErrCanceled is the end of a job that its client has canceled.
	ErrCanceled = errors.New("canceled")
	// errComplete ends a job's context at the moment from which it can no longer be canceled.
	errComplete = errors.New("the job has ended")
)

// Job is a backup or a move. Its exported methods are safe for concurrent use.
type Job struct {
	Began time.Time

	// The first cause that ends ctx decides the job's fate.
	ctx   context.Context
	stop  context.CancelCauseFunc
	pacer *blockio.Pacer

	tasks    sync.WaitGroup // some may hang in a file system
	cleanUps []func()
	ended    chan struct{} // its result is known
	released chan struct{} // and all that it held is free

	changed func(control.Job)

	mu      sync.Mutex
	status  control.Job
	measure func(*control.Job) // fills in the progress
}

// New returns a job that has yet to begin. changed hears of each new phase and state.
func New(about control.Job, changed func(control.Job)) *Job {
	about.State, about.Phase = control.JobRunning, control.PhaseStarting
	j := &Job{
		status: about, changed: changed, Began: time.Now(), pacer: blockio.NewPacer(), measure: func(*control.Job) {},
		ended: make(chan struct{}), released: make(chan struct{}),
	}
	j.ctx, j.stop = context.WithCancelCause(context.Background())
	j.SetRate(about.Rate)
	return j
}

// Status describes the job now.
func (j *Job) Status() control.Job {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.status.State == control.JobRunning {
		j.measure(&j.status)
		j.status.Rate, j.status.Seconds = j.pacer.Rate(), time.Since(j.Began).Seconds()
	}
	return j.status
}

// SetRate limits the bulk of the job to so many bytes a second; 0 is no limit.
func (j *Job) SetRate(rate uint64) { j.pacer.SetRate(rate) }

// Cancel comes too late for a move that is switching over.
func (j *Job) Cancel() { j.stop(ErrCanceled) }

// Ended is closed once Status has the result.
func (j *Job) Ended() <-chan struct{} { return j.ended }

func (j *Job) edit(change func(*control.Job)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.status)
}

func (j *Job) enter(phase string, measure func(*control.Job)) {
	var running bool
	j.edit(func(s *control.Job) {
		if running = s.State == control.JobRunning; running {
			s.Phase, j.measure = phase, measure
		}
	})
	if running {
		j.changed(j.Status())
	}
}

func (j *Job) notePause(began time.Time) {
	j.edit(func(s *control.Job) { s.PauseSeconds = time.Since(began).Seconds() })
}

// complete tells whether nothing has ended the job before this call.
func (j *Job) complete() error {
	if j.stop(errComplete); !errors.Is(context.Cause(j.ctx), errComplete) {
		return context.Cause(j.ctx)
	}
	return nil
}

// onRelease adds a step to release, before those that are there.
func (j *Job) onRelease(cleanUp func()) { j.cleanUps = append(j.cleanUps, cleanUp) }

// start runs a task, for which only release is sure to wait.
func (j *Job) start(task func() error) <-chan error {
	result := make(chan error, 1)
	j.tasks.Go(func() { result <- task() })
	return result
}

// await stops waiting for a task when the job ends.
func (j *Job) await(result <-chan error) error {
	select {
	case err := <-result:
		return err
	case <-j.ctx.Done():
		return context.Cause(j.ctx)
	}
}

func (j *Job) sleep(d time.Duration) error { return sleep(j.ctx, d) }

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// end publishes the result.
func (j *Job) end(err error) {
	j.stop(err)
	j.Status()
	j.edit(func(s *control.Job) {
		switch j.measure = nil; {
		case err == nil:
			s.State = control.JobDone
		case errors.Is(err, ErrCanceled):
			s.State = control.JobCanceled
		default:
			s.State, s.Error = control.JobFailed, strings.ReplaceAll(err.Error(), "\n", "; ")
		}
	})
	j.changed(j.Status())
	close(j.ended)
}

// release frees what the job holds, once its context has ended.
func (j *Job) release() {
	j.tasks.Wait()
	for _, cleanUp := range slices.Backward(j.cleanUps) {
		cleanUp()
	}
	j.cleanUps = nil
	close(j.released)
}
