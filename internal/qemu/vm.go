package qemu

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

const (
	pollInterval = 50 * time.Millisecond
	// undoLimit is the time that an undo gets after the operation's own has run out.
	undoLimit = 15 * time.Second
	// askAgain spaces the requests to let go of a disk. A guest that is still
	// booting misses one; under PCI Express, a second within five seconds cancels it.
	askAgain = 10 * time.Second
)

// VM is a virtual machine, reached over QMP or through libvirt.
type VM interface {
	// Inspect changes nothing.
	Inspect(ctx context.Context) (Facts, error)
	// plug returns the disk's name in the VM. It leaves nothing behind if it fails.
	plug(ctx context.Context, d Disk) (string, error)
	// release asks the guest to let go of a disk, and does not wait.
	release(ctx context.Context, d Attached) error
	// holds reports whether the device is still there.
	holds(ctx context.Context, d Attached) (bool, error)
	// forget removes what outlives the device, and reports whether there was any.
	forget(ctx context.Context, socket string) (bool, error)
}

// Answer is a yes or no that may be out of reach.
type Answer int

// The answers.
const (
	Unknown Answer = iota
	No
	Yes
)

func answer(yes bool) Answer {
	if yes {
		return Yes
	}
	return No
}

// Facts is what matters about a VM to its disks.
type Facts struct {
	Name     string // for messages
	Libvirt  bool
	Running  bool // QEMU's process exists
	Paused   bool
	Version  Version
	PID      int      // 0 if unknown
	User     *User    // nil if unknown
	Confined string   // "apparmor" or "selinux", if libvirt applies either
	Unshared []string // the parts of its RAM that a sidecar cannot map
	SeaBIOS  bool
	// PlugReconnect says whether a disk plugged in now would really reconnect.
	PlugReconnect Answer
	Disks         []Attached
}

// Attached is a vhost-user-blk disk that a VM has.
type Attached struct {
	Name      string // QEMU's id, or libvirt's target such as vdb
	Socket    string // empty if QEMU does not tell
	Reconnect Answer
	Boot      bool // the firmware will try to boot from it
	// Dropped says that the XML asks to reconnect, and libvirt may not have told QEMU.
	Dropped bool
	// Hooked says that libvirt's hook runs its sidecar, so only while the domain runs.
	Hooked bool
}

// Disk finds the disk on a socket.
func (f Facts) Disk(socket string) (Attached, bool) {
	for _, d := range f.Disks {
		if sameSocket(d.Socket, socket) {
			return d, true
		}
	}
	return Attached{}, false
}

// SharingCure says how to share this VM's memory.
func (f Facts) SharingCure() string {
	if f.Libvirt {
		return "give the domain the <memoryBacking> that 'vhost-blk-rdma config libvirt' prints, then shut it down and start it"
	}
	return "start QEMU with the memory options that 'vhost-blk-rdma config qemu' prints"
}

// What to say of a disk whose reconnect was dropped.
const (
	DroppedProblem = "libvirt before 11.3 may drop reconnect from a hot-plugged disk, which then hangs for good if its sidecar restarts"
	DroppedCure    = "keep the disk in the saved definition, then shut the domain down and start it"
)

// Attach plugs a disk into a running VM.
func Attach(ctx context.Context, vm VM, d Disk) (Attached, error) {
	facts, err := vm.Inspect(ctx)
	if err == nil {
		err = checkAttach(ctx, vm, facts, d)
	}
	if err != nil {
		return Attached{}, err
	}
	name, err := vm.plug(ctx, d)
	return Attached{Name: name, Socket: d.Socket, Reconnect: facts.PlugReconnect, Dropped: facts.PlugReconnect != Yes}, err
}

func checkAttach(ctx context.Context, vm VM, facts Facts, d Disk) error {
	if have, ok := facts.Disk(d.Socket); ok {
		return fmt.Errorf("%s already has %s as %s", facts.Name, d.Socket, have.Name)
	}
	if !facts.Running {
		return fmt.Errorf("%s is not running; start it, or add the disk to its definition with 'vhost-blk-rdma config libvirt --into'", facts.Name)
	}
	if len(facts.Unshared) > 0 {
		return fmt.Errorf("%s does not share its memory (%s); %s", facts.Name, strings.Join(facts.Unshared, ", "), facts.SharingCure())
	}
	if err := checkFree(ctx, vm, facts, d.Socket); err != nil {
		return err
	}
	if facts.User == nil {
		return nil
	}
	return facts.User.Reach(d.Socket)
}

