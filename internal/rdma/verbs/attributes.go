package verbs

// Attributes is what ibv_query_device reports, before it is corrected for the driver.
type Attributes struct {
	Vendor                                                   uint32
	Flags                                                    uint32 // device_cap_flags
	MaxWork, MaxSGEs, MaxCompletions, MaxRegions, MaxWindows int
}

// Bits of Attributes.Flags.
const (
	CapWindow   = 1 << 17
	CapWindow2A = 1 << 23
	CapWindow2B = 1 << 24
)

// Values of Attributes.Vendor.
const (
	VendorMellanox = 0x02c9
	vendorSoftRoCE = 0xffffff // 0 before Linux 5.5
)

// The room that mlx5, the most generous of devices, sets aside for each entry of a send queue.
const (
	WorkBytes     = 320  // a window bind and MaxSGEs parts
	ListWorkBytes = 1024 // a list key's MaxListEntries
)

// Info fills in the limits that the attributes imply.
func (a Attributes) Info() Info {
	info := Info{
		MaxWork: a.MaxWork, MaxSGEs: a.MaxSGEs, MaxCompletions: a.MaxCompletions, MaxRegions: a.MaxRegions, MaxWindows: a.MaxWindows,
		// irdma has type 2 windows, and sets only the oldest of these bits.
		Windows: a.Flags&(CapWindow|CapWindow2A|CapWindow2B) != 0,
	}
	if a.Vendor == VendorMellanox {
		// It counts blocks of 64 bytes, and refuses a queue whose entries need more of them.
		const blockBytes = 64
		info.MaxWork, info.MaxListWork = a.MaxWork*blockBytes/WorkBytes, a.MaxWork*blockBytes/ListWorkBytes
	}
	return info
}

// windowsHoldQueuePair tells whether destroying a queue pair that has windows bound
// would wait for them. Soft-RoCE waits 50 s, and then reports success.
func (a Attributes) windowsHoldQueuePair() bool { return a.Vendor == vendorSoftRoCE || a.Vendor == 0 }
