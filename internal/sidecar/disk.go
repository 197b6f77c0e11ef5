package sidecar

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// closingTime is what a process may need after its stop timeout, to end its connections.
const closingTime = 5 * time.Second

// A disk that cannot start tries again after a delay that doubles between these.
const leastRetryDelay, mostRetryDelay = 200 * time.Millisecond, 2 * time.Second

// Disk is one disk of a sidecar, with its sockets and its storage.
type Disk struct {
	sidecar *Sidecar
	name    string
	added   atomic.Bool // through the API; a section can take it over
	spec    DiskSpec    // as at its start
	path    string      // of its socket, absolute; empty if it has none

	log       *zap.Logger
	lastError logging.LastError
	meter     *meter.Layer
	throttle  *throttle.Layer

	// These belong to its goroutine, once that runs.
	retries       bool         // a failure does not end it
	beforeServing func() error // runs once, when it has its storage and its sockets
	socket        *endpoint
	control       *control.Server

	stop     context.CancelFunc
	started  chan struct{} // closed when its first attempt has got as far as serving, or has failed
	startErr error
	stopped  chan struct{}
	err      error

	storage atomic.Pointer[storage] // nil between attempts; changed with Sidecar.changing held
	failure atomic.Pointer[error]   // of the last attempt

	// applied has the last reading of the settings that can change, and the first of the
	// others. It needs Sidecar.changing.
	applied       reading
	settings      atomic.Pointer[control.Settings] // as last read
	permanent     atomic.Bool
	restartNeeded atomic.Pointer[[]string]
}

// storage is what one attempt has opened.
type storage struct {
	fabric *fabric // nil for a local disk
	device *disk.Disk
	// server is set once storage is reached, which may be after the control socket has opened.
	server atomic.Pointer[vhostuser.Server]
}

func (s *Sidecar) newDisk(spec DiskSpec, added bool) *Disk {
	d := &Disk{
		sidecar: s, name: spec.Name, spec: spec, meter: meter.New(), throttle: throttle.New(), retries: true,
		started: make(chan struct{}), stopped: make(chan struct{}), applied: reading{maps.Clone(spec.Values), spec.Targets},
	}
	d.added.Store(added)
	d.settings.Store(&spec.Settings)
	if spec.Socket.Path != "" {
		d.path, _ = filepath.Abs(spec.Socket.Path)
	}
	if d.log = s.baseLog.With(zap.String("name", d.name)); d.single() {
		d.name, d.log = control.Name(d.path), s.baseLog
	}
	d.log = d.lastError.Watch(d.log)
	return d
}

// single tells whether this is the disk that the sidecar's flags describe.
func (d *Disk) single() bool { return d.spec.Name == "" }

