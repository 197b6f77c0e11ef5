//go:build e2e

package lab

import (
	"math/rand/v2"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// faultKind breaks something, sees that it bites, and mends it.
type faultKind struct {
	name   string
	inject func(*faultRun, *faultPath)
	long   bool // It lasts until a request is stuck.
	// also is what a request may wait for, beside recoveryCauses.
	also string
}

// recoveryCauses are what a request may wait for around the loss of a path, which
// on a busy machine can come with any fault. A long fault allows only its own cause
// while it lasts.
var recoveryCauses = []string{nvme.WaitPath, nvme.WaitTarget, nvme.WaitFence, nvme.WaitCredit}

var briefFaults = []faultKind{
	{name: "port removed", inject: (*faultRun).removePort},
	{name: "link down", inject: (*faultRun).cutLink},
	{name: "link blip", inject: (*faultRun).blipLink},
	{name: "packet loss", inject: (*faultRun).losePackets},
	{name: "ANA flip", inject: (*faultRun).flipANA, also: nvme.WaitRefused},
	{name: "target rebuilt", inject: (*faultRun).rebuildTarget, also: nvme.WaitOwner},
	{name: "namespace off", inject: (*faultRun).disableNamespace, also: nvme.WaitRefused},
	{name: "disk hung", inject: (*faultRun).hangDisk},
	{name: "pool full", inject: (*faultRun).fillPool, also: nvme.WaitSpace},
	{name: "key rotated", inject: (*faultRun).rotateKey},
	{name: "key wrong", inject: (*faultRun).rotateKeyLate},
	{name: "fewer queues", inject: (*faultRun).limitQueues},
	{name: "log blocked", inject: (*faultRun).blockLog},
}

var (
	deviceFault  = faultKind{name: "device deleted", inject: (*faultRun).deleteDevice}
	timeoutFault = faultKind{name: "disk timed out", inject: (*faultRun).hangDiskPastTimeout}
)

var longFaults = []faultKind{
	{name: "long disk hang", long: true, inject: (*faultRun).hangDiskLong},
	{name: "long full pool", long: true, inject: (*faultRun).fillPoolLong, also: nvme.WaitSpace},
	{name: "long outage", long: true, inject: (*faultRun).removePortsLong},
	{name: "long wrong key", long: true, inject: (*faultRun).rotateKeyLong},
	{name: "long fence", long: true, inject: (*faultRun).holdWritesLong},
}

// faultPlan is what happens to one disk.
type faultPlan struct {
	count        int // at least
	long         []faultKind
	deleteDevice bool
}

// draw returns whole rounds of the brief kinds, with the slow ones among them.
func (plan faultPlan) draw(rng *rand.Rand) []faultKind {
	const roundsPerTimeout = 6
	faults := slices.Clone(plan.long)
	for round := 1; round == 1 || len(faults) < plan.count; round++ {
		faults = append(faults, briefFaults...)
		if plan.deleteDevice {
			faults = append(faults, deviceFault)
		}
		if round%roundsPerTimeout == 2 {
			faults = append(faults, timeoutFault)
		}
	}
	rng.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	return faults
}
