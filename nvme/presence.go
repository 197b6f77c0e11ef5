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

// Announce lets other processes on this machine see that a VM has the volume, even a paused one.
func (h *Host) Announce(present, writes bool) {
	var file *flockFile
	if present {
		file = h.openPresence()
	}
	if file != nil {
		presence.Announce(int(file.Fd()), writes && !h.Info().ReadOnly)
	}
	if old := h.presence.Swap(file); old != nil {
		_ = old.Close()
	}
}

// OtherVMs tells what has been announced, by this host too.
func (h *Host) OtherVMs() (readers, writers bool) {
	file := h.openPresence()
	if file == nil {
		return false, false
	}
	defer file.Close()
	return presence.Others(int(file.Fd()))
}
