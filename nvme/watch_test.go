package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/faketarget"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

func TestAControllersNumberOnAnotherServerEndsNoFence(t *testing.T) {
	n := twoServers(t)
	n.subsystem.ReusesIDs, n.links[1].subsystem.ReusesIDs = true, true
	n.start(block.Client{}).pass(5 * time.Second)
	n.links[0].refusing = true
	n.leaveGhost('o')
	n.links[1].cut()
	n.waits(n.send(write(0)), 10*time.Second)
}

func TestAFenceEndsWhenItsControllersNumberIsGivenAgain(t *testing.T) {
	b := reservable(t)
	b.subsystem.ReusesIDs = true
	n, old := b.boot("a"), filled(0, 'o')
	land := n.strand(old)
	n.links[0].cut()
	// The write lands between the question about the controller and the next Connect.
	b.intercept(n.links[0], spec.OpFabrics)()
	land()
	n.completes(old, time.Second)
	n.writes('n')
}

func TestAControllerThatIsSeenLateStillHoldsItsFence(t *testing.T) {
	n, old := reservable(t).boot("a"), filled(0, 'o')
	land := n.strand(old)
	// The replay keeps the fence up beyond its time, and the target says nothing.
	n.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		asks := e.Opcode() == spec.OpFabrics && e.FabricsType() == spec.FabricsConnect && uint16(e.Dword(11)) == 0xffff
		if asks || queue != 0 && e.Opcode() == spec.IOWrite {
			return spec.StatusPathError
		}
		return spec.StatusOK
	}
	n.links[0].cut()
	n.waits(old, linuxFence+5*time.Second)
	n.links[0].answer = nil
	n.completes(old, 2*time.Second)
	n.outlasts(5*time.Minute, land)
}

func TestACrashAfterAReconnectWaitsForTheNewController(t *testing.T) {
	n := reservable(t).boot("a")
	n.links[0].cut()
	n.pass(time.Second)
	land := n.strand(filled(0, 'o'))
	n.restart().outlasts(5*time.Minute, land)
}

func TestAControllerGetsNoWriteUntilItIsStored(t *testing.T) {
	n := reservable(t).boot("a")
	n.full = true
	n.links[0].cut()
	n.pass(time.Second)
	req := n.send(write(0))
	n.waits(req, 10*time.Second)
	n.full = false
	n.completes(req, 5*time.Second)
}

func TestACrashWithAControllerThatCannotBeWatchedGetsTheTimer(t *testing.T) {
	b := reservable(t)
	n := b.node("a", 2)
	n.links[1].transport = "tcp"
	n.start(block.Client{})
	b.subsystem.Model = "Array"
	n.links[0].cut()
	b.pass(time.Second)
	b.subsystem.Model = faketarget.Linux.Model
	land := n.strand(filled(0, 'o'))
	n.restart().outlasts(10*time.Second, land)
}
