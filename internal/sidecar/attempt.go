package sidecar

import (
	"context"
	"errors"
	"os"
	"slices"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// attempt opens the storage, and serves it.
func (d *Disk) attempt(ctx context.Context) (err error) {
	if d.spec().Err != nil {
		_ = d.openControl()
		return usage.Wrap(d.spec().Err)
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
	if st.moves, err = d.followMoves(ctx); err != nil {
		return err
	}
	b, err := d.openBacking(ctx, d.spec())
	if err != nil {
		return err
	}
	st.backing.Store(b)
	defer func() { st.backing.Load().Close() }()
	if err := d.openSocket(); err != nil {
		return err
	}
	ready := func() {}
	if d.single() && !d.retries {
		start := beginServiceStart(d.socket.path)
		defer start.end(ctx)
		ready = start.succeeded
	}
	if err := b.connect(ctx, d.sidecar.changedPaths(d)); err != nil {
		return err
	}
	st.device = disk.New(b.device, d.meter, d.throttle)
	defer st.device.Close()
	st.device.Inherit(st.moves.Last.Handover)
	ctx, st.reopen = context.WithCancelCause(ctx)
	defer st.reopen(nil)
	d.setStorage(&st)
	defer d.setStorage(nil)
	defer st.closeJobs()
	if err := d.prepare(ctx, &st); err != nil {
		return err
	}
	ready()
	if err = d.serve(ctx, &st); errors.Is(context.Cause(ctx), disk.ErrSealed) {
		return disk.ErrSealed
	}
	return err
}

// setStorage waits for a change that may be using the old one.
func (d *Disk) setStorage(st *storage) {
	d.sidecar.changing.Lock()
	defer d.sidecar.changing.Unlock()
	d.storage.Store(st)
	d.failure.Store(nil)
}

// prepare makes the server. The start counts as done, and the control socket appears, when
// the disk can serve, unless the settings say that this may take long.
func (d *Disk) prepare(ctx context.Context, st *storage) error {
	steps := []func() error{func() error { return d.makeServer(ctx, st) }, d.finishStart}
	if st.fabric() != nil && st.fabric().options.ConnectLater {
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
	spec := d.spec()
	adapters, err := st.backing.Load().ready(ctx)
	// A VM that waits for this process was let in by the last.
	if f := st.fabric(); err == nil && f != nil && !f.host.ChecksMarks() && !vhostuser.PeerLives(peerFile(d.path)) {
		err = job.CheckMark(ctx, f.host)
	}
	if len(adapters) > 0 && spec.shared() && !spec.ReadOnly {
		d.log.Warn("two VMs that write emulated sectors of one block can undo each other's writes; if they share this disk, drop --logical-block-size")
	}
	for i := 0; err == nil && i < len(adapters); i++ {
		err = st.device.Replace(ctx, nil, adapters[i])
	}
	if err == nil {
		err = d.openJobs(ctx, st)
	}
	if err != nil {
		return err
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
	d.log.Info("ready", zap.String("socket", d.socket.path), zap.String("disk", d.spec().target()),
		zap.String("size", units.FormatSize(info.Size)), zap.Uint32("block_size", info.BlockSize), zap.Int("pid", os.Getpid()))
	socket := d.socket
	d.socket = nil // the server closes it
	if socket.listener == nil {
		return server.ServeConn(ctx, socket.conn)
	}
	return server.Serve(ctx, onlyPeer(socket.listener, d.spec().Socket.PeerPIDFile, d.log))
}

func (d *Disk) openSocket() error {
	if d.socket != nil {
		return nil
	}
	socket, err := d.spec().Socket.open()
	if err == nil {
		d.socket = &socket
	}
	return err
}

func (d *Disk) openControl() (err error) {
	if d.control == nil && d.path != "" {
		d.control, err = control.Start(d.spec().Socket.Path, d, d.sidecar.api, d.log)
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
