package sidecar

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// changeStore keeps the changes for the next process. Its methods need Sidecar.changing.
type changeStore struct {
	current   changes // in force; a crash keeps them
	permanent changes // a reboot keeps these
	files     changeFiles
	parse     func(name string, settings control.Settings) DiskSpec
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
		case spec.Err != nil, disk.Replaces == digest(spec.Settings), s.contests(name, disk, spec):
		case disk.Added != nil: // the section takes the disk over
			c.set(name, diskChanges{Volume: disk.Volume, Paths: disk.Paths, PathsOver: disk.PathsOver}.under(spec))
		case disk.Replaces != "", disk.Volume != spec.volume():
			delete(c.Disks, name)
		default:
			c.set(name, disk.under(spec))
		}
	})
	disk := s.current.Disks[name]
	return disk.Replaces == "" && disk.Added == nil
}

// contests tells whether a section differs, in a way that a VM would notice, from the disk that
// was added under its name. Addresses count, since a copy of a volume has the same identifiers.
func (s *changeStore) contests(name string, disk diskChanges, section *DiskSpec) bool {
	if disk.Added == nil || section.Err != nil || disk.Replaces == digest(section.Settings) {
		return false
	}
	added := s.parse(name, disk.Added)
	return !sameStorage(&added, section) || !samePath(added.Socket.Path, section.Socket.Path)
}

// checkSection refuses a section that would take an added disk's name for another disk.
func (s *changeStore) checkSection(section *DiskSpec) error {
	if s.contests(section.Name, s.current.Disks[section.Name], section) {
		return control.CodeConflict.Errorf("the section %s names another volume, target or socket than the disk that was added under that name; remove that disk, or rename the section", section.Name)
	}
	return nil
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
	return s.commit(func() {
		if permanent {
			s.permanent.LogLevel = s.current.LogLevel
		}
	})
}

func (s *changeStore) add(name string, spec *DiskSpec, permanent bool) error {
	return s.commit(func() {
		disk := diskChanges{Replaces: s.current.Disks[name].Replaces, Added: spec.Settings, Volume: spec.volume()}
		if s.current.set(name, disk); permanent {
			s.permanent.set(name, disk)
		}
	})
}

// noteSections records the sections whose disks have been started.
func (s *changeStore) noteSections(disks []*Disk) error {
	s.current.Serving = map[string]servedSection{}
	for _, d := range disks {
		if !d.single() && !d.added.Load() && d.spec().Err == nil {
			s.current.Serving[d.name] = servedSection{d.path, *d.settings.Load()}
		}
	}
	return s.store()
}

// awaitedSections are those of the last process on whose sockets a VM still waits.
func (s *changeStore) awaitedSections() map[string]servedSection {
	awaited := maps.Clone(s.current.Serving)
	maps.DeleteFunc(awaited, func(_ string, section servedSection) bool { return !vhostuser.PeerLives(peerFile(section.Socket)) })
	return awaited
}

// remove is always permanent for a disk that was added. section is nil if the settings have none.
func (s *changeStore) remove(name string, section *DiskSpec, permanent bool) error {
	var gone diskChanges
	if section != nil {
		gone.Replaces = digest(section.Settings)
	}
	return s.commit(func() {
		delete(s.current.Serving, name)
		if s.current.set(name, gone); permanent || s.permanent.Disks[name].Added != nil {
			s.permanent.set(name, gone)
		}
	})
}

// update notes a disk's limits, and some more edits of its paths. They are in force
// already, so they stay even if they cannot be stored, but then not as permanent.
func (s *changeStore) update(d *Disk, paths pathEdits, permanent bool) error {
	disk := s.current.Disks[d.name]
	before := disk.Paths
	if disk.PathsOver != pathsText(d.applied.urls) {
		before = nil
	}
	disk.PathsOver = pathsText(d.applied.urls)
	disk.Volume, disk.Limits, disk.Paths = d.spec().volume(), map[string]edit{}, pathEdits{}
	for kind, limit := range d.throttle.Limits() {
		kind := throttle.Kind(kind)
		over := d.applied.values[kind.String()]
		if configured, _ := kind.Parse(cmp.Or(over, "off")); limit != configured {
			disk.Limits[kind.String()] = edit{kind.Format(limit), over}
		}
	}
	maps.Copy(disk.Paths, before)
	maps.Copy(disk.Paths, paths)
	if len(disk.Paths) == 0 {
		disk.PathsOver = ""
	}
	s.current.set(d.name, disk)
	return s.commit(func() {
		if permanent {
			s.permanent.set(d.name, disk)
		}
	})
}

// move ties a disk's changes to its new volume. The edits of its paths end.
func (s *changeStore) move(name string, spec *DiskSpec) error {
	s.each(func(c *changes) {
		disk := c.Disks[name]
		if disk.Volume, disk.Paths, disk.PathsOver = spec.volume(), nil, ""; disk.Added != nil {
			disk.Added = spec.Settings
		}
		c.set(name, disk)
	})
	if section, ok := s.current.Serving[name]; ok {
		s.current.Serving[name] = servedSection{section.Socket, spec.Settings}
	}
	return s.store()
}

// endProcess returns the disks of the settings to what is permanent. Added disks stay as
// they are, since a VM may be waiting for them.
func (s *changeStore) endProcess() error {
	next := s.permanent.clone()
	for name := range s.addedDisks() {
		next.Disks[name] = s.current.Disks[name]
	}
	next.Serving = s.awaitedSections()
	s.current = next
	return s.store()
}
