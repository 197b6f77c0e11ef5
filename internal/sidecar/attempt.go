package sidecar

import (
	"context"
	"fmt"
	"os"
	"slices"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// attempt opens the storage, and serves it.
func (d *Disk) attempt(ctx context.Context) (err error) {
	if d.spec.Err != nil {
		_ = d.openControl()
		return usage.Wrap(d.spec.Err)
	}
	// Its VM may wait in the socket's backlog meanwhile, and status shows why.
	if d.retries {
		if err := d.openSocket(); err != nil {
			return err
		}
		if err := d.openControl(); err != nil {
			return err
		}
	}

	var st storage
	var leaf block.Device
	if onFabric(d.spec.Targets) {
		if st.fabric, err = d.newFabric(ctx); err != nil {
			return err
		}
		defer st.fabric.Close()
	} else {
		var release func()
		if leaf, release, err = d.openLocal(ctx); err != nil {
			return err
		}
		defer release()
	}
	if err := d.openSocket(); err != nil {
		return err
	}
	ready := func() {}
	if d.single() && !d.retries {
		start := beginServiceStart(d.socket.path)
		defer start.end(ctx)
		ready = start.succeeded
	}
	if st.fabric != nil {
		st.fabric.restorePaths(d.sidecar.changedPaths(d))
		if err := st.fabric.connect(ctx, d.socket.path, d.spec.StopTimeout+closingTime); err != nil {
			return err
		}
		leaf = st.fabric.host
	}
	st.device = disk.New(leaf, d.meter, d.throttle)
	d.setStorage(&st)
	defer d.setStorage(nil)
	if err := d.prepare(ctx, &st); err != nil {
		return err
	}
	ready()
	return d.serve(ctx, &st)
}

// newFabric may wait for a key from a pipe.
func (d *Disk) newFabric(ctx context.Context) (*fabric, error) {
	spec := d.spec
	if f := &spec.Fabric; d.pipedKeys != nil {
		f.Keys, f.NVMe.HostSecret, f.NVMe.ControllerSecret = nvmeof.KeyFiles{}, d.pipedKeys[0], d.pipedKeys[1]
	}
	f, err := interruptible(ctx, func() (*fabric, error) { return d.sidecar.newFabric(spec, d.log) })
	if err == nil && f.options.Secrets == nil {
		d.pipedKeys = []string{f.options.HostSecret, f.options.ControllerSecret}
	}
	return f, err
}

// setStorage waits for a change that may be using the old one.
func (d *Disk) setStorage(st *storage) {
	d.sidecar.changing.Lock()
	defer d.sidecar.changing.Unlock()
	d.storage.Store(st)
	d.failure.Store(nil)
}

func (d *Disk) openLocal(ctx context.Context) (_ block.Device, release func(), err error) {
	spec, s := &d.spec, d.sidecar
	if spec.File == "" {
		null, err := localdisk.OpenNull(spec.Targets[0].NullSize)
		return null, func() {}, err
	}
	threads, giveBack, err := s.threads.takeForFile(s.options.Workers, d.log)
	if err != nil {
		return nil, nil, err
	}
	// The file may be on a mount that hangs.
	file, err := interruptibleOpen(ctx, func() (block.Device, error) {
		return localdisk.OpenFile(spec.File, localdisk.Options{
			ReadOnly: spec.ReadOnly, Shared: spec.shared(), BlockSize: spec.BlockSize, Threads: threads, Logger: d.log,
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

// prepare makes the server. The start counts as done, and the control socket appears, when
// the disk can serve, unless the settings say that this may take long.
func (d *Disk) prepare(ctx context.Context, st *storage) error {
	steps := []func() error{func() error { return d.makeServer(ctx, st) }, d.finishStart}
	if st.fabric != nil && st.fabric.options.ConnectLater {
		slices.Reverse(steps)
	}
	if err := steps[0](); err != nil {
		return err
	}
	return steps[1]()
}

func (d *Disk) finishStart() error {
	if err := d.openControl(); err != nil {
		return err
	}
	if step := d.beforeServing; step != nil {
		if err := step(); err != nil {
			return err
		}
	}
	d.beforeServing, d.retries = nil, d.retries || !d.single()
	d.noteStart(nil)
	return nil
}

// makeServer waits for storage.
func (d *Disk) makeServer(ctx context.Context, st *storage) error {
	spec := &d.spec
	if st.fabric != nil {
		if err := st.fabric.host.Ready(ctx); err != nil {
			return err
		}
	}
	switch own := st.device.Info().BlockSize; {
	case spec.BlockSize == 512 && own > 512:
		if err := st.device.Swap(ctx, d.meter, d.throttle, sector512.New(own)); err != nil {
			return err
		}
	case spec.BlockSize != 0 && spec.BlockSize != own:
		return fmt.Errorf("the disk has blocks of %d bytes, and only 512 can be emulated; drop --logical-block-size %d", own, spec.BlockSize)
	}
	group, err := d.sidecar.group()
	if err != nil {
		return usage.Wrap(err)
	}
	server, err := vhostuser.NewServer(st.device, vhostuser.Options{
		Logger: d.log, Serial: spec.Serial, ReadOnly: spec.ReadOnly, StopTimeout: spec.StopTimeout, NoMemorySlots: spec.NoMemorySlots,
		Group: group, PeerFile: peerFile(d.socket.path),
	})
	st.server.Store(server)
	return usage.Wrap(err)
}

func (d *Disk) serve(ctx context.Context, st *storage) error {
	info, server := st.device.Info(), st.server.Load()
	d.log.Info("ready", zap.String("socket", d.socket.path), zap.String("disk", d.spec.target()),
		zap.String("size", units.FormatSize(info.Size)), zap.Uint32("block_size", info.BlockSize), zap.Int("pid", os.Getpid()))
	socket := d.socket
	d.socket = nil // the server closes it
	if socket.listener == nil {
		return server.ServeConn(ctx, socket.conn)
	}
	return server.Serve(ctx, onlyPeer(socket.listener, d.spec.Socket.PeerPIDFile, d.log))
}

func (d *Disk) openSocket() error {
	if d.socket != nil {
		return nil
	}
	socket, err := d.spec.Socket.open()
	if err == nil {
		d.socket = &socket
	}
	return err
}

func (d *Disk) openControl() (err error) {
	if d.control == nil && d.path != "" {
		d.control, err = control.Start(d.spec.Socket.Path, d, d.sidecar.api, d.log)
	}
	return err
}

// closeSockets lets calls end, since one of them may be this disk's removal.
func (d *Disk) closeSockets() {
	if d.socket != nil {
		_ = d.socket.Close()
	}
	if d.control != nil {
		d.control.StopListening()
	}
}
