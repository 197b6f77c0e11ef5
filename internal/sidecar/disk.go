package sidecar

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// closingTime is what a process may need after its stop timeout, to end its connections.
const closingTime = 5 * time.Second

// DiskSpec is the settings of one disk.
type DiskSpec struct {
	Socket SocketSpec
	// Its storage is a file, one null: URL, or paths to one volume.
	File    string
	Targets []nvmeof.URL
	Fabric  FabricSpec

	ReadOnly      bool
	Serial        string
	BlockSize     uint32 // to show the guest; 0 for the storage's own
	StopTimeout   time.Duration
	NoMemorySlots bool
	Limits        throttle.Limits

	// Values has every setting as text, by its flag's name. A reload compares them.
	Values map[string]string
}

// onFabric tells paths to a target from a null disk, and from no URL at all.
func onFabric(urls []nvmeof.URL) bool {
	return len(urls) > 1 || len(urls) == 1 && urls[0].Transport != nvmeof.Null
}

// target is the first URL, or the file.
func (spec *DiskSpec) target() string {
	if spec.File == "" {
		return spec.Targets[0].String()
	}
	path, _ := filepath.Abs(spec.File)
	return path
}

// Disk is one disk of a sidecar, with its sockets and its storage.
type Disk struct {
	sidecar  *Sidecar
	spec     DiskSpec // as at the start
	log      *zap.Logger
	meter    *meter.Layer
	throttle *throttle.Layer

	socket endpoint
	fabric *fabric // nil for a local disk
	device *disk.Disk
	// server is set once storage is reached, which may be after the control socket has opened.
	server atomic.Pointer[vhostuser.Server]

	// applied has the last reading of the settings that can change, and the first of the others.
	applied       reading
	restartNeeded atomic.Pointer[[]string]
}

func (s *Sidecar) newDisk(spec DiskSpec) *Disk {
	return &Disk{
		sidecar: s, spec: spec, log: s.log, meter: meter.New(), throttle: throttle.New(),
		applied: reading{maps.Clone(spec.Values), spec.Targets},
	}
}

func (d *Disk) run(ctx context.Context, hangups <-chan os.Signal) (err error) {
	var storage block.Device
	if onFabric(d.spec.Targets) {
		// A key may come from a pipe.
		if d.fabric, err = interruptible(ctx, func() (*fabric, error) { return d.sidecar.newFabric(d.spec, d.log) }); err != nil {
			return err
		}
		defer d.fabric.Close()
	} else {
		if storage, err = d.openLocal(); err != nil {
			return err
		}
		defer storage.Close()
	}
	if d.socket, err = d.spec.Socket.open(); err != nil {
		return err
	}
	defer d.socket.Close()
	start := beginServiceStart(d.socket.path)
	defer start.end(ctx)
	if d.fabric != nil {
		if err := d.fabric.connect(ctx, d.socket.path, d.spec.StopTimeout+closingTime); err != nil {
			return err
		}
		storage = d.fabric.host
	}
	d.device = disk.New(storage, d.meter, d.throttle)
	d.setLimits(d.spec.Limits)

	// The control socket appears when the disk can serve, unless that may take long.
	early := d.fabric != nil && d.fabric.options.ConnectLater
	if !early {
		if err := d.makeServer(ctx); err != nil {
			return err
		}
	}
	stop, err := d.startControl(hangups)
	if err != nil {
		return err
	}
	defer stop()
	if early {
		if err := d.makeServer(ctx); err != nil {
			return err
		}
	}
	start.succeeded()
	return d.serve(ctx)
}

func (d *Disk) openLocal() (block.Device, error) {
	spec := &d.spec
	if spec.File == "" {
		return localdisk.OpenNull(spec.Targets[0].NullSize)
	}
	threads, err := fileThreads(d.sidecar.options.Workers, d.log)
	if err != nil {
		return nil, err
	}
	return localdisk.OpenFile(spec.File, localdisk.Options{
		ReadOnly: spec.ReadOnly, Shared: spec.shared(), BlockSize: spec.BlockSize, Threads: threads, Logger: d.log,
	})
}

// shared tells whether other writers are let in.
func (spec *DiskSpec) shared() bool { return spec.Fabric.NVMe.SingleWriter == nvme.SingleWriterOff }

// makeServer waits for storage.
func (d *Disk) makeServer(ctx context.Context) error {
	spec := &d.spec
	if d.fabric != nil {
		if err := d.fabric.host.Ready(ctx); err != nil {
			return err
		}
	}
	switch own := d.device.Info().BlockSize; {
	case spec.BlockSize == 512 && own > 512:
		if err := d.device.Swap(ctx, d.meter, d.throttle, sector512.New(own)); err != nil {
			return err
		}
	case spec.BlockSize != 0 && spec.BlockSize != own:
		return fmt.Errorf("the disk has blocks of %d bytes, and only 512 can be emulated; drop --logical-block-size %d", own, spec.BlockSize)
	}
	group, err := d.sidecar.group()
	if err != nil {
		return usage.Wrap(err)
	}
	server, err := vhostuser.NewServer(d.device, vhostuser.Options{
		Logger: d.log, Serial: spec.Serial, ReadOnly: spec.ReadOnly, StopTimeout: spec.StopTimeout, NoMemorySlots: spec.NoMemorySlots,
		Group: group, PeerFile: peerFile(d.socket.path),
	})
	d.server.Store(server)
	return usage.Wrap(err)
}

func (d *Disk) serve(ctx context.Context) error {
	info, server := d.device.Info(), d.server.Load()
	d.log.Info("ready", zap.String("socket", d.socket.path), zap.String("disk", d.spec.target()),
		zap.String("size", units.FormatSize(info.Size)), zap.Uint32("block_size", info.BlockSize), zap.Int("pid", os.Getpid()))
	defer context.AfterFunc(ctx, func() { notify(daemon.SdNotifyStopping) })()
	if d.socket.listener != nil {
		return server.Serve(ctx, d.socket.listener)
	}
	return server.ServeConn(ctx, d.socket.conn)
}
