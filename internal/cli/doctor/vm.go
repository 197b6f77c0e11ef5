package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// AskBackend is [qemu.AskBackend].
type AskBackend func(ctx context.Context, socket string) (qemu.Backend, error)

// VM checks a virtual machine, the disks that it has, and the sockets of those
// that it is to get.
func VM(ctx context.Context, vm qemu.Facts, sockets []string, ask AskBackend) []Finding {
	findings := within(vm.Name, vmMemory(vm), vmVersion(vm))
	if vm.Confined != "" {
		findings = append(findings, within(vm.Name, Finding{
			Name: "security policy", Level: Info,
			Detail: vm.Confined + " confines QEMU, and libvirt adds no rule for a disk's socket",
			Cure:   "if the VM hangs at its start, allow the socket as docs/libvirt.md shows",
		})...)
	}
	for _, disk := range vm.Disks {
		findings = append(findings, within("disk "+disk.Name, vmReconnect(vm, disk))...)
		if disk.Hooked && !vm.Running {
			findings = append(findings, within("disk "+disk.Name, Finding{Name: "sidecar", Level: Info, Detail: "libvirt's hook starts it with the domain"})...)
		} else if disk.Socket != "" {
			findings = append(findings, within("disk "+disk.Name, vmSocket(ctx, vm, disk, ask)...)...)
		}
	}
	for _, socket := range sockets {
		if _, has := vm.Disk(socket); !has {
			findings = append(findings, within("disk "+socket, vmSocket(ctx, vm, qemu.Attached{Socket: socket}, ask)...)...)
		}
	}
	return findings
}

// VMFailure reports an error of package qemu, whose text ends in its cure.
func VMFailure(subject, name string, err error) Finding {
	f := Finding{Subject: subject, Name: name, Level: Failure, Detail: err.Error()}
	if i := strings.LastIndex(f.Detail, "; "); i >= 0 {
		f.Detail, f.Cure = f.Detail[:i], f.Detail[i+2:]
	}
	return f
}

func within(subject string, findings ...Finding) []Finding {
	for i := range findings {
		findings[i].Subject = subject
	}
	return findings
}

func vmMemory(vm qemu.Facts) Finding {
	f := Finding{Name: "shared memory", Level: OK, Detail: "all of its RAM is shared"}
	if len(vm.Unshared) > 0 {
		f.Level, f.Detail, f.Cure = Failure, "its RAM is not shared: "+strings.Join(vm.Unshared, ", "), vm.SharingCure()
	}
	return f
}

func vmVersion(vm qemu.Facts) Finding {
	f := Finding{Name: "QEMU version", Level: OK, Detail: vm.Version.String()}
	switch {
	case vm.Version == qemu.Version{}:
		f.Level, f.Detail = Info, "unknown; 7.2 to 9.0 have a reconnect bug"
	case vm.Version.HasReconnectBug():
		f.Level = Warning
		f.Detail += " has the reconnect bug: a sidecar that restarts while the VM is paused or rebooting can leave the disk hung"
		f.Cure = "use QEMU 9.1 or later, or restart sidecars only while the guest runs; docs/qemu.md has a workaround"
	}
	return f
}

func vmReconnect(vm qemu.Facts, disk qemu.Attached) Finding {
	f := Finding{Name: "reconnect", Level: OK, Detail: "QEMU reconnects when the sidecar restarts"}
	switch {
	case disk.Dropped:
		f.Level, f.Detail, f.Cure = Warning, qemu.DroppedProblem, qemu.DroppedCure
	case disk.Reconnect == qemu.No:
		f.Level, f.Detail = Warning, "reconnect is off, so the disk hangs for good if its sidecar restarts"
		f.Cure = "add " + vm.Version.ReconnectOption() + " to its -chardev"
		if vm.Libvirt {
			f.Cure = "add <reconnect enabled='yes' timeout='1'/> to its <source>"
		}
	case disk.Reconnect == qemu.Unknown:
		f.Level, f.Detail = Info, "unknown: QMP does not tell, and the socket is on no command line that can be read here"
	}
	return f
}

// vmSocket checks both ends of a socket. A disk without a name is yet to come.
func vmSocket(ctx context.Context, vm qemu.Facts, disk qemu.Attached, ask AskBackend) []Finding {
	backend, err := ask(ctx, disk.Socket)
	findings := []Finding{vmSidecar(vm, disk, backend, err)}
	if !errors.As(err, new(*qemu.NoBackendError)) {
		findings = append(findings, vmAccess(vm, disk.Socket))
	}
	if backend.BlockSize != 0 {
		findings = append(findings, vmBlockSize(vm, disk, backend.BlockSize))
	}
	return findings
}

func vmSidecar(vm qemu.Facts, disk qemu.Attached, backend qemu.Backend, err error) Finding {
	f := Finding{Name: "sidecar", Level: OK, Detail: "answers on " + disk.Socket + ", and is free"}
	expected := vm.Running && disk.Name != ""
	switch {
	case err != nil:
		return VMFailure("", f.Name, err)
	case backend.Busy && expected && (backend.PeerPID == vm.PID || backend.PeerPID == 0 || vm.PID == 0):
		f.Detail = "serves a VM on " + disk.Socket
	case backend.Busy:
		f.Level, f.Detail, f.Cure = Failure, backend.InUse(), "detach it there, or give this VM a disk of its own"
	case expected:
		f.Level, f.Detail = Failure, "answers on "+disk.Socket+", but the VM is not connected to it"
		f.Cure = "see the findings on reconnect and socket access"
	}
	return f
}

func vmAccess(vm qemu.Facts, socket string) Finding {
	f := Finding{Name: "socket access", Level: Info, Detail: "QEMU's user is unknown; run this as root to check"}
	if vm.User == nil {
		return f
	}
	f.Level, f.Detail = OK, fmt.Sprintf("QEMU runs as %s, whom no permission bit keeps out", vm.User)
	var closed *qemu.ReachError
	if errors.As(vm.User.Reach(socket), &closed) {
		f.Level, f.Detail, f.Cure = Failure, closed.Problem, closed.Cure
	}
	return f
}

func vmBlockSize(vm qemu.Facts, disk qemu.Attached, size uint32) Finding {
	f := Finding{Name: "block size", Level: OK, Detail: fmt.Sprintf("%d bytes", size)}
	if size == 512 || !vm.SeaBIOS {
		return f
	}
	f.Level = Info
	f.Detail += ", which SeaBIOS cannot boot from"
	if disk.Boot {
		f.Level, f.Cure = Failure, "start the sidecar with --logical-block-size 512, or boot the VM with UEFI"
	} else {
		f.Detail += "; it serves as a data disk"
	}
	return f
}
