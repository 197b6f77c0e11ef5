// Package sidecar is the serving process. It owns the workers, the RDMA client and the
// disks, and every way of changing them calls its methods.
package sidecar

import (
	"context"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

const program = "vhost-blk-rdma"

// Options are the settings of the whole process.
type Options struct {
	Version  string
	Workers  int
	CPUs     []int // by default, those near the RDMA device
	Poll     time.Duration
	RDMA     rdmaclient.Options
	LogLevel zapcore.Level
	LogStyle logging.Style
	Metrics  string // a TCP address, or empty

	Disk DiskSpec
}

// Configuration is where the settings come from.
type Configuration interface {
	// Load reads them afresh. It may hang on a file.
	Load() (Options, error)
}

// Sidecar is the serving process.
type Sidecar struct {
	config  Configuration
	options Options // as at the start

	log       *zap.Logger
	logLevel  zap.AtomicLevel
	logBuffer *logging.Buffer
	lastError logging.LastError

	rdma  *rdmaclient.Client
	group func() (*vhostuser.Group, error)
}

// Run serves until ctx ends. It reloads the settings at each signal from hangups.
func Run(ctx context.Context, config Configuration, hangups <-chan os.Signal) error {
	o, err := interruptible(ctx, config.Load)
	if err != nil {
		return err
	}
	s := &Sidecar{config: config, options: o, logLevel: zap.NewAtomicLevelAt(o.LogLevel)}
	s.logBuffer = logging.NewBuffer(logging.Stderr(), o.LogStyle)
	defer s.logBuffer.Close(logging.Patience)
	s.log = s.lastError.Watch(logging.New(s.logBuffer, o.LogStyle, s.logLevel))

	o.RDMA.Logger = s.log
	if s.rdma, err = rdmaclient.New(o.RDMA); err != nil {
		return usage.Wrap(err)
	}
	defer s.rdma.Close()
	s.group = sync.OnceValues(s.newGroup)
	return s.newDisk(o.Disk).run(ctx, hangups)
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
