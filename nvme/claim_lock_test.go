package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

func TestATakeoverOfTheLockWaitsOutTheDeadSidecarsFenceTime(t *testing.T) {
	b := lockOnly(t)
	first := b.node("a", 1)
	first.options.FenceTime = time.Minute
	land := first.start(block.Client{}).strand(filled(0, 'o'))
	first.crash()
	b.boot("a2").outlasts(50*time.Second, land)
}

func TestTheLockIsKeptWhileAWriteMayLand(t *testing.T) {
	b := reservable(t)
	first := b.boot("a")
	land := first.leaveGhost('o')
	first.leave()
	b.boot("a2").outlasts(latestWrite(), land)
}

func TestAVMThatStopsWithItsTargetOutOfReachLeavesTheNextOneAFence(t *testing.T) {
	b := lockOnly(t)
	first := b.boot("a")
	land := first.strand(filled(0, 'o'))
	first.links[0].refusing, first.cancel = true, true
	first.waiter.Wake()
	b.pass(time.Second)
	first.pause()
	b.boot("a2").outlasts(10*time.Second, land)
}

// The destination's sidecar has read the lock's note before, for a VM that was started by mistake.
func TestAnOldAnswerDoesNotCostAMigratedVMItsVolume(t *testing.T) {
	for name, volume := range map[string]func(*testing.T) *bed{"lock": lockOnly, "both": reservable} {
		t.Run(name, func(t *testing.T) {
			b := volume(t)
			source, destination := b.boot("a"), b.boot("a2")
			b.pass(5 * time.Second)
			destination.leave()
			b.pass(longWait(time.Hour))

			source.pause()
			destination.attach(block.Client{Migrated: true})
			destination.completes(destination.send(filled(0, 'a')), time.Minute)
		})
	}
}
