package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/checkpoint"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

const (
	// maxEndedJobs is how many stay listed.
	maxEndedJobs = 2 * MaxDisks
	// checkpointsSuffix makes their folder's path from the socket's. They need not outlive a
	// reboot, and on a tmpfs no write to a map can block a worker.
	checkpointsSuffix = ".checkpoints"
)

// jobList is the sidecar's jobs, oldest first.
type jobList struct {
	mu      sync.Mutex
	entries []*jobEntry
}

type jobEntry struct {
	*job.Job
	id      string
	request control.NewJob

	giveUp context.CancelCauseFunc // on beginning
	begun  chan struct{}           // closed once the fields below are set
	err    error
	finish func() // nil for a move
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// begunJobs leaves out those that may yet be refused.
func (l *jobList) begunJobs() []*jobEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.entries), func(e *jobEntry) bool { return !closed(e.begun) || e.err != nil })
}

func (l *jobList) find(id string) (*jobEntry, error) {
	for _, e := range l.begunJobs() {
		if e.id == id {
			return e, nil
		}
	}
	return nil, control.CodeNotFound.Errorf("this sidecar has no job called %.80q; if it had, it has restarted since, and the job has failed", id)
}

// interruptBeginning returns when the job has begun or has been refused.
func (l *jobList) interruptBeginning(ctx context.Context, id string) {
	l.mu.Lock()
	entries := slices.Clone(l.entries)
	l.mu.Unlock()
	if i := slices.IndexFunc(entries, func(e *jobEntry) bool { return e.id == id }); i >= 0 {
		entries[i].giveUp(job.ErrCanceled)
		select {
		case <-entries[i].begun:
		case <-ctx.Done():
		}
	}
}

// findOrAdd forgets the jobs that were refused, and the oldest that have ended.
func (l *jobList) findOrAdd(fresh *jobEntry) *jobEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	surplus := len(l.entries) - maxEndedJobs
	l.entries = slices.DeleteFunc(l.entries, func(e *jobEntry) bool {
		if !closed(e.begun) || e.err == nil && (surplus <= 0 || !closed(e.Ended())) {
			return false
		}
		surplus--
		return true
	})
	if i := slices.IndexFunc(l.entries, func(e *jobEntry) bool { return e.id == fresh.id }); i >= 0 {
		return l.entries[i]
	}
	l.entries = append(l.entries, fresh)
	return fresh
}

// Jobs implements [control.Sidecar].
func (s *Sidecar) Jobs() (jobs []control.Job) {
	for _, e := range s.jobs.begunJobs() {
		jobs = append(jobs, e.Status())
	}
	return jobs
}

// Job implements [control.Sidecar].
func (s *Sidecar) Job(id string) (control.Job, error) {
	e, err := s.jobs.find(id)
	if err != nil {
		return control.Job{}, err
	}
	return e.Status(), nil
}

// StartJob implements [control.Sidecar].
func (s *Sidecar) StartJob(ctx context.Context, id string, want control.NewJob) (created bool, err error) {
	if err := settings.CheckName(id); err != nil {
		return false, err
	}
	if (want.Backup == nil) == (want.Move == nil) {
		return false, errors.New("a job is either a backup or a move; give one of the two")
	}
	beginning, giveUp := context.WithCancelCause(s.ctx)
	fresh := &jobEntry{id: id, request: want, giveUp: giveUp, begun: make(chan struct{})}
	e := s.jobs.findOrAdd(fresh)
	if e == fresh {
		go func() {
			defer close(e.begun)
			defer giveUp(nil)
			if want.Backup != nil {
				e.err = s.beginBackup(beginning, e, want.Backup)
			} else {
				e.err = s.beginMove(e, want.Move)
			}
		}()
	} else if giveUp(nil); !reflect.DeepEqual(e.request, want) {
		return false, control.CodeConflict.Errorf("another job is called %s; choose another name", id)
	}
	select {
	case <-e.begun:
		return e == fresh, e.err
	case <-ctx.Done():
		return false, control.CodeBusy.Errorf("the job %s is still starting; repeat the call to wait for it", id)
	}
}

