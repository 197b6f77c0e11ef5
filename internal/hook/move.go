package hook

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// DomainOf names the domain for which the hook serves a socket. It is empty for any other socket.
func (h Host) DomainOf(socket string) string {
	if dir := filepath.Dir(socket); filepath.Dir(dir) == h.Dir {
		return h.claimant(filepath.Base(dir))
	}
	return ""
}

// NoteMove gives a disk that has moved its new settings in a running domain's metadata: in
// the live definition, which a migration carries, and in the saved one.
func (h Host) NoteMove(ctx context.Context, domain *qemu.Domain, name string, values map[string][]string) error {
	m, unlock, err := h.lockMetadata(ctx, domain)
	if err != nil {
		return err
	}
	defer unlock()
	note := func(scope qemu.Scope, sidecar *qemu.Sidecar) error {
		if sidecar == nil {
			return nil
		}
		i := slices.IndexFunc(sidecar.Disks, func(d qemu.SidecarDisk) bool { return d.Name == name })
		if i < 0 {
			return nil
		}
		sidecar.Disks[i] = sidecar.Disks[i].WithValues(values)
		return domain.SetSidecar(ctx, scope, sidecar)
	}
	persistent, err := domain.IsSaved(ctx)
	if persistent {
		err = note(qemu.Saved, m.saved)
	}
	return errors.Join(err, note(qemu.Live, m.live))
}
