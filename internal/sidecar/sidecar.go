// Package sidecar is the serving process. It owns the workers, the RDMA client and the
// disks, and every way of changing them calls its methods.
package sidecar

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

const program = "vhost-blk-rdma"

// Sidecar is the serving process.
type Sidecar struct {
	config     Configuration
	options    Options // as at the start, with the name and the folder filled in
	began      time.Time
	singleName string // of the disk that the flags describe, if they do

	log       *zap.Logger
	logLevel  zap.AtomicLevel
	logBuffer *logging.Buffer
	baseLog   *zap.Logger       // that does not report to lastError
	lastError logging.LastError // of what belongs to no disk

	rdma      *rdmaclient.Client
	group     func() (*vhostuser.Group, error)
	threads   threadBudget
	activated []*os.File // the sockets that systemd has passed
	api       *control.API
	servers   []*control.Server // other than the disks' own

	ctx     context.Context // of the disks
	running sync.WaitGroup  // of the disks

	reloading sync.Mutex // taken before changing

	// changing is held for each change. Nothing waits for storage with it, and no status needs it.
	changing sync.Mutex
	latest   Options // at the last reload
	changes  changeStore
	leaving  []*Disk // removed, and perhaps not stopped yet
	exiting  bool

	jobs jobList

	mu     sync.Mutex // with changing, to write
	disks  []*Disk
	listed chan struct{} // closed once disks has those of the start
}

// Run serves until ctx ends. It reloads the settings at each signal from hangups.
func Run(ctx context.Context, config Configuration, hangups <-chan os.Signal) error {
	o, err := interruptible(ctx, config.Load)
	if err != nil {
		return err
	}
	s := &Sidecar{config: config, options: o, latest: o, began: time.Now(), listed: make(chan struct{}), logLevel: zap.NewAtomicLevelAt(o.LogLevel)}
	s.logBuffer = logging.NewBuffer(logging.Stderr(), o.LogStyle)
	defer s.logBuffer.Close(logging.Patience)
	s.baseLog = logging.New(s.logBuffer, o.LogStyle, s.logLevel)
	s.log = s.lastError.Watch(s.baseLog)

	o.RDMA.Logger = s.log
	if s.rdma, err = rdmaclient.New(o.RDMA); err != nil {
		return usage.Wrap(err)
	}
	defer s.rdma.Close()
	s.group, s.api, s.activated = sync.OnceValues(s.newGroup), control.NewAPI(s), activation.Files(true)
	if len(o.CPUs) > 0 {
		if _, err := s.group(); err != nil {
			return usage.Wrap(err)
		}
	}

	// The disks end after ctx does, so that the next process finds the changes as exit leaves them.
	var stop context.CancelFunc
	s.ctx, stop = context.WithCancel(context.WithoutCancel(ctx))
	defer func() {
		stop()
		s.running.Wait()
		for _, server := range s.servers {
			server.Close()
		}
	}()
	start := s.startSections
	if o.single() {
		start = s.startSingle
	}
	ended, err := start(ctx)
	if err != nil {
		s.exit(false)
		return err
	}
	for {
		select {
		case <-hangups:
			_ = s.Change(control.SidecarChange{Reload: true}) // it logs its errors
		case err := <-ended:
			s.exit(false)
			return err
		case <-ctx.Done():
			notify(daemon.SdNotifyStopping)
			s.exit(true)
			s.stopStuckDisks()
			return nil
		}
	}
}

// exit refuses further changes. An orderly one forgets those that only a crash keeps.
func (s *Sidecar) exit(orderly bool) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.exiting = true; orderly {
		if err := s.changes.endProcess(); err != nil {
			s.log.Warn("run-time changes may outlast this restart", zap.Error(err))
		}
	}
}

// stopStuckDisks stops those disks first that may take their whole stop timeout. The next
// process cannot start before that, so the others serve meanwhile.
func (s *Sidecar) stopStuckDisks() {
	stuck := slices.DeleteFunc(s.list(), func(d *Disk) bool {
		status := d.Status()
		return (status.State == control.StateLive || status.State == control.StateDegraded) && d.meter.Oldest() < time.Second
	})
	for _, d := range stuck {
		d.stop()
	}
	for _, d := range stuck {
		<-d.stopped
	}
}

// newGroup is called when the first disk has reached its storage, and so the RDMA device.
func (s *Sidecar) newGroup() (*vhostuser.Group, error) {
	cpus := s.options.CPUs
	if len(cpus) == 0 {
		cpus = s.rdma.CPUs()
	}
	return vhostuser.NewGroup(vhostuser.Options{Logger: s.log, Workers: s.options.Workers, CPUs: cpus, Poll: s.options.Poll})
}

func (s *Sidecar) setLogLevel(level zapcore.Level) {
	if before := s.logLevel.Level(); level != before {
		s.logLevel.SetLevel(min(level, before)) // so that the line shows if either level allows
		s.log.Info("log level changed", zap.Stringer("to", level))
		s.logLevel.SetLevel(level)
	}
}
