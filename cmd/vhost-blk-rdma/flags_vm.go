package main

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// vmDiskFlags names disks to give to a VM. An argument is a socket path or the
// name of a service instance.
type vmDiskFlags struct {
	sockets           []string
	queues, queueSize uint
}

func (f *vmDiskFlags) register(fs *pflag.FlagSet) {
	fs.StringArrayVar(&f.sockets, "socket-path", nil, "the disk's socket `PATH`; DISK is that too, or a service instance's name")
}

func (f *vmDiskFlags) registerQueues(fs *pflag.FlagSet) {
	fs.UintVar(&f.queues, "queues", 0, "give the disk `N` queues, not one for each virtual CPU")
	fs.UintVar(&f.queueSize, "queue-size", 0, "give each queue `N` entries, not 128")
}

// disks returns at least one disk.
func (f *vmDiskFlags) disks(args []string) ([]qemu.Disk, error) {
	var disks []qemu.Disk
	for i, name := range slices.Concat(args, f.sockets) {
		find := qemu.FindSocket
		if i >= len(args) {
			find = qemu.SocketPath
		}
		socket, err := find(name)
		if err != nil {
			return nil, usage.Wrap(err)
		}
		disk := qemu.Disk{Socket: socket, Queues: f.queues, QueueSize: f.queueSize}
		if err := disk.Validate(); err != nil {
			return nil, usage.Wrap(err)
		}
		if slices.Contains(disks, disk) {
			return nil, usage.Errorf("%s is named twice; a socket serves one disk", socket)
		}
		disks = append(disks, disk)
	}
	if len(disks) == 0 {
		return nil, usage.Errorf("name a disk by its socket path, or by its service instance's name")
	}
	return disks, nil
}

// targetName reads --dev, which may be written as the guest shows it.
func targetName(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	dev := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "/dev/")
	if err := qemu.CheckTarget(dev); err != nil {
		return "", usage.Errorf("--dev: %v", err)
	}
	return dev, nil
}

// vmFlags names a VM, and says how to change it.
type vmFlags struct {
	qmp, domain, uri string

	bus, dev   string
	persistent bool
}

func (f *vmFlags) register(fs *pflag.FlagSet) {
	fs.StringVar(&f.qmp, "qmp", "", "the VM's QMP socket `PATH`")
	fs.StringVar(&f.domain, "domain", "", "the VM's `NAME` in libvirt")
	fs.StringVar(&f.uri, "connect", "", "libvirt's `URI`, if not virsh's default")
}

func (f *vmFlags) named() bool { return f.qmp != "" || f.domain != "" || f.uri != "" }

func (f *vmFlags) check() error {
	switch {
	case (f.qmp == "") == (f.domain == ""):
		return usage.Errorf("name the VM with either --qmp or --domain")
	case f.qmp != "" && (f.uri != "" || f.dev != "" || f.persistent):
		return usage.Errorf("--connect, --dev and --persistent go with --domain, not with --qmp")
	case f.domain != "" && f.bus != "":
		return usage.Errorf("--bus goes with --qmp; libvirt chooses the bus itself")
	}
	var err error
	f.dev, err = targetName(f.dev)
	return err
}

// with calls use on the VM, once check has passed.
func (f *vmFlags) with(ctx context.Context, use func(qemu.VM) error) error {
	if f.domain != "" {
		domain, err := qemu.FindDomain(ctx, f.uri, f.domain)
		if err != nil {
			return err
		}
		domain.Dev, domain.Persistent = f.dev, f.persistent
		return use(domain)
	}
	// The path may be copied from QEMU's own option.
	monitor, err := qemu.DialMonitor(ctx, strings.TrimPrefix(f.qmp, "unix:"))
	if err != nil {
		return err
	}
	defer monitor.Close()
	monitor.Bus = f.bus
	return use(monitor)
}
