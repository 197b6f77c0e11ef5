package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/hook"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const hotplugSynopsis = "DISK (--qmp PATH | --domain NAME)"

// hotplugFlags is what attach and detach share.
type hotplugFlags struct {
	disk    vmDiskFlags
	hooked  hookDiskFlags
	vm      vmFlags
	json    bool
	timeout time.Duration
}

func (f *hotplugFlags) register(fs *pflag.FlagSet) {
	f.disk.register(fs)
	f.vm.register(fs)
	fs.BoolVar(&f.vm.persistent, "persistent", false, "change the domain's saved definition too")
	f.timeout = time.Minute
	fs.Var((*units.Duration)(&f.timeout), "timeout", "give up after `TIME`")
	fs.BoolVar(&f.json, "json", false, "print the result as JSON")
}

// hotplugResult is what --json prints.
type hotplugResult struct {
	Socket   string   `json:"socket"`
	Device   string   `json:"device,omitempty"` // the disk's name in the VM, after attach
	Warnings []string `json:"warnings"`
}

// hotplugDisk is the disk that the command line names.
type hotplugDisk struct {
	device qemu.Disk
	// For a disk of the domain's own sidecar, these are set, and device's socket is not used.
	domain *qemu.Domain
	hooked qemu.SidecarDisk
}

func (f *hotplugFlags) choose(args []string) (disk hotplugDisk, err error) {
	if f.hooked.given() {
		if f.vm.domain == "" {
			return disk, usage.Errorf("--target and --set go with --domain; for another VM, run '%s disk add' first, and attach the socket", program)
		}
		disk.hooked, disk.device, err = f.hooked.disk(args, &f.disk)
		return disk, err
	}
	disks, err := f.disk.disks(args)
	if err != nil {
		return disk, err
	}
	if len(disks) > 1 {
		return disk, usage.Errorf("name one disk at a time, and the VM with --qmp or --domain")
	}
	return hotplugDisk{device: disks[0]}, nil
}

// findInMetadata prefers a disk of the domain's sidecar to a service of the same name.
func (d *hotplugDisk) findInMetadata(ctx context.Context, domain *qemu.Domain, args []string) (err error) {
	found := d.hooked.Name != ""
	if !found {
		name := d.device.Socket
		if len(args) > 0 {
			name = strings.TrimSpace(args[0])
		}
		d.hooked, found, err = hook.FindDisk(ctx, domain, name)
	}
	if found {
		d.domain = domain
	}
	return err
}

// action runs change on the one disk and the VM, within the time limit.
func (f *hotplugFlags) action(change func(context.Context, qemu.VM, hotplugDisk) error) action {
	return func(ctx context.Context, args []string) error {
		disk, err := f.choose(args)
		if err != nil {
			return err
		}
		if f.timeout <= 0 {
			return usage.Errorf("--timeout must be above zero")
		}
		if err := f.vm.check(); err != nil {
			return err
		}
		limited, cancel := context.WithTimeout(ctx, f.timeout)
		defer cancel()
		err = f.vm.with(limited, func(vm qemu.VM) error {
			if domain, ok := vm.(*qemu.Domain); ok {
				if err := disk.findInMetadata(limited, domain, args); err != nil {
					return err
				}
			}
			return change(limited, vm, disk)
		})
		if err != nil && ctx.Err() != nil {
			return fmt.Errorf("interrupted: %w", err)
		}
		return err
	}
}

func (f *hotplugFlags) attach(ctx context.Context, vm qemu.VM, disk hotplugDisk) (err error) {
	var added qemu.Attached
	if disk.domain != nil {
		added, err = hook.ThisHost().Attach(ctx, disk.domain, disk.hooked, disk.device)
	} else {
		added, err = qemu.Attach(ctx, vm, disk.device)
	}
	if err != nil {
		return err
	}
	result := hotplugResult{Socket: added.Socket, Device: added.Name}
	if added.Dropped {
		result.Warnings = []string{qemu.DroppedProblem + "; " + qemu.DroppedCure}
	}
	return f.print(result, fmt.Sprintf("attached %s as %s", added.Socket, added.Name))
}

func (f *hotplugFlags) detach(ctx context.Context, vm qemu.VM, disk hotplugDisk) (err error) {
	socket := disk.device.Socket
	if disk.domain != nil {
		socket, err = hook.ThisHost().Detach(ctx, disk.domain, disk.hooked.Name)
	} else {
		err = qemu.Detach(ctx, vm, socket)
	}
	if err != nil {
		return err
	}
	return f.print(hotplugResult{Socket: socket}, "detached "+socket)
}

func (f *hotplugFlags) print(result hotplugResult, line string) error {
	if f.json {
		result.Warnings = append([]string{}, result.Warnings...)
		return json.NewEncoder(os.Stdout).Encode(result)
	}
	fmt.Println(line)
	for _, warning := range result.Warnings {
		fmt.Fprintf(os.Stderr, "%s: warning: %s\n", program, warning)
	}
	return nil
}

func attachCommand() command {
	return command{
		name:     "attach",
		synopsis: hotplugSynopsis,
		summary:  "Plug a disk into a running VM",
		examples: []string{
			"vhost-blk-rdma attach data --domain vm1 --target URL --persistent",
			"vhost-blk-rdma attach vm1-data --domain vm1 --persistent",
			"vhost-blk-rdma attach /tmp/disk.sock --qmp /tmp/vm.qmp",
		},
		setup: func(fs *pflag.FlagSet) action {
			var f hotplugFlags
			f.register(fs)
			f.disk.registerQueues(fs)
			fs.StringVar(&f.vm.dev, "dev", "", "the disk's `NAME` in the domain, such as vdb")
			fs.StringVar(&f.vm.bus, "bus", "", "`ID` of the PCI bus to use, with --qmp")
			f.hooked.register(fs)
			return f.action(f.attach)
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
			return f.action(f.detach)
		},
	}
}