// jobDisk returns a disk on which this sidecar can know of every write.
func (s *Sidecar) jobDisk(name string) (*Disk, *storage, error) {
	d := s.find(name)
	if d == nil {
		return nil, nil, notFound(name)
	}
	switch st := d.storage.Load(); {
	case st == nil || st.server.Load() == nil:
		return nil, nil, control.CodeStartFailed.Errorf("the disk %s has not reached its storage; see its status", name)
	case d.spec().shared():
		return nil, nil, fmt.Errorf("the disk %s has --single-writer off, so others may write it unseen; take a snapshot on the array instead", name)
	case d.spec().ReadOnly || st.device.Info().ReadOnly:
		return nil, nil, fmt.Errorf("the disk %s is read-only, so others may write it unseen; use the disk that writes it, or export --target", name)
	default:
		return d, st, nil
	}
}

func (s *Sidecar) newJob(about control.Job) *job.Job {
	return job.New(about, func(status control.Job) {
		s.api.PublishJob(status)
		for _, name := range status.Disks {
			log := s.log
			if d := s.find(name); d != nil {
				log = d.log
			}
			if status.State == control.JobFailed {
				log.Error(status.String(), zap.String("job", status.ID))
			} else {
				log.Info(status.String(), zap.String("job", status.ID))
			}
		}
	})
}

// refusal gives an error that is not the request's fault a code that says so.
func refusal(err error) error {
	if err == nil || errors.As(err, new(*control.Error)) {
		return err
	}
	return control.CodeStartFailed.Errorf("%v", err)
}

func (s *Sidecar) beginBackup(ctx context.Context, e *jobEntry, want *control.NewBackup) error {
	names := slices.Compact(slices.Sorted(slices.Values(want.Disks))) // so that two backups pause them in one order
	if len(names) == 0 || want.IdleSeconds < 0 || want.IdleSeconds > 1e9 || want.ScratchDir != "" && !filepath.IsAbs(want.ScratchDir) {
		return errors.New("a backup needs a disk, and takes only a positive idle time and an absolute scratch folder")
	}
	for _, name := range []string{want.Checkpoint, want.Since} {
		if err := checkpoint.CheckName(name); name != "" && err != nil {
			return err
		}
	}
	o := job.BackupOptions{ScratchDir: want.ScratchDir, ScratchLimit: want.ScratchLimit, Idle: cmp.Or(time.Duration(want.IdleSeconds*float64(time.Second)), job.DefaultIdle)}
	var disks []*Disk
	for _, name := range names {
		d, st, err := s.jobDisk(name)
		if err != nil {
			return err
		} else if d.path == "" {
			return errors.New("the disk's socket has no path, so there is no folder for the backup's; serve it with --socket-path")
		}
		disks, o.Disks = append(disks, d), append(o.Disks, job.Member{Name: name, Runner: st.jobs.Load()})
	}
	if o.ScratchDir == "" {
		o.ScratchDir, _ = makeFolder(filepath.Dir(disks[0].spec().statePath()), 0o700)
	}
	socket := disks[0].path + control.NBDSuffix
	e.Job = s.newJob(control.Job{
		ID: e.id, Kind: control.KindBackup, Disks: names, Socket: socket, Note: want.Note, Checkpoint: want.Checkpoint, Since: want.Since, Rate: want.Rate,
	})
	if err := s.threads.checkJob(len(disks)); err != nil {
		return refusal(err)
	}
	backup, err := job.BeginBackup(ctx, e.Job, o)
	if err != nil {
		return refusal(err)
	}
	l, release, err := control.Listen(socket)
	if err != nil {
		err = fmt.Errorf("NBD socket %s: %w", socket, err)
		backup.Abort(err)
		return refusal(err)
	}
	for _, d := range disks {
		d.lastBackup.Store(e.Job)
	}
	e.finish = backup.Finish
	go func() {
		defer release()
		backup.Serve(l, disks[0].log)
	}()
	return nil
}

