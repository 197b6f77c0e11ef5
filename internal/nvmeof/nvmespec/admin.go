package nvmespec

// DiscoveryNQN names a target's discovery controller.
const DiscoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

// MaxNQN is the length of the longest qualified name, in bytes.
const MaxNQN = 223

// The data of a Connect command. A refusal names one of these offsets.
const (
	ConnectBytes        = 1024
	ConnectControllerAt = 16
	ConnectSubsystemAt  = 256
	ConnectHostAt       = 512
)

// ConnectQueueSizeAt is an offset in the Connect command itself.
const ConnectQueueSizeAt = 44

// AnyController asks an admin queue's Connect for a new controller.
const AnyController = 0xffff

// Bits in the result of a successful Connect.
const (
	ConnectAuthenticate  = 1 << 17
	ConnectSecureChannel = 1 << 18
)

func fabrics(kind uint8) (e SQE) {
	e.Reset(OpFabrics, uint32(kind))
	return e
}

// Connect joins a queue of the given number of entries to a controller.
func Connect(queue uint16, entries int, keepAliveMS uint32) SQE {
	e := fabrics(FabricsConnect)
	e.SetDword(10, uint32(queue)<<16)
	e.SetDword(11, uint32(entries-1))
	e.SetDword(12, keepAliveMS)
	return e
}

// ConnectData goes with Connect. The names are at most MaxNQN long.
func ConnectData(hostID [16]byte, controller uint16, subsystem, host string) []byte {
	data := make([]byte, ConnectBytes)
	copy(data, hostID[:])
	le.PutUint16(data[ConnectControllerAt:], controller)
	copy(data[ConnectSubsystemAt:], subsystem)
	copy(data[ConnectHostAt:], host)
	return data
}

// RefusedField decodes the result of a Connect that failed with
// StatusConnectParameter: the offset of the field, in the data or in the command.
func RefusedField(result uint64) (offset uint16, inData bool) {
	return uint16(result), result>>16&1 != 0
}

// PropertyGet reads a controller property.
func PropertyGet(offset uint32) SQE {
	e := fabrics(FabricsPropertyGet)
	if offset == PropCAP {
		e.SetDword(10, 1) // eight bytes wide
	}
	e.SetDword(11, offset)
	return e
}

// PropertySet writes a controller property of four bytes.
func PropertySet(offset, value uint32) SQE {
	e := fabrics(FabricsPropertySet)
	e.SetDword(11, offset)
	e.SetDword(12, value)
	return e
}

// Authentication carries one DH-HMAC-CHAP message. kind is FabricsAuthSend or
// FabricsAuthReceive.
func Authentication(kind uint8, length int) SQE {
	const protocol, specific = 0xe9, 0x0101
	e := fabrics(kind)
	e.SetDword(10, protocol<<24|specific<<8)
	e.SetDword(11, uint32(length))
	return e
}

// Admin builds an admin command from its dwords, starting at dword 10.
func Admin(opcode uint8, nsid uint32, dwords ...uint32) (e SQE) {
	e.Reset(opcode, nsid)
	for i, v := range dwords {
		e.SetDword(10+i, v)
	}
	return e
}

// GetLog reads part of a log page, and so unmasks the event that belongs to it.
// length and offset are multiples of four.
func GetLog(page, specific uint8, offset uint64, length int) SQE {
	const everyNamespace = 0xffffffff
	nsid, dwords := uint32(everyNamespace), uint32(length/4-1)
	if page == LogDiscovery {
		nsid = 0
	}
	return Admin(AdminGetLogPage, nsid,
		uint32(page)|uint32(specific)<<8|dwords<<16, dwords>>16, uint32(offset), uint32(offset>>32))
}

// DiscardRange is the data of a Dataset Management command with one range.
type DiscardRange [16]byte

// SetDiscard makes e deallocate the given blocks, with r as its data.
func (e *SQE) SetDiscard(r *DiscardRange, lba uint64, blocks uint32) {
	const deallocate = 1 << 2
	e.SetDword(11, deallocate)
	le.PutUint32(r[0:], 0)
	le.PutUint32(r[4:], blocks)
	le.PutUint64(r[8:], lba)
}

// Capabilities is the CAP property.
type Capabilities uint64

// QueueEntries is the size of the largest I/O queue.
func (c Capabilities) QueueEntries() int { return int(uint16(c)) + 1 }

// ReadyHalfSeconds is how long the controller may take to become ready.
func (c Capabilities) ReadyHalfSeconds() int { return int(uint8(c >> 24)) }

// PageShift is the base-2 logarithm of the smallest memory page, the unit of
// transfer limits.
func (c Capabilities) PageShift() uint { return 12 + uint(c>>48&0xf) }

// AllCommandSets is the value of CC.CSS that makes namespaces of every kind
// visible, or 0 for a controller that has only the NVM command set.
func (c Capabilities) AllCommandSets() uint32 {
	if c>>43&1 != 0 {
		return 6 << 4
	}
	return 0
}
