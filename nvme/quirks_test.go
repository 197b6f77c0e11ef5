package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestReservationsAreNotTakenWhereTheyDoHarm(t *testing.T) {
	newCeph := faketarget.Ceph
	newCeph.Firmware = "26.01"
	for _, c := range []struct {
		faketarget.Personality
		persistent bool
		want       string
	}{
		{faketarget.OldSPDK, false, ProtectionReservation},
		{faketarget.OldSPDK, true, ProtectionLock},
		{faketarget.SPDK, true, ProtectionReservation},
		{faketarget.Ceph, false, ProtectionLock},
		{faketarget.Ceph, true, ProtectionLock},
		{newCeph, false, ProtectionLock},
		{newCeph, true, ProtectionReservation},
	} {
		b := newVolume(t, c.Personality, faketarget.Namespace{Reservations: true, PTPL: c.persistent})
		n := b.boot("a")
		if n.writes('a'); n.host.Status().Writer.Protection != c.want || (len(b.ns.Registrants()) == 0) != (c.want == ProtectionLock) {
			t.Errorf("%+v: %+v", c, n.host.Status().Writer)
		}
	}
}

// twoServers is a sidecar whose two paths lead to one disk, with reservations apart.
func twoServers(t *testing.T) *node {
	b, other := reservable(t), profile.New(testNQN)
	other.Personality = b.subsystem.Personality
	// A VM has come and gone there.
	used := other.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: simVolume, Reservations: true})
	(&bed{world: b.world, t: t, subsystem: other, ns: used, options: b.options}).boot("z").leave()
	n := b.node("a", 1)
	n.links = append(n.links, newLink(b.world, other, "second", "tcp"))
	return n
}

func TestServersThatDoNotShareReservationsLeaveTheLock(t *testing.T) {
	n := twoServers(t).start(block.Client{})
	for range 2 {
		n.pass(5 * time.Second)
		if n.writes('a'); n.host.Status().Writer.Protection != ProtectionLock || len(n.ns.Registrants()) != 0 {
			t.Errorf("%v; %+v", n.ns.Registrants(), n.host.Status().Writer)
		}
		n.terminate()
		n.restart()
	}
	n.pass(5 * time.Second)
	n.wantLog("do not share them")
	n.links[0].refusing = true
	n.links[0].cut()
	n.writes('b')
}

func TestRequireRefusesServersThatDoNotShareReservations(t *testing.T) {
	n := twoServers(t)
	n.options.SingleWriter = SingleWriterRequire
	n.start(block.Client{}).pass(5 * time.Second)
	n.waits(n.send(write(0)), time.Minute)
	n.wantWriter(WriterWaiting, "no reservations")
}
