package sidecar

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// changes is what the API has made of the settings. It is the format of two files.
type changes struct {
	Version  int                    `json:"version"`
	Boot     string                 `json:"boot_id,omitempty"` // during which the file counts
	LogLevel edit                   `json:"log_level,omitzero"`
	Disks    map[string]diskChanges `json:"disks"`
}

// diskChanges is never altered in place, so that copies of [changes] can share it.
type diskChanges struct {
	// Replaces is the digest of a section that was removed. An edit of the section brings it back.
	Replaces string           `json:"replaces,omitempty"`
	Added    control.Settings `json:"added,omitempty"` // the settings of a disk that was added
	// The rest holds only while the disk's settings name this volume.
	Volume string          `json:"volume,omitempty"`
	Limits map[string]edit `json:"limits,omitempty"`
	Paths  pathEdits       `json:"paths,omitempty"`
}

// edit is a value that holds while the settings go on saying Over.
type edit struct {
	Value string `json:"value"`
	Over  string `json:"over"`
}

func (c diskChanges) empty() bool {
	return c.Replaces == "" && c.Added == nil && len(c.Limits)+len(c.Paths) == 0
}

func (c *changes) set(name string, disk diskChanges) {
	if c.Disks[name] = disk; disk.empty() {
		delete(c.Disks, name)
	}
}

func (c changes) clone() changes {
	disks := c.Disks
	c.Disks = map[string]diskChanges{}
	maps.Copy(c.Disks, disks)
	return c
}

func (c changes) equal(other changes) bool {
	return c.LogLevel == other.LogLevel && maps.EqualFunc(c.Disks, other.Disks, diskChanges.equal)
}

func (c diskChanges) equal(other diskChanges) bool {
	return c.Replaces == other.Replaces && maps.EqualFunc(c.Added, other.Added, slices.Equal) &&
		maps.Equal(c.Limits, other.Limits) && maps.Equal(c.Paths, other.Paths)
}

func digest(section control.Settings) string {
	text, _ := json.Marshal(section)
	return fmt.Sprintf("%x", sha256.Sum256(text))
}

// changeStore keeps the changes for the next process. Its methods need Sidecar.changing.
type changeStore struct {
	current   changes // in force; a crash keeps them
	permanent changes // a reboot keeps these
	files     changeFiles
}

func (s *changeStore) load(o *Options, log *zap.Logger) {
	s.files = newChangeFiles(o)
	s.current, s.permanent = s.files.read(log)
}

func (s *changeStore) each(f func(*changes)) {
	f(&s.current)
	f(&s.permanent)
}

// commit applies f, and takes that back if the result cannot be stored.
func (s *changeStore) commit(f func()) error {
	current, permanent := s.current.clone(), s.permanent.clone()
	f()
	err := s.store()
	if err != nil {
		s.current, s.permanent = current, permanent
		_ = s.store()
	}
	return err
}

func (s *changeStore) store() error {
	if err := s.files.write(s.current, s.permanent); err != nil {
		return control.CodeNotStored.Errorf("store the change for the next process: %v; make that folder writable, or free space in it", err)
	}
	return nil
}

// follow drops the changes that an edit of the settings has outdated, and tells whether the
// disk of those settings is served.
func (s *changeStore) follow(name string, spec *DiskSpec) (served bool) {
	s.each(func(c *changes) {
		disk := c.Disks[name]
		switch {
		case spec.Err != nil, disk.Replaces == digest(spec.Settings):
		case disk.Replaces != "", disk.Added != nil, disk.Volume != spec.volume():
			delete(c.Disks, name)
		default:
			c.set(name, disk.under(spec))
		}
	})
	disk := s.current.Disks[name]
	return disk.Replaces == "" && disk.Added == nil
}

// replaces tells whether this very section was removed.
func (s *changeStore) replaces(name string, section *DiskSpec) bool {
	return s.current.Disks[name].Replaces == digest(section.Settings)
}

// under leaves out the limits whose setting has been edited.
func (c diskChanges) under(spec *DiskSpec) diskChanges {
	c.Limits = maps.Clone(c.Limits)
	maps.DeleteFunc(c.Limits, func(key string, e edit) bool { return e.Over != spec.Values[key] })
	return c
}

