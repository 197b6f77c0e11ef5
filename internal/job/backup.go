package job

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/snapshot"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nbd"
)

const (
	// DefaultIdle is how long a backup waits for a client's next read.
	DefaultIdle = time.Hour
	// clientBuffers is how many chunks a backup's clients have in flight together.
	clientBuffers = 8
	// maxBlock is the largest block of any storage. A read is widened to whole blocks.
	maxBlock = 64 << 10
)

var (
	errFenced        = control.CodeBusy.Errorf("a write from before a crash or a lost path may still land, so the disk has no instant to back up; try again when status shows no fence")
	errClientStalled = fmt.Errorf("an NBD client has taken no data for %v; repeat the backup", nbd.StallTimeout)
)

// Member is a disk of a backup.
type Member struct {
	Name   string // of its export
	Runner *Runner
}

// BackupOptions describe a backup. Its job names the checkpoints.
type BackupOptions struct {
	Disks        []Member
	ScratchDir   string
	ScratchLimit uint64 // 0 for half of the free space
	Idle         time.Duration
}

// Backup is a job that keeps disks readable as they were at one instant.
type Backup struct {
	*Job
	BackupOptions
	checkpoint, since string

	scratch *scratchSpace
	buffers *blockio.Pool
	exports []*export
	served  atomic.Uint64
	idle    *time.Timer
}

// BeginBackup returns once it has fixed the instant. After an error, j has done nothing.
func BeginBackup(ctx context.Context, j *Job, o BackupOptions) (*Backup, error) {
	about := j.Status()
	b := &Backup{Job: j, BackupOptions: o, checkpoint: about.Checkpoint, since: about.Since}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(j.ctx, func() { cancel(context.Cause(j.ctx)) })()
	err := b.prepare(ctx)
	if err == nil {
		err = b.fixInstant(ctx)
	}
	if err != nil {
		j.stop(err)
		_ = b.settle() // which returns err
		j.release()
		return nil, err
	}
	b.idle = time.AfterFunc(o.Idle, func() {
		j.stop(fmt.Errorf("no NBD client has read for %v; repeat the backup, perhaps with a longer --idle-timeout", o.Idle))
	})
	j.enter(control.PhaseServing, func(s *control.Job) { s.DoneBytes, s.ScratchBytes = b.served.Load(), b.scratch.used.Load() })
	return b, nil
}

func (b *Backup) prepare(ctx context.Context) (err error) {
	if b.scratch, err = newScratchSpace(b.ScratchDir, b.ScratchLimit); err != nil {
		return err
	}
	for _, d := range b.Disks {
		if err := d.Runner.admit(b.Job); err != nil {
			return b.about(d, err)
		}
		if fenced(d.Runner.disk.Storage()) {
			if attached, _ := d.Runner.disk.VM(); attached { // otherwise taking the volume waits for them
				return b.about(d, errFenced)
			}
		}
	}
	var sources []*blockio.Volume
	for _, d := range b.Disks {
		e := &export{Member: d, backup: b}
		b.exports = append(b.exports, e)
		if err := e.prepare(ctx); err != nil {
			return b.about(d, err)
		}
		sources = append(sources, e.source)
		b.edit(func(s *control.Job) { s.TotalBytes += e.source.Size })
	}
	if b.buffers, err = blockio.NewPool(clientBuffers, nbd.ChunkSize+2*maxBlock, sources...); err == nil {
		b.onRelease(b.buffers.Close)
	}
	return err
}

// about says which of several disks an error concerns.
func (b *Backup) about(d Member, err error) error {
	if len(b.Disks) > 1 {
		return fmt.Errorf("disk %s: %w", d.Name, err)
	}
	return err
}

// fixInstant has every disk paused at once.
func (b *Backup) fixInstant(ctx context.Context) error {
	// This leaves little for the flush that the guest waits for.
	for _, e := range b.exports {
		limited, cancel := context.WithTimeout(ctx, blockio.Timeout)
		err := flushCaches(limited, e.Runner.disk.Storage())
		if cancel(); err != nil {
			return b.about(e.Member, err)
		}
	}
	defer b.notePause(time.Now())
	ctx, cancel := context.WithTimeout(ctx, drainPatience)
	defer cancel()
	pauses := make([]*disk.Pause, len(b.exports))
	for i, e := range b.exports {
		p, err := e.Runner.pause(ctx, drainPatience)
		if err != nil {
			return b.about(e.Member, fmt.Errorf("%w; see the disk's status, and try again", err))
		}
		defer p.Resume() //nolint:errcheck // it fails only after Unplug
		pauses[i] = p
	}
	for i, e := range b.exports {
		if err := e.fixInstant(ctx, pauses[i]); err != nil {
			return b.about(e.Member, err)
		}
	}
	return context.Cause(b.ctx)
}

