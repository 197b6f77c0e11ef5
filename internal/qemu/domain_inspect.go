package qemu

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"libvirt.org/go/libvirtxml"
)

// Inspect implements VM.
func (d *Domain) Inspect(ctx context.Context) (Facts, error) {
	f := Facts{Name: "domain " + d.name, Libvirt: true}
	domain, err := d.definition(ctx)
	if err != nil {
		return f, err
	}
	f.Running = running(domain)
	f.Unshared, f.SeaBIOS, f.Disks = unsharedIn(domain), seaBIOSIn(domain), disksIn(domain)
	// The version stays unknown if the program is gone or closed to this user.
	f.Version, _ = ProgramVersion(ctx, domain.Devices.Emulator)
	for _, label := range domain.SecLabel {
		if (label.Model == "apparmor" || label.Model == "selinux") && label.Type != "none" {
			f.Confined = label.Model
		}
	}
	if f.Running {
		state, err := d.virsh(ctx, "", "domstate", "--domain="+d.uuid)
		if err != nil {
			return f, err
		}
		f.Paused = state == "paused" || state == "pmsuspended"
		f.PID = findProcess(d.uuid)
		f.User = processUser(f.PID)
		versions, err := d.virsh(ctx, "", "version", "--daemon")
		if err != nil {
			return f, err
		}
		f.PlugReconnect = plugReconnect(versions)
		markDropped(&f, commandLine(f.PID))
	}
	if f.User == nil {
		f.User = d.futureUser(ctx, domain)
	}
	return f, nil
}

// plugReconnect reads the output of "virsh version --daemon". libvirt 9.0 sends
// QEMU a reconnect time of 0 when it hot-plugs a disk, whatever the XML says.
// 11.3 has that code rewritten, and the releases between are unknown.
func plugReconnect(versions string) Answer {
	_, text, _ := strings.Cut(versions, "daemon:")
	switch v, err := ParseVersion(text); {
	case err == nil && v.atLeast(11, 3):
		return Yes
	case err == nil && !v.atLeast(9, 1):
		return No
	}
	return Unknown
}

// markDropped finds the hot-plugged disks: QEMU's arguments do not name them.
func markDropped(f *Facts, args []string) {
	if f.PlugReconnect == Yes || len(args) == 0 {
		return
	}
	for i, disk := range f.Disks {
		if disk.Reconnect == Yes && !slices.ContainsFunc(args, func(arg string) bool { return parseOptions(arg)["path"] == disk.Socket }) {
			f.Disks[i].Reconnect, f.Disks[i].Dropped = f.PlugReconnect, true
		}
	}
}

// futureUser is who libvirt will start the domain as, or nil if it does not say.
func (d *Domain) futureUser(ctx context.Context, domain *libvirtxml.Domain) *User {
	if strings.Contains(d.uri, "/session") {
		return processUser(os.Getpid())
	}
	if user := labelledUser(domain); user != nil {
		return user
	}
	// libvirt may first probe every installed QEMU, which can outlast ctx. The
	// other facts are still worth having then.
	text, err := d.virsh(ctx, "", "capabilities")
	var caps libvirtxml.Caps
	if err != nil || caps.Unmarshal(text) != nil {
		return nil
	}
	for _, model := range caps.Host.SecModel {
		if model.Name == "dac" && len(model.Labels) > 0 {
			return labelUser(model.Labels[0].Value)
		}
	}
	return nil
}

// unsharedIn follows libvirt's rule: a cell or module inherits the domain's
// access mode unless it has its own.
func unsharedIn(domain *libvirtxml.Domain) []string {
	mode := "private"
	if backing := domain.MemoryBacking; backing != nil && backing.MemoryAccess != nil {
		mode = backing.MemoryAccess.Mode
	}
	var cells []libvirtxml.DomainCell
	if domain.CPU != nil && domain.CPU.Numa != nil {
		cells = domain.CPU.Numa.Cell
	}
	var parts []string
	if len(cells) == 0 && mode != "shared" {
		parts = append(parts, "<memoryBacking> lacks <access mode='shared'/>")
	}
	for i, cell := range cells {
		if cmp.Or(cell.MemAccess, mode) != "shared" {
			parts = append(parts, fmt.Sprintf("NUMA cell %d has private memory", i))
		}
	}
	for i, module := range domain.Devices.Memorydevs {
		if module.Access == "private" {
			parts = append(parts, fmt.Sprintf("memory device %d (%s) has private memory", i, module.Model))
		}
	}
	return parts
}

func seaBIOSIn(domain *libvirtxml.Domain) bool {
	boot := domain.OS
	if boot == nil || boot.Type == nil || boot.Type.Arch != "x86_64" && boot.Type.Arch != "i686" || boot.Firmware == "efi" {
		return false
	}
	return boot.Loader == nil || boot.Loader.Type != "pflash" && !isUEFI(boot.Loader.Path)
}

func disksIn(domain *libvirtxml.Domain) []Attached {
	all := domain.Devices.Disks
	// Without a kernel or a boot order, the firmware tries the first hard disk.
	first := slices.IndexFunc(all, func(disk libvirtxml.DomainDisk) bool { return cmp.Or(disk.Device, "disk") == "disk" })
	if domain.OS != nil && domain.OS.Kernel != "" || slices.ContainsFunc(all, func(disk libvirtxml.DomainDisk) bool { return disk.Boot != nil }) {
		first = -1
	}
	var disks []Attached
	for i, disk := range all {
		if disk.Target == nil || disk.Source == nil || disk.Source.VHostUser == nil || disk.Source.VHostUser.UNIX == nil {
			continue
		}
		source := disk.Source.VHostUser.UNIX
		retry := source.Reconnect
		disks = append(disks, Attached{
			Name:      disk.Target.Dev,
			Socket:    source.Path,
			Reconnect: answer(retry != nil && retry.Enabled == "yes" && retry.Timeout != nil && *retry.Timeout > 0),
			Boot:      disk.Boot != nil || i == first,
			Hooked:    inSidecarDir(source.Path),
		})
	}
	return disks
}
