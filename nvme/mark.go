package nvme

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// A volume whose first block has a [mark.Mark] is not served. The host looks when it opens
// the volume, and again whenever a VM takes it: the disk may have moved in between.

// markPatience is how long one look waits for the target's disk.
const markPatience = time.Second

// VolumeNames are the namespace's identifier and its place in its subsystem, which are the
// same on every host and path. Call it after Ready.
func (h *Host) VolumeNames() [2]string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return mark.Names{h.ns.name, fmt.Sprint(h.Subsystem, "/", h.ns.id)}
}

// ChecksMarks tells whether a VM's I/O waits until the first block has shown no mark.
func (h *Host) ChecksMarks() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.exclusive() && !slices.ContainsFunc(h.paths, func(p *path) bool { return p.controller != nil && p.controller.control == nil })
}

// readFirstBlock returns nil while no path reaches the namespace. It needs h.mu.
func (h *Host) readFirstBlock() (read *controlCommand) {
	var best *controller
	for _, p := range h.paths {
		switch c := p.controller; {
		case c == nil || !c.usable():
		case c.control == nil:
			read = &controlCommand{done: true} // the target has no queue to spare
		case best == nil || c.rank() < best.rank():
			best = c
		}
	}
	if best == nil {
		return read
	}
	e := spec.Admin(spec.IORead, best.ns.id)
	e.SetRange(0, 1, 0)
	return h.post(best, h.IOTimeout, e, make([]byte, best.ns.BlockSize))
}

// checkMark lets a volume pass that does not answer at once, since a VM may be frozen meanwhile.
func (h *Host) checkMark(ctx context.Context) error {
	h.mu.Lock()
	read, deadline := h.readFirstBlock(), h.sys.Now()+markPatience
	h.mu.Unlock()
	if read == nil {
		return nil
	}
	var answered bool
	err := h.waitFor(ctx, func() instant {
		answered = read.done && read.err == nil
		return min(deadline, when(read.done))
	})
	if !answered {
		return err
	}
	return mark.Check(read.data, h.VolumeNames())
}

// checkMarkUnowned is for the start of a VM that will not take the volume.
func (h *Host) checkMarkUnowned() error {
	h.mu.Lock()
	looks := h.ns != nil && !h.exclusive() && !h.AcceptMarked
	h.mu.Unlock()
	if !looks {
		return nil
	}
	return h.checkMark(context.Background())
}

// checkMark is the last step in taking the volume, so nobody can mark it afterwards.
func (k *claimLoop) checkMark() (unmarked bool, err error) {
	h := k.host
	if k.claim.State == claimOwned || h.AcceptMarked && !k.hasHeld {
		return true, nil
	}
	h.mu.Lock()
	read, deadline := k.lastRead, h.sys.Now()+markPatience
	if read == nil {
		read = h.readFirstBlock()
	}
	h.mu.Unlock()
	if read == nil {
		return false, nil
	}
	var done bool
	_ = h.waitOn(context.Background(), k.sleeper, func() instant {
		done = read.done
		return min(deadline, when(done || h.closing || h.own.requested != k.requested))
	})
	var status spec.Status
	switch {
	case !done:
		k.markRead = read
		return false, nil
	case read.err == nil:
		if marked := mark.Check(read.data, h.VolumeNames()); marked != nil {
			return false, k.wait("", marked.Error())
		}
		return true, nil
	case errors.As(read.err, &status) && status.MediaError():
		return true, nil // one bad block must not cost the VM its whole disk
	}
	return false, read.err
}
