// Package virtioblk is the virtio block device (virtio 1.2, 5.2): its features,
// its configuration space, and the framing of its requests.
package virtioblk

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Feature bits. SIZE_MAX is left out because drivers disagree about it, and
// CONFIG_WCE because no front end tells a restarted backend its value.
const (
	featureSegMax      = 1 << 2
	featureReadOnly    = 1 << 5
	featureBlockSize   = 1 << 6
	featureFlush       = 1 << 9
	featureTopology    = 1 << 10
	featureMultiqueue  = 1 << 12
	featureDiscard     = 1 << 13
	featureWriteZeroes = 1 << 14
)

const (
	sectorShift = 9 // sectors have 512 bytes, whatever the block size
	serialSize  = 20

	// segMax fills QEMU's default ring of 128. Guests read it before we learn
	// the ring's size, and Linux does not clamp it.
	segMax = 126
)

var le = binary.LittleEndian

// config mirrors struct virtio_blk_config.
type config struct {
	Capacity               uint64
	SizeMax, SegMax        uint32
	Geometry               [4]byte
	BlockSize              uint32
	PhysicalBlockExp       uint8
	AlignmentOffset        uint8
	MinIOSize              uint16
	OptIOSize              uint32
	Writeback, _           uint8
	NumQueues              uint16
	MaxDiscardSectors      uint32
	MaxDiscardSeg          uint32
	DiscardSectorAlignment uint32
	MaxWriteZeroesSectors  uint32
	MaxWriteZeroesSeg      uint32
	WriteZeroesMayUnmap    uint8
	_                      [3]byte
}

// Disk is a block device as one driver sees it.
type Disk struct {
	info    block.Info
	serial  [serialSize]byte
	changes block.Flags // of every request that modifies the disk

	knowsBlockSize bool
}

// CheckSerial refuses a serial number that a guest could not read whole.
func CheckSerial(serial string) error {
	if len(serial) > serialSize {
		return fmt.Errorf("the serial number %q has %d bytes: shorten it to %d", serial, len(serial), serialSize)
	}
	return nil
}

// NewDisk returns the disk for a driver that has accepted the given features.
func NewDisk(info block.Info, serial string, accepted uint64) Disk {
	// The configuration space counts sectors in 32 bits, and Linux turns them
	// into bytes in as many.
	most := uint64(math.MaxInt32)
	info.MaxDiscard = min(info.MaxDiscard, most) &^ uint64(info.BlockSize-1)
	info.MaxWriteZeroes = min(info.MaxWriteZeroes, most) &^ uint64(info.BlockSize-1)
	d := Disk{info: info, knowsBlockSize: accepted&featureBlockSize != 0}
	copy(d.serial[:], serial)
	if accepted&featureFlush == 0 {
		d.changes = block.Durable // this driver will never flush
	}
	return d
}

// CheckDriver tells if the driver will take the disk's blocks for smaller than they
// are, as every guest of Firecracker does.
func (d *Disk) CheckDriver() error {
	if d.knowsBlockSize || d.info.BlockSize == 1<<sectorShift {
		return nil
	}
	return fmt.Errorf("the guest is not told that the disk has blocks of %d bytes, so its smaller requests will fail: %s", d.info.BlockSize, cureSectors)
}

const cureSectors = "serve the disk with --logical-block-size 512"

// Features are the ones to offer.
func (d *Disk) Features() uint64 {
	f := uint64(featureSegMax | featureBlockSize | featureFlush | featureTopology | featureMultiqueue)
	if d.info.ReadOnly {
		return f | featureReadOnly
	}
	if d.info.MaxDiscard != 0 {
		f |= featureDiscard
	}
	if d.info.MaxWriteZeroes != 0 {
		f |= featureWriteZeroes
	}
	return f
}

// Config returns the configuration space.
func (d *Disk) Config(queues uint16) []byte {
	perPhysical := max(d.info.PhysicalBlockSize/d.info.BlockSize, 1)
	c := config{
		Capacity:               d.info.Size >> sectorShift,
		SegMax:                 segMax,
		BlockSize:              d.info.BlockSize,
		PhysicalBlockExp:       uint8(bits.Len32(perPhysical) - 1),
		MinIOSize:              uint16(min(perPhysical, 1<<15)),
		OptIOSize:              d.info.OptimalIOSize / d.info.BlockSize,
		Writeback:              1,
		NumQueues:              queues,
		MaxDiscardSectors:      uint32(d.info.MaxDiscard >> sectorShift),
		MaxDiscardSeg:          1,
		DiscardSectorAlignment: max(d.info.DiscardAlignment, d.info.BlockSize) >> sectorShift,
		MaxWriteZeroesSectors:  uint32(d.info.MaxWriteZeroes >> sectorShift),
		MaxWriteZeroesSeg:      1,
	}
	if d.info.MaxDiscard != 0 {
		c.WriteZeroesMayUnmap = 1
	}
	space, _ := binary.Append(nil, le, c) // cannot fail: the size is fixed
	return space
}