// Serve answers NBD clients until the backup ends, and then closes l. It must follow BeginBackup.
func (b *Backup) Serve(l net.Listener, log *zap.Logger) {
	server := nbd.Server{Logger: log, Stalled: func() { b.stop(errClientStalled) }}
	for _, e := range b.exports {
		server.Exports = append(server.Exports, nbd.Export{Name: e.Name, Size: e.source.Size, Device: e, Bitmaps: e.bitmaps})
	}
	err := b.await(b.start(func() error { return server.Serve(b.ctx, l) }))
	_ = l.Close()
	b.Abort(err)
}

// Abort stands in for Serve.
func (b *Backup) Abort(err error) {
	b.stop(err)
	b.idle.Stop()
	b.end(b.settle())
	b.release()
}

// settle keeps or drops the new checkpoints, once the job's context has ended.
func (b *Backup) settle() (result error) {
	if result = context.Cause(b.ctx); errors.Is(result, errComplete) {
		result = nil
	}
	for _, e := range b.exports {
		switch {
		case !e.madeCheckpoint:
		case result == nil:
			e.Runner.checkpoints.Keep(b.checkpoint)
		default:
			_ = e.Runner.checkpoints.Remove(b.checkpoint) // if it stays, it is complete
		}
		if e.snapshot != nil {
			e.Runner.retire(e.snapshot)
		}
		e.Runner.tidySoon()
	}
	return result
}

// Finish ends a backup well, if this sidecar has had the volumes all along. [Job.Ended] follows.
func (b *Backup) Finish() {
	for _, d := range b.Disks {
		if err := confirm(b.ctx, d.Runner.disk.Storage(), confirmPatience); err != nil {
			b.stop(b.about(d, err))
		}
	}
	_ = b.complete()
}

// export is one disk of a backup. It is an [nbd.Device].
type export struct {
	Member
	backup         *Backup
	source         *blockio.Volume
	snapshot       *snapshot.Snapshot
	bitmaps        map[string]nbd.Bitmap
	madeCheckpoint bool
}

func (e *export) prepare(ctx context.Context) (err error) {
	b := e.backup
	if e.source, err = e.Runner.openSource(ctx, b.Job); err != nil {
		return err
	}
	if b.since != "" { // to refuse before anything is made
		if _, err := e.Runner.checkpoints.Changes(b.since, 0); err != nil {
			return control.CodeNoCheckpoint.Errorf("%v", err)
		}
	}
	scratch, err := b.scratch.create(e.source.Size)
	if err != nil {
		return err
	}
	b.onRelease(func() { _ = scratch.Close() })
	if e.snapshot, err = snapshot.New(b.ctx, b.stop, e.source, scratch, b.pacer); err != nil {
		return err
	}
	b.onRelease(e.snapshot.Close)
	if b.checkpoint != "" {
		err = e.Runner.checkpoints.Create(b.checkpoint, e.source.Size)
		e.madeCheckpoint = err == nil
	}
	return err
}

func (e *export) fixInstant(ctx context.Context, p *disk.Pause) error {
	switch storage := e.Runner.disk.Storage(); {
	case !p.Running():
		return errPaused
	case fenced(storage):
		return errFenced
	case storage.Info().Size != e.source.Size:
		return control.CodeBusy.Errorf("the disk has just changed its size; try again")
	}
	// A target that lost its cache later would change the disk behind both layers.
	if err := flushCaches(ctx, e.Runner.disk.Storage()); err != nil {
		return err
	}
	if since := e.backup.since; since != "" {
		changed, err := e.Runner.checkpoints.Changes(since, e.source.Size)
		if err != nil {
			return control.CodeNoCheckpoint.Errorf("%v", err)
		}
		e.bitmaps = map[string]nbd.Bitmap{since: &changed}
	}
	p.Replace(nil, e.snapshot)
	return nil
}

func (e *export) Read(ctx context.Context, offset uint64, length int) (data []byte, release func(), err error) {
	b := e.backup
	b.idle.Reset(b.Idle)
	data, release, err = readWidened(b.ctx, ctx, b.buffers, e.source.BlockSize, offset, length, e.snapshot.Read)
	switch {
	case err == nil:
		b.served.Add(uint64(length))
	case ctx.Err() == nil:
		b.stop(fmt.Errorf("the disk could not be read: %w", err))
	}
	return data, release, err
}

func (e *export) Allocation(offset, length uint64) (run uint64, hole bool, err error) {
	e.backup.idle.Reset(e.backup.Idle)
	return e.snapshot.Allocation(offset, length)
}

// readWidened reads the whole blocks around a client's range. Only the wait for a buffer ends with
// the client: a canceled read could cost the job its connection.
func readWidened(job, client context.Context, pool *blockio.Pool, blockSize uint32, offset uint64, length int,
	read func(context.Context, uint64, blockio.Buffer) error,
) (data []byte, release func(), err error) {
	buffer, err := pool.Get(client)
	if err != nil {
		return nil, nil, err
	}
	size := int(blockSize)
	lead := int(offset % uint64(size))
	if err := read(job, offset-uint64(lead), buffer.Slice(0, (lead+length+size-1)/size*size)); err != nil {
		pool.Put(buffer)
		return nil, nil, err
	}
	return buffer.Data[lead : lead+length], func() { pool.Put(buffer) }, nil
}
