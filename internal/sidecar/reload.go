package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// reload applies the edits of the settings file. A setting that was not edited keeps what
// the API made of it.
func (s *Sidecar) reload() error {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	fresh, err := s.reread()
	if err != nil {
		s.log.Error("reload refused; the running settings stay in force", zap.Error(err))
		return err
	}
	if err := s.change(func() error { return s.follow(fresh) }); err != nil {
		s.log.Error("reload incomplete", zap.Error(err))
		return err
	}
	var fields []zap.Field
	if slices.ContainsFunc(s.list(), (*Disk).rereadsKeys) {
		fields = append(fields, zap.String("keys", "valid; each path uses them from its next connect"))
	}
	s.log.Info("reloaded the settings", fields...)
	return nil
}

// reread reads the settings, and checks each disk's as a start would before it opens the disk.
func (s *Sidecar) reread() (Options, error) {
	o, err := patiently(s.config.Load)
	switch {
	case err != nil:
		return o, err
	case o.single() != s.options.single():
		return o, errors.New("the settings file has gained or lost its sections, which takes a restart")
	case o.single():
		if d := s.find(s.singleName); d != nil {
			o.Disks[0].followMoveIn(d.spec().movesPath()) // its socket may be an inherited one
		}
		return o, s.checkSpec(o.Disks[0], s.singleName)
	}
	if err := s.checkPlace(&o); err != nil {
		return o, err
	}
	o.Disks = s.placeSockets(&o)
	var checks sync.WaitGroup
	for i, spec := range o.Disks {
		checks.Go(func() {
			if spec.Err != nil {
				return
			}
			if err := s.checkSpec(spec, spec.Name); err != nil {
				o.Disks[i].Err = fmt.Errorf("disk %s: %w", spec.Name, err)
			}
		})
	}
	checks.Wait()
	return o, nil
}

// checkPlace refuses settings with which the next process would look elsewhere for the file
// of changes and the sockets, while a VM depends on them.
func (s *Sidecar) checkPlace(fresh *Options) error {
	var what, line string
	switch o := &s.options; {
	case !sameFolder(fresh.wantedSocketDir(), o.SocketDir):
		what, line = "moves the sockets' folder", "socket-dir = "+o.SocketDir
	case fresh.Name != o.Name:
		what, line = "renames the sidecar", "name = "+o.Name
	}
	if what == "" || !slices.ContainsFunc(s.list(), func(d *Disk) bool { return d.checkUnused() != nil }) {
		return nil
	}
	return control.CodeInUse.Errorf("the edit %s, so a restart would lose disks that a VM is using; put %s above the first section", what, line)
}

// checkSpec also checks the key files that a running disk uses, which its new settings may not name.
func (s *Sidecar) checkSpec(spec DiskSpec, name string) error {
	_, err := patiently(func() (any, error) { return nil, s.checkKeys(spec, s.find(name)) })
	return err
}

func (s *Sidecar) checkKeys(spec DiskSpec, running *Disk) error {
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
	keys := running.spec().Fabric.Keys
	if !keys.Rereadable() {
		return errors.New("a key file is no longer a regular file; put the key back in one")
	}
	_, _, err := keys.Read()
	return err
}

// rereadsKeys tells whether the disk reads its key files at each connect.
func (d *Disk) rereadsKeys() bool {
	st := d.storage.Load()
	if st == nil {
		return false
	}
	f := st.fabric()
	return f != nil && f.options.HostSecret != "" && f.options.Secrets != nil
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

	var failures []error
	for _, d := range s.list() {
		if !d.added.Load() && !slices.Contains(names, d.name) {
			failures = append(failures, s.dropSection(d, slices.ContainsFunc(names, isPlaceholder)))
		}
	}
	known := slices.Clone(names)
	for _, d := range s.list() { // some have stayed for their VM
		known = append(known, d.name)
	}
	s.changes.forgetAllBut(known)
	for i, spec := range fresh.Disks {
		failures = append(failures, s.followSection(names[i], spec))
	}
	for name, settings := range s.changes.addedDisks() {
		if d := s.find(name); d != nil {
			failures = append(failures, s.followSpec(d, s.parseDisk(name, settings)))
		}
	}
	for _, d := range s.list() {
		d.permanent.Store(s.changes.isPermanent(d.name))
	}
	return errors.Join(append(failures, s.changes.noteSections(s.list()))...)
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
	if err := s.changes.checkSection(&spec); err != nil {
		return err
	}
	if d != nil && !d.added.Load() && d.spec().Err == nil && spec.Err == nil {
		switch running := d.storage.Load() != nil; {
		case running && d.spec().volume() != spec.volume():
			return s.followSpec(d, spec) // it serves the old volume until a restart, so its changes stay
		case !running && !d.single() && d.checkUnused() != nil && (d.spec().volume() != spec.volume() || !samePath(d.path, spec.Socket.Path)):
			return control.CodeInUse.Errorf("a VM waits for the disk %s, so it keeps its volume and its socket; detach it, and reload again", name)
		}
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
	if err := conflictWith(s.list(), &spec); err != nil {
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
	case spec.Err != nil && (running || d.spec().Err == nil):
		return spec.Err
	case running || d.single():
		err := d.apply(reading{spec.Values, spec.Targets})
		if d.outdated.Store(spec.asWritten != nil); err == nil {
			d.noteSettings(spec.Settings)
		}
		return err
	case d.spec().sameAs(&spec):
		return nil
	}
	others := slices.DeleteFunc(s.list(), func(other *Disk) bool { return other == d })
	if err := conflictWith(others, &spec); err != nil {
		return cmp.Or(spec.Err, err)
	}
	s.retire(d)
	s.launch(s.newDisk(spec, added))
	s.api.Publish(control.EventChanged, d.name)
	return spec.Err
}
