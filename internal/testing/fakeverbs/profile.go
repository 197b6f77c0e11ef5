package fakeverbs

import (
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// Profiles give a NIC the limits, quirks and refusals of a driver, as read from the
// sources of Linux and rdma-core. Limits that firmware reports are typical values.
var Profiles = map[string]func(*NIC){
	// A ConnectX-5. Package fakemlx5 adds its library.
	"mlx5": func(n *NIC) {
		n.report(verbs.Attributes{
			Vendor: verbs.VendorMellanox, Flags: verbs.CapWindow | verbs.CapWindow2B,
			MaxWork: 1 << 15, MaxSGEs: 30, MaxCompletions: 1<<22 - 1, MaxRegions: 1 << 24, MaxWindows: 1 << 24,
		})
		n.Info.ODP, n.Info.ImplicitODP = true, true
		n.MaxInline, n.VendorError = 828, 0x88
	},
	// An E810 in RoCE mode. It has type 2 windows without saying so. Its interface
	// has no link-local address, which leaves the first GID empty.
	"irdma": func(n *NIC) {
		n.report(verbs.Attributes{
			Vendor: 0x8086, Flags: verbs.CapWindow,
			MaxWork: 4063, MaxSGEs: 13, MaxCompletions: 1<<20 - 2, MaxRegions: 1<<22 - 2, MaxWindows: 1<<22 - 2,
		})
		n.Ports[0].GIDs = []verbs.GID{{Index: 1, RoCEv2: true}}
		n.MaxInline, n.VendorError = 101, 0x1_0006
	},
	// A NetXtreme-E. The kernel claims windows that the library lacks, and firmware
	// that is out of keys answers EIO.
	"bnxt_re": func(n *NIC) {
		n.report(verbs.Attributes{
			Vendor: 0x14e4, Flags: verbs.CapWindow | verbs.CapWindow2B,
			MaxWork: 65406, MaxSGEs: 6, MaxCompletions: 1<<20 - 1, MaxRegions: 256 << 10, MaxWindows: 256 << 10,
		})
		n.Flaws.WindowsMissing = true
		n.MaxInline, n.NoRegions = 96, unix.EIO
	},
}

func (n *NIC) report(a verbs.Attributes) {
	name := n.Info.Name
	n.Info = a.Info()
	n.Info.Name, n.Info.NUMANode = name, -1
}