func checkFree(ctx context.Context, vm VM, facts Facts, socket string) error {
	// After a detach that the guest finished late, QEMU still holds the socket.
	if m, ok := vm.(*Monitor); ok {
		if removed, err := m.forget(ctx, socket); err != nil {
			return err
		} else if removed {
			awaitFree(ctx, socket)
		}
	}
	backend, err := AskBackend(ctx, socket)
	if err != nil {
		return err
	}
	if backend.Busy {
		return fmt.Errorf("%s; detach it there first, or give %s a disk of its own", backend.InUse(), facts.Name)
	}
	return nil
}

// Detach removes the disk on a socket, and returns once the device is gone.
func Detach(ctx context.Context, vm VM, socket string) error {
	facts, err := vm.Inspect(ctx)
	if err != nil {
		return err
	}
	d, found := facts.Disk(socket)
	if found && facts.Running {
		if facts.Paused {
			return fmt.Errorf("%s is paused, and only a running guest can let go of a disk; resume it first", facts.Name)
		}
		if err := unplug(ctx, vm, d); err != nil {
			return err
		}
	}
	removed, err := vm.forget(ctx, socket)
	switch {
	case err != nil:
		return err
	case found && facts.Running:
		awaitFree(ctx, socket)
		return nil
	case removed:
		return nil
	case found:
		return fmt.Errorf("%s is not running; use --persistent to take the disk out of its definition", facts.Name)
	}
	return &NoDiskError{facts, socket}
}

// NoDiskError says that a VM has no disk on a socket.
type NoDiskError struct {
	vm     Facts
	socket string
}

func (e *NoDiskError) Error() string {
	return fmt.Sprintf("%s has no disk on %s; %s", e.vm.Name, e.socket, listDisks(e.vm.Disks))
}

func listDisks(disks []Attached) string {
	if len(disks) == 0 {
		return "it has no vhost-user disk at all"
	}
	var sockets []string
	for _, d := range disks {
		sockets = append(sockets, d.Socket)
	}
	return "it has " + strings.Join(sockets, " and ")
}

// unplug trusts no reply: QEMU and libvirt both answer before the guest has acted.
func unplug(ctx context.Context, vm VM, d Attached) error {
	var asked time.Time
	var refusal error
	err := poll(ctx, func() (bool, error) {
		if held, err := vm.holds(ctx, d); err != nil || !held {
			return !held, err
		}
		if time.Since(asked) > askAgain {
			asked, refusal = time.Now(), vm.release(ctx, d)
			if refusal != nil && !strings.Contains(refusal.Error(), "process of unplug") {
				// The guest may have acted on an earlier request just now.
				if held, err := vm.holds(ctx, d); err != nil || held {
					return false, refusal
				}
			}
		}
		return false, nil
	})
	if err == nil || ctx.Err() == nil {
		return err
	}
	cause := "the guest may be booting, busy with the disk, or without PCI hot-plug"
	var gone *NoBackendError
	if _, err := AskBackend(context.WithoutCancel(ctx), d.Socket); errors.As(err, &gone) {
		cause = "its sidecar is not running, so start that"
	}
	return fmt.Errorf("the guest has not let go of %s in time, and the disk is still attached; %s; the request stands, so run detach again to finish", d.Name, cause)
}

// poll calls done until it reports true or fails, or ctx ends.
func poll(ctx context.Context, done func() (bool, error)) error {
	for wait := pollInterval; ; wait = min(wait*3/2, time.Second) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait):
		}
	}
}

// undo takes a half-done attach back, on a clock of its own, and returns cause.
func undo(ctx context.Context, vm VM, d Attached, cause error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	err := unplug(ctx, vm, d)
	if err == nil {
		_, err = vm.forget(ctx, d.Socket)
	}
	if err != nil {
		return fmt.Errorf("%w; it could not be undone, so run detach once the VM responds", cause)
	}
	return fmt.Errorf("%w; the VM is as it was", cause)
}
