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
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// startSingle starts the disk that the flags describe. If it is the only one, its end is the process's.
func (s *Sidecar) startSingle(ctx context.Context) (ended <-chan error, err error) {
	o := &s.options
	spec := o.Disks[0]
	if spec.Socket, err = spec.Socket.inheritOnly(s.activated); err != nil {
		return nil, err
	}
	if spec.followMove(); spec.Socket.Path != "" {
		path := spec.Socket.Path
		o.Name, o.SocketDir = cmp.Or(o.Name, control.Name(path)), cmp.Or(o.SocketDir, filepath.Dir(path))
	}
	s.changing.Lock()
	d, others := s.newDisk(spec, false), s.loadAdded()
	others = slices.DeleteFunc(others, func(other *Disk) bool { return other.name == d.name })
	s.changes.follow(d.name, &spec)
	s.changes.forgetAllBut([]string{d.name})
	for i, other := range others {
		if err := conflict(&spec, other.spec()); err != nil {
			others[i] = s.newDisk(refused(*other.spec(), err), true)
		}
	}
	// With other disks to serve, the process goes on without this one.
	if s.singleName, d.retries = d.name, len(others) > 0 && d.path != ""; !d.retries {
		d.beforeServing = s.serveMetrics
	}
	goesOn := d.retries
	if goesOn { // the socket keeps a second sidecar away from the other disks
		if err := d.openSocket(); err != nil {
			s.changing.Unlock()
			return nil, err
		}
	}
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
	specs := s.placeSockets(&s.latest)
	if err := s.serveMetrics(); err != nil {
		return nil, err
	}
	// The socket keeps a second sidecar of this name out. Its calls wait until the disks are listed.
	s.changing.Lock()
	server, err := control.StartAPI(filepath.Join(o.SocketDir, o.Name+control.APISuffix), s.api, s.statuses, s.log)
	if err == nil {
		s.servers = append(s.servers, server)
		disks := s.restore(specs)
		if len(disks) > 0 && !slices.ContainsFunc(disks, func(d *Disk) bool { return d.spec().Err == nil }) {
			disks, err = nil, usage.Wrap(disks[0].spec().Err)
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

// wantedSocketDir falls back on the folder of the first section's socket, and then on that of the service.
func (o *Options) wantedSocketDir() string {
	dir := o.SocketDir
	// A later section, or a mistake in this one, must not move the folder.
	if dir == "" && len(o.Disks) > 0 && o.Disks[0].Socket.Path != "" {
		dir = filepath.Dir(o.Disks[0].Socket.Path)
	}
	folders := control.ThisHost().Folders
	if dir == "" && unix.Access(folders[0], unix.W_OK) == nil {
		dir = folders[0]
	}
	return cmp.Or(dir, strings.Join(folders[1:], ""))
}

// checkFolder refuses a section that would move the folder if those before it were deleted.
// The next process would then not find the file of changes, nor the disks that a VM waits for.
func (o *Options) checkFolder(section int) error {
	rest := Options{SocketDir: o.SocketDir, Disks: o.Disks[section:]}
	if dir, then := o.wantedSocketDir(), rest.wantedSocketDir(); dir != then && !sameFolder(dir, then) {
		return usage.Errorf("the sockets' folder would move if the sections before %s were deleted; put socket-dir = %s above the first section", o.Disks[section].Name, dir)
	}
	return nil
}

func (o *Options) chooseSocketDir() (string, error) {
	dir := o.wantedSocketDir()
	if dir == "" {
		return "", usage.Errorf("say where the disks' sockets go: set socket-dir above the first section, or socket-path in each")
	}
	dir, err := makeFolder(dir, 0o755)
	if err != nil {
		return "", fmt.Errorf("--socket-dir: %w; name a folder that this user can write", err)
	}
	return dir, nil
}

// placeSockets gives each disk a socket. It refuses all that conflict, and those past the limit.
func (s *Sidecar) placeSockets(o *Options) []DiskSpec {
	specs := slices.Clone(o.Disks)
	for i := range specs {
		s.placeSocket(&specs[i])
		specs[i].followMove()
		// A VM that has the disk already would only hang.
		if err := o.checkFolder(i); err != nil && !vhostuser.PeerLives(peerFile(specs[i].Socket.Path)) {
			specs[i].Err = cmp.Or(specs[i].Err, err)
		}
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