// forgetAllBut drops the changes of the sections that are gone. A wrong header may hide one.
func (s *changeStore) forgetAllBut(sections []string) {
	if slices.ContainsFunc(sections, isPlaceholder) {
		return
	}
	s.each(func(c *changes) {
		for name, disk := range c.Disks {
			if !slices.Contains(sections, name) && disk.Added == nil {
				delete(c.Disks, name)
			}
		}
	})
}

func (s *changeStore) addedDisks() iter.Seq2[string, control.Settings] {
	return func(yield func(string, control.Settings) bool) {
		for _, name := range slices.Sorted(maps.Keys(s.current.Disks)) {
			if s.isAdded(name) && !yield(name, s.current.Disks[name].Added) {
				return
			}
		}
	}
}

func (s *changeStore) isAdded(name string) bool { return s.current.Disks[name].Added != nil }

func (s *changeStore) isPermanent(name string) bool {
	return s.current.Disks[name].equal(s.permanent.Disks[name])
}

func (s *changeStore) paths(name string) pathEdits { return s.current.Disks[name].Paths }

// limits are those of the settings, as they were changed.
func (s *changeStore) limits(name string, spec *DiskSpec) throttle.Limits {
	limits := spec.Limits
	for key, e := range s.current.Disks[name].under(spec).Limits {
		_ = limits.Set(key, e.Value)
	}
	return limits
}

// logLevel is the configured level, as it was changed.
func (s *changeStore) logLevel(configured zapcore.Level) zapcore.Level {
	s.each(func(c *changes) {
		if c.LogLevel.Over != configured.String() {
			c.LogLevel = edit{}
		}
	})
	if level, err := logging.ParseLevel(s.current.LogLevel.Value); err == nil {
		return level
	}
	return configured
}

func (s *changeStore) setLogLevel(level, configured zapcore.Level, permanent bool) error {
	if s.current.LogLevel = (edit{}); level != configured {
		s.current.LogLevel = edit{level.String(), configured.String()}
	}
	if permanent {
		s.permanent.LogLevel = s.current.LogLevel
	}
	return s.store()
}

func (s *changeStore) add(name string, spec *DiskSpec) error {
	return s.commit(func() {
		s.current.set(name, diskChanges{Replaces: s.current.Disks[name].Replaces, Added: spec.Settings, Volume: spec.volume()})
	})
}

// remove is always permanent for a disk that was added. section is nil if the settings have none.
func (s *changeStore) remove(name string, section *DiskSpec, permanent bool) error {
	var gone diskChanges
	if section != nil {
		gone.Replaces = digest(section.Settings)
	}
	return s.commit(func() {
		if s.current.set(name, gone); permanent || s.permanent.Disks[name].Added != nil {
			s.permanent.set(name, gone)
		}
	})
}

// update notes a disk's limits, and some more edits of its paths. They are in force
// already, so they stay even if they cannot be stored.
func (s *changeStore) update(d *Disk, paths pathEdits, permanent bool) error {
	disk := s.current.Disks[d.name]
	before := disk.Paths
	disk.Volume, disk.Limits, disk.Paths = d.spec.volume(), map[string]edit{}, pathEdits{}
	for kind, limit := range d.throttle.Limits() {
		kind := throttle.Kind(kind)
		over := d.applied.values[kind.String()]
		if configured, _ := kind.Parse(cmp.Or(over, "off")); limit != configured {
			disk.Limits[kind.String()] = edit{kind.Format(limit), over}
		}
	}
	maps.Copy(disk.Paths, before)
	maps.Copy(disk.Paths, paths)
	if s.current.set(d.name, disk); permanent {
		s.permanent.set(d.name, disk)
	}
	return s.store()
}

// forgetPaths is for paths that an edit of the settings has added or removed.
func (s *changeStore) forgetPaths(name string, paths []nvmeof.URL) {
	s.each(func(c *changes) {
		disk := c.Disks[name]
		disk.Paths = maps.Clone(disk.Paths)
		for _, u := range paths {
			delete(disk.Paths, u.Endpoint().String())
		}
		c.set(name, disk)
	})
}

// endProcess returns the disks of the settings to what is permanent. Added disks stay as
// they are, since a VM may be waiting for them.
func (s *changeStore) endProcess() error {
	next := s.permanent.clone()
	for name := range s.addedDisks() {
		next.Disks[name] = s.current.Disks[name]
	}
	s.current = next
	return s.store()
}
