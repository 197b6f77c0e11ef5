package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/offline"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/progress"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/image"
)

type importFlags struct {
	offlineFlags
	format              string
	force, allowBacking bool
}

func importCommand() command {
	return command{
		name:     "import",
		synopsis: "IMAGE --target URL [--force]",
		summary:  "Write a raw, qcow2 or other image to a volume",
		details: "It needs qemu-img and no sidecar. It refuses a volume that is too small or in use, and reads all of it to see that it is blank. " +
			"What lies past the image becomes zeroes. No sidecar serves the volume until the import has finished.",
		examples:   []string{program + " import debian.qcow2 --target nvme+rdma://192.0.2.1/" + exampleVolume},
		suggestFor: []string{"restore", "convert"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(importFlags)
			f.register(fs, "the volume")
			fs.StringVar(&f.format, "format", "", "the image's `FORMAT` (default detected; give raw for a raw image that a guest has written)")
			fs.BoolVar(&f.force, "force", false, "overwrite a volume that holds data")
			fs.BoolVar(&f.allowBacking, "allow-backing-file", false, "also read the other files that the image names")
			f.registerRest(fs)
			return f.run
		},
	}
}

func (f *importFlags) run(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return usage.Errorf("name one image, as in: %s import debian.qcow2 --target URL", program)
	}
	return f.with(func(to *offline.Volume) error {
		if err := checkNotSource(to.File, args[0]); err != nil {
			return err
		}
		from, err := image.Inspect(ctx, args[0], f.format, f.allowBacking)
		if err == nil {
			meter := progress.New(os.Stderr)
			to.NVMe.Name = "import"
			err = offline.Import(ctx, from, to, f.force, meter)
			meter.End()
		}
		if err != nil {
			return copyError(ctx, err)
		}
		_, err = fmt.Printf("imported %s from the %s image %s\n", units.FormatSize(from.Size), from.Format, control.Printable(args[0]))
		return err
	})
}

// copyError is for an error that may quote a target or an image.
func copyError(ctx context.Context, err error) error {
	text := err.Error()
	if ctx.Err() != nil {
		text = "interrupted: " + text
	}
	return errors.New(control.Printable(strings.ReplaceAll(text, "\n", "; ")))
}
