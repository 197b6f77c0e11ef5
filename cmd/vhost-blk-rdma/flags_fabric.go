package main

import (
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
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

// spec leaves the subsystem, the keys and the number of queues to the sidecar.
func (f *fabricFlags) spec() sidecar.FabricSpec {
	o := f.options
	o.HostNQN, o.HostID, o.KeepAlive = f.host.nqn, f.host.id, f.host.keepAlive
	o.WaitForSpace, o.Writeback, o.RoundRobin = f.onFull == "wait", f.cache == "writeback", f.policy == "round-robin"
	f.volume.apply(&o)
	return sidecar.FabricSpec{NVMe: o, TCP: f.host.tcpOptions(&f.rdma), Keys: f.host.keys, Discover: f.discover, StateDir: f.stateDir}
}
