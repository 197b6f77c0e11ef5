package job

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mirror"
)

// migrationCheck is how often a move looks whether its VM has begun to migrate.
const migrationCheck = 100 * time.Millisecond

var (
	errMigrating = errors.New("the VM is migrating, and its next host would open the old volume; move the disk after the migration")
	errSame      = errors.New("the destination is the disk's own volume, or has its identifiers; add another path to that volume with 'vhost-blk-rdma set --add-path', or give a copy a UUID of its own")
)

// Mover is what a move needs of whoever serves the disk. One goroutine calls it at a time.
type Mover interface {
	// Open connects to the destination.
	Open(ctx context.Context) (Destination, error)
	// Begin durably says that the source may have been marked, and Abandon takes that back.
	Begin(Switch) error
	Abandon() error
	// Commit says that the destination is the disk. It is repeated until it has stored that.
	Commit() error
	// Reopen is for a disk that was sealed. Whoever opens it next must call [Resolve].
	Reopen()
	// Close follows an Open that succeeded, and closes the side that is not the disk.
	Close()
}

// move is a job that mirrors a disk to another volume, and switches over to that.
type move struct {
	*Job
	filling
	runner *Runner
	mover  Mover

	source  *blockio.Volume
	standby *disk.Standby
	mirror  *mirror.Mirror

	unmarked bool // the destination may look like a whole disk
	begun    bool // the mover has a switch
}

// Move returns at once. After an error, j has done nothing.
func (r *Runner) Move(j *Job, mover Mover, force bool) error {
	if r.host.Migrating() {
		return control.CodeInUse.Errorf("%v", errMigrating)
	}
	if err := r.admit(j); err != nil {
		return err
	}
	m := &move{Job: j, filling: filling{force: force}, runner: r, mover: mover}
	j.changed(j.Status())
	j.start(m.watchMigration)
	go m.run()
	return nil
}

func (m *move) watchMigration() error {
	for m.sleep(migrationCheck) == nil {
		if m.runner.host.Migrating() {
			m.stop(errMigrating)
		}
	}
	return nil
}

func (m *move) run() {
	err := m.await(m.start(m.prepare))
	if err == nil {
		err = m.converge()
	}
	if err != nil {
		m.end(err)
	}
	// Once a client hears that the move is done, it may reuse the old volume.
	if m.release(); err == nil {
		m.end(nil)
	}
}

// prepare ends with the mirror in place.
func (m *move) prepare() (err error) {
	ctx, d := m.ctx, m.runner.disk
	if m.source, err = m.runner.openSource(ctx, m.Job); err != nil {
		return err
	}
	if m.Destination, err = m.mover.Open(ctx); err != nil {
		return err
	}
	m.onRelease(m.mover.Close)
	if volumeNames(m.Storage)[0] == volumeNames(d.Storage())[0] && m.Storage.Info().Identity == d.Storage().Info().Identity {
		return errSame
	}
	if err := m.checkFit(); err != nil {
		return err
	}
	if m.volume, err = blockio.Open(m.Storage); err != nil {
		return err
	}
	// This comes before the standby's release, which is added later.
	defer m.onRelease(m.leaveDestination)
	if err := m.take(ctx, func() (err error) {
		if m.standby, err = d.Prepare(m.Storage, m.Adapters, func() { m.stop(errTaken) }); err == nil {
			m.onRelease(m.standby.Close)
		}
		return err
	}); err != nil {
		return err
	}
	m.enter(control.PhaseChecking, func(s *control.Job) { s.DoneBytes, s.TotalBytes = m.scanned.Load(), m.volume.Size })
	if err := m.checkBlank(ctx); err != nil {
		return err
	}
	if err := m.markAndCheckApart(); err != nil {
		return err
	}
	return m.startMirror()
}

// checkFit refuses a destination that a running guest could not use as it does the disk.
func (m *move) checkFit() error {
	d := m.runner.disk
	switch have, next := d.Info(), disk.Describe(m.Storage, m.Adapters...); {
	case next.MaxQueues > 0 && next.MaxQueues < d.Queues():
		return fmt.Errorf("the destination has I/O queues for %[1]d workers, and the disk uses %d; let its target grant more, or restart the sidecar with --workers %[1]d", next.MaxQueues, d.Queues())
	case next.Size < have.Size:
		return fmt.Errorf("the destination has %d bytes, and the disk %d (%s); give it at least as many", next.Size, have.Size, units.FormatSize(have.Size))
	case next.BlockSize != have.BlockSize:
		return fmt.Errorf("the destination has blocks of %d bytes, and the guest uses %d; format it with those", next.BlockSize, have.BlockSize)
	case have.MaxDiscard > 0 && next.MaxDiscard == 0, have.MaxWriteZeroes > 0 && next.MaxWriteZeroes == 0:
		return errors.New("the destination lacks discard or Write Zeroes, which the guest was offered; choose one that has both, or stop the VM and use export and import")
	}
	return nil
}

// markAndCheckApart catches two names for one piece of storage, such as a file and the
// namespace that exports it. The mirror would race with the guest there.
func (m *move) markAndCheckApart() error {
	before, err := m.source.ReadFirst(m.ctx)
	if err == nil {
		err = m.markUnfinished(m.ctx)
	}
	if err != nil {
		return err
	}
	// Not even a cancellation may leave the mark on the source.
	after, err := m.source.ReadFirst(m.runner.ctx)
	if err == nil && bytes.HasPrefix(after.Data, m.unfinished()) && !bytes.HasPrefix(before.Data, m.unfinished()) {
		err = errors.Join(errSame, m.volume.WriteFirst(m.runner.ctx, m.first, nil))
	}
	return err
}

func (m *move) startMirror() (err error) {
	m.mirror, err = mirror.New(m.ctx, m.stop, mirror.Options{Source: m.source, Destination: m.volume, Blank: m.blank, Mark: m.unfinished(), Pacer: m.pacer})
	if err != nil {
		return err
	}
	p, err := m.runner.pause(m.ctx, drainPatience)
	if err != nil {
		return fmt.Errorf("%w; see the disk's status, and try again", err)
	}
	defer p.Resume() //nolint:errcheck // it fails only after Unplug
	if !p.Running() {
		return errPaused
	}
	p.Replace(nil, m.mirror)
	context.AfterFunc(m.ctx, func() {
		if !errors.Is(context.Cause(m.ctx), errComplete) { // the switch-over takes it out itself
			m.runner.retire(m.mirror)
		}
	})
	m.enter(control.PhaseCopying, func(s *control.Job) { s.DoneBytes = m.volume.Size - m.mirror.Left() })
	return nil
}

// leaveDestination closes the job's queue on it. One that was about to become the disk gets its mark back.
func (m *move) leaveDestination() {
	if m.mirror != nil {
		m.mirror.Close()
	}
	if m.unmarked {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = m.markUnfinished(ctx)
	}
	m.volume.Close()
}
