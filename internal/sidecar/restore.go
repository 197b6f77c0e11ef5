package sidecar

import (
	"cmp"
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// loadAdded reads the last process's changes, and returns the disks that it added. It needs s.changing.
func (s *Sidecar) loadAdded() (disks []*Disk) {
	s.changes.parse = s.parseDisk
	s.changes.load(&s.options, s.log)
	s.logLevel.SetLevel(s.changes.logLevel(s.options.LogLevel))
	for name, settings := range s.changes.addedDisks() {
		disks = append(disks, s.newDisk(s.parseDisk(name, settings), true))
	}
	return disks
}

// parseDisk is for settings that may be older than the disk's last move.
func (s *Sidecar) parseDisk(name string, settings control.Settings) DiskSpec {
	spec := s.parseNewDisk(name, settings)
	spec.followMove()
	return spec
}

func (s *Sidecar) parseNewDisk(name string, settings control.Settings) DiskSpec {
	spec := s.latest.ParseDisk(name, settings)
	s.placeSocket(&spec)
	return spec
}

// restore returns the disks to start with. Where a section and what the last process
// served disagree, the latter stays, since a VM may be using it. It needs s.changing.
func (s *Sidecar) restore(sections []DiskSpec) (disks []*Disk) {
	kept := s.loadAdded()
	awaited := s.awaitedDisks(sections, kept)
	var names []string
	for _, d := range awaited {
		names = append(names, d.name)
	}
	var served []DiskSpec
	for _, spec := range sections {
		if slices.ContainsFunc(awaited, func(d *Disk) bool { return d.name == spec.Name }) {
			continue
		}
		if err := s.changes.checkSection(&spec); err != nil {
			served = append(served, refused(DiskSpec{Name: Placeholder("section " + spec.Name)}, err))
		}
		if names = append(names, spec.Name); s.changes.follow(spec.Name, &spec) {
			served = append(served, spec)
		}
	}
	kept = slices.DeleteFunc(kept, func(d *Disk) bool { return !s.changes.isAdded(d.name) }) // a section has taken it over
	kept = append(kept, awaited...)
	s.changes.forgetAllBut(names)

	for _, spec := range served {
		if err := conflictWith(kept, &spec); err != nil {
			spec = refused(spec, err)
		}
		disks = append(disks, s.newDisk(spec, false))
	}
	return append(disks, kept...)
}

// awaitedDisks are those of the last process that a VM waits for, and that no section would
// now serve under their name, from their volume and on their socket.
func (s *Sidecar) awaitedDisks(sections []DiskSpec, added []*Disk) (disks []*Disk) {
	awaited := s.changes.awaitedSections()
	for _, name := range slices.Sorted(maps.Keys(awaited)) {
		old := s.parseDisk(name, awaited[name].Settings)
		old.Socket.Path = awaited[name].Socket
		goesOn := func(spec DiskSpec) bool {
			return spec.Name == name && s.continues(spec, &old)
		}
		if s.changes.isAdded(name) || conflictWith(added, &old) != nil || slices.ContainsFunc(sections, goesOn) {
			continue
		}
		d := s.newDisk(old, false)
		d.log.Error("a VM waits for a disk whose section is gone or wrong, or names another volume or socket, so it is served as before; correct the file and reload",
			zap.String("socket", d.path))
		disks = append(disks, d)
	}
	return disks
}

// continues tells whether a section can serve the VM of an old disk. It reads no key file,
// since one that hangs would hold up every disk.
func (s *Sidecar) continues(section DiskSpec, old *DiskSpec) bool {
	section.Fabric.Keys = nvmeof.KeyFiles{}
	if section.Err != nil || s.checkKeys(section, nil) != nil || !samePath(section.Socket.Path, old.Socket.Path) {
		return false
	}
	// Old settings that today's defaults make wrong can serve nobody.
	return old.Err != nil || section.volume() == old.volume()
}

// refused is a disk that fails, and leaves its socket to another.
func refused(spec DiskSpec, cause error) DiskSpec {
	spec.Err, spec.Socket = cmp.Or(spec.Err, cause), SocketSpec{}
	return spec
}
