package sidecar

import (
	"cmp"
	"context"
	"fmt"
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

// startSingle starts the disk that the flags describe. Its end is the process's.
func (s *Sidecar) startSingle(ctx context.Context) (ended <-chan error, err error) {
	o := &s.options
	spec := o.Disks[0]
	if spec.Socket, err = spec.Socket.inheritOnly(s.activated); err != nil {
		return nil, err
	}
	if path := spec.Socket.Path; path != "" {
		o.Name, o.SocketDir = cmp.Or(o.Name, control.Name(path)), cmp.Or(o.SocketDir, filepath.Dir(path))
	}
	d := s.newDisk(spec, false)
	d.retries, d.beforeServing, s.singleName = false, s.serveMetrics, d.name
	s.changing.Lock()
	s.restore([]*Disk{d})
	s.changing.Unlock()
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
	if len(specs) > 0 && !slices.ContainsFunc(specs, func(spec DiskSpec) bool { return spec.Err == nil }) {
		return nil, usage.Wrap(specs[0].Err)
	}
	var disks []*Disk
	for _, spec := range specs {
		disks = append(disks, s.newDisk(spec, false))
	}
	if err := s.serveMetrics(); err != nil {
		return nil, err
	}
	// The socket keeps a second sidecar of this name out. Its calls wait until the disks are listed.
	s.changing.Lock()
	server, err := control.StartAPI(filepath.Join(o.SocketDir, o.Name+control.APISuffix), s.api, s.statuses, s.log)
	if err == nil {
		s.servers = append(s.servers, server)
		s.restore(disks)
	}
	s.changing.Unlock()
	if err != nil {
		return nil, err
	}

	start := beginServiceStart("")
	defer start.end(ctx)
	limit := time.After(startPatience)
	for _, d := range s.list() {
		select {
		case <-d.started:
		case <-limit:
			limit = time.After(0)
		case <-ctx.Done():
			return nil, nil
		}
	}
	start.succeeded()
	return nil, nil
}

// chooseSocketDir falls back on the first socket's folder, and then on that of the service.
func (o *Options) chooseSocketDir() (string, error) {
	dir := o.SocketDir
	for _, spec := range o.Disks {
		if dir == "" && spec.Socket.Path != "" && spec.Err == nil {
			dir = filepath.Dir(spec.Socket.Path)
		}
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

// placeSockets gives each disk a socket. It refuses all that share one, since a VM could
// otherwise get the wrong volume, and those past the limit.
func (s *Sidecar) placeSockets(specs []DiskSpec) []DiskSpec {
	specs = slices.Clone(specs)
	for i := range specs {
		s.placeSocket(&specs[i])
		if i >= MaxDisks {
			specs[i].Err = cmp.Or(specs[i].Err, errTooMany)
		}
		for j := range i {
			if a, b := &specs[j], &specs[i]; a.Socket.sameAs(b.Socket) {
				err := fmt.Errorf("the disks %s and %s have the same socket, %s; give each its own socket-path", a.Name, b.Name, a.Socket.Path)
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

// restore starts the disks of the settings, as the last process changed them, and those
// that it added. It needs s.changing.
func (s *Sidecar) restore(configured []*Disk) {
	s.changes.load(&s.options, s.log)
	s.logLevel.SetLevel(s.changes.logLevel(s.options.LogLevel))
	var names []string
	var disks []*Disk
	for _, d := range configured {
		if names = append(names, d.name); s.changes.follow(d.name, &d.spec) {
			disks = append(disks, d)
		}
	}
	s.changes.forgetAllBut(names)
	for name, settings := range s.changes.addedDisks() {
		spec := s.options.ParseDisk(name, settings)
		s.placeSocket(&spec)
		spec.Err = cmp.Or(spec.Err, socketConflict(disks, &spec))
		disks = append(disks, s.newDisk(spec, true))
	}
	for _, d := range disks {
		s.launch(d)
	}
	close(s.listed)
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
