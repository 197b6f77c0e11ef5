package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

const (
	moveVersion = 1
	moveSuffix  = ".move"
	// nextSuffix follows the state file's name in that of a move's destination.
	nextSuffix = ".next"
)

// moveFile is the record of a disk's moves, which docs/internals/move.md describes.
type moveFile struct {
	path string

	Version int        `json:"version"`
	Last    storedMove `json:"last,omitzero"`
	// Former has the places that the disk has left, and that its settings may still name.
	Former []place `json:"former,omitempty"`
	// StateAside says that the last destination's state file has yet to replace the disk's.
	StateAside bool `json:"state_aside,omitempty"`
	// Open is a switch-over that may or may not have taken effect.
	Open *storedMove `json:"open,omitempty"`
}

type storedMove struct {
	job.Switch
	From place `json:"from"`
	To   place `json:"to"`
}

// place is the settings that name a disk's storage.
type place struct {
	Targets   []string `json:"targets,omitempty"`
	File      string   `json:"file,omitempty"`
	BlockSize uint32   `json:"logical_block_size,omitempty"`
}

func (spec *DiskSpec) place() place {
	p := place{Targets: nvmeof.Strings(spec.Targets), BlockSize: spec.BlockSize}
	if spec.File != "" {
		p.File = spec.target()
	}
	return p
}

// at returns the settings as they would be with other storage.
func (spec *DiskSpec) at(p place) (*DiskSpec, error) {
	moved := *spec
	moved.Targets, moved.File, moved.BlockSize, moved.filling = nil, p.File, p.BlockSize, false
	for _, text := range p.Targets {
		u, err := nvmeof.Parse(text)
		if err != nil {
			return nil, err
		}
		moved.Targets = append(moved.Targets, u)
	}
	if onFabric(moved.Targets) == (p.File != "") || p.File != "" && (len(p.Targets) > 0 || !filepath.IsAbs(p.File)) {
		return nil, errors.New("name the destination by the URLs of one volume, or by the absolute path of a file")
	}
	size := units.Size(p.BlockSize).String()
	moved.Values, moved.Settings = maps.Clone(spec.Values), maps.Clone(spec.Settings)
	moved.Values["target"], moved.Values["blk-file"], moved.Values["logical-block-size"] = "["+strings.Join(p.Targets, ",")+"]", p.File, size
	delete(moved.Settings, "target")
	delete(moved.Settings, "blk-file")
	if p.File != "" {
		moved.Settings["blk-file"] = control.Setting{p.File}
	} else {
		moved.Settings["target"] = p.Targets
	}
	if p.BlockSize != spec.BlockSize {
		moved.Settings["logical-block-size"] = control.Setting{size}
	}
	return &moved, nil
}

func (spec *DiskSpec) names(p place) bool {
	other, err := spec.at(p)
	return err == nil && sameStorage(spec, other)
}

// movesPath is empty for a disk that can have no record.
func (spec *DiskSpec) movesPath() string {
	if state := spec.statePath(); state != "" {
		return strings.TrimSuffix(state, stateSuffix) + moveSuffix
	}
	return ""
}

// followMove has settings that name a place which the disk has left name its present one.
func (spec *DiskSpec) followMove() { spec.followMoveIn(spec.movesPath()) }

func (spec *DiskSpec) followMoveIn(path string) {
	if spec.Err != nil {
		return
	}
	// The disk's start reports a record that cannot be read.
	if f, err := readMoves(path); err == nil && slices.ContainsFunc(f.Former, spec.names) {
		if moved, err := spec.at(f.Last.To); err == nil {
			*spec = *moved
			spec.outdated = true
		}
	}
}

func readMoves(path string) (*moveFile, error) {
	f := &moveFile{path: path}
	err := readOwnJSON(path, f)
	if errors.Is(err, fs.ErrPermission) {
		if _, hidden := os.Lstat(path); hidden != nil {
			return f, nil // nor can this user have written one there
		}
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		return f, nil
	case err == nil && f.Version != moveVersion:
		err = fmt.Errorf("it has version %d, and this build reads %d", f.Version, moveVersion)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the record of the disk's moves, %s: %w; run the build and the user that wrote it, or name the disk's present volume and delete it", path, err)
	}
	return f, nil
}

func (f *moveFile) store() error {
	f.Version = moveVersion
	_, err := makeFolder(filepath.Dir(f.path), 0o700)
	if err == nil {
		err = writeJSON(f.path, f)
	}
	if err != nil {
		return fmt.Errorf("store the record of the move: %w; make that folder writable, or free space in it", err)
	}
	return nil
}

// commit makes the open switch the last move, in memory.
func (f *moveFile) commit(to *DiskSpec) {
	f.Last, f.Open, f.StateAside = *f.Open, nil, onFabric(to.Targets)
	f.Former = append(slices.DeleteFunc(f.Former, to.names), f.Last.From)
}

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
	if f.Open != nil {
		if err := d.resolve(ctx, f); err != nil {
			return nil, fmt.Errorf("a move was cut short at its switch-over, and only its source can tell which side is the disk: %w", err)
		}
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
	if f.commit(to); sameStorage(d.spec(), from) {
		defer d.adopt(to, nil)
	}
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
