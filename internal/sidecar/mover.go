package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// mover is the sidecar's part in one move. It implements [job.Mover].
type mover struct {
	disk     *Disk
	st       *storage
	from, to *DiskSpec
	source   place      // with the paths of the last reload
	lock     *stateLock // of the record

	spare     *backing // the destination, and after the switch the source
	created   bool     // the destination is a file that the move has made
	switched  bool
	committed bool
}

// newMover refuses what it can without a look at the destination.
func (d *Disk) newMover(st *storage, want *control.NewMove) (*mover, error) {
	from := d.spec()
	to, err := from.at(place{Targets: want.Targets, File: want.File, BlockSize: from.BlockSize})
	switch {
	case err != nil:
		return nil, err
	case from.File == "" && !onFabric(from.Targets):
		return nil, errors.New("a null disk has no data to move")
	case d.path == "":
		return nil, errors.New("the disk's socket has no path, so its VM could not reconnect after a crash in the move; serve it with --socket-path")
	case to.File != "" && from.Fabric.NVMe.SingleWriter == nvme.SingleWriterRequire:
		return nil, errors.New("the disk has --single-writer require, which a file cannot meet; choose a volume with reservations")
	case to.File == "":
		err = nvmeof.OneDisk(to.Targets, new(nvme.Options))
	}
	m := &mover{disk: d, st: st, from: from, to: to, source: from.place()}
	d.sidecar.changing.Lock()
	defer d.sidecar.changing.Unlock()
	if reloaded := (&DiskSpec{Targets: d.applied.urls}); from.File == "" && reloaded.volume() == from.volume() {
		m.source.Targets = nvmeof.Strings(reloaded.Targets)
	}
	return m, err
}

func (m *mover) Open(ctx context.Context) (to job.Destination, err error) {
	if m.st.moves.StateAside {
		return to, errors.New("the state file of the disk's last move is not in its place yet; restart the sidecar")
	}
	if _, err := makeFolder(filepath.Dir(m.from.statePath()), 0o700); err != nil {
		return to, err
	}
	if m.lock, err = m.disk.lockMoves(ctx); err != nil {
		return to, err
	}
	guest := m.st.device.Info()
	if m.to.File != "" {
		if err := m.prepareFile(guest.Size, guest.BlockSize); err != nil {
			return to, err
		}
	}
	if err := m.connect(ctx); err != nil {
		m.Close()
		return to, fmt.Errorf("cannot open the destination: %w", err)
	}
	if m.spare.device.Info().BlockSize > guest.BlockSize && guest.BlockSize == 512 {
		m.setBlockSize(512)
	}
	m.spare.spec = m.to
	if to.Adapters, err = m.spare.ready(ctx); err != nil {
		m.Close()
	}
	to.Storage, to.CheckFree = m.spare.device, m.spare.checkFree
	return to, err
}

func (m *mover) setBlockSize(size uint32) {
	p := m.to.place()
	p.BlockSize = size
	m.to, _ = m.from.at(p)
}

// prepareFile makes a sparse file if there is none, and keeps the guest's block size.
func (m *mover) prepareFile(size uint64, blockSize uint32) error {
	info, err := os.Stat(m.to.File)
	if blockSize != 512 || err == nil && !info.Mode().IsRegular() {
		m.setBlockSize(blockSize)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	file, err := os.OpenFile(m.to.File, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if m.created = err == nil; m.created {
		err = errors.Join(file.Truncate(int64(size)), file.Close(), syncFolder(filepath.Dir(m.to.File)))
	}
	if err != nil {
		m.Close()
		return fmt.Errorf("cannot make the destination: %w; name a file in a folder that the sidecar can write", err)
	}
	return nil
}

// connect gives the destination a state file of its own. It keeps the fences of a move that
// failed, and lets the next take over at once from one that crashed.
func (m *mover) connect(ctx context.Context) error {
	spec := *m.to
	spec.filling, spec.Fabric.NVMe.ConnectLater, spec.Fabric.NVMe.StateFile = true, false, m.from.statePath()+nextSuffix
	b, err := m.disk.openBacking(ctx, &spec)
	if err != nil {
		return err
	}
	m.spare = b
	return b.connect(ctx, nil)
}

func (m *mover) Begin(s job.Switch) error {
	m.st.moves.Open = &storedMove{Switch: s, From: m.source, To: m.to.place()}
	return m.st.moves.store()
}

func (m *mover) Abandon() error {
	m.st.moves.Open = nil
	return m.st.moves.store()
}

func (m *mover) Commit() error {
	if !m.switched {
		m.switched = true
		m.st.moves.commit(m.to)
		defer m.disk.adopt(m.to, func() { m.spare = m.st.backing.Swap(m.spare) })
	}
	err := m.st.moves.store()
	m.committed = err == nil
	return err
}

func (m *mover) Reopen() { m.st.reopen(disk.ErrSealed) }

func (m *mover) Close() {
	defer m.lock.Close()
	moves := m.st.moves
	if m.spare != nil {
		m.spare.Close()
	}
	switch {
	case m.committed && moves.StateAside:
		err := m.st.fabric().takeStateFile(m.to)
		if err == nil {
			moves.StateAside = false
			if err = moves.store(); err != nil {
				moves.StateAside = true
			}
		}
		if err != nil {
			m.disk.log.Warn("the next process will put the new volume's state file in its place", zap.Error(err))
		}
	case m.switched || moves.Open != nil:
	case m.created:
		_ = os.Remove(m.to.File)
	case m.spare != nil && m.spare.fabric != nil && m.spare.fabric.host != nil && !m.spare.fabric.host.Fenced():
		_ = os.Remove(m.from.statePath() + nextSuffix)
	}
}

// takeStateFile moves a destination's state file to where the disk keeps its own.
func (f *fabric) takeStateFile(spec *DiskSpec) error {
	aside := f.locks[0]
	f.options.StateFile = spec.Fabric.NVMe.StateFile
	if err := f.claimState(context.Background(), spec.Socket.Path, closingTime); err != nil {
		return err
	}
	if err := f.host.RenameStateFile(f.options.StateFile); err != nil {
		return err
	}
	f.locks = f.locks[1:]
	return aside.Close()
}

// adopt makes a destination the disk's storage, as far as settings and status go. swap may be nil.
func (d *Disk) adopt(to *DiskSpec, swap func()) {
	s := d.sidecar
	s.changing.Lock()
	defer s.changing.Unlock()
	if swap != nil {
		swap()
	}
	// A reload may have changed other settings since the disk started.
	settings := maps.Clone(*d.settings.Load())
	for _, key := range []string{"target", "blk-file", "logical-block-size"} {
		if delete(settings, key); to.Settings[key] != nil {
			settings[key] = to.Settings[key]
		}
		d.applied.values[key] = to.Values[key]
	}
	moved := *to
	moved.Settings, d.applied.urls, d.stalePaths = settings, to.Targets, false
	d.current.Store(&moved)
	d.settings.Store(&settings)
	err := s.changes.move(d.name, &moved)
	d.outdated.Store(!d.added.Load() || err != nil)
	d.permanent.Store(s.changes.isPermanent(d.name))
	d.log.Info("the disk has moved", zap.String("to", moved.target()))
	s.api.Publish(control.EventChanged, d.name)
}
