package job

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/checkpoint"
)

const (
	// drainPatience is the longest that a job holds a guest's requests while others end.
	drainPatience = 5 * time.Second
	// confirmPatience is what the target gets to show that a running VM has its volume.
	confirmPatience = 5 * time.Second
	// ClosePatience is what a job gets to let go of everything, when its disk stops.
	ClosePatience = 15 * time.Second
)

var (
	errReleased = errors.New("the VM was paused, rebooted, stopped or migrated, or has just started, so the sidecar let go of the volume; repeat the job")
	errLost     = errors.New("another writer has taken the volume")
	errClosed   = errors.New("the sidecar has stopped serving the disk; repeat the job")
	errPaused   = control.CodeInUse.Errorf("the disk's VM is paused or has migrated away, so nothing keeps other writers off its volume; resume the VM, or shut it down")
)

// Host is what a runner needs of whoever serves the disk.
type Host interface {
	// OpenReader opens the disk's present volume once more, for reading.
	OpenReader(ctx context.Context) (reader block.Device, release func(), err error)
	// CheckFree refuses a volume that a VM is waiting for, or that is in use elsewhere.
	CheckFree(ctx context.Context) error
	// Migrating tells whether the VM is on its way to another host.
	Migrating() bool
}

// Runner runs the jobs of one disk. Its methods are safe for concurrent use.
type Runner struct {
	disk        *disk.Disk
	host        Host
	checkpoints *checkpoint.Set

	ctx     context.Context
	close   context.CancelCauseFunc
	untidy  chan struct{}
	tidying sync.WaitGroup

	mu    sync.Mutex
	job   *Job              // until it has been released
	layer *checkpoint.Layer // changed only during a pause
	spent []disk.Layer      // of jobs that have ended; they let everything pass
}

// NewRunner takes up the checkpoints in a folder, before the disk is used. With no folder
// the disk can have none.
func NewRunner(d *disk.Disk, host Host, folder string, log *zap.Logger) (*Runner, error) {
	r := &Runner{disk: d, host: host, checkpoints: checkpoint.Load(folder, d.Run(), log), untidy: make(chan struct{}, 1)}
	r.ctx, r.close = context.WithCancelCause(context.Background())
	d.Watch(watcher{r})
	if err := r.tidy(drainPatience); err != nil {
		return nil, err
	}
	r.tidying.Go(r.keepTidy)
	return r, nil
}

// Interrupt ends the job and refuses others, for a disk that is about to stop.
func (r *Runner) Interrupt() {
	r.close(errClosed)
	r.stopJob(errClosed)
}

// Close waits for the job, after the disk's queues have been closed.
func (r *Runner) Close() {
	r.close(errClosed)
	if j := r.stopJob(errClosed); j != nil {
		select {
		case <-j.released:
		case <-time.After(ClosePatience):
		}
	}
	r.tidying.Wait()
	r.checkpoints.Close()
}

func (r *Runner) stopJob(cause error) *Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.job != nil {
		r.job.stop(cause)
	}
	return r.job
}

// Checkpoints describes them, oldest first.
func (r *Runner) Checkpoints() (list []control.Checkpoint) {
	for _, c := range r.checkpoints.List() {
		state := control.CheckpointValid
		switch {
		case c.Broken != checkpoint.Intact:
			state = control.CheckpointBroken
		case c.Pending:
			state = control.CheckpointPending
		case c.Waiting:
			state = control.CheckpointUnconfirmed
		}
		list = append(list, control.Checkpoint{
			Name: c.Name, State: state, Reason: c.Broken.String(), UnixSeconds: float64(max(c.Created.Unix(), 0)), ChangedBytes: c.Changed,
		})
	}
	return list
}

// BreakCheckpoints is for a disk that others may write unseen.
func (r *Runner) BreakCheckpoints() {
	r.checkpoints.Break(checkpoint.OtherWriter)
	r.tidySoon()
}

// RemoveCheckpoint does nothing if there is no such checkpoint.
func (r *Runner) RemoveCheckpoint(name string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.job != nil {
		if s := r.job.Status(); s.State == control.JobRunning && s.Checkpoint == name {
			return control.CodeInUse.Errorf("the running backup is making the checkpoint %s; end that first", name)
		}
	}
	defer r.tidySoon()
	return r.checkpoints.Remove(name)
}

// awaitRelease waits for a job that has ended to let go.
func (r *Runner) awaitRelease(patience time.Duration) {
	r.mu.Lock()
	last := r.job
	if r.mu.Unlock(); last != nil && last.Status().State != control.JobRunning {
		select {
		case <-last.released:
		case <-time.After(patience):
		}
	}
}

