package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/offline"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/progress"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/image"
)

// exportIdleSeconds ends the backup behind an export that was killed.
const exportIdleSeconds = 120

type exportFlags struct {
	offlineFlags
	backup backupFlags
	format string
	force  bool
}

func exportCommand() command {
	return command{
		name:     "export",
		synopsis: "(DISK | --target URL) IMAGE",
		summary:  "Copy a disk, running or not, to an image",
		details: "It needs qemu-img. The image is the disk at one instant, and appears only when it is whole. " +
			"With --target it needs no sidecar, and refuses a volume that is in use.",
		examples: []string{
			program + " export vm1 vm1.qcow2",
			program + " export --target nvme+rdma://192.0.2.1/" + exampleVolume + " vm1.raw",
		},
		setup: func(fs *pflag.FlagSet) action {
			f := new(exportFlags)
			fs.StringVar(&f.format, "format", "", "the image's `FORMAT` (default from its extension, or else raw)")
			fs.BoolVar(&f.force, "force", false, "replace an image that exists")
			f.backup.register(fs)
			f.register(fs, "a volume that no sidecar serves")
			f.registerRest(fs)
			return f.run
		},
	}
}

func (f *exportFlags) run(ctx context.Context, args []string) error {
	if f.given() && len(args) != 1 || !f.given() && len(args) != 2 {
		return usage.Errorf("name the disk and the image, as in: %[1]s export vm1 vm1.qcow2, or %[1]s export --target URL vm1.qcow2", program)
	}
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP) // so that a lost terminal leaves no draft
	defer stop()
	path := args[len(args)-1]
	to, err := image.NewOutput(ctx, path, f.format, f.force)
	if err != nil {
		return copyError(ctx, err)
	}
	defer to.Discard()
	meter := progress.New(os.Stderr)
	if f.given() {
		err = f.with(func(from *offline.Volume) error {
			if err := checkNotSource(from.File, path); err != nil {
				return err
			}
			from.NVMe.Name = "export"
			return offline.Export(ctx, from, to, meter)
		})
	} else {
		err = f.exportDisk(ctx, args[0], path, to, meter)
	}
	if meter.End(); err == nil {
		err = to.Commit()
	}
	if err == nil {
		_, err = fmt.Println("exported to", control.Printable(path))
	} else if !usage.Is(err) {
		err = copyError(ctx, err)
	}
	return err
}

// checkNotSource refuses an image that is the very file of the disk, which --force would destroy.
func checkNotSource(disk, image string) error {
	source, _ := os.Stat(disk)
	if target, _ := os.Stat(image); os.SameFile(source, target) {
		return usage.Errorf("%s is the disk itself; name another file as the image", image)
	}
	return nil
}

func (f *exportFlags) exportDisk(ctx context.Context, name, path string, to *image.Output, meter *progress.Meter) error {
	client, disk, err := jobDisk(ctx, name)
	if err != nil {
		return fmt.Errorf("%w; for a volume that no sidecar serves, give --target", err)
	}
	if err := checkNotSource(disk.Target, path); err != nil {
		return err
	}
	want, err := f.backup.request(disk)
	if err != nil {
		return err
	}
	want.IdleSeconds = exportIdleSeconds
	job, err := startJob(ctx, client, exportPrefix, control.NewJob{Backup: want})
	if err != nil {
		return err
	}
	id := job.ID
	if err = to.CopyFrom(ctx, job.Socket, func(fraction float64) { meter.Show("exporting", fraction, job.TotalBytes) }); err != nil {
		job, _ = cancelJob(ctx, client, id)
		return cmp.Or(job.Err(), err)
	}
	return finishBackup(ctx, client, id)
}
