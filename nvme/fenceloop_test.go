package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

func TestAFenceAfterAnUnansweredWriteStartsAnewWhenTheDiskAnswers(t *testing.T) {
	n := lockOnly(t).boot("a")
	land := n.strand(filled(0, 'o'))
	n.links[0].refusing, n.cancel = true, true
	n.waiter.Wake()
	n.pass(time.Minute)
	n.links[0].refusing = false
	n.outlasts(fenceTime()-time.Second, land)
}

// The disk may be working off a stall that ended before the first probe.
func TestOneAnswerDoesNotEndAFenceWhoseTimeIsUp(t *testing.T) {
	n := lockOnly(t).boot("a")
	land := n.strand(filled(0, 'o'))
	n.crash()
	n.process.bootedAt = n.now
	n.pass(time.Minute)
	n.start(block.Client{}).outlasts(backlogTime/2, land)
}

func TestReadsFromTheCacheDoNotEndAFence(t *testing.T) {
	n := lockOnly(t).boot("a")
	land := n.leaveGhost('o')
	newer := n.send(filled(0, 'n'))
	var flush func()
	n.runUntil(fenceTime()+5*time.Second, func() bool {
		if flush == nil {
			flush = n.links[0].catch(spec.IOFlush)
		}
		return false
	})
	n.waits(newer, 0)
	land()
	flush()
	n.completes(newer, fenceTime()+5*time.Second)
}

func TestAFenceOutlastsItsSlowReplayThroughACrash(t *testing.T) {
	n, old := lockOnly(t).boot("a"), filled(0, 'o')
	land := n.strand(old)
	n.links[0].cut()
	replay := n.intercept(n.links[0], spec.IOWrite)
	n.waits(old, fenceTime()+5*time.Second)
	n.full = true // so the fence's new time is not stored
	replay()
	n.completes(old, time.Second)
	run := n.host.Run()
	n.crash()
	n.full = false
	n.restart().run(func() { n.host.Recovered(run) })
	n.outlasts(10*time.Second, land)
}