// admit makes j the disk's job until it is released.
func (r *Runner) admit(j *Job) error {
	r.awaitRelease(time.Second)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return control.CodeBusy.Errorf("%v", errClosed)
	}
	if r.job != nil {
		if other := r.job.Status(); other.State == control.JobRunning {
			cure := map[string]string{control.KindBackup: "wait for it, or run 'vhost-blk-rdma backup end --cancel'", control.KindMove: "wait for it, or run 'vhost-blk-rdma move --cancel'"}
			return control.CodeConflict.Errorf("a %s of the disk is running, and a disk has one job at a time; %s", other.Kind, cure[other.Kind])
		}
		return control.CodeBusy.Errorf("the disk's last job is still letting go of its storage; try again")
	}
	r.job = j
	j.onRelease(func() {
		r.disk.GiveBack()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.job = nil
	})
	return nil
}

// openSource sees to it that this sidecar has the volume, and opens it for the job.
func (r *Runner) openSource(ctx context.Context, j *Job) (*blockio.Volume, error) {
	switch attached, running := r.disk.VM(); {
	case attached && !running:
		return nil, errPaused
	case !attached:
		if err := r.host.CheckFree(ctx); err != nil {
			return nil, err
		}
		if _, writers := otherVMs(r.disk.Storage()); writers {
			return nil, errAttached
		}
		if err := r.disk.Borrow(); err != nil {
			return nil, err
		}
	}
	if err := confirm(ctx, r.disk.Storage(), confirmPatience); err != nil {
		return nil, err
	}
	reader, release, err := r.host.OpenReader(ctx)
	if err != nil {
		return nil, err
	}
	j.onRelease(release)
	if reader.Info().Identity != r.disk.Storage().Info().Identity {
		return nil, errors.New("the job's connection has reached another volume than the disk's; name the volume by its identifier")
	}
	source, err := blockio.Open(reader)
	if err == nil {
		j.onRelease(source.Close)
	}
	return source, err
}

// pause also takes out the layers that are no longer needed, and puts in that of the checkpoints.
func (r *Runner) pause(ctx context.Context, patience time.Duration) (*disk.Pause, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	p, err := r.disk.Pause(ctx)
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, layer := range r.spent {
		p.Replace(layer, nil)
	}
	if fresh := r.checkpoints.Layer(r.layer); fresh != r.layer {
		if p.Replace(r.layer, nil); fresh != nil {
			p.Replace(nil, fresh)
		}
		r.layer = fresh
	}
	r.spent = nil
	r.checkpoints.Free(r.layer)
	return p, nil
}

// retire has a layer taken out soon, whose job's context has ended.
func (r *Runner) retire(layer disk.Layer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spent = append(r.spent, layer)
	r.tidySoon()
}

func (r *Runner) tidySoon() {
	select {
	case r.untidy <- struct{}{}:
	default:
	}
}

// keepTidy is in no hurry, so it gives a disk that does not drain long rests between its tries.
func (r *Runner) keepTidy() {
	for {
		select {
		case <-r.untidy:
		case <-r.ctx.Done():
			return
		}
		for patience := 100 * time.Millisecond; r.tidy(patience) != nil; patience = min(2*patience, drainPatience) {
			if sleep(r.ctx, 20*patience) != nil {
				return
			}
		}
	}
}

func (r *Runner) tidy(patience time.Duration) error {
	r.mu.Lock()
	needless := len(r.spent) == 0 && r.checkpoints.Layer(r.layer) == r.layer
	if needless {
		r.checkpoints.Free(r.layer)
	}
	if r.mu.Unlock(); needless {
		return nil
	}
	p, err := r.pause(r.ctx, patience)
	if err != nil {
		return err
	}
	return p.Resume()
}

// watcher implements [disk.Watcher].
type watcher struct{ *Runner }

func (w watcher) Attached(c block.Client) {
	w.checkpoints.Attach(c)
	w.tidySoon()
}

func (w watcher) Started() {
	w.checkpoints.Locked(stamp(w.disk.Storage()))
	w.tidySoon()
}

func (w watcher) Stopped() { w.checkpoints.Unlocked(stamp(w.disk.Storage())) }

func (w watcher) Releasing() { w.stopJob(errReleased) }

func (w watcher) Detached() {
	w.checkpoints.Break(checkpoint.VMLeft)
	w.tidySoon()
}

func (w watcher) Lost() {
	w.stopJob(errLost)
	w.BreakCheckpoints()
}
