package sidecar

import (
	"context"
	"fmt"
	"sync"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// backing is a volume, a file or a null disk that has been opened.
type backing struct {
	spec   *DiskSpec
	fabric *fabric      // nil for a local disk
	device block.Device // of a fabric, nil until connect
	Close  func()
}

// openBacking touches no network.
func (d *Disk) openBacking(ctx context.Context, spec *DiskSpec) (b *backing, err error) {
	b = &backing{spec: spec, Close: func() {}}
	switch {
	case onFabric(spec.Targets):
		b.fabric, err = d.newFabric(ctx, *spec)
		b.Close = func() { _ = b.fabric.Close() }
	case spec.File == "":
		b.device, err = localdisk.OpenNull(spec.Targets[0].NullSize, spec.Targets[0].NullLatency)
	default:
		b.device, b.Close, err = d.openFile(ctx, spec)
	}
	b.Close = sync.OnceFunc(b.Close)
	return b, err
}

// newFabric may wait for a key from a pipe.
func (d *Disk) newFabric(ctx context.Context, spec DiskSpec) (*fabric, error) {
	if f, keys := &spec.Fabric, d.pipedKeys.Load(); keys != nil {
		f.Keys, f.NVMe.HostSecret, f.NVMe.ControllerSecret = nvmeof.KeyFiles{}, keys[0], keys[1]
	}
	f, err := interruptible(ctx, func() (*fabric, error) { return d.sidecar.newFabric(spec, d.log) })
	if err == nil && f.options.Secrets == nil {
		d.pipedKeys.Store(&[2]string{f.options.HostSecret, f.options.ControllerSecret})
	}
	return f, err
}

func (d *Disk) openFile(ctx context.Context, spec *DiskSpec) (_ block.Device, release func(), err error) {
	s := d.sidecar
	threads, ring, giveBack, err := s.threads.takeForFile(s.options.Workers, d.log)
	if err != nil {
		return nil, nil, err
	}
	// The file may be on a mount that hangs.
	file, err := interruptibleOpen(ctx, func() (block.Device, error) {
		return localdisk.OpenFile(spec.File, localdisk.Options{
			ReadOnly: spec.ReadOnly, Shared: spec.shared(), Direct: spec.Direct, BlockSize: spec.BlockSize, Threads: threads, NoRing: !ring, AcceptMarked: spec.filling, Logger: d.log,
		})
	})
	if err != nil {
		giveBack()
		return nil, nil, err
	}
	return file, func() {
		_ = file.Close()
		giveBack()
	}, nil
}

// connect does nothing for a local disk.
func (b *backing) connect(ctx context.Context, edits pathEdits) error {
	if b.fabric == nil {
		return nil
	}
	b.fabric.restorePaths(edits)
	err := b.fabric.connect(ctx, b.spec.Socket.Path, b.spec.StopTimeout+closingTime)
	b.device = b.fabric.host
	return err
}

// ready waits for storage, and returns the layers that give it the block size of the settings.
func (b *backing) ready(ctx context.Context) (adapters []disk.Layer, err error) {
	if b.fabric != nil {
		if err := b.fabric.host.Ready(ctx); err != nil {
			return nil, err
		}
	}
	want := b.spec.BlockSize
	if file, ok := b.device.(localdisk.File); ok {
		want, err = file.UsualBlockSize(), file.AwaitOrphans(ctx)
	}
	switch own := b.device.Info().BlockSize; {
	case err != nil:
		return nil, err
	case want == 512 && own > 512:
		return []disk.Layer{sector512.New(own)}, nil
	case want != 0 && want != own:
		return nil, fmt.Errorf("the disk has blocks of %d bytes, and only 512 can be emulated; drop --logical-block-size %d", own, want)
	}
	return nil, nil
}

// openReader gives a job controllers of its own, which it may lose without harm to the guest.
func (b *backing) openReader(ctx context.Context) (_ block.Device, release func(), err error) {
	if b.fabric == nil {
		return b.device, func() {}, nil
	}
	paths, o := b.fabric.visitor()
	o.ReadOnly, o.Logger = true, o.Logger.With(zap.String("connection", "job")).WithOptions(zap.IncreaseLevel(zap.ErrorLevel))
	host, err := nvme.Open(ctx, b.fabric.dialers(paths), o)
	if err != nil {
		return nil, nil, fmt.Errorf("open the job's own connection to the volume: %w", err)
	}
	return host, func() { _ = host.Close() }, nil
}

// checkFree is [nvmeof.Transports.CheckFree]. A file has its lock instead.
func (b *backing) checkFree(ctx context.Context, ignoreKeys bool) error {
	if b.fabric == nil {
		return nil
	}
	paths, o := b.fabric.visitor()
	return b.fabric.transports.CheckFree(ctx, paths, o, ignoreKeys)
}
