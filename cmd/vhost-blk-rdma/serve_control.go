package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/throttle"
)

// registerSettings declares the flag that loadSettings follows.
func registerSettings(fs *pflag.FlagSet) {
	fs.String(settings.FileFlag, "", "read flags from `FILE`, as key = value lines")
}

// loadSettings fills in the flags that the command line left alone.
func loadSettings(fs *pflag.FlagSet) error {
	if err := settings.Load(fs, os.Environ()); err != nil {
		return usageError{err}
	}
	return nil
}

// controlFlags are the flags for seeing and steering a disk.
type controlFlags struct {
	log     logFlags
	limits  limitFlags
	metrics metricsFlag
}

func (f *controlFlags) register(fs *pflag.FlagSet) {
	manual.Group(fs, "Limits", f.limits.register)
	manual.Group(fs, "Logs and metrics", f.log.register, func(fs *pflag.FlagSet) {
		fs.Var(&f.metrics, "metrics", "serve Prometheus metrics on `[HOST:]PORT`; with no host, on loopback")
	})
}

// metricsFlag is a TCP address, or empty.
type metricsFlag string

func (m *metricsFlag) Set(text string) error {
	address, err := control.MetricsAddress(text)
	*m = metricsFlag(address)
	return err
}

func (m metricsFlag) String() string { return string(m) }

func (metricsFlag) Type() string { return "address" }

// steering is the sidecar as the control socket sees it.
type steering struct {
	flags     *controlFlags
	log       *zap.Logger
	logBuffer *logging.Buffer
	throttle  *throttle.Device
	// device is the disk to serve: the one given, limited and timed.
	device *meter.Device

	// describe fills in what the other parts know.
	describe func(*control.Status, *meter.Latencies)
	// planPaths checks a change of paths, and returns the step that makes it.
	// It is nil for a disk with no fabric.
	planPaths func(add, remove []string) (func() error, error)
	// reload applies the edits of the settings file, and sets restartNeeded.
	reload        func() error
	restartNeeded atomic.Pointer[[]string]
}

func (f *controlFlags) wrap(dev block.Device, log *zap.Logger, logBuffer *logging.Buffer) *steering {
	s := &steering{flags: f, log: log, logBuffer: logBuffer, throttle: throttle.Wrap(dev)}
	s.device = meter.Wrap(s.throttle)
	s.setLimits(f.limits.limits)
	return s
}

// start opens the control socket beside the given one, and the metrics port. It
// reloads the settings at each signal from hangups.
func (s *steering) start(socket string, hangups <-chan os.Signal) (stop func(), err error) {
	server, err := control.Start(socket, s, s.log)
	if err != nil {
		return nil, err
	}
	if s.flags.metrics != "" {
		address, err := server.ServeMetrics(string(s.flags.metrics))
		if err != nil {
			server.Close()
			return nil, err
		}
		s.log.Info("serving metrics", zap.String("url", "http://"+address.String()+"/metrics"))
	}
	stopped := make(chan struct{})
	go func() {
		for {
			select {
			case <-hangups:
				_ = server.Apply(control.Change{Reload: true}) // it logs its errors
			case <-stopped:
				return
			}
		}
	}()
	return func() {
		close(stopped)
		server.Close()
	}, nil
}

// Status implements [control.Sidecar].
func (s *steering) Status() control.Status {
	throttled := s.throttle.Stats()
	status := control.Status{
		State:           control.StateLive,
		LogLevel:        s.flags.log.level.String(),
		LogLinesDropped: s.logBuffer.Dropped(),
		Limits:          map[string]throttle.Limit{},
		Throttled:       throttled.Delayed,
		ThrottledNow:    throttled.Waiting,
	}
	for kind, limit := range s.throttle.Limits() {
		if limit.Rate > 0 {
			status.Limits[throttle.Kind(kind).String()] = limit
		}
	}
	if names := s.restartNeeded.Load(); names != nil {
		status.RestartNeeded = *names
	}
	s.describe(&status, s.device.Latencies())
	status.SetOldest(s.device.Oldest())
	status.SetIncidents(s.device.Incidents())
	return status
}

// Apply implements [control.Sidecar].
func (s *steering) Apply(change control.Change) error {
	if change.Reload {
		if err := s.reload(); err != nil {
			return err
		}
	}
	return s.change(change)
}

// change checks all of a change before it makes any.
func (s *steering) change(change control.Change) (err error) {
	limits, level := s.throttle.Limits(), s.flags.log.level.Level()
	for _, name := range slices.Sorted(maps.Keys(change.Limits)) {
		if err := limits.Set(name, change.Limits[name]); err != nil {
			return fmt.Errorf("--%s: %w", name, err)
		}
	}
	if change.LogLevel != "" {
		if level, err = parseLevel(change.LogLevel); err != nil {
			return err
		}
	}
	if len(change.AddPaths)+len(change.RemovePaths) > 0 {
		if s.planPaths == nil {
			return errors.New("this disk is not on a fabric, so it has no paths")
		}
		changePaths, err := s.planPaths(change.AddPaths, change.RemovePaths)
		if err != nil {
			return err
		}
		if err := changePaths(); err != nil {
			return err
		}
	}
	if before := s.flags.log.level.Level(); level != before {
		s.flags.log.level.SetLevel(min(level, before)) // so that the line shows if either level allows
		s.log.Info("log level changed", zap.Stringer("to", level))
		s.flags.log.level.SetLevel(level)
	}
	s.setLimits(limits)
	return nil
}

func (s *steering) setLimits(limits throttle.Limits) {
	var changed []zap.Field
	for kind := range throttle.Kinds {
		if limits[kind] != s.throttle.Limits()[kind] {
			changed = append(changed, zap.String(kind.String(), kind.Format(limits[kind])))
		}
	}
	if changed != nil {
		s.throttle.SetLimits(limits)
		s.log.Info("limits set", changed...)
	}
}
