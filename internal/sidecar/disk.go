package sidecar

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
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
	added   atomic.Bool              // through the API; a section can take it over
	current atomic.Pointer[DiskSpec] // as at its start, but for a move
	path    string                   // of its socket, absolute; empty if it has none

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

	pipedKeys atomic.Pointer[[2]string] // the host's and the controller's, since a pipe can be read only once

	storage atomic.Pointer[storage] // nil between attempts; changed with Sidecar.changing held
	failure atomic.Pointer[error]   // of the last attempt

	// applied has the last reading of the settings that can change, and the first of the
	// others. It needs Sidecar.changing.
	applied       reading
	stalePaths    bool                             // a reload could not remove them yet. It needs Sidecar.changing.
	settings      atomic.Pointer[control.Settings] // as last read
	permanent     atomic.Bool
	restartNeeded atomic.Pointer[[]string]
	outdated      atomic.Bool // its settings name a volume that it was moved away from

	lastBackup, lastMove atomic.Pointer[job.Job]
}

// storage is what one attempt has opened.
type storage struct {
	backing atomic.Pointer[backing] // a move changes it, with Sidecar.changing held
	device  *disk.Disk
	moves   *moveFile
	reopen  context.CancelCauseFunc // ends the attempt
	// These are set once storage is reached, which may be after the control socket has opened.
	jobs   atomic.Pointer[job.Runner]
	server atomic.Pointer[vhostuser.Server]
}

// fabric is nil for a local disk.
func (st *storage) fabric() *fabric { return st.backing.Load().fabric }

func (d *Disk) spec() *DiskSpec { return d.current.Load() }

func (s *Sidecar) newDisk(spec DiskSpec, added bool) *Disk {
	d := &Disk{
		sidecar: s, name: spec.Name, meter: meter.New(), throttle: throttle.New(), retries: true,
		started: make(chan struct{}), stopped: make(chan struct{}), applied: reading{maps.Clone(spec.Values), spec.Targets},
	}
	d.added.Store(added)
	d.current.Store(&spec)
	d.outdated.Store(spec.asWritten != nil)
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
func (d *Disk) single() bool { return d.spec().Name == "" }

// run serves the disk until ctx ends. One that does not retry ends at its first failure.
func (d *Disk) run(ctx context.Context) error {
	defer d.closeSockets()
	for delay := leastRetryDelay; ; delay = min(2*delay, mostRetryDelay) {
		err := d.attempt(ctx)
		if ctx.Err() == nil && errors.Is(err, disk.ErrSealed) {
			d.retries = true // a VM waits
			continue
		}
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
