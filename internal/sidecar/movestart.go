package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// followMoves finishes what a crash has left of a move, before the disk opens its storage.
func (d *Disk) followMoves(ctx context.Context) (*moveFile, error) {
	f, err := interruptible(ctx, func() (*moveFile, error) { return readMoves(d.spec().movesPath()) })
	if err != nil || f.Version == 0 {
		return f, err
	}
	// The socket keeps a second sidecar away from the record.
	if err := d.openSocket(); err != nil {
		return nil, err
	}
	// The last process may still be in its switch-over.
	lock, err := d.lockMoves(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if f, err = readMoves(f.path); err != nil {
		return nil, err
	}
	if f.Open != nil {
		if err := d.resolve(ctx, f); err != nil {
			return nil, fmt.Errorf("a move was cut short at its switch-over, and only its source can tell which side is the disk: %w", err)
		}
	}
	if err := d.follow(ctx, f); err != nil {
		return nil, err
	}
	if d.outdated.Load() {
		d.log.Warn("the disk was moved, and its settings still name the old volume; serving the new one", zap.String("disk", d.spec().target()))
	} else if f.Former != nil { // so that the settings can name a former place again
		f.Former = nil
		err = f.store()
	}
	if err == nil && f.StateAside {
		if err = d.takeStateAside(ctx); err == nil {
			f.StateAside = false
			err = f.store()
		}
	}
	return f, err
}

func (d *Disk) lockMoves(ctx context.Context) (*stateLock, error) {
	return lockState(ctx, d.spec().movesPath(), d.spec().StopTimeout+job.ClosePatience, d.log)
}

// follow decides between the record and settings that name a former place. While the VM lives
// the record is right. Since the last VM, though, another host may have moved the disk back.
func (d *Disk) follow(ctx context.Context, f *moveFile) error {
	written := cmp.Or(d.spec().asWritten, d.spec())
	if _, left := f.left(d.spec()); left {
		moved, err := written.at(f.Last.To)
		if err != nil {
			return err
		}
		moved.asWritten = written
		d.adopt(moved, nil)
	}
	old, left := f.left(written)
	if !left || vhostuser.PeerLives(peerFile(d.path)) {
		return nil
	}
	moved := d.spec()
	_, confirmed, err := d.lookForMark(ctx, *written, old.ID)
	if confirmed {
		return nil
	}
	if movedOn, _, _ := d.lookForMark(ctx, *moved, 0); movedOn {
		d.adopt(written, nil)
		d.outdated.Store(false)
		f.Last = storedMove{}
		return nil
	}
	return fmt.Errorf("the disk was moved to %s, but its settings name %s, where no mark confirms that (%w); name the new volume, or if the disk has moved back, delete %s",
		moved.target(), written.target(), cmp.Or(err, errors.New("it has been written since")), f.path)
}

// lookForMark is [job.Moved], through a connection that has no state.
func (d *Disk) lookForMark(ctx context.Context, spec DiskSpec, id uint64) (moved, byThat bool, err error) {
	spec.filling, spec.ReadOnly, spec.Socket.Path = true, true, ""
	spec.Fabric.StateDir, spec.Fabric.NVMe.StateFile, spec.Fabric.NVMe.ConnectLater = "", "", false
	b, err := d.openBacking(ctx, &spec)
	if err != nil {
		return false, false, err
	}
	defer b.Close()
	if b.fabric != nil {
		b.fabric.options.Logger = zap.NewNop()
	}
	if err = b.connect(ctx, nil); err == nil {
		_, err = b.ready(ctx)
	}
	if err != nil {
		return false, false, err
	}
	return job.Moved(ctx, b.device, id)
}

// resolve settles the open switch.
func (d *Disk) resolve(ctx context.Context, f *moveFile) error {
	from, err := d.spec().at(f.Open.From)
	if err != nil {
		return err
	}
	to, err := d.spec().at(f.Open.To)
	if err != nil {
		return err
	}
	d.log.Warn("a move was cut short at its switch-over; asking its source which side is the disk", zap.String("source", from.target()))
	from.filling = true
	source, err := d.openBacking(ctx, from)
	if err != nil {
		return err
	}
	defer source.Close()
	if err = source.connect(ctx, d.sidecar.changedPaths(d)); err == nil {
		_, err = source.ready(ctx)
	}
	moved := false
	if err == nil {
		moved, err = job.Resolve(ctx, source.device, f.Open.Switch)
	}
	if err != nil {
		return err
	}
	if !moved {
		d.log.Warn("the move had not taken effect, so the disk stays where it was")
		f.Open = nil
		return f.store()
	}
	d.log.Warn("the move had taken effect")
	f.commit(to)
	return f.store()
}

// takeStateAside is for a process that finds the last destination's state file under its first name.
func (d *Disk) takeStateAside(ctx context.Context) error {
	state := d.spec().statePath()
	for _, path := range []string{state, state + nextSuffix} {
		lock, err := lockState(ctx, path, d.spec().StopTimeout+closingTime, d.log)
		if err != nil {
			return err
		}
		defer lock.Close()
	}
	if err := os.Rename(state+nextSuffix, state); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return syncFolder(filepath.Dir(state))
}
