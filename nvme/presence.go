package nvme

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/presence"
)

// openPresence opens the volume's lock file once more. It returns nil where that fails, which
// a VM that writes finds out by other means.
func (h *Host) openPresence() *flockFile {
	h.mu.Lock()
	known := h.ns != nil
	h.mu.Unlock()
	if sys, isReal := h.sys.(*realSystem); isReal && known {
		if file, err := sys.openLock(h.lockPath()); err == nil {
			return &file
		}
	}
	return nil
}

func (h *Host) announce(writes bool) {
	file := h.openPresence()
	if file != nil {
		presence.Announce(int(file.Fd()), writes)
	}
	h.setPresence(file)
}

func (h *Host) setPresence(file *flockFile) {
	if old := h.presence.Swap(file); old != nil {
		_ = old.Close()
	}
}

// OtherVMs tells whether VMs on this machine have the volume attached, even if they are
// paused. Call it before Attach.
func (h *Host) OtherVMs() (readers, writers bool) {
	file := h.openPresence()
	if file == nil {
		return false, false
	}
	defer file.Close()
	return presence.Others(int(file.Fd()))
}
