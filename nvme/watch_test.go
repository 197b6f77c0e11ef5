package nvme

import (
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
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
	b := watchable(t)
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
	n, old := watchable(t).boot("a"), filled(0, 'o')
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
	n.waits(old, fenceTime()+5*time.Second)
	n.links[0].answer = nil
	n.completes(old, 2*time.Second)
	n.outlasts(5*time.Minute, land)
}

func TestACrashAfterAReconnectWaitsForTheNewController(t *testing.T) {
	n := watchable(t).boot("a")
	n.links[0].cut()
	n.pass(time.Second)
	land := n.strand(filled(0, 'o'))
	n.restart().outlasts(5*time.Minute, land)
}

func TestAControllerGetsNoWriteUntilItIsStored(t *testing.T) {
	n := watchable(t).boot("a")
	n.full, n.subsystem.ReusesIDs = true, false // the old ID is stored already
	n.links[0].cut()
	n.pass(time.Second)
	req := n.send(write(0))
	n.waits(req, 10*time.Second)
	n.full = false
	n.completes(req, 5*time.Second)
}

func TestACrashWithAControllerThatCannotBeWatchedGetsTheTimer(t *testing.T) {
	b := watchable(t)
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

// The name resolves to another address, or the address has moved to a standby.
func TestAnotherServerUnderTheSameNameDoesNotEndAFence(t *testing.T) {
	for name, lose := range map[string]func(*node){
		"cut":   func(n *node) { n.links[0].cut() },
		"crash": func(n *node) { n.restart() },
	} {
		for how, moves := range map[string]bool{"control": false, "moved": true} {
			t.Run(name+"/"+how, func(t *testing.T) {
				b := reservable(t)
				standby, n := secondServer(b), b.boot("a")
				n.strand(filled(0, 'o'))
				if l := n.links[0]; moves {
					l.leadTo(standby)
				}
				lose(n)
				b.pass(time.Second)
				if len(n.host.Status().Fences) == 0 {
					t.Error("the fence has ended after 1 s, and the first server still holds the write")
				}
				n.waits(n.send(filled(0, 'n')), fenceTime()-3*time.Second)
			})
		}
	}
}

// The control queue carries flushes and probes, which the disk can hold with the write.
func TestAHeldFlushDoesNotHideAHeldWrite(t *testing.T) {
	b := watchable(t)
	n, old := b.boot("a"), filled(0, 'o')
	land, conns, flush := n.strand(old), n.links[0].conns, spec.Admin(spec.IOFlush, 1)
	control := conns[slices.IndexFunc(conns, func(c *simConn) bool {
		return c.control && c.queue.ID() != 0 && slices.ContainsFunc(c.pending, func(a *arrival) bool {
			return a.entry.Opcode() == spec.IOReservationReport || a.entry.Opcode() == spec.IORead
		})
	})].queue
	_ = control.Admit(&flush)
	n.links[0].cut()
	n.completes(old, time.Second)
	newer := n.send(filled(0, 'n'))
	b.pass(5 * time.Minute)
	land()
	control.Forget(&flush)
	n.completes(newer, time.Minute)
	b.wantBlock('n')
}

// The first server dies for good, and the second cannot be asked.
func TestAFenceEndsWhenNoPathCanAskAnyMore(t *testing.T) {
	b := reservable(t)
	other := secondServer(b)
	other.ns.Reservations = false
	n, old := onBoth(b, other, "a").start(block.Client{}), filled(0, 'o')
	b.pass(5 * time.Second)
	n.strand(old)
	n.links[0].cut()
	n.completes(old, time.Second)
	b.pass(5 * time.Second)
	b.subsystem.PowerLoss()
	n.links[0].refusing = true
	n.links[0].cut()
	n.completes(n.send(filled(0, 'n')), 10*time.Minute)
}

func TestAFenceEndsAfterARestartWithNoReservations(t *testing.T) {
	b := watchable(t)
	n := b.boot("a")
	land := n.strand(filled(0, 'o'))
	n.crash()
	if _, err := b.operate("a", (*volumeAdmin).release); err != nil {
		t.Fatal(err)
	}
	n.options.SingleWriter = SingleWriterOff
	n.restart().pass(time.Second)
	land()
	n.completes(n.send(filled(0, 'n')), 10*time.Minute)
}

// Once the sidecar has registered with the standby, its key is on both servers.
func TestAStandbyNeverPassesForTheServerThatHoldsTheWrite(t *testing.T) {
	for name, again := range map[string]func(*node){
		"reconnect": func(n *node) { n.links[0].cut() },
		"restart":   func(n *node) { n.restart() },
	} {
		t.Run(name, func(t *testing.T) {
			b := reservable(t)
			standby, n := secondServer(b), b.boot("a")
			n.strand(filled(0, 'o'))
			l := n.links[0]
			l.leadTo(standby)
			l.cut()
			b.pass(time.Second)
			again(n)
			n.waits(n.send(filled(0, 'n')), fenceTime()-3*time.Second)
		})
	}
}

func TestACrashWithTwoPathsNeedsNoTimer(t *testing.T) {
	n := watchable(t).node("a", 2).start(block.Client{})
	n.pass(time.Second)
	n.restart().writes('a')
}

func TestATargetWithTwoQueuesKeepsTheReservationAndGetsTheTimer(t *testing.T) {
	b := watchable(t)
	b.subsystem.IOQueues = 2
	n := b.boot("a")
	if n.writes('a'); n.host.Status().Writer.Protection != ProtectionReservation || n.host.Status().LateWrites != lateWrites(false) {
		t.Errorf("%+v", n.host.Status())
	}
}

// leadTo makes new connections reach another server. Those that are open stay.
func (l *link) leadTo(server *bed) {
	l.subsystem, l.port = server.subsystem, server.subsystem.AddPort("rdma", l.name, "4420")
}

// The first server still has the key from before the failover.
func TestAFailbackDoesNotEndTheFenceOfAWriteInTheStandby(t *testing.T) {
	for name, lose := range map[string]func(*node){
		"cut":   func(n *node) { n.links[0].cut() },
		"crash": func(n *node) { n.restart() },
	} {
		t.Run(name, func(t *testing.T) {
			b := watchable(t)
			standby, n := secondServer(b), b.boot("a")
			l := n.links[0]
			n.writes('a')
			l.leadTo(standby)
			l.cut()
			n.completes(n.send(filled(0, 'b')), time.Minute)
			b.pass(time.Minute)

			n.strand(filled(0, 'o'))
			l.leadTo(b)
			lose(n)
			b.pass(time.Second)
			n.waits(n.send(filled(0, 'n')), fenceTime()-3*time.Second)
		})
	}
}

// The live controller has shown the key, but the question goes over a new connection.
func TestAnAnswerFromAnotherServerEndsNoFenceWhileThePathIsUp(t *testing.T) {
	b := watchable(t)
	standby, n := secondServer(b), b.boot("a")
	land := n.leaveGhost('o')
	b.pass(time.Second)
	n.links[0].leadTo(standby)
	newer := n.send(filled(0, 'n'))
	b.pass(5 * time.Second)
	land()
	n.completes(newer, time.Minute)
	b.wantBlock('n')
}
