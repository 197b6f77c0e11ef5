package job

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
)

// The mark on the source decides which side is the disk, since every host can see it:
//
//	store the switch → pause → equal and flushed → mark the source → resume → store the move
//
// A process that finds a switch stored, and no move, asks the source with [Resolve].

const (
	// A switch-over that takes longer than its patience lets the guest go on, and is
	// tried again with twice as much.
	leastPatience, mostPatience = time.Second, 8 * time.Second
	mostTries                   = 8
	// markPatience is what the source gets for its mark.
	markPatience = 10 * time.Second
	// quickFlush leaves little for the flush that the guest waits for.
	quickFlush = 20 * time.Millisecond
	fenceCheck = 100 * time.Millisecond
)

var (
	errNotYet  = errors.New("the two sides are not ready")
	errTooSlow = errors.New("the switch-over would hold the guest's requests for too long; check both sides' paths, or move the disk when it is less busy")
)

// Switch is what must be stored before the source is marked. This is a stored format.
type Switch struct {
	ID       uint64        `json:"id,string"` // as the mark has it
	Handover disk.Handover `json:"handover"`
	Replaced []byte        `json:"replaced"` // by the mark
}

func (m *move) converge() error {
	for patience, tries := leastPatience, 0; ; {
		err := m.await(m.start(m.approach))
		if err == nil {
			err = m.trySwitch(patience)
		}
		if m.begun {
			m.begun = m.mover.Abandon() != nil // then a crash only costs a look at the source
		}
		switch {
		case errors.Is(err, errNotYet):
		case errors.Is(err, errTooSlow) && tries+1 < mostTries:
			patience, tries = min(2*patience, mostPatience), tries+1
		default:
			return err
		}
		if err := m.sleep(patience); err != nil {
			return err
		}
	}
}

// approach does all that it can while the guest runs.
func (m *move) approach() error {
	storage := m.runner.disk.Storage()
	for m.mirror.Left() > 0 || fenced(storage) || fenced(m.Storage) {
		if m.mirror.Left() == 0 {
			_ = m.sleep(fenceCheck)
		}
		if err := m.mirror.CopyAll(); err != nil {
			return err
		}
	}
	for last := block.Forever; last > quickFlush; {
		began := time.Now()
		if err := m.volume.Flush(m.ctx); err != nil {
			return fmt.Errorf("the destination failed: %w", err)
		}
		if err := m.source.Flush(m.ctx); err != nil {
			return fmt.Errorf("the source failed: %w", err)
		}
		took := time.Since(began)
		if took > last/2 {
			break
		}
		last = took
	}
	if err := confirm(m.ctx, m.Storage, blockio.Timeout); err != nil {
		return fmt.Errorf("the destination failed: %w", err)
	}
	return confirm(m.ctx, storage, blockio.Timeout)
}

func (m *move) begin(s *Switch, first blockio.Buffer) error {
	if bytes.Equal(s.Replaced, first.Data[:mark.Size]) {
		return nil
	}
	s.Replaced, m.begun = bytes.Clone(first.Data[:mark.Size]), true
	return m.mover.Begin(*s)
}

func (m *move) trySwitch(patience time.Duration) error {
	s := Switch{ID: rand.Uint64(), Handover: m.standby.Handover()}
	first, err := m.source.ReadFirst(m.ctx)
	if err != nil {
		return fmt.Errorf("the source failed: %w", err)
	}
	if err := m.begin(&s, first); err != nil {
		return err
	}

	began := time.Now()
	p, err := m.runner.pause(m.ctx, patience)
	if err != nil {
		return cmp.Or(context.Cause(m.ctx), errTooSlow)
	}
	held, cancel := context.WithDeadlineCause(m.ctx, began.Add(patience), errTooSlow)
	defer cancel()
	equalized := m.start(func() (err error) {
		if first, err = m.equalize(held); err == nil {
			err = m.begin(&s, first) // only if the guest has just written there
		}
		return err
	})
	select {
	case err = <-equalized:
	case <-time.After(patience - time.Since(began)):
		_ = p.Resume()
		return cmp.Or(m.awaitQuietly(equalized), errTooSlow)
	}
	if err == nil {
		err = m.lastCheck()
	}
	if err != nil {
		_ = p.Resume()
		return err
	}
	if err := m.switchOver(p, s, first); err != nil {
		return err
	}
	m.notePause(began)
	m.enter(control.PhaseSwitching, func(s *control.Job) { s.DoneBytes = s.TotalBytes })
	for err = m.mover.Commit(); err != nil; err = m.mover.Commit() {
		if sleep(m.runner.ctx, time.Second) != nil {
			return fmt.Errorf("the disk has moved, but that could not be stored: %w", err)
		}
	}
	return nil
}

// awaitQuietly waits for a try that was given up. It touches the move's fields, so even
// the end of the job does not cut that short.
func (m *move) awaitQuietly(result <-chan error) error {
	if err := <-result; !errors.Is(err, errNotYet) {
		return err
	}
	return nil
}

