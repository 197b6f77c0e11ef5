package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const hotplugSynopsis = "DISK (--qmp PATH | --domain NAME)"

// hotplugFlags is what attach and detach share.
type hotplugFlags struct {
	disk    vmDiskFlags
	vm      vmFlags
	timeout time.Duration
}

func (f *hotplugFlags) register(fs *pflag.FlagSet) {
	f.disk.register(fs)
	f.vm.register(fs)
	fs.BoolVar(&f.vm.persistent, "persistent", false, "change the domain's saved definition too")
	f.timeout = time.Minute
	fs.Var((*units.Duration)(&f.timeout), "timeout", "give up after `TIME`")
}

// action runs change on the one disk and the VM, within the time limit.
func (f *hotplugFlags) action(change func(context.Context, qemu.VM, qemu.Disk) error) action {
	return func(ctx context.Context, args []string) error {
		disks, err := f.disk.disks(args)
		if err != nil {
			return err
		}
		if len(disks) > 1 {
			return usage.Errorf("name one disk at a time, and the VM with --qmp or --domain")
		}
		if f.timeout <= 0 {
			return usage.Errorf("--timeout must be above zero")
		}
		if err := f.vm.check(); err != nil {
			return err
		}
		limited, cancel := context.WithTimeout(ctx, f.timeout)
		defer cancel()
		err = f.vm.with(limited, func(vm qemu.VM) error { return change(limited, vm, disks[0]) })
		if err != nil && ctx.Err() != nil {
			return fmt.Errorf("interrupted: %w", err)
		}
		return err
	}
}

func attachCommand() command {
	return command{
		name:     "attach",
		synopsis: hotplugSynopsis,
		summary:  "Plug a disk into a running VM",
		examples: []string{
			"vhost-blk-rdma attach vm1-data --domain vm1 --persistent",
			"vhost-blk-rdma attach /tmp/disk.sock --qmp /tmp/vm.qmp",
		},
		setup: func(fs *pflag.FlagSet) action {
			var f hotplugFlags
			f.register(fs)
			f.disk.registerQueues(fs)
			fs.StringVar(&f.vm.dev, "dev", "", "the disk's `NAME` in the domain, such as vdb")
			fs.StringVar(&f.vm.bus, "bus", "", "`ID` of the PCI bus to use, with --qmp")
			return f.action(func(ctx context.Context, vm qemu.VM, disk qemu.Disk) error {
				added, err := qemu.Attach(ctx, vm, disk)
				if err != nil {
					return err
				}
				fmt.Printf("attached %s as %s\n", disk.Socket, added.Name)
				if added.Dropped {
					fmt.Fprintf(os.Stderr, "%s: warning: %s; %s\n", program, qemu.DroppedProblem, qemu.DroppedCure)
				}
				return nil
			})
		},
	}
}

func detachCommand() command {
	return command{
		name:     "detach",
		synopsis: hotplugSynopsis,
		summary:  "Unplug a disk, and wait until it is gone",
		examples: []string{
			"vhost-blk-rdma detach vm1-data --domain vm1 --persistent",
			"vhost-blk-rdma detach /tmp/disk.sock --qmp /tmp/vm.qmp",
		},
		setup: func(fs *pflag.FlagSet) action {
			var f hotplugFlags
			f.register(fs)
			return f.action(func(ctx context.Context, vm qemu.VM, disk qemu.Disk) error {
				err := qemu.Detach(ctx, vm, disk.Socket)
				if err == nil {
					fmt.Printf("detached %s\n", disk.Socket)
				}
				return err
			})
		},
	}
}
