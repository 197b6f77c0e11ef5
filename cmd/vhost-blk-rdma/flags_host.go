package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// hostFlags say who we are to a target, for every command that connects to one.
type hostFlags struct {
	nqn, id   string
	keys      nvmeof.KeyFiles
	keepAlive time.Duration
	tcp       nvmetcp.Options
}

func (f *hostFlags) register(fs *pflag.FlagSet) {
	f.keepAlive = nvme.DefaultKeepAlive
	fs.StringVar(&f.nqn, "hostnqn", "", "this host's `NQN` (default from /etc/nvme, or made from the machine's ID)")
	fs.StringVar(&f.id, "hostid", "", "this host's `UUID`")
	fs.StringVar(&f.keys.Host, "dhchap-secret-file", "", "`FILE` with this host's DH-HMAC-CHAP key")
	fs.StringVar(&f.keys.Controller, "dhchap-ctrl-secret-file", "", "`FILE` with the target's key, which it must then prove")
	fs.Var(positiveTime{&f.keepAlive}, "keep-alive-tmo", "`TIME` of silence after which a path counts as dead")
	fs.BoolVar(&f.tcp.HeaderDigest, "hdr-digest", false, "checksum NVMe/TCP headers")
	fs.BoolVar(&f.tcp.DataDigest, "data-digest", false, "checksum NVMe/TCP data")
}

// options leaves the subsystem for the caller to name.
func (f *hostFlags) options(log *zap.Logger) (o nvme.Options, err error) {
	o = nvme.Options{Subsystem: nvmespec.DiscoveryNQN, HostNQN: f.nqn, HostID: f.id, KeepAlive: f.keepAlive, Logger: log}
	if o.HostSecret, o.ControllerSecret, err = f.keys.Read(); err != nil {
		return o, err
	}
	if err := o.Check(); err != nil {
		return o, usage.Wrap(err)
	}
	return o, nil
}

// transports returns both kinds. The caller closes the client.
func (f *hostFlags) transports(rdma *rdmaFlags, log *zap.Logger) (nvmeof.Transports, *rdmaclient.Client, error) {
	opts, err := rdma.options(log)
	if err != nil {
		return nvmeof.Transports{}, nil, err
	}
	client, err := rdmaclient.New(opts)
	if err != nil {
		return nvmeof.Transports{}, nil, usage.Wrap(err)
	}
	return nvmeof.Transports{RDMA: client, TCP: f.tcpOptions(rdma)}, client, nil
}

func (f *hostFlags) tcpOptions(rdma *rdmaFlags) nvmetcp.Options {
	tcp := f.tcp
	tcp.CopyAlways, tcp.AvoidCopies, tcp.SourceAddress = rdma.copy == "always", rdma.copy == "avoid", rdma.source
	return tcp
}

// positiveTime is a flag for a time that cannot be zero.
type positiveTime struct{ value *time.Duration }

func (p positiveTime) Set(text string) error {
	d, err := units.ParseDuration(text)
	if err == nil && d <= 0 {
		return fmt.Errorf("use a time above zero, such as 5 or 500ms")
	}
	*p.value = d
	return err
}

func (p positiveTime) String() string { return p.value.String() }

func (positiveTime) Type() string { return "time" }

// patience is a flag for a time that may be endless, which nvme-cli writes -1. The
// value is 0 for that.
type patience struct{ value *time.Duration }

func (p patience) Set(text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "-1", "off", "never":
		*p.value = 0
		return nil
	}
	d, err := units.ParseDuration(text)
	*p.value = max(d, time.Nanosecond)
	return err
}

func (p patience) String() string {
	if *p.value == 0 {
		return "off"
	}
	return p.value.String()
}

func (patience) Type() string { return "time" }
