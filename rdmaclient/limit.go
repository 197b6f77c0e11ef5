package rdmaclient

import (
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// reserve is the part of the locked-memory limit that guest memory never takes.
// It is for bounce pools and queues, twice over while paths reconnect.
const reserve = 32 * units.MiB

// LockedMemoryLimit is how much this process may pin.
func LockedMemoryLimit() (bytes uint64, unlimited bool) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur == unix.RLIM_INFINITY || mayLockAnything() {
		return math.MaxUint64, true
	}
	return limit.Cur, false
}

// LockedMemoryNeeded is the limit under which one device can pin a whole VM.
func LockedMemoryNeeded(vmBytes uint64) uint64 { return vmBytes + reserve }

// mayLockAnything looks for CAP_IPC_LOCK, which counts only in the first user
// namespace.
func mayLockAnything() bool {
	var sets [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if unix.Capget(&header, &sets[0]) != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	const firstNamespace = "user:[4026531837]" // PROC_USER_INIT_INO
	name, err := os.Readlink("/proc/self/ns/user")
	return err != nil || strings.TrimSpace(name) == firstNamespace
}

func (c *Client) pinBudget() uint64 {
	limit, _ := c.env.limit()
	room := limit - min(limit, reserve)
	if c.opts.PinBudget > 0 {
		return min(c.opts.PinBudget, room)
	}
	return room
}

// overBudget explains why so many more bytes cannot be pinned.
func (c *Client) overBudget(what string, bytes uint64) error {
	total := c.committed + bytes
	if c.opts.PinBudget > 0 && c.opts.PinBudget < total {
		return fmt.Errorf("%s does not fit --pin-budget %v: raise that to %s", what, units.Size(c.opts.PinBudget), wholeMiB(total))
	}
	limit, _ := c.env.limit()
	return fmt.Errorf("%s does not fit the locked-memory limit of %s: %s", what, units.FormatSize(limit), raiseLimit(total))
}

func raiseLimit(bytes uint64) string {
	return fmt.Sprintf("raise it with LimitMEMLOCK=%s or ulimit -l", wholeMiB(LockedMemoryNeeded(bytes)))
}

func wholeMiB(bytes uint64) string { return fmt.Sprintf("%dM", roundUp(bytes, units.MiB)/units.MiB) }

func roundUp(n, unit uint64) uint64 { return (n + unit - 1) / unit * unit }
