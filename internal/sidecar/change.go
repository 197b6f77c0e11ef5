package sidecar

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// startControl opens the control socket and the metrics port. It reloads the settings at
// each signal from hangups.
func (d *Disk) startControl(hangups <-chan os.Signal) (stop func(), err error) {
	server, err := control.Start(d.socket.path, d, d.log)
	if err != nil {
		return nil, err
	}
	if metrics := d.sidecar.options.Metrics; metrics != "" {
		address, err := server.ServeMetrics(metrics)
		if err != nil {
			server.Close()
			return nil, err
		}
		d.log.Info("serving metrics", zap.String("url", "http://"+address.String()+"/metrics"))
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

// Apply implements [control.Sidecar].
func (d *Disk) Apply(change control.Change) error {
	if change.Reload {
		if err := d.reload(); err != nil {
			return err
		}
	}
	return d.change(change)
}

// change checks all of a change before it makes any.
func (d *Disk) change(change control.Change) (err error) {
	limits, level := d.throttle.Limits(), d.sidecar.logLevel.Level()
	for _, name := range slices.Sorted(maps.Keys(change.Limits)) {
		if err := limits.Set(name, change.Limits[name]); err != nil {
			return fmt.Errorf("--%s: %w", name, err)
		}
	}
	if change.LogLevel != "" {
		if level, err = logging.ParseLevel(change.LogLevel); err != nil {
			return err
		}
	}
	if len(change.AddPaths)+len(change.RemovePaths) > 0 {
		if d.fabric == nil {
			return errors.New("this disk is not on a fabric, so it has no paths")
		}
		if err := d.fabric.setPaths(change.AddPaths, change.RemovePaths); err != nil {
			return err
		}
	}
	d.sidecar.setLogLevel(level)
	d.setLimits(limits)
	return nil
}

func (d *Disk) setLimits(limits throttle.Limits) {
	var changed []zap.Field
	for kind := range throttle.Kinds {
		if limits[kind] != d.throttle.Limits()[kind] {
			changed = append(changed, zap.String(kind.String(), kind.Format(limits[kind])))
		}
	}
	if changed != nil {
		d.throttle.SetLimits(limits)
		d.log.Info("limits set", changed...)
	}
}
