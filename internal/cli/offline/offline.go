// Package offline copies images to and from a volume that no sidecar serves. It takes the
// volume as a VM would, and lets qemu-img reach it over NBD on a private socket.
package offline

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/progress"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/image"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nbd"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Volume is File, or the namespace that URLs lead to.
type Volume struct {
	File       string
	URLs       []nvmeof.URL
	NVMe       nvme.Options
	Transports nvmeof.Transports
}

func (v *Volume) open(ctx context.Context, filling bool) (block.Device, error) {
	if v.File != "" {
		return localdisk.OpenFile(v.File, localdisk.Options{AcceptMarked: filling, ReadOnly: !filling})
	}
	var dialers []nvme.Dialer
	for _, u := range v.URLs {
		dialers = append(dialers, v.Transports.Dialer(u))
	}
	o := v.NVMe
	o.AcceptMarked = filling
	host, err := nvme.Open(ctx, dialers, o)
	if err != nil {
		return nil, err
	}
	if err := host.Ready(ctx); err != nil {
		_ = host.Close()
		return nil, err
	}
	return host, nil
}

// checkFree leaves a file to its lock.
func (v *Volume) checkFree(ctx context.Context, ignoreKeys bool) error {
	if v.File != "" {
		return nil
	}
	return v.Transports.CheckFree(ctx, v.URLs, v.NVMe, ignoreKeys)
}

// listen returns a socket in a folder of its own.
func listen() (l net.Listener, path string, release func(), err error) {
	dir, err := os.MkdirTemp("", "vbr-")
	if err != nil {
		return nil, "", nil, err
	}
	path = filepath.Join(dir, "nbd")
	if l, err = net.Listen("unix", path); err != nil {
		_ = os.Remove(dir)
		return nil, "", nil, fmt.Errorf("%w; set TMPDIR to a folder with a short path", err)
	}
	return l, path, func() { _ = l.Close(); _ = os.RemoveAll(dir) }, nil
}

// Import writes an image to the start of the volume, and zeroes the rest.
func Import(ctx context.Context, from image.Image, to *Volume, force bool, meter *progress.Meter) error {
	storage, err := to.open(ctx, true)
	if err != nil {
		return err
	}
	defer storage.Close()
	size := storage.Info().Size
	if from.Size > size {
		return fmt.Errorf("the image holds a disk of %d bytes (%s), and the volume has only %d (%s); grow the volume, or shrink the image",
			from.Size, units.FormatSize(from.Size), size, units.FormatSize(size))
	}
	l, socket, release, err := listen()
	if err != nil {
		return err
	}
	defer release()
	fill, err := job.NewImport(ctx, job.Destination{Storage: storage, CheckFree: to.checkFree}, force)
	if err != nil {
		return err
	}
	defer fill.Close()

	var tasks sync.WaitGroup
	defer tasks.Wait()
	checking, checked := context.WithCancel(ctx)
	tasks.Go(func() { showCheck(checking, meter, fill, size) })
	blank, err := fill.Begin(from.Size)
	checked()
	if tasks.Wait(); err != nil {
		return err
	}

	serving, stop := context.WithCancel(ctx)
	defer stop()
	tasks.Go(func() { _ = (&nbd.Server{Exports: []nbd.Export{fill.Export()}}).Serve(serving, l) })
	err = from.CopyTo(ctx, socket, blank, func(fraction float64) { meter.Show("importing", fraction, from.Size) })
	stop()
	tasks.Wait()
	if err = cmp.Or(fill.Err(), err); err == nil {
		err = fill.Finish()
	}
	if err != nil {
		return fmt.Errorf("%w; no sidecar will serve the volume until an import has finished", err)
	}
	return nil
}

func showCheck(ctx context.Context, meter *progress.Meter, fill *job.Import, size uint64) {
	for tick := time.Tick(200 * time.Millisecond); ; {
		select {
		case <-tick:
			if fraction := fill.Scanned(); fraction > 0 {
				meter.Show("checking that the volume is blank", fraction, size)
			}
		case <-ctx.Done():
			return
		}
	}
}

// Export copies the volume into an image's draft.
func Export(ctx context.Context, from *Volume, to *image.Output, meter *progress.Meter) error {
	storage, err := from.open(ctx, false)
	if err != nil {
		return err
	}
	defer storage.Close()
	l, socket, release, err := listen()
	if err != nil {
		return err
	}
	defer release()
	d := disk.New(storage)
	defer d.Close()
	runner, err := job.NewRunner(d, exporter{from, storage}, "", zap.NewNop())
	if err != nil {
		return err
	}
	defer runner.Close()
	j := job.New(control.Job{Kind: control.KindBackup}, func(control.Job) {})
	backup, err := job.BeginBackup(ctx, j, job.BackupOptions{Disks: []job.Member{{Runner: runner}}, ScratchDir: filepath.Dir(socket), Idle: job.DefaultIdle})
	if err != nil {
		return err
	}
	go backup.Serve(l, nil)
	if err = to.CopyFrom(ctx, socket, func(fraction float64) { meter.Show("exporting", fraction, d.Info().Size) }); err == nil {
		backup.Finish()
	}
	j.Cancel()
	<-j.Ended()
	return cmp.Or(j.Status().Err(), err)
}

// exporter implements [job.Host] for a disk that has no VM, so the job can have its queue.
type exporter struct {
	volume  *Volume
	storage block.Device
}

func (e exporter) OpenReader(context.Context) (block.Device, func(), error) {
	return e.storage, func() {}, nil
}

func (e exporter) CheckFree(ctx context.Context) error { return e.volume.checkFree(ctx, false) }

func (exporter) Migrating() bool { return false }
