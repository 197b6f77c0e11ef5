package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// readPatience is how long a reload waits for its files. An exit waits for a reload.
const readPatience = 5 * time.Second

// reading is what the command line, the environment and the settings file said at one time.
type reading struct {
	values map[string]string // by flag
	urls   []nvmeof.URL
}

// reload applies the edits of the settings file. A setting that was not edited keeps what
// the API made of it. It needs s.changing.
func (s *Sidecar) reload() error {
	ctx, cancel := context.WithTimeout(context.Background(), readPatience)
	defer cancel()
	disks := s.list()
	fresh, err := interruptible(ctx, func() (Options, error) { return s.reread(disks) })
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("the settings or keys could not be read in %v; check the file system that holds them", readPatience)
	}
	if err != nil {
		s.log.Error("reload refused; the running settings stay in force", zap.Error(err))
		return err
	}
	if err := s.follow(fresh); err != nil {
		s.log.Error("reload incomplete", zap.Error(err))
		return err
	}
	var fields []zap.Field
	if slices.ContainsFunc(disks, (*Disk).rereadsKeys) {
		fields = append(fields, zap.String("keys", "valid; each path uses them from its next connect"))
	}
	s.log.Info("reloaded the settings", fields...)
	return nil
}

// reread reads the settings, and checks each disk's as a start would before it opens the disk.
func (s *Sidecar) reread(running []*Disk) (Options, error) {
	o, err := s.config.Load()
	switch {
	case err != nil:
		return o, err
	case o.single() != s.options.single():
		return o, errors.New("the settings file has gained or lost its sections, which takes a restart")
	case o.single():
		return o, s.checkSpec(o.Disks[0], s.find(s.singleName))
	}
	o.Disks = s.placeSockets(o.Disks)
	for i, spec := range o.Disks {
		var d *Disk
		if j := slices.IndexFunc(running, func(d *Disk) bool { return d.name == spec.Name }); j >= 0 {
			d = running[j]
		}
		if spec.Err == nil {
			if err := s.checkSpec(spec, d); err != nil {
				o.Disks[i].Err = fmt.Errorf("disk %s: %w", spec.Name, err)
			}
		}
	}
	return o, nil
}

// checkSpec also checks the key files that a running disk uses, which its new settings may not name.
func (s *Sidecar) checkSpec(spec DiskSpec, running *Disk) error {
	if onFabric(spec.Targets) {
		if !spec.Fabric.Keys.Rereadable() {
			spec.Fabric.Keys = nvmeof.KeyFiles{}
		}
		if _, err := s.newFabric(spec, zap.NewNop()); err != nil {
			return err
		}
	}
	if running == nil || !running.rereadsKeys() {
		return nil
	}
	keys := running.spec.Fabric.Keys
	if !keys.Rereadable() {
		return errors.New("a key file is no longer a regular file; put the key back in one")
	}
	_, _, err := keys.Read()
	return err
}

// rereadsKeys tells whether the disk reads its key files at each connect.
func (d *Disk) rereadsKeys() bool {
	st := d.storage.Load()
	return st != nil && st.fabric != nil && st.fabric.options.HostSecret != "" && st.fabric.options.Secrets != nil
}

// follow brings each disk in line with fresh settings. A mistake in one's leaves only that one as it is.
func (s *Sidecar) follow(fresh Options) error {
	if fresh.LogLevel != s.latest.LogLevel {
		s.setLogLevel(s.changes.logLevel(fresh.LogLevel))
	}
	s.latest = fresh
	var names []string
	for _, spec := range fresh.Disks {
		if names = append(names, spec.Name); spec.Name == "" {
			names[0] = s.singleName
		}
	}
	s.changes.forgetAllBut(names)

	var failures []error
	for _, d := range s.list() {
		if !d.added.Load() && !slices.Contains(names, d.name) {
			failures = append(failures, s.dropSection(d, slices.ContainsFunc(names, isPlaceholder)))
		}
	}
	for i, spec := range fresh.Disks {
		failures = append(failures, s.followSection(names[i], spec))
	}
	for name, settings := range s.changes.addedDisks() {
		if d := s.find(name); d != nil {
			spec := fresh.ParseDisk(name, settings)
			s.placeSocket(&spec)
			failures = append(failures, s.followSpec(d, spec))
		}
	}
	for _, d := range s.list() {
		d.permanent.Store(s.changes.isPermanent(d.name))
	}
	return errors.Join(append(failures, s.changes.store())...)
}

// dropSection removes a disk whose section is gone, unless that may only have a wrong header.
func (s *Sidecar) dropSection(d *Disk, wrongHeader bool) error {
	if wrongHeader && !isPlaceholder(d.name) {
		return nil
	}
	if err := d.checkUnused(); err != nil {
		return control.CodeInUse.Errorf("the section of the disk %s is gone, but a VM is using the disk, so it stays; detach it, and reload again", d.name)
	}
	s.retire(d)
	d.log.Info("disk removed")
	s.api.Publish(control.EventRemoved, d.name)
	return nil
}

