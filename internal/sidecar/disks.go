package sidecar

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

var errExiting = control.CodeBusy.Errorf("the sidecar is exiting; wait for the next one")

var errTooMany = control.CodeTooMany.Errorf("a sidecar serves at most %d disks; remove one, or start a second sidecar", MaxDisks)

// list returns the disks, in the order in which they came.
func (s *Sidecar) list() []*Disk {
	<-s.listed
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.disks)
}

// find returns nil if no disk has the name.
func (s *Sidecar) find(name string) *Disk {
	for _, d := range s.list() {
		if d.name == name {
			return d
		}
	}
	return nil
}

// change runs f with s.changing held, unless the process is exiting.
func (s *Sidecar) change(f func() error) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.exiting {
		return errExiting
	}
	return f()
}

// launch lists a disk, and runs it once those that had its name or its socket have
// stopped. It needs s.changing.
func (s *Sidecar) launch(d *Disk) {
	before := slices.DeleteFunc(slices.Clone(s.leaving), func(old *Disk) bool { return old.name != d.name && old.path != d.path })
	d.setLimits(s.changes.limits(d.name, d.spec()))
	d.permanent.Store(s.changes.isPermanent(d.name))
	s.mu.Lock()
	s.disks = append(s.disks, d)
	s.mu.Unlock()

	var ctx context.Context
	ctx, d.stop = context.WithCancel(s.ctx)
	s.running.Go(func() {
		defer close(d.stopped)
		defer d.stop()
		for _, old := range before {
			<-old.stopped
		}
		d.err = d.run(ctx)
		d.failure.Store(new(errExiting))
		s.changing.Lock()
		defer s.changing.Unlock()
		if !s.exiting { // until the process is gone, status shows that this disk is
			s.unlist(d)
		}
		s.leaving = slices.DeleteFunc(s.leaving, func(other *Disk) bool { return other == d })
		d.noteStart(cmp.Or(d.err, context.Canceled))
	})
}

func (s *Sidecar) unlist(d *Disk) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disks = slices.DeleteFunc(s.disks, func(other *Disk) bool { return other == d })
}

// retire unlists a disk, and has it stop. It needs s.changing.
func (s *Sidecar) retire(d *Disk) {
	s.unlist(d)
	s.leaving = append(s.leaving, d)
	d.stop()
}

func conflictWith(disks []*Disk, spec *DiskSpec) error {
	for _, other := range disks {
		if err := conflict(other.spec(), spec); err != nil {
			return err
		}
	}
	return nil
}

// Add implements [control.Sidecar]. A disk that cannot start is not added.
func (s *Sidecar) Add(ctx context.Context, name string, disk control.NewDisk) (created bool, err error) {
	var d *Disk
	if err := s.change(func() (err error) {
		d, created, err = s.findOrLaunch(name, disk)
		return err
	}); err != nil {
		return false, err
	}
	select {
	case <-d.started:
	case <-ctx.Done():
		return false, control.CodeBusy.Errorf("the disk %s is still starting; repeat the call to wait for it", name)
	}
	err = d.startErr
	if failure := d.failure.Load(); err == nil && failure != nil {
		err = *failure
	}
	switch {
	case err == nil && disk.Permanent && !created:
		return created, s.Update(name, control.Change{Permanent: true})
	case err == nil:
		return created, nil
	case errors.As(err, new(*control.Error)), usage.Is(err):
		return false, err
	case errors.Is(err, context.Canceled):
		return false, control.CodeConflict.Errorf("the disk %s was removed, or its sidecar stopped, before it had started", name)
	case errors.Is(err, nvme.ErrUnreachable):
		return false, control.CodeUnreachable.Errorf("%v", err)
	default:
		return false, control.CodeStartFailed.Errorf("%v", err)
	}
}

func (s *Sidecar) findOrLaunch(name string, disk control.NewDisk) (d *Disk, created bool, err error) {
	spec := s.parseNewDisk(name, disk.Settings)
	if spec.Err != nil {
		return nil, false, spec.Err
	}
	if d = s.find(name); d != nil {
		// Parsed again, so that both have the same defaults.
		if have := s.parseDisk(name, *d.settings.Load()); d.single() || !have.sameAs(&spec) {
			return nil, false, control.CodeConflict.Errorf("the disk %s exists, with other settings; remove it first, or choose another name", name)
		}
		return d, false, nil
	}
	switch disks := s.list(); {
	case s.options.SocketDir == "":
		return nil, false, control.CodeInvalid.Errorf("this sidecar's socket has no path, so it has no folder for more disks; start it with --socket-dir")
	case len(disks) >= MaxDisks:
		return nil, false, errTooMany
	default:
		if err := conflictWith(disks, &spec); err != nil {
			return nil, false, err
		}
	}
	d = s.newDisk(spec, true)
	// No VM is served before the next process is sure to serve it too.
	d.retries, d.beforeServing = false, func() error {
		return s.change(func() error {
			if s.find(name) != d {
				return context.Canceled
			}
			if err := s.changes.add(name, &spec, disk.Permanent); err != nil {
				return err
			}
			d.permanent.Store(s.changes.isPermanent(name))
			d.log.Info("disk added")
			s.api.Publish(control.EventAdded, name)
			return nil
		})
	}
	s.launch(d)
	return d, true, nil
}

// sameAs tells whether two disks have the same settings, however those were written.
func (spec *DiskSpec) sameAs(other *DiskSpec) bool {
	a, b := maps.Clone(spec.Values), maps.Clone(other.Values)
	for _, key := range []string{"target", "socket-path"} {
		delete(a, key)
		delete(b, key)
	}
	return spec.Err == nil && other.Err == nil && maps.Equal(a, b) &&
		slices.Equal(spec.Targets, other.Targets) && samePath(spec.Socket.Path, other.Socket.Path)
}

// Remove implements [control.Sidecar]. The disk's state file stays.
func (s *Sidecar) Remove(ctx context.Context, name string, how control.Removal) error {
	var leaving []*Disk
	if err := s.change(func() error {
		err := s.remove(name, how)
		leaving = slices.DeleteFunc(slices.Clone(s.leaving), func(d *Disk) bool { return d.name != name })
		return err
	}); err != nil {
		return err
	}
	for _, d := range leaving {
		select {
		case <-d.stopped:
		case <-ctx.Done():
			return control.CodeBusy.Errorf("the disk %s is still stopping; repeat the call to wait for it", name)
		}
	}
	return nil
}

func (s *Sidecar) remove(name string, how control.Removal) error {
	d := s.find(name)
	switch {
	case d == nil:
	case d.single():
		return control.CodeInvalid.Errorf("%s is the disk that this sidecar was started for; stop the sidecar instead", name)
	case !how.Force:
		if err := d.checkUnused(); err != nil {
			return err
		}
	}
	var section *DiskSpec
	if i := slices.IndexFunc(s.latest.Disks, func(spec DiskSpec) bool { return spec.Name == name }); i >= 0 {
		section = &s.latest.Disks[i]
	}
	if err := s.changes.remove(name, section, how.Permanent); err != nil || d == nil {
		return err
	}
	s.retire(d)
	d.log.Info("disk removed")
	s.api.Publish(control.EventRemoved, name)
	return nil
}

// checkUnused also counts a VM that has lost its connection, and still lives.
func (d *Disk) checkUnused() error {
	if vm := d.Status().FrontEnd; vm.Attached || vm.Problem != "" || vhostuser.PeerLives(peerFile(d.path)) {
		return control.CodeInUse.Errorf("a VM is using the disk %s; detach it first, or force the removal, after which the VM's requests hang", d.name)
	}
	return nil
}