// run serves the disk until ctx ends. One that does not retry ends at its first failure.
func (d *Disk) run(ctx context.Context) error {
	defer d.closeSockets()
	for delay := leastRetryDelay; ; delay = min(2*delay, mostRetryDelay) {
		err := d.attempt(ctx)
		if ctx.Err() != nil || !d.retries {
			return err
		}
		if last := d.failure.Swap(&err); last == nil || (*last).Error() != err.Error() {
			d.log.Error("the disk cannot start", zap.Error(err))
		}
		d.noteStart(nil)
		retry := time.After(delay)
		if usage.Is(err) {
			retry = nil // until a reload replaces the disk
		}
		select {
		case <-retry:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (d *Disk) noteStart(err error) {
	select {
	case <-d.started:
	default:
		d.startErr = err
		close(d.started)
	}
}

// attempt opens the storage, and serves it.
func (d *Disk) attempt(ctx context.Context) (err error) {
	if d.spec.Err != nil {
		_ = d.openControl()
		return usage.Wrap(d.spec.Err)
	}
	// Its VM may wait in the socket's backlog meanwhile, and status shows why.
	if d.retries {
		if err := d.openSocket(); err != nil {
			return err
		}
		if err := d.openControl(); err != nil {
			return err
		}
	}

	var st storage
	var leaf block.Device
	if onFabric(d.spec.Targets) {
		// A key may come from a pipe.
		if st.fabric, err = interruptible(ctx, func() (*fabric, error) { return d.sidecar.newFabric(d.spec, d.log) }); err != nil {
			return err
		}
		defer st.fabric.Close()
	} else {
		var release func()
		if leaf, release, err = d.openLocal(); err != nil {
			return err
		}
		defer release()
	}
	if err := d.openSocket(); err != nil {
		return err
	}
	ready := func() {}
	if d.single() {
		start := beginServiceStart(d.socket.path)
		defer start.end(ctx)
		ready = start.succeeded
	}
	if st.fabric != nil {
		st.fabric.restorePaths(d.sidecar.changedPaths(d))
		if err := st.fabric.connect(ctx, d.socket.path, d.spec.StopTimeout+closingTime); err != nil {
			return err
		}
		leaf = st.fabric.host
	}
	st.device = disk.New(leaf, d.meter, d.throttle)
	d.setStorage(&st)
	defer d.setStorage(nil)
	if err := d.prepare(ctx, &st); err != nil {
		return err
	}
	ready()
	return d.serve(ctx, &st)
}

// setStorage waits for a change that may be using the old one.
func (d *Disk) setStorage(st *storage) {
	d.sidecar.changing.Lock()
	defer d.sidecar.changing.Unlock()
	d.storage.Store(st)
	d.failure.Store(nil)
}

func (d *Disk) openLocal() (_ block.Device, release func(), err error) {
	spec, s := &d.spec, d.sidecar
	if spec.File == "" {
		null, err := localdisk.OpenNull(spec.Targets[0].NullSize)
		return null, func() {}, err
	}
	threads, giveBack, err := s.threads.takeForFile(s.options.Workers, d.log)
	if err != nil {
		return nil, nil, err
	}
	file, err := localdisk.OpenFile(spec.File, localdisk.Options{
		ReadOnly: spec.ReadOnly, Shared: spec.shared(), BlockSize: spec.BlockSize, Threads: threads, Logger: d.log,
	})
	if err != nil {
		giveBack()
		return nil, nil, err
	}
	return file, func() {
		_ = file.Close()
		giveBack()
	}, nil
}

// prepare makes the server. The start counts as done, and the control socket appears, when
// the disk can serve, unless the settings say that this may take long.
func (d *Disk) prepare(ctx context.Context, st *storage) error {
	steps := []func() error{func() error { return d.makeServer(ctx, st) }, d.finishStart}
	if st.fabric != nil && st.fabric.options.ConnectLater {
		slices.Reverse(steps)
	}
	if err := steps[0](); err != nil {
		return err
	}
	return steps[1]()
}

func (d *Disk) finishStart() error {
	if err := d.openControl(); err != nil {
		return err
	}
	if step := d.beforeServing; step != nil {
		if err := step(); err != nil {
			return err
		}
	}
	d.beforeServing, d.retries = nil, !d.single()
	d.noteStart(nil)
	return nil
}

// makeServer waits for storage.
func (d *Disk) makeServer(ctx context.Context, st *storage) error {
	spec := &d.spec
	if st.fabric != nil {
		if err := st.fabric.host.Ready(ctx); err != nil {
			return err
		}
	}
	switch own := st.device.Info().BlockSize; {
	case spec.BlockSize == 512 && own > 512:
		if err := st.device.Swap(ctx, d.meter, d.throttle, sector512.New(own)); err != nil {
			return err
		}
	case spec.BlockSize != 0 && spec.BlockSize != own:
		return fmt.Errorf("the disk has blocks of %d bytes, and only 512 can be emulated; drop --logical-block-size %d", own, spec.BlockSize)
	}
	group, err := d.sidecar.group()
	if err != nil {
		return usage.Wrap(err)
	}
	server, err := vhostuser.NewServer(st.device, vhostuser.Options{
		Logger: d.log, Serial: spec.Serial, ReadOnly: spec.ReadOnly, StopTimeout: spec.StopTimeout, NoMemorySlots: spec.NoMemorySlots,
		Group: group, PeerFile: peerFile(d.socket.path),
	})
	st.server.Store(server)
	return usage.Wrap(err)
}

func (d *Disk) serve(ctx context.Context, st *storage) error {
	info, server := st.device.Info(), st.server.Load()
	d.log.Info("ready", zap.String("socket", d.socket.path), zap.String("disk", d.spec.target()),
		zap.String("size", units.FormatSize(info.Size)), zap.Uint32("block_size", info.BlockSize), zap.Int("pid", os.Getpid()))
	socket := d.socket
	d.socket = nil // the server closes it
	if socket.listener == nil {
		return server.ServeConn(ctx, socket.conn)
	}
	return server.Serve(ctx, onlyPeer(socket.listener, d.spec.Socket.PeerPIDFile, d.log))
}

func (d *Disk) openSocket() error {
	if d.socket != nil {
		return nil
	}
	socket, err := d.spec.Socket.open()
	if err == nil {
		d.socket = &socket
	}
	return err
}

func (d *Disk) openControl() (err error) {
	if d.control == nil && d.path != "" {
		d.control, err = control.Start(d.spec.Socket.Path, d, d.sidecar.api, d.log)
	}
	return err
}

// closeSockets lets calls end, since one of them may be this disk's removal.
func (d *Disk) closeSockets() {
	if d.socket != nil {
		_ = d.socket.Close()
	}
	if d.control != nil {
		d.control.StopListening()
	}
}
