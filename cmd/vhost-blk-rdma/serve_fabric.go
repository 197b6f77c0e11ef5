package main

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/target"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// fabricFlags are the flags for a disk on NVMe over Fabrics.
type fabricFlags struct {
	host     hostFlags
	rdma     rdmaFlags
	volume   volumeFlags
	options  nvme.Options // the fields that are flags as they are
	discover bool
	cache    string
	policy   string
	onFull   string
	stateDir string
}

func (f *fabricFlags) register(fs *pflag.FlagSet) {
	o := &f.options
	o.ReconnectDelay, o.IOTimeout = nvme.DefaultReconnectDelay, nvme.DefaultIOTimeout
	manual.Group(fs, "Connecting", func(fs *pflag.FlagSet) {
		fs.BoolVar(&f.discover, "discover", false, "take the paths from the discovery service at each --target, and follow its changes")
		fs.BoolVar(&o.ConnectLater, "connect-later", false, "wait for a target that is down, instead of exiting")
		fs.IntVar(&o.QueueSize, "queue-size", nvme.DefaultQueueSize, "`N` entries in each NVMe I/O queue")
	}, f.host.register)
	manual.Group(fs, "Protecting data", f.volume.register)
	manual.Group(fs, "Faults and multipath", func(fs *pflag.FlagSet) {
		choiceVar(fs, &f.policy, "iopolicy", "`POLICY` among equal paths: queue-depth or round-robin", "queue-depth", "round-robin")
		choiceVar(fs, &f.cache, "cache", "`MODE` for the target's cache: writethrough or writeback", "writethrough", "writeback")
		choiceVar(fs, &f.onFull, "on-enospc", "`ACTION` when the target has no space for a write: fail or wait", "fail", "wait")
		fs.Var(positiveTime{&o.IOTimeout}, "io-timeout", "`TIME` for one command, before its path is reset")
		fs.Var(positiveTime{&o.ReconnectDelay}, "reconnect-delay", "longest `TIME` between attempts to connect")
		fs.Var(patience{&o.LossTimeout}, "ctrl-loss-tmo", "give up on a path that is down for this `TIME`")
		fs.Var(patience{&o.FailTimeout}, "fast-io-fail-tmo", "fail requests after this `TIME` without a path")
		fs.Var(positiveTime{&o.FenceTime}, "fence-time", "`TIME` in which a lost write may still land (default from the target)")
		fs.StringVar(&o.StateFile, "state-file", "", "`FILE` that keeps the disk's fences and identity across restarts (default SOCKET.state)")
		fs.StringVar(&f.stateDir, "state-dir", "", "keep that file in `DIR`, as NAME.state, unless --state-file is given")
	})
	manual.Group(fs, "RDMA", f.rdma.register)
}

// fabric is a disk on NVMe over Fabrics.
type fabric struct {
	urls       []target.URL
	options    nvme.Options
	discover   bool
	stateDir   string
	transports target.Transports
	rdma       *rdmaclient.Client
	host       *nvme.Host // nil until connect
	locks      []*stateLock

	discovery *discovery // nil without --discover
	choosing  sync.Mutex // guards choice, and is held while the paths change
	choice    *pathChoice
}

// prepare checks the flags, and touches no network.
func (f *fabricFlags) prepare(urls []target.URL, workers int, readOnly bool, log *zap.Logger) (*fabric, error) {
	identity, err := f.host.options(log)
	if err != nil {
		return nil, err
	}
	o := f.options
	o.HostNQN, o.HostID, o.KeepAlive, o.Logger = identity.HostNQN, identity.HostID, identity.KeepAlive, log
	o.HostSecret, o.ControllerSecret, o.ReadSecrets = identity.HostSecret, identity.ControllerSecret, f.host.readSecretsAgain()
	o.ReadOnly, o.WaitForSpace = readOnly, f.onFull == "wait"
	f.volume.apply(&o)
	o.Queues, o.Writeback, o.RoundRobin = workers, f.cache == "writeback", f.policy == "round-robin"
	if err = target.OneDisk(urls, &o); err == nil {
		err = o.Check()
	}
	if err != nil {
		return nil, usageError{err}
	}
	d := &fabric{urls: urls, options: o, discover: f.discover, stateDir: f.stateDir}
	if d.transports, d.rdma, err = f.host.transports(&f.rdma, log); err != nil {
		return nil, err
	}
	d.options.Memory, d.choice = d.rdma, newPathChoice(urls, d.rdma.HasDevice)
	return d, nil
}

// connect first waits, up to handover, for a stopping process to leave the state file.
func (d *fabric) connect(ctx context.Context, socket string, handover time.Duration) (err error) {
	if err := d.claimState(ctx, socket, handover); err != nil {
		return err
	}
	if socket != "" {
		d.options.Name, _ = filepath.Abs(socket)
	}
	if !d.discover {
		return d.openPaths(ctx, d.urls)
	}
	d.discovery, err = d.openDiscovered(ctx)
	return err
}

func (d *fabric) openPaths(ctx context.Context, urls []target.URL) (err error) {
	var dialers []nvme.Dialer
	for _, u := range urls {
		dialers = append(dialers, d.transports.Dialer(u))
	}
	d.host, err = nvme.Open(ctx, dialers, d.options)
	return err
}

// Close ends the connections before the registrations that they use.
func (d *fabric) Close() (err error) {
	if d.discovery != nil {
		d.discovery.close()
	}
	if d.host != nil {
		err = d.host.Close()
	}
	for _, lock := range d.locks {
		err = errors.Join(err, lock.Close())
	}
	return errors.Join(err, d.rdma.Close())
}
