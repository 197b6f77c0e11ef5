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
	b.boot("a2").outlasts(5*time.Minute, land)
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
