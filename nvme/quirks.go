package nvme

import (
	"fmt"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// No field of Identify says whether a target keeps the promises below, and some
// do not. So they are believed only of targets whose source shows that they do.

// isLinux recognises nvmet with its default name. A passthrough controller has its
// drive's.
func isLinux(c spec.Controller) bool { return c.Model == "Linux" && c.OUI == 0 }

// spdkRelease is year*100 + month, or 0 for another target. Products change the
// model's name, but keep the OUI and SPDK's release as the firmware revision.
func spdkRelease(c spec.Controller) int {
	const oui = 0x5cd2e4
	var year, month int
	if _, err := fmt.Sscanf(c.Firmware, "%2d.%2d", &year, &month); err != nil || c.OUI != oui {
		return 0
	}
	return year*100 + month
}

// honoursFUA tells whether a write with FUA is durable when it completes. SPDK's
// target drops the bit.
func honoursFUA(c spec.Controller) bool { return isLinux(c) }

// drainsOnPreempt tells whether Preempt and Abort succeeds only after the victim's
// commands have ended. No other target is sent that command: Linux's can crash when it
// meets a controller that is being torn down.
func drainsOnPreempt(c spec.Controller) bool { return spdkRelease(c) >= 2601 }

// keepsReservations is false where taking one would do harm. SPDK before 26.01 does not
// start from a ptpl_file in which the holder has changed its key, or in which the
// reservation was not asked to persist. Ceph's gateways share only what persists.
func keepsReservations(c spec.Controller, ns namespace) bool {
	if ns.CanPersist {
		return spdkRelease(c) == 0 || spdkRelease(c) >= 2601
	}
	return c.Model != "Ceph bdev Controller"
}

// listsEveryChange tells whether the Changed Namespace List has each namespace that was
// added or removed. Linux's host ignores that list, so nothing else would have shown a fault in it.
func listsEveryChange(c spec.Controller) bool { return isLinux(c) || spdkRelease(c) >= 2605 }

// showsControllers tells whether [adminQueue.lookFor] works. Reservations came to Linux's
// target after the checks of Connect that this relies on.
func showsControllers(c spec.Controller) bool { return isLinux(c) && c.Reservations }