// equalize returns the first block. The guest waits until held ends, and after that the mirror
// may never catch up.
func (m *move) equalize(held context.Context) (first blockio.Buffer, err error) {
	if equal, err := m.mirror.CatchUp(held); err != nil || !equal {
		return first, cmp.Or(err, errNotYet)
	}
	m.unmarked = true
	if first, err = m.mirror.Unmark(); err != nil {
		return first, err
	}
	if err := m.volume.Flush(m.ctx); err != nil {
		return first, fmt.Errorf("the destination failed: %w", err)
	}
	return first, nil
}

// lastCheck passes the point from which the move cannot be canceled.
func (m *move) lastCheck() error {
	switch storage := m.runner.disk.Storage(); {
	case m.runner.host.Migrating():
		return errMigrating
	case storage.Info().Size != m.source.Size:
		return errors.New("the disk has grown during the move; repeat it")
	case fenced(storage):
		return errNotYet
	}
	if err := m.checkFit(); err != nil { // the VM may have begun to use more workers
		return err
	}
	return m.complete()
}

// switchOver ends the pause.
func (m *move) switchOver(p *disk.Pause, s Switch, first blockio.Buffer) error {
	storage := m.runner.disk.Storage()
	p.Replace(m.mirror, nil)
	p.Unplug()
	owner, err := blockio.Open(storage)
	if err != nil {
		return errors.Join(err, m.resume(p))
	}
	m.unmarked, m.begun = false, false // from here on, both stay as they are
	m.volume.Close()
	ctx, cancel := context.WithTimeout(context.Background(), markPatience)
	defer cancel()
	select {
	case err = <-m.start(func() error {
		defer owner.Close()
		return owner.WriteFirst(ctx, first, mark.Moved.Sector(volumeNames(storage), s.ID))
	}):
	case <-time.After(markPatience + time.Second):
		err = ctx.Err()
	}
	if err != nil {
		p.Seal()
		m.mover.Reopen()
		return fmt.Errorf("the source did not confirm its mark (%w); the disk waits until it tells which side is the disk", err)
	}
	p.Switch(m.standby, s.Handover)
	m.runner.checkpoints.Switched(stamp(m.Storage))
	if err := m.resume(p); err != nil {
		return fmt.Errorf("the disk has moved, but its VM must reconnect (%w); repeat the command to update its settings", err)
	}
	return nil
}

func (m *move) resume(p *disk.Pause) error {
	err := p.Resume()
	if err != nil {
		m.mover.Reopen()
	}
	return err
}

// Moved tells whether a volume is marked as moved, and whether the switch with that ID did
// so. The volume accepts a mark on itself.
func Moved(ctx context.Context, storage block.Device, id uint64) (moved, byThat bool, err error) {
	volume, err := blockio.Open(storage)
	if err != nil {
		return false, false, err
	}
	defer volume.Close()
	first, err := volume.ReadFirst(ctx)
	if err != nil {
		return false, false, err
	}
	found, by := mark.Find(first.Data, volumeNames(storage))
	return found == mark.Moved, found == mark.Moved && by == id, nil
}

// CheckMark refuses a volume that has a mark, or that does not answer. It takes a worker's queue meanwhile.
func CheckMark(ctx context.Context, storage block.Device) error {
	volume, err := blockio.Open(storage)
	if err != nil {
		return err
	}
	defer volume.Close()
	first, err := volume.ReadFirst(ctx)
	if errors.Is(err, blockio.ErrTimeout) {
		return fmt.Errorf("cannot see whether the volume is marked as moved or unfinished: %w; check the target's disks", err)
	}
	return mark.Check(first.Data, volumeNames(storage)) // one bad block must not cost the VM its whole disk
}

// Resolve tells whether a switch has taken effect, once nothing can change that. The
// source accepts a mark on itself, and has the state of the process that began the switch.
func Resolve(ctx context.Context, source block.Device, s Switch) (moved bool, err error) {
	volume, err := blockio.Open(source)
	if err != nil {
		return false, err
	}
	defer volume.Close()
	var first blockio.Buffer
	look := func() {
		first, err = volume.ReadFirst(ctx)
		found, by := mark.Find(first.Data, volumeNames(source))
		moved = err == nil && found == mark.Moved && by == s.ID
	}
	// An unmarked volume may have another VM by now, so it is not taken. A file has only its lock
	// to order the last process before this one.
	if fencer, ok := source.(block.Fencer); ok {
		if look(); err == nil && !moved {
			for err = fencer.Settle(ctx); err == nil && fenced(source); {
				err = sleep(ctx, fenceCheck)
			}
			if err == nil {
				look()
			}
		}
		if !moved {
			return false, err
		}
	}
	release, err := disk.Take(source, nil)
	if err != nil {
		return false, err
	}
	defer release()
	if err = confirm(ctx, source, takePatience); err == nil {
		look()
	}
	if moved { // but perhaps only in a cache
		err = volume.WriteFirst(ctx, first, nil)
	}
	return moved, err
}