func (s *Sidecar) beginMove(e *jobEntry, want *control.NewMove) error {
	d, st, err := s.jobDisk(want.Disk)
	if err != nil {
		return err
	}
	m, err := d.newMover(st, want)
	if err != nil {
		return err
	}
	e.Job = s.newJob(control.Job{ID: e.id, Kind: control.KindMove, Disks: []string{d.name}, Target: m.to.target(), Rate: want.Rate})
	if err = s.threads.checkJob(1); err == nil {
		err = st.jobs.Load().Move(e.Job, m, want.Force)
	}
	if err == nil {
		d.lastMove.Store(e.Job)
	}
	return refusal(err)
}

// ChangeJob implements [control.Sidecar].
func (s *Sidecar) ChangeJob(ctx context.Context, id string, change control.JobChange) error {
	e, err := s.jobs.find(id)
	switch {
	case err != nil:
		return err
	case change.Finish && e.finish == nil:
		return errors.New("a move finishes by itself; wait for it, or cancel it")
	case change.Rate != nil:
		e.SetRate(*change.Rate)
	}
	if !change.Finish {
		return nil
	}
	if !closed(e.Ended()) {
		e.finish()
	}
	return e.awaitEnd(ctx)
}

// CancelJob implements [control.Sidecar].
func (s *Sidecar) CancelJob(ctx context.Context, id string) error {
	s.jobs.interruptBeginning(ctx, id)
	e, err := s.jobs.find(id)
	if err != nil {
		return err
	}
	e.Cancel()
	return e.awaitEnd(ctx)
}

func (e *jobEntry) awaitEnd(ctx context.Context) error {
	select {
	case <-e.Ended():
		return nil
	case <-ctx.Done():
		return control.CodeBusy.Errorf("the job %s is still ending; repeat the call to wait for it", e.id)
	}
}

// RemoveCheckpoint implements [control.Sidecar].
func (s *Sidecar) RemoveCheckpoint(disk, name string) error {
	d := s.find(disk)
	if d == nil {
		return notFound(disk)
	}
	st := d.storage.Load()
	if st == nil || st.jobs.Load() == nil {
		return control.CodeStartFailed.Errorf("the disk %s has not reached its storage; see its status", disk)
	}
	return refusal(st.jobs.Load().RemoveCheckpoint(name))
}

// lastJobs has the one that began later last.
func (d *Disk) lastJobs() (jobs []control.Job) {
	last := slices.DeleteFunc([]*job.Job{d.lastBackup.Load(), d.lastMove.Load()}, func(j *job.Job) bool { return j == nil })
	slices.SortFunc(last, func(a, b *job.Job) int { return a.Began.Compare(b.Began) })
	for _, j := range last {
		jobs = append(jobs, j.Status())
	}
	return jobs
}

// openJobs comes before any VM is served.
func (d *Disk) openJobs(ctx context.Context, st *storage) error {
	var folder string
	if d.path != "" {
		folder = d.path + checkpointsSuffix
	}
	runner, err := job.NewRunner(st.device, jobHost{d, st}, folder, d.log)
	if err == nil {
		if st.jobs.Store(runner); d.spec().shared() || d.spec().ReadOnly || st.device.Info().ReadOnly {
			runner.BreakCheckpoints()
		}
		// The next process may start as soon as the socket is free, so no move may switch over later.
		context.AfterFunc(ctx, runner.Interrupt)
	}
	return err
}

func (st *storage) closeJobs() {
	if runner := st.jobs.Load(); runner != nil {
		runner.Close()
	}
}

// jobHost implements [job.Host].
type jobHost struct {
	disk *Disk
	st   *storage
}

func (h jobHost) OpenReader(ctx context.Context) (block.Device, func(), error) {
	return h.st.backing.Load().openReader(ctx)
}

func (h jobHost) CheckFree(ctx context.Context) error {
	if h.st.server.Load().Stats().Attached || vhostuser.PeerLives(peerFile(h.disk.path)) {
		return control.CodeInUse.Errorf("the disk's VM is paused, starting or reconnecting, so nothing keeps other writers off its volume; try again when it runs, or shut it down")
	}
	return h.st.backing.Load().checkFree(ctx, false)
}

func (h jobHost) Migrating() bool { return h.st.server.Load().Stats().Migrating }
