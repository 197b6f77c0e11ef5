package frontend

import (
	"encoding/binary"
	"fmt"
)

// These definitions repeat the server's on purpose. A client that shared them
// would share its mistakes.

// MessageType is the request field of a vhost-user message.
type MessageType uint32

// The messages that a front end sends, as in vhost-user.rst.
const (
	GetFeatures         MessageType = 1
	SetFeatures         MessageType = 2
	SetOwner            MessageType = 3
	ResetOwner          MessageType = 4
	SetMemTable         MessageType = 5
	SetLogBase          MessageType = 6
	SetVringNum         MessageType = 8
	SetVringAddr        MessageType = 9
	SetVringBase        MessageType = 10
	GetVringBase        MessageType = 11
	SetVringKick        MessageType = 12
	SetVringCall        MessageType = 13
	SetVringErr         MessageType = 14
	GetProtocolFeatures MessageType = 15
	SetProtocolFeatures MessageType = 16
	GetQueueNum         MessageType = 17
	SetVringEnable      MessageType = 18
	SetBackendReqFD     MessageType = 21
	GetConfig           MessageType = 24
	SetConfig           MessageType = 25
	GetInflightFD       MessageType = 31
	SetInflightFD       MessageType = 32
	ResetDevice         MessageType = 34
	GetMaxMemSlots      MessageType = 36
	AddMemReg           MessageType = 37
	RemMemReg           MessageType = 38
	SetDeviceStateFD    MessageType = 42
	CheckDeviceState    MessageType = 43
)

// backendConfigChange is the only message that we take on the backend channel.
const backendConfigChange MessageType = 2

var messageNames = map[MessageType]string{
	GetFeatures: "GET_FEATURES", SetFeatures: "SET_FEATURES", SetOwner: "SET_OWNER", ResetOwner: "RESET_OWNER",
	SetMemTable: "SET_MEM_TABLE", SetLogBase: "SET_LOG_BASE", SetVringNum: "SET_VRING_NUM",
	SetVringAddr: "SET_VRING_ADDR", SetVringBase: "SET_VRING_BASE", GetVringBase: "GET_VRING_BASE",
	SetVringKick: "SET_VRING_KICK", SetVringCall: "SET_VRING_CALL", SetVringErr: "SET_VRING_ERR",
	GetProtocolFeatures: "GET_PROTOCOL_FEATURES", SetProtocolFeatures: "SET_PROTOCOL_FEATURES",
	GetQueueNum: "GET_QUEUE_NUM", SetVringEnable: "SET_VRING_ENABLE", SetBackendReqFD: "SET_BACKEND_REQ_FD",
	GetConfig: "GET_CONFIG", SetConfig: "SET_CONFIG", GetInflightFD: "GET_INFLIGHT_FD",
	SetInflightFD: "SET_INFLIGHT_FD", ResetDevice: "RESET_DEVICE", GetMaxMemSlots: "GET_MAX_MEM_SLOTS",
	AddMemReg: "ADD_MEM_REG", RemMemReg: "REM_MEM_REG",
	SetDeviceStateFD: "SET_DEVICE_STATE_FD", CheckDeviceState: "CHECK_DEVICE_STATE",
}

func (t MessageType) String() string {
	if name, ok := messageNames[t]; ok {
		return name
	}
	return fmt.Sprintf("message %d", uint32(t))
}

// The bits of a message's flags.
const (
	FlagVersion   = 1
	FlagReply     = 4
	FlagNeedReply = 8
)

// The virtio and vhost feature bits.
const (
	FeatureSizeMax     = 1 << 1
	FeatureSegMax      = 1 << 2
	FeatureReadOnly    = 1 << 5
	FeatureBlockSize   = 1 << 6
	FeatureFlush       = 1 << 9
	FeatureTopology    = 1 << 10
	FeatureMQ          = 1 << 12
	FeatureDiscard     = 1 << 13
	FeatureWriteZeroes = 1 << 14
	FeatureLogAll      = 1 << 26
	FeatureIndirect    = 1 << 28
	FeatureEventIdx    = 1 << 29
	FeatureProtocol    = 1 << 30
	FeatureVersion1    = 1 << 32

	wantedFeatures = FeatureSizeMax | FeatureSegMax | FeatureReadOnly | FeatureBlockSize | FeatureFlush |
		FeatureTopology | FeatureMQ | FeatureDiscard | FeatureWriteZeroes | FeatureIndirect | FeatureEventIdx |
		FeatureProtocol | FeatureVersion1
)

// The protocol feature bits.
const (
	ProtocolMQ         = 1 << 0
	ProtocolLog        = 1 << 1
	ProtocolReplyAck   = 1 << 3
	ProtocolBackendReq = 1 << 5
	ProtocolConfig     = 1 << 9
	ProtocolInflight   = 1 << 12
	ProtocolMemSlots   = 1 << 15

	wantedProtocol = ProtocolMQ | ProtocolLog | ProtocolReplyAck | ProtocolBackendReq | ProtocolConfig |
		ProtocolInflight | ProtocolMemSlots
)

const (
	// SectorSize is virtio-blk's unit of address, whatever the block size.
	SectorSize = 512
	// MaxQueues is the most that the eight-bit ring index of a message allows.
	MaxQueues = 256
	// MaxQueueSize is the largest split ring.
	MaxQueueSize = 32768
	// MaxTableRegions is the most regions in one SET_MEM_TABLE.
	MaxTableRegions = 8

	pageSize   = 4096
	configSize = 57 // what QEMU asks for
)

// Both virtio 1 and the hosts that we run on are little-endian.
var le = binary.LittleEndian

// Payload lays out fixed-size values, such as uint32, uint64 and []byte, one
// after another. It panics on any other.
func Payload(fields ...any) []byte {
	var b []byte
	for _, field := range fields {
		var err error
		if b, err = binary.Append(b, le, field); err != nil {
			panic(err)
		}
	}
	return b
}

// Config is the disk as a guest's driver sees it. Sizes are in bytes. A limit
// whose feature was not negotiated is 0.
type Config struct {
	Size                       uint64
	BlockSize                  uint32
	PhysicalBlockSize          uint32
	OptimalIOSize              uint64
	MaxSegmentSize             uint32
	MaxSegments                int
	Queues                     int
	MaxDiscard, MaxWriteZeroes uint64
	ReadOnly                   bool
}

// parseConfig reads struct virtio_blk_config (virtio 1.2, 5.2.4).
func parseConfig(b []byte, features uint64) Config {
	field := func(feature uint64, offset int) uint32 {
		if features&feature == 0 {
			return 0
		}
		return le.Uint32(b[offset:])
	}
	blockSize := max(field(FeatureBlockSize, 20), SectorSize)
	return Config{
		Size:              le.Uint64(b) * SectorSize,
		MaxSegmentSize:    field(FeatureSizeMax, 8),
		MaxSegments:       int(field(FeatureSegMax, 12)),
		BlockSize:         blockSize,
		PhysicalBlockSize: blockSize << uint8(field(FeatureTopology, 24)),
		OptimalIOSize:     uint64(field(FeatureTopology, 28)) * uint64(blockSize),
		Queues:            int(field(FeatureMQ, 32) >> 16),
		MaxDiscard:        uint64(field(FeatureDiscard, 36)) * SectorSize,
		MaxWriteZeroes:    uint64(field(FeatureWriteZeroes, 48)) * SectorSize,
		ReadOnly:          features&FeatureReadOnly != 0,
	}
}