func (s *Sidecar) followSection(name string, spec DiskSpec) error {
	d := s.find(name)
	if d != nil && d.added.Load() && !s.changes.isAdded(name) {
		return control.CodeBusy.Errorf("the API is adding a disk called %s; reload again when that is done", name)
	}
	if d != nil && d.added.Load() && spec.Err == nil && !s.changes.replaces(name, &spec) && spec.volume() != d.spec.volume() {
		return control.CodeConflict.Errorf("the section %s names another volume than the disk that was added under that name; remove that disk, or rename the section", name)
	}
	switch served := s.changes.follow(name, &spec); {
	case !served:
		return spec.Err
	case d != nil:
		return s.followSpec(d, spec)
	case spec.Name == "": // it has ended, and the process is about to
		return nil
	}
	if len(s.list()) >= MaxDisks {
		return errTooMany
	}
	if err := socketConflict(s.list(), &spec); err != nil {
		return err
	}
	s.launch(s.newDisk(spec, false))
	s.api.Publish(control.EventAdded, name)
	return spec.Err
}

// followSpec applies what can change in a running disk, and starts one afresh that is not running.
func (s *Sidecar) followSpec(d *Disk, spec DiskSpec) error {
	added, running := s.changes.isAdded(d.name), d.storage.Load() != nil
	d.added.Store(added)
	switch {
	case spec.Err != nil && (running || d.spec.Err == nil):
		return spec.Err
	case running || d.single():
		d.settings.Store(&spec.Settings)
		return d.apply(reading{spec.Values, spec.Targets})
	case d.spec.sameAs(&spec):
		return nil
	}
	others := slices.DeleteFunc(s.list(), func(other *Disk) bool { return other == d })
	if err := socketConflict(others, &spec); err != nil {
		return cmp.Or(spec.Err, err)
	}
	s.retire(d)
	s.launch(s.newDisk(spec, added))
	s.api.Publish(control.EventChanged, d.name)
	return spec.Err
}

func (d *Disk) apply(fresh reading) error {
	change := control.Change{Limits: map[string]string{}}
	var live, needRestart, remove []string
	for _, name := range slices.Sorted(maps.Keys(fresh.values)) {
		switch value := fresh.values[name]; {
		case name == "target" && d.onlyPathsDiffer(fresh):
			change.AddPaths, remove = d.pathChanges(fresh.urls)
		case value == d.applied.values[name], name == "log-level":
		case throttle.IsKind(name):
			if value == "" {
				value = "off"
			}
			change.Limits[name], live = value, append(live, name)
		default:
			needRestart = append(needRestart, name)
		}
	}
	if _, err := d.change(change, false); err != nil {
		return err
	}
	if len(live)+len(change.AddPaths)+len(remove) > 0 {
		d.sidecar.api.Publish(control.EventChanged, d.name)
	}
	for _, name := range live {
		d.applied.values[name] = fresh.values[name]
	}
	if d.restartNeeded.Store(&needRestart); needRestart != nil {
		d.log.Warn("some settings take effect only at a restart", zap.String("settings", strings.Join(needRestart, ",")))
	}
	if !d.onlyPathsDiffer(fresh) {
		return nil
	}
	d.sidecar.changes.forgetPaths(d.name, append(missingFrom(d.applied.urls, fresh.urls), missingFrom(fresh.urls, d.applied.urls)...))
	// Paths go in a step of their own, which fails while no other path works.
	if _, err := d.change(control.Change{RemovePaths: remove}, false); err != nil {
		d.applied.urls = append(d.applied.urls, missingFrom(d.applied.urls, fresh.urls)...)
		return fmt.Errorf("the other edits are applied, but not the removal of %s: %w; then reload again", strings.Join(remove, " and "), err)
	}
	d.applied.urls = fresh.urls
	return nil
}

// onlyPathsDiffer tells whether the old and the new targets are paths to a disk that
// they name in the same way. With discovery, they are not paths.
func (d *Disk) onlyPathsDiffer(fresh reading) bool {
	var before, after nvme.Options
	return onFabric(d.applied.urls) && onFabric(fresh.urls) &&
		d.applied.values["discover"] == "false" && fresh.values["discover"] == "false" &&
		nvmeof.OneDisk(d.applied.urls, &before) == nil && nvmeof.OneDisk(fresh.urls, &after) == nil &&
		before.Subsystem == after.Subsystem && before.NamespaceID == after.NamespaceID && before.Volume == after.Volume
}

// pathChanges leaves out what the set command has done already.
func (d *Disk) pathChanges(urls []nvmeof.URL) (add, remove []string) {
	paths := d.Status().Paths
	find := func(u nvmeof.URL) int {
		return slices.IndexFunc(paths, func(p control.Path) bool { return p.Transport == u.Transport && p.Address == u.Address() })
	}
	for _, u := range missingFrom(d.applied.urls, urls) {
		if i := find(u); i < 0 || paths[i].State == control.StateFailed {
			add = append(add, u.Endpoint().String())
		}
	}
	for _, u := range missingFrom(urls, d.applied.urls) {
		if find(u) >= 0 {
			remove = append(remove, u.Endpoint().String())
		}
	}
	return add, remove
}

// missingFrom returns, once each, the paths among urls that list lacks.
func missingFrom(list, urls []nvmeof.URL) (missing []nvmeof.URL) {
	for _, u := range urls {
		same := func(other nvmeof.URL) bool { return other.Endpoint() == u.Endpoint() }
		if !slices.ContainsFunc(list, same) && !slices.ContainsFunc(missing, same) {
			missing = append(missing, u)
		}
	}
	return missing
}
