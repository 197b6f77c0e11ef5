package vhostuser

import (
	"encoding/binary"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// The wire format, as in QEMU's docs/interop/vhost-user.rst. Numbers travel in
// the host's byte order.
var wire = binary.NativeEndian

type request uint32

const (
	getFeatures         request = 1
	setFeatures         request = 2
	setOwner            request = 3
	resetOwner          request = 4
	setMemTable         request = 5
	setLogBase          request = 6
	setLogFD            request = 7
	setVringNum         request = 8
	setVringAddr        request = 9
	setVringBase        request = 10
	getVringBase        request = 11
	setVringKick        request = 12
	setVringCall        request = 13
	setVringErr         request = 14
	getProtocolFeatures request = 15
	setProtocolFeatures request = 16
	getQueueNum         request = 17
	setVringEnable      request = 18
	setBackendReqFD     request = 21
	iotlbMessage        request = 22
	getConfig           request = 24
	setConfig           request = 25
	getInflightFD       request = 31
	setInflightFD       request = 32
	getMaxMemSlots      request = 36
	addMemReg           request = 37
	remMemReg           request = 38
	setDeviceStateFD    request = 42
	checkDeviceState    request = 43

	backendConfigChange request = 2 // on the backend channel
)

const (
	flagVersion   = 1
	versionMask   = 3
	flagReply     = 1 << 2
	flagNeedReply = 1 << 3

	headerSize = 12
	maxPayload = 4096
	maxFDs     = 32 // QEMU sends at most 8, Rust front ends 32
	maxConfig  = 256

	// mmioConfigOffset is where virtio-mmio has the configuration space, and where
	// older releases of cloud-hypervisor ask for it. It can mean nothing else.
	mmioConfigOffset = 0x100
	capacitySize     = 8 // the configuration's first field

	// maxRings is all that SET_VRING_KICK and SET_VRING_CALL can tell apart.
	maxRings      = 256
	ringIndexMask = maxRings - 1
	ringNoFD      = 1 << 8
	ringFlagLog   = 1
)

const (
	featureLogAll         = 1 << 26
	featureProtocol       = 1 << 30
	featureVersion1       = 1 << 32
	featureAccessPlatform = 1 << 33

	transportFeatures = featureLogAll | featureProtocol | featureVersion1 | featureAccessPlatform |
		virtq.FeatureIndirect | virtq.FeatureEventIdx
)

// STATUS is left out because QEMU 7.2 resets the status before it stops the
// rings, and RESET_DEVICE because every front end stops them anyway.
const (
	protocolMultiqueue  = 1 << 0
	protocolLogShmFD    = 1 << 1
	protocolReplyAck    = 1 << 3
	protocolBackendReq  = 1 << 5
	protocolConfig      = 1 << 9
	protocolInflight    = 1 << 12
	protocolMemSlots    = 1 << 15
	protocolDeviceState = 1 << 19

	protocolFeatures = protocolMultiqueue | protocolLogShmFD | protocolReplyAck | protocolBackendReq |
		protocolConfig | protocolInflight | protocolMemSlots | protocolDeviceState
)

type header struct {
	Request     request
	Flags, Size uint32
}

type vringState struct{ Index, Num uint32 }

type vringAddr struct {
	Index, Flags      uint32
	Desc, Used, Avail guestmem.FrontendAddr
	Log               guestmem.GuestAddr
}

type memoryHeader struct{ Count, _ uint32 }

type memoryRegion struct {
	Guest    guestmem.GuestAddr
	Size     uint64
	Frontend guestmem.FrontendAddr
	Offset   uint64
}

func (r memoryRegion) layout() guestmem.Layout {
	return guestmem.Layout{Guest: r.Guest, Frontend: r.Frontend, Offset: r.Offset, Size: r.Size}
}

type singleRegion struct {
	_      uint64
	Region memoryRegion
}

type logRange struct{ Size, Offset uint64 }

type stateTransfer struct{ Direction, Phase uint32 }

const (
	transferSave = 0
	transferLoad = 1
	phaseStopped = 0

	// In replies.
	transferFailed = 1
	transferNoFD   = 1 << 8 // the front end's descriptor is used
)

type configHeader struct{ Offset, Size, Flags uint32 }

// inflightRange is followed by four bytes of padding, except from front ends
// that pack it.
type inflightRange struct {
	Size, Offset     uint64
	Queues, RingSize uint16
}

func (r request) String() string {
	if h, ok := handlers[r]; ok {
		return h.name
	}
	return fmt.Sprintf("message %d", uint32(r))
}
