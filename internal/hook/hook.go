// Package hook runs one sidecar for each libvirt domain whose metadata asks for it.
//
// libvirt calls [Host.Run] as root at each step of a domain's life, on a migration's
// destination too:
//
//	prepare  claim the sidecar's name, start its units, add the disks, wait for storage
//	start    open the socket folder to QEMU's group, which libvirt has chosen by now
//	release  stop the units and give the name up; this also follows a failed start
//
// libvirt waits for the hook, so the hook must never call libvirt. [Host.Attach] and
// [Host.Detach] do, and are for commands.
package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// Host is where the hook's and libvirt's files are.
type Host struct {
	Dir    string // the sidecars' folders and claims
	PIDDir string // libvirt's pid files
}

// ThisHost has the folders that the units and qemu:///system use.
func ThisHost() Host { return Host{Dir: qemu.SidecarDir, PIDDir: "/run/libvirt/qemu"} }

// Run does one operation of libvirt's. readXML returns the domain's XML.
func (h Host) Run(ctx context.Context, domain, operation string, readXML func() (string, error)) error {
	var step func(qemu.Definition) error
	switch operation {
	case "prepare":
		step = func(d qemu.Definition) error { return h.prepare(ctx, domain, *d.Sidecar) }
	case "start":
		step = h.admitQEMU
	case "release":
		return h.release(ctx, domain)
	default:
		return nil
	}
	text, err := readXML()
	if err != nil {
		return err
	}
	definition, err := qemu.ParseDefinition(text)
	if err != nil {
		return err
	}
	if err := definition.CheckSockets(); err != nil || definition.Sidecar == nil {
		return err
	}
	return step(definition)
}

func (h Host) prepare(ctx context.Context, domain string, sidecar qemu.Sidecar) error {
	// The domain does not run, so any sidecar of its own is left over from a libvirt that crashed.
	if err := h.release(ctx, domain); err != nil {
		return err
	}
	if err := h.claim(sidecar.Name, domain); err != nil {
		return err
	}
	err := startUnits(ctx, sidecar.Name)
	if err == nil {
		err = h.api(sidecar.Name).forgetPermanent(ctx)
	}
	if err == nil {
		err = h.api(sidecar.Name).serve(ctx, sidecar.Disks...)
	}
	if err != nil {
		return errors.Join(err, h.release(context.WithoutCancel(ctx), domain))
	}
	return nil
}

// admitQEMU lets QEMU's group into the socket folder. By default every VM has that
// group, so the sidecar also checks each connection against the domain's pid file.
func (h Host) admitQEMU(d qemu.Definition) error {
	dir := filepath.Join(h.Dir, d.Sidecar.Name)
	if d.User == nil {
		return os.Chmod(dir, 0o711)
	}
	if err := os.Chown(dir, -1, int(d.User.Groups[0])); err != nil {
		return err
	}
	return os.Chmod(dir, 0o710)
}

// release goes by the claims and not by the metadata. That may have been edited since
// the start, or be a clone's, and name a sidecar that serves another domain.
func (h Host) release(ctx context.Context, domain string) error {
	for _, name := range h.claimedBy(domain) {
		if err := stopUnits(ctx, name); err != nil {
			return err
		}
		if err := h.unclaim(name); err != nil {
			return fmt.Errorf("clean up after the sidecar %s: %w", name, err)
		}
	}
	return nil
}
