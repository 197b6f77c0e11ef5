package hook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// A hot-plugged disk is in three places: the sidecar, the metadata and the VM's devices.
// The device comes last and goes first. So wherever a command is interrupted, each
// device is served here and on a migration's destination.

// undoLimit is the time that an undo gets after the command's own has run out.
const undoLimit = 30 * time.Second

// metadata is the sidecar in each of a domain's definitions. Either may be nil.
type metadata struct{ live, saved *qemu.Sidecar }

func readMetadata(ctx context.Context, domain *qemu.Domain) (m metadata, err error) {
	if m.live, err = domain.Sidecar(ctx, qemu.Live); err == nil {
		m.saved, err = domain.Sidecar(ctx, qemu.Saved)
	}
	return m, err
}

func diskIn(sidecar *qemu.Sidecar, name string) (qemu.SidecarDisk, bool) {
	if sidecar == nil {
		return qemu.SidecarDisk{}, false
	}
	return sidecar.Disk(name)
}

// FindDisk looks for a disk in a domain's metadata, by what a user calls it.
func FindDisk(ctx context.Context, domain *qemu.Domain, name string) (qemu.SidecarDisk, bool, error) {
	m, err := readMetadata(ctx, domain)
	disk, found := diskIn(m.live, name)
	if !found {
		disk, found = diskIn(m.saved, name)
	}
	return disk, found, err
}

// lockMetadata keeps other commands from a running domain's disks, and reads its metadata.
func (h Host) lockMetadata(ctx context.Context, domain *qemu.Domain) (m metadata, unlock func(), err error) {
	unlock = func() {}
	live, err := domain.Sidecar(ctx, qemu.Live)
	if live != nil {
		unlock, err = h.lock(ctx, live.Name, domain.Name())
	}
	if err != nil {
		return m, nil, err
	}
	if m, err = readMetadata(ctx, domain); err != nil {
		unlock()
	}
	return m, unlock, err
}

// Attach adds a disk to a running domain and its sidecar. device gives the queues.
func (h Host) Attach(ctx context.Context, domain *qemu.Domain, disk qemu.SidecarDisk, device qemu.Disk) (qemu.Attached, error) {
	old, unlock, err := h.lockMetadata(ctx, domain)
	if err != nil {
		return qemu.Attached{}, err
	}
	defer unlock()
	if err := old.checkAddition(domain, disk); err != nil {
		return qemu.Attached{}, err
	}
	device.Socket = old.live.Socket(disk.Name)
	if plugged, err := domain.Has(ctx, device.Socket); err != nil || plugged {
		return qemu.Attached{}, cmp.Or(err, fmt.Errorf("domain %s already has the disk %s", domain.Name(), disk.Name))
	}
	sidecar := h.api(old.live.Name)
	_, known := old.live.Disk(disk.Name)
	if !known {
		if err := sidecar.checkUnused(ctx, disk.Name); err != nil {
			return qemu.Attached{}, err
		}
	}

	var undo []func(context.Context) error
	record := func(scope qemu.Scope, was *qemu.Sidecar) error {
		undo = append(undo, func(ctx context.Context) error { return domain.SetSidecar(ctx, scope, was) })
		return domain.SetSidecar(ctx, scope, new(cmp.Or(was, &qemu.Sidecar{Name: old.live.Name}).With(disk)))
	}
	if !known {
		undo = append(undo, func(ctx context.Context) error { return sidecar.remove(ctx, disk.Name) })
	}
	if err = sidecar.serve(ctx, disk); err == nil {
		err = record(qemu.Live, old.live)
	}
	if err == nil && domain.Persistent {
		err = record(qemu.Saved, old.saved)
	}
	var added qemu.Attached
	if err == nil {
		added, err = qemu.Attach(ctx, domain, device)
	}
	if err != nil {
		return qemu.Attached{}, rollBack(ctx, domain, device.Socket, undo, err)
	}
	return added, nil
}

func (m metadata) checkAddition(domain *qemu.Domain, disk qemu.SidecarDisk) error {
	if m.live == nil {
		return fmt.Errorf("domain %s is not running with a sidecar of its own; add the disk to its definition with 'vhost-blk-rdma config libvirt --target --into', and start it", domain.Name())
	}
	if domain.Persistent && m.saved != nil && m.saved.Name != m.live.Name {
		return fmt.Errorf("the saved definition renames the sidecar from %s to %s; restart the domain first, or leave --persistent out", m.live.Name, m.saved.Name)
	}
	for _, sidecar := range []*qemu.Sidecar{m.live, m.saved} {
		if have, ok := diskIn(sidecar, disk.Name); ok && !slices.Equal(have.Settings, disk.Settings) {
			return fmt.Errorf("domain %s already has a disk %s with other settings; choose another name, or detach that one with --persistent", domain.Name(), disk.Name)
		}
	}
	return nil
}

// rollBack undoes the steps of an attach, unless the VM has the device or may yet get it.
func rollBack(ctx context.Context, domain *qemu.Domain, socket string, undo []func(context.Context) error, cause error) error {
	if errors.Is(cause, qemu.ErrUnfinished) {
		return cause
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	plugged, err := domain.Has(ctx, socket)
	if plugged {
		return cause
	}
	for i := len(undo) - 1; i >= 0 && err == nil; i-- {
		err = undo[i](ctx)
	}
	if err != nil {
		return fmt.Errorf("%w; it could not be undone (%w), so run detach", cause, err)
	}
	return cause
}

// Detach removes a disk of the metadata from a domain and its sidecar, and returns
// the socket that it had.
func (h Host) Detach(ctx context.Context, domain *qemu.Domain, name string) (socket string, err error) {
	m, unlock, err := h.lockMetadata(ctx, domain)
	if err != nil {
		return "", err
	}
	defer unlock()
	_, live := diskIn(m.live, name)
	_, saved := diskIn(m.saved, name)
	switch {
	case live:
		socket = m.live.Socket(name)
	case saved && domain.Persistent:
		socket = m.saved.Socket(name)
	case saved:
		return "", fmt.Errorf("domain %s is not running with the disk %s; use --persistent to take it out of the saved definition", domain.Name(), name)
	default:
		return "", fmt.Errorf("domain %s has no disk %s in its metadata; see 'virsh dumpxml'", domain.Name(), name)
	}
	if err := qemu.Detach(ctx, domain, socket); err != nil && !errors.As(err, new(*qemu.NoDiskError)) {
		return "", err
	}
	if saved && domain.Persistent {
		if err := domain.SetSidecar(ctx, qemu.Saved, new(m.saved.Without(name))); err != nil {
			return "", err
		}
	}
	if !live {
		return socket, nil
	}
	// The metadata goes last, since it is how a repeated command finds the disk.
	if err := h.api(m.live.Name).remove(ctx, name); err != nil {
		return "", err
	}
	return socket, domain.SetSidecar(ctx, qemu.Live, new(m.live.Without(name)))
}
