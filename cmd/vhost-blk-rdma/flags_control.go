package main

import (
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// registerSettings declares the flag that settings.Load follows.
func registerSettings(fs *pflag.FlagSet) {
	fs.String(settings.FileFlag, "", "read flags from `FILE`, as key = value lines")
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
