package localdisk

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/presence"
)

// These methods are for jobs, which may block.

// bulkWrite is longer than the pieces in which a move repeats a guest's writes.
const bulkWrite = 256 << 10

// Execute serves a request on the caller's goroutine.
func (d *disk) Execute(r *block.Request) error {
	err := (&executor{disk: d}).execute(r)
	if err == nil && r.Op == block.OpWrite && r.Length >= bulkWrite && !d.direct() {
		// Storage then works during the copy, and not only in the flush after it. That still reports any error.
		_ = unix.SyncFileRange(d.fd, int64(r.Offset), int64(r.Length), unix.SYNC_FILE_RANGE_WRITE)
	}
	return err
}

// Hole is the number of bytes from offset, up to length, that are a hole.
func (d *disk) Hole(offset, length uint64) uint64 {
	data, err := unix.Seek(d.fd, int64(offset), unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		end, _ := d.length() // what was cut off is no hole
		data, err = int64(max(end, offset)), nil
	}
	if err != nil {
		return 0
	}
	return min(uint64(data)-offset, length)
}

// Data is the same for what is no hole. It may search to the end of the file.
func (d *disk) Data(offset, length uint64) uint64 {
	if end, err := unix.Seek(d.fd, int64(offset), unix.SEEK_HOLE); err == nil && uint64(end) > offset {
		return min(uint64(end)-offset, length)
	}
	return length
}

// Announce shows other sidecars that a VM has the file, even a paused one.
func (d *disk) Announce(present, writes bool) {
	if presence.Withdraw(d.fd); present {
		presence.Announce(d.fd, writes && !d.info.ReadOnly)
	}
}

// OtherVMs tells whether other sidecars' VMs have the file attached, even if they are paused.
func (d *disk) OtherVMs() (readers, writers bool) { return presence.Others(d.fd) }

// VolumeNames have no device number, since those differ between hosts and boots.
func (d *disk) VolumeNames() [2]string { return d.names }

// Stamp changes when anybody writes the file, even with an old time. A block device has none.
func (d *disk) Stamp() uint64 {
	var st unix.Stat_t
	if d.isDevice || unix.Fstat(d.fd, &st) != nil {
		return 0
	}
	return uint64(st.Ctim.Nano())
}

// Execute makes the null disk read as zeroes to a job.
func (null) Execute(r *block.Request) error {
	for i := 0; r.Op == block.OpRead && i < len(r.Segments); i++ {
		clear(r.Segments[i].Data)
	}
	return nil
}

func (null) Hole(_, length uint64) uint64 { return length }
func (null) Data(_, _ uint64) uint64      { return 0 }
