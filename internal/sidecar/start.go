package sidecar

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// startSingle starts the disk that the flags describe. If it is the only one, its end is the process's.
func (s *Sidecar) startSingle(ctx context.Context) (ended <-chan error, err error) {
	o := &s.options
	spec := o.Disks[0]
	if spec.Socket, err = spec.Socket.inheritOnly(s.activated); err != nil {
		return nil, err
	}
	if path := spec.Socket.Path; path != "" {
		o.Name, o.SocketDir = cmp.Or(o.Name, control.Name(path)), cmp.Or(o.SocketDir, filepath.Dir(path))
	}
	s.changing.Lock()
	d, others := s.newDisk(spec, false), s.loadAdded()
	others = slices.DeleteFunc(others, func(other *Disk) bool { return other.name == d.name })
	s.changes.follow(d.name, &spec)
	s.changes.forgetAllBut([]string{d.name})
	for i, other := range others {
		if err := conflict(&spec, &other.spec); err != nil {
			others[i] = s.newDisk(refused(other.spec, err), true)
		}
	}
	// With other disks to serve, the process goes on without this one.
	if s.singleName, d.retries = d.name, len(others) > 0 && d.path != ""; !d.retries {
		d.beforeServing = s.serveMetrics
	}
	goesOn := d.retries
	s.launchAll(append([]*Disk{d}, others...))
	s.changing.Unlock()
	if goesOn {
		s.awaitStarts(ctx)
		return nil, s.serveMetrics()
	}
	select {
	case <-d.started:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if d.startErr != nil {
		return nil, d.startErr
	}
	result := make(chan error, 1)
	go func() {
		<-d.stopped
		result <- d.err
	}()
	return result, nil
}

// startSections starts each section's disk. None that fails holds up another.
func (s *Sidecar) startSections(ctx context.Context) (ended <-chan error, err error) {
	o := &s.options
	if o.SocketDir, err = o.chooseSocketDir(); err != nil {
		return nil, err
	}
	specs := s.placeSockets(o.Disks)
	if err := s.serveMetrics(); err != nil {
		return nil, err
	}
	// The socket keeps a second sidecar of this name out. Its calls wait until the disks are listed.
	s.changing.Lock()
	server, err := control.StartAPI(filepath.Join(o.SocketDir, o.Name+control.APISuffix), s.api, s.statuses, s.log)
	if err == nil {
		s.servers = append(s.servers, server)
		disks := s.restore(specs)
		if len(disks) > 0 && !slices.ContainsFunc(disks, func(d *Disk) bool { return d.spec.Err == nil }) {
			disks, err = nil, usage.Wrap(disks[0].spec.Err)
		}
		s.launchAll(disks)
	}
	s.changing.Unlock()
	if err == nil {
		s.awaitStarts(ctx)
	}
	return nil, err
}

// awaitStarts tells systemd when every disk has started or failed, or has taken too long.
func (s *Sidecar) awaitStarts(ctx context.Context) {
	start := beginServiceStart("")
	defer start.end(ctx)
	limit := time.After(startPatience)
	for _, d := range s.list() {
		select {
		case <-d.started:
		case <-limit:
			limit = time.After(0)
		case <-ctx.Done():
			return
		}
	}
	start.succeeded()
}

// chooseSocketDir falls back on the folder of the first section's socket, and then on that of the service.
func (o *Options) chooseSocketDir() (string, error) {
	dir := o.SocketDir
	// A later section, or a mistake in this one, must not move the folder.
	if dir == "" && len(o.Disks) > 0 && o.Disks[0].Socket.Path != "" {
		dir = filepath.Dir(o.Disks[0].Socket.Path)
	}
	folders := control.ThisHost().Folders
	if dir == "" && unix.Access(folders[0], unix.W_OK) == nil {
		dir = folders[0]
	}
	if dir = cmp.Or(dir, strings.Join(folders[1:], "")); dir == "" {
		return "", usage.Errorf("say where the disks' sockets go: set socket-dir above the first section, or socket-path in each")
	}
	dir, err := makeFolder(dir, 0o755)
	if err != nil {
		return "", fmt.Errorf("--socket-dir: %w; name a folder that this user can write", err)
	}
	return dir, nil
}

// placeSockets gives each disk a socket. It refuses all that conflict, and those past the limit.
func (s *Sidecar) placeSockets(specs []DiskSpec) []DiskSpec {
	specs = slices.Clone(specs)
	for i := range specs {
		s.placeSocket(&specs[i])
		if i >= MaxDisks {
			specs[i].Err = cmp.Or(specs[i].Err, errTooMany)
		}
		for j := range i {
			a, b := &specs[j], &specs[i]
			if err := conflict(a, b); err != nil {
				a.Err, b.Err = cmp.Or(a.Err, err), cmp.Or(b.Err, err)
			}
		}
	}
	return specs
}

func (s *Sidecar) placeSocket(spec *DiskSpec) {
	socket := &spec.Socket
	if socket.Path == "" && settings.CheckName(spec.Name) == nil {
		socket.Path = filepath.Join(s.options.SocketDir, s.options.Name+"-"+spec.Name+".sock")
	}
	socket.inheritByPath(s.activated)
}

// loadAdded reads the last process's changes, and returns the disks that it added. It needs s.changing.
func (s *Sidecar) loadAdded() (disks []*Disk) {
	s.changes.load(&s.options, s.log)
	s.logLevel.SetLevel(s.changes.logLevel(s.options.LogLevel))
	for name, settings := range s.changes.addedDisks() {
		disks = append(disks, s.newDisk(s.parseDisk(name, settings), true))
	}
	return disks
}

func (s *Sidecar) parseDisk(name string, settings control.Settings) DiskSpec {
	spec := s.latest.ParseDisk(name, settings)
	s.placeSocket(&spec)
	return spec
}

// restore returns the disks to start with. Where a section and what the last process
// served disagree, the latter stays, since a VM may be using it. It needs s.changing.
func (s *Sidecar) restore(sections []DiskSpec) (disks []*Disk) {
	kept := s.loadAdded()
	var names []string
	var served []DiskSpec
	for _, spec := range sections {
		if err := s.changes.checkSection(&spec); err != nil {
			served = append(served, refused(DiskSpec{Name: Placeholder("section " + spec.Name)}, err))
		}
		if names = append(names, spec.Name); s.changes.follow(spec.Name, &spec) {
			served = append(served, spec)
		}
	}
	kept = slices.DeleteFunc(kept, func(d *Disk) bool { return !s.changes.isAdded(d.name) }) // a section has taken it over

	awaited := s.changes.awaitedSections()
	for _, name := range slices.Sorted(maps.Keys(awaited)) {
		old := s.parseDisk(name, awaited[name].Settings)
		old.Socket.Path = awaited[name].Socket
		if s.changes.isAdded(name) || conflictWith(kept, &old) != nil ||
			slices.ContainsFunc(served, func(spec DiskSpec) bool { return spec.Err == nil && samePath(spec.Socket.Path, old.Socket.Path) }) {
			continue
		}
		d := s.newDisk(old, false)
		d.log.Error("a VM waits for a disk whose section is gone, wrong or on another socket, so it is served as before; correct the file and reload",
			zap.String("socket", d.path))
		served = slices.DeleteFunc(served, func(spec DiskSpec) bool { return spec.Name == name })
		kept, names = append(kept, d), append(names, name)
	}
	s.changes.forgetAllBut(names)

	for _, spec := range served {
		if err := conflictWith(kept, &spec); err != nil {
			spec = refused(spec, err)
		}
		disks = append(disks, s.newDisk(spec, false))
	}
	return append(disks, kept...)
}

// refused is a disk that fails, and leaves its socket to another.
func refused(spec DiskSpec, cause error) DiskSpec {
	spec.Err, spec.Socket = cmp.Or(spec.Err, cause), SocketSpec{}
	return spec
}

// launchAll needs s.changing.
func (s *Sidecar) launchAll(disks []*Disk) {
	for _, d := range disks {
		s.launch(d)
	}
	close(s.listed)
	if len(disks) > 0 && !s.options.single() {
		if err := s.changes.noteSections(disks); err != nil {
			s.log.Warn("cannot remember the sections for the next process", zap.Error(err))
		}
	}
}

func (s *Sidecar) serveMetrics() error {
	if s.options.Metrics == "" {
		return nil
	}
	server, err := control.StartMetrics(s.options.Metrics, s.statuses, s.log)
	if err == nil {
		s.servers = append(s.servers, server)
		s.log.Info("serving metrics", zap.String("url", "http://"+server.Addr().String()+"/metrics"))
	}
	return err
}
