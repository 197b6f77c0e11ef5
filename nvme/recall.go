package nvme

import (
	"encoding/hex"
	"math/bits"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// QEMU's main loop waits while a backend that it has reconnected to says nothing. So a
// process that starts under a VM, and finds the target down, describes the disk from the
// record. I/O waits as in any outage, and the first controller must have that very volume.

// recallTime is how long the first attempts to connect get.
const recallTime = 2 * time.Second

// storedDisk is what a VM has been told of its disk.
type storedDisk struct {
	Identity string `json:"identity"`
	Name     string `json:"name"`
	UUID     string `json:"uuid"`
	NGUID    string `json:"nguid"`
	EUI64    string `json:"eui64"`
	OnlyAt   string `json:"only_at,omitempty"`

	Size              uint64 `json:"size,string"`
	BlockSize         uint32 `json:"block_size"`
	PhysicalBlockSize uint32 `json:"physical_block_size"`
	OptimalIOSize     uint32 `json:"optimal_io_size"`
	MaxDiscard        uint64 `json:"max_discard,string"`
	MaxWriteZeroes    uint64 `json:"max_write_zeroes,string"`
	DiscardAlignment  uint32 `json:"discard_alignment"`
	Queues            int    `json:"queues"`
	ReadOnly          bool   `json:"read_only,omitempty"`
	Reservations      bool   `json:"reservations,omitempty"`
}

// storedDisk returns the zero value unless a VM depends on the disk. It needs h.mu.
func (h *Host) storedDisk() storedDisk {
	if h.ns == nil || !h.own.stays {
		return h.recallable
	}
	ns, i := h.ns, h.info
	return storedDisk{
		Identity: ns.identity, Name: ns.name, OnlyAt: ns.onlyAt,
		UUID: hex.EncodeToString(ns.UUID[:]), NGUID: hex.EncodeToString(ns.NGUID[:]), EUI64: hex.EncodeToString(ns.EUI64[:]),
		Size: i.Size, BlockSize: i.BlockSize, PhysicalBlockSize: i.PhysicalBlockSize, OptimalIOSize: i.OptimalIOSize,
		MaxDiscard: i.MaxDiscard, MaxWriteZeroes: i.MaxWriteZeroes, DiscardAlignment: i.DiscardAlignment,
		Queues: i.MaxQueues, ReadOnly: i.ReadOnly, Reservations: h.reserving,
	}
}

// namespace returns false for a description that is missing or impossible.
func (d storedDisk) namespace(id uint32) (ns namespace, ok bool) {
	ns = namespace{id: id, name: d.Name, onlyAt: d.OnlyAt, identity: d.Identity}
	decodes := func(to []byte, text string) bool {
		raw, err := hex.DecodeString(text)
		return err == nil && len(raw) == len(to) && copy(to, raw) > 0
	}
	return ns, decodes(ns.UUID[:], d.UUID) && decodes(ns.NGUID[:], d.NGUID) && decodes(ns.EUI64[:], d.EUI64) &&
		d.BlockSize >= 512 && bits.OnesCount32(d.BlockSize) == 1 && d.Size%uint64(d.BlockSize) == 0 &&
		d.PhysicalBlockSize >= d.BlockSize && bits.OnesCount32(d.PhysicalBlockSize) == 1 && d.Queues > 0
}

// noteRecallable keeps the record's description, if the options still name that volume.
func (h *Host) noteRecallable(r record) {
	ns, ok := r.Disk.namespace(r.Volume.NamespaceID)
	if ok && r.Boot == h.boot && r.Volume.Subsystem == h.Subsystem && (h.NamespaceID == 0 || h.NamespaceID == ns.id) &&
		(h.Volume == "" || slices.Contains(ns.volumeIDs(), h.Volume)) {
		h.recallable, h.fenceTime = r.Disk, time.Duration(r.FenceTime)*time.Millisecond
	}
}

// recall defines the disk from the record once the first attempts have failed. It returns
// when that is due: 0 if it has been done. It needs h.mu.
func (h *Host) recall() instant {
	d := h.recallable
	switch due := h.started + recallTime; {
	case h.recalled:
		return 0
	case h.ns != nil || d == storedDisk{}:
		return never
	case h.sys.Now() < due && slices.ContainsFunc(h.paths, func(p *path) bool { return !p.tried }):
		return due
	}
	ns, _ := d.namespace(h.volume.NamespaceID)
	queues := min(d.Queues, h.Queues)
	h.ns, h.queues, h.recalled, h.reserving = &ns, make([]*queue, queues), true, d.Reservations && h.mayReserve()
	h.info = block.Info{
		Identity: d.Identity, Size: d.Size, BlockSize: d.BlockSize, PhysicalBlockSize: d.PhysicalBlockSize, OptimalIOSize: d.OptimalIOSize,
		MaxDiscard: d.MaxDiscard, MaxWriteZeroes: d.MaxWriteZeroes, DiscardAlignment: d.DiscardAlignment, SplitsRanges: true,
		ReadOnly: d.ReadOnly, MaxQueues: queues,
	}
	h.Logger.Warn("the target is out of reach, and a VM was using the disk: answering it from the state file; its I/O waits")
	h.publish()
	return 0
}
