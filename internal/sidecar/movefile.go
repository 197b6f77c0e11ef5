package sidecar

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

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
	Former []former `json:"former,omitempty"`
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

// former is a place that the switch with that ID has marked.
type former struct {
	place
	ID uint64 `json:"id,string"`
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
	moved.Targets, moved.File, moved.BlockSize, moved.filling, moved.asWritten = nil, p.File, p.BlockSize, false, nil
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

// names needs only one path in common, since a reload may have changed the others.
func (spec *DiskSpec) names(p place) bool {
	other, err := spec.at(p)
	if err != nil || spec.volume() != other.volume() {
		return false
	}
	return p.File != "" || slices.ContainsFunc(spec.Targets, func(u nvmeof.URL) bool {
		return slices.ContainsFunc(other.Targets, func(v nvmeof.URL) bool { return u.Endpoint().String() == v.Endpoint().String() })
	})
}

// left finds the former place that settings name.
func (f *moveFile) left(spec *DiskSpec) (former, bool) {
	if i := slices.IndexFunc(f.Former, func(p former) bool { return spec.names(p.place) }); i >= 0 {
		return f.Former[i], true
	}
	return former{}, false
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
	f, err := readMoves(path)
	if err != nil {
		return
	}
	if _, left := f.left(spec); left {
		if moved, err := spec.at(f.Last.To); err == nil {
			moved.asWritten = new(*spec)
			*spec = *moved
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
	f.Former = append(slices.DeleteFunc(f.Former, func(p former) bool { return to.names(p.place) }), former{f.Last.From, f.Last.ID})
}
