package main

import (
	"cmp"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// hookDiskFlags describe a disk for a domain's metadata, from which libvirt's hook serves it.
type hookDiskFlags struct{ targets, settings []string }

func (f *hookDiskFlags) register(fs *pflag.FlagSet) {
	fs.StringArrayVar(&f.targets, "target", nil, "libvirt: have the domain's own sidecar serve `URL` as DISK; repeat it for more paths")
	fs.StringArrayVar(&f.settings, "set", nil, "libvirt: give that disk the setting `KEY=VALUE`, such as serial=data")
}

func (f *hookDiskFlags) given() bool { return len(f.targets)+len(f.settings) > 0 }

// disk returns the one disk that the arguments name, and its device without a socket.
func (f *hookDiskFlags) disk(args []string, vm *vmDiskFlags) (disk qemu.SidecarDisk, device qemu.Disk, err error) {
	if len(args) != 1 || len(vm.sockets) > 0 {
		return disk, device, usage.Errorf("with --target, name one disk, such as data; the hook chooses its socket")
	}
	disk.Name = strings.TrimSpace(args[0])
	for _, url := range f.targets {
		disk.Settings = append(disk.Settings, qemu.Setting{Key: "target", Value: strings.TrimSpace(url)})
	}
	for _, text := range f.settings {
		key, value, found := strings.Cut(text, "=")
		key = strings.TrimLeft(strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "_", "-"), "-")
		if !found {
			return disk, device, usage.Errorf("--set takes KEY=VALUE, such as read-only=yes, not %.64q", text)
		}
		disk.Settings = append(disk.Settings, qemu.Setting{Key: key, Value: strings.TrimSpace(value)})
	}
	device = qemu.Disk{Queues: vm.queues, QueueSize: vm.queueSize}
	return disk, device, usage.Wrap(cmp.Or(device.Validate(), checkHookDisk(disk)))
}

// checkHookDisk finds now what would otherwise fail the domain's next start.
func checkHookDisk(disk qemu.SidecarDisk) error {
	if err := disk.Validate(); err != nil {
		return err
	}
	return configuration{}.parseSection(settings.Source{}, settings.NewSection(disk.Name, disk.Values())).Err
}
