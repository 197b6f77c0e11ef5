package doctor

import (
	"context"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// Host checks whether this process could pin a VM with that much memory, which is
// 0 if unknown.
func Host(vmMemory uint64) Check {
	return func(context.Context) []Finding {
		limit, unlimited := rdmaclient.LockedMemoryLimit()
		return within("host", lockedMemory(limit, unlimited, vmMemory), detector(guestmem.Detector()))
	}
}

func lockedMemory(limit uint64, unlimited bool, vmMemory uint64) Finding {
	f := Finding{Name: "locked memory", Level: OK, Detail: "no limit applies to this process"}
	if unlimited {
		return f
	}
	f.Detail = "limited to " + units.FormatSize(limit)
	if vmMemory == 0 {
		f.Level, f.Detail = Info, f.Detail+"; over RDMA, guest memory beyond that is paged on demand or copied"
		f.Cure = "give --memory SIZE to check it against a VM"
		return f
	}
	needed := (rdmaclient.LockedMemoryNeeded(vmMemory) + units.MiB - 1) / units.MiB * units.MiB
	f.Detail += fmt.Sprintf("; pinning a VM of %s for RDMA takes %d MiB on each device", units.FormatSize(vmMemory), needed/units.MiB)
	if limit < rdmaclient.LockedMemoryNeeded(vmMemory) {
		f.Level = Warning
		f.Cure = fmt.Sprintf("in a systemd unit: LimitMEMLOCK=%dM\nin a shell: sudo prlimit --pid $$ --memlock=%d", needed/units.MiB, needed)
	}
	return f
}

func detector(name string, err error) Finding {
	if err != nil {
		return Finding{
			Name: "balloon safety", Level: Warning,
			Detail: "discarded pages cannot be noticed, so guest memory will not be pinned: " + err.Error(),
			Cure:   "let the sidecar use userfaultfd or read /proc/self/pagemap; see docs/memory.md",
		}
	}
	return Finding{Name: "balloon safety", Level: OK, Detail: "discarded pages are noticed through " + name}
}
