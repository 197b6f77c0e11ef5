package sidecar

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// Change implements [control.Sidecar].
func (s *Sidecar) Change(change control.SidecarChange) error {
	if change.Reload {
		if err := s.reload(); err != nil {
			return err
		}
	}
	return s.change(func() error {
		level, err := s.parseLevel(change.LogLevel)
		if err != nil || change.LogLevel == "" && !change.Permanent {
			return err
		}
		s.setLogLevel(level)
		return s.changes.setLogLevel(level, s.latest.LogLevel, change.Permanent)
	})
}

// parseLevel takes an empty text for the present level.
func (s *Sidecar) parseLevel(text string) (zapcore.Level, error) {
	if text == "" {
		return s.logLevel.Level(), nil
	}
	return logging.ParseLevel(text)
}

// Update implements [control.Sidecar]. A path that is as the change wants it is no error.
func (s *Sidecar) Update(name string, change control.Change) error {
	return s.update(name, change, true)
}

// Apply implements [control.ServedDisk].
func (d *Disk) Apply(change control.Change) error { return d.sidecar.update(d.name, change, false) }

func (s *Sidecar) update(name string, change control.Change, idempotent bool) error {
	if change.Reload {
		if err := s.reload(); err != nil {
			return err
		}
	}
	return s.change(func() error {
		d := s.find(name)
		switch {
		case d == nil:
			return notFound(name)
		case len(change.Limits)+len(change.AddPaths)+len(change.RemovePaths) == 0 && change.LogLevel == "" && !change.Permanent:
			return nil
		case d.spec().Err != nil:
			return fmt.Errorf("the disk's settings are wrong, so correct them and reload: %w", d.spec().Err)
		case d.added.Load() && !s.changes.isAdded(name):
			return control.CodeBusy.Errorf("the disk %s is still starting; repeat the change when it has", name)
		}
		paths, err := d.change(change, idempotent)
		if err != nil {
			return err
		}
		s.api.Publish(control.EventChanged, name)
		err = s.changes.update(d, paths, change.Permanent)
		if err == nil && change.LogLevel != "" {
			err = s.changes.setLogLevel(s.logLevel.Level(), s.latest.LogLevel, change.Permanent)
		}
		d.permanent.Store(s.changes.isPermanent(name))
		return err
	})
}

func notFound(name string) error {
	return control.CodeNotFound.Errorf("this sidecar has no disk called %.80q; list its disks to see their names", name)
}

// change checks all of a change before it makes any. It needs Sidecar.changing.
func (d *Disk) change(change control.Change, idempotent bool) (paths pathEdits, err error) {
	limits := d.throttle.Limits()
	for _, name := range slices.Sorted(maps.Keys(change.Limits)) {
		if err := limits.Set(name, change.Limits[name]); err != nil {
			return nil, fmt.Errorf("--%s: %w", name, err)
		}
	}
	level, err := d.sidecar.parseLevel(change.LogLevel)
	if err != nil {
		return nil, err
	}
	switch st := d.storage.Load(); {
	case len(change.AddPaths)+len(change.RemovePaths) == 0:
	case !onFabric(d.spec().Targets):
		return nil, errors.New("this disk is not on a fabric, so it has no paths")
	case st == nil:
		return nil, control.CodeBusy.Errorf("the disk has not started, so it has no paths to change; correct its settings instead")
	default:
		if paths, err = st.fabric().setPaths(change.AddPaths, change.RemovePaths, idempotent); err != nil {
			return nil, err
		}
	}
	d.sidecar.setLogLevel(level)
	d.setLimits(limits)
	return paths, nil
}

func (s *Sidecar) changedPaths(d *Disk) pathEdits {
	s.changing.Lock()
	defer s.changing.Unlock()
	return s.changes.paths(d.name)
}

func (d *Disk) setLimits(limits throttle.Limits) {
	var changed []zap.Field
	for kind := range throttle.Kinds {
		if limits[kind] != d.throttle.Limits()[kind] {
			changed = append(changed, zap.String(kind.String(), kind.Format(limits[kind])))
		}
	}
	if changed != nil {
		d.throttle.SetLimits(limits)
		d.log.Info("limits set", changed...)
	}
}
