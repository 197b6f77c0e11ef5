package sidecar

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// FabricSpec is the settings that only a disk on NVMe over Fabrics has.
type FabricSpec struct {
	NVMe     nvme.Options
	TCP      nvmetcp.Options
	Keys     nvmeof.KeyFiles
	Discover bool
	StateDir string
}

// fabric is a disk's storage on NVMe over Fabrics.
type fabric struct {
	urls       []nvmeof.URL
	options    nvme.Options
	discover   bool
	stateDir   string
	transports nvmeof.Transports
	rdma       *rdmaclient.Client // the sidecar's
	host       *nvme.Host         // nil until connect
	locks      []*stateLock

	discovery *discovery // nil without --discover
	choosing  sync.Mutex // guards choice, and is held while the paths change
	choice    *pathChoice
	restored  []nvmeof.URL // the paths that were added before this process
}

// newFabric checks the settings and reads the keys. It touches no network.
func (s *Sidecar) newFabric(spec DiskSpec, log *zap.Logger) (_ *fabric, err error) {
	f := spec.Fabric
	o := f.NVMe
	o.ReadOnly, o.AcceptMarked, o.Queues, o.Memory, o.Logger = spec.ReadOnly, spec.filling, s.options.Workers, s.rdma, log
	if f.Keys != (nvmeof.KeyFiles{}) {
		if o.HostSecret, o.ControllerSecret, err = f.Keys.Read(); err != nil {
			return nil, err
		}
		if f.Keys.Rereadable() {
			o.Secrets = f.Keys
		}
	}
	if err = nvmeof.OneDisk(spec.Targets, &o); err == nil {
		err = o.Check()
	}
	if err != nil {
		return nil, usage.Wrap(err)
	}
	return &fabric{
		urls: spec.Targets, options: o, discover: f.Discover, stateDir: f.StateDir, rdma: s.rdma,
		transports: nvmeof.Transports{RDMA: s.rdma, TCP: f.TCP}, choice: newPathChoice(spec.Targets, s.rdma.HasDevice),
	}, nil
}

// connect first waits, up to handover, for a stopping process to leave the state file.
func (f *fabric) connect(ctx context.Context, socket string, handover time.Duration) (err error) {
	if err := f.claimState(ctx, socket, handover); err != nil {
		return err
	}
	if socket != "" {
		f.options.Name, _ = filepath.Abs(socket)
	}
	if !f.discover {
		return f.openPaths(ctx, f.firstPaths())
	}
	f.discovery, err = f.openDiscovered(ctx)
	return err
}

func (f *fabric) openPaths(ctx context.Context, urls []nvmeof.URL) (err error) {
	f.host, err = nvme.Open(ctx, f.dialers(urls), f.options)
	return err
}

func (f *fabric) dialers(urls []nvmeof.URL) (dialers []nvme.Dialer) {
	for _, u := range urls {
		dialers = append(dialers, f.transports.Dialer(u))
	}
	return dialers
}

// visitor is the paths and options for one more connection to the volume, with no state.
func (f *fabric) visitor() (paths []nvmeof.URL, o nvme.Options) {
	status := f.host.Status()
	for _, p := range status.Paths {
		if p.State == nvme.StateLive {
			paths = slices.Insert(paths, 0, pathURL(p))
		} else {
			paths = append(paths, pathURL(p))
		}
	}
	o = f.options
	o.Queues, o.StateFile, o.Discovery, o.ConnectLater, o.AcceptMarked = 1, "", nil, false, false
	if o.Volume, o.NamespaceID = status.Volume, 0; o.Volume == "" {
		o.NamespaceID = status.NamespaceID
	}
	return paths, o
}

// Close ends the connections, and then gives up the state file.
func (f *fabric) Close() (err error) {
	if f.discovery != nil {
		f.discovery.close()
	}
	if f.host != nil {
		err = f.host.Close()
	}
	for _, lock := range f.locks {
		err = errors.Join(err, lock.Close())
	}
	return err
}
