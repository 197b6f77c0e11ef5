package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

const (
	// leastMRShare keeps the chunks of a 16 GiB guest at 64 MiB or less.
	leastMRShare = 1024
	// queueWindows is the most that an I/O queue of the default size takes.
	queueWindows = 4 * nvme.DefaultQueueSize
	// leastQueues is how many such queues a host with a few VMs has.
	leastQueues = 32
	// queueWork covers such a queue's sends and the finished ones that are not reported yet.
	// Each window adds a bind and a revocation.
	queueWork = 2 * nvme.DefaultQueueSize
)

// limits says what the device has room for, and warns where the default settings need more.
func limits(d rdmaclient.DeviceReport) []Finding {
	l := d.Limits
	if l == (rdmaclient.DeviceLimits{}) { // the device could not be opened
		return nil
	}
	windows := slices.ContainsFunc(d.Modes, func(v rdmaclient.Verdict) bool {
		return v.Name == string(rdmaclient.ProtectWindow) && v.Result == rdmaclient.Works
	})
	return []Finding{mrLimit(l), windowLimit(l, windows), workLimit(l, windows), sgeLimit(l)}
}

func mrLimit(l rdmaclient.DeviceLimits) Finding {
	f := Finding{Name: "max MRs", Level: OK, Detail: fmt.Sprintf("%d, of which a sidecar takes at most %d", l.MaxMRs, l.MRShare)}
	switch {
	case l.MaxMRs <= 0:
		f.Level, f.Detail = Info, fmt.Sprintf("not reported; a sidecar takes at most %d", l.MRShare)
	case l.MRShare < leastMRShare:
		f.Level, f.Detail = Warning, f.Detail+", so it pins guest memory in large chunks, and copies what does not fit"
		f.Cure = "raise the limit in the adapter's firmware, or use --reg-modes locked, which needs few"
	}
	return f
}

func windowLimit(l rdmaclient.DeviceLimits, used bool) Finding {
	f := Finding{Name: "max windows", Level: OK, Detail: fmt.Sprintf("%d, of which an I/O queue takes up to %d", l.MaxWindows, queueWindows)}
	switch {
	case !used:
		f.Level, f.Detail = Info, fmt.Sprintf("%d; none are used", l.MaxWindows)
	case l.MaxWindows <= 0:
		f.Level, f.Detail = Info, "not reported"
	case l.MaxWindows < leastQueues*queueWindows:
		f.Level, f.Detail = Warning, f.Detail+"; a queue that finds too few cannot connect"
		f.Cure = "lower --queue-size or --workers, or use --protect region"
	}
	return f
}

func workLimit(l rdmaclient.DeviceLimits, windows bool) Finding {
	f := Finding{Name: "max work requests", Level: OK, Detail: fmt.Sprintf("%d in a send queue", l.MaxWork)}
	needed, cure := queueWork, "spread the load over more queues with --workers"
	if windows {
		needed, cure = needed+2*queueWindows, cure+", or use --protect region"
	}
	if l.MaxWork < needed {
		f.Level, f.Cure = Warning, cure
		f.Detail += fmt.Sprintf(", so an I/O queue may get fewer than its %d entries", nvme.DefaultQueueSize)
	}
	return f
}

func sgeLimit(l rdmaclient.DeviceLimits) Finding {
	f := Finding{Name: "max SGEs", Level: OK, Detail: fmt.Sprintf("%d in a work request", l.MaxSGEs)}
	if l.MaxSGEs < 2 {
		f.Level, f.Detail = Warning, f.Detail+", so no write carries its data in the command, and small ones take another round trip"
		f.Cure = "update the device's driver and firmware"
	}
	return f
}

// listKeys warns only on a device that should have them.
func listKeys(v rdmaclient.Verdict) Finding {
	const without = "; scattered requests are split or copied"
	f := Finding{Name: "list keys", Level: Warning, Detail: v.Result + ": " + v.Detail + without}
	switch {
	case v.Result == rdmaclient.Works:
		f.Level, f.Detail = OK, "works: scattered pages go under one key"
	case v.Result == rdmaclient.Unsupported && strings.HasPrefix(v.Detail, "the device has no"):
		f.Level, f.Detail = Info, "unsupported: only mlx5 has them"+without
	default:
		f.Cure = "data is safe without them; for speed, update rdma-core, the kernel and the firmware"
	}
	return f
}
