package nvme

import (
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// secondServer exports the same volume as b, with controllers and reservations of its own.
func secondServer(b *bed) *bed {
	other := profile.New(testNQN)
	other.Personality, other.ReusesIDs = b.subsystem.Personality, b.subsystem.ReusesIDs
	ns := other.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: simVolume, Reservations: true})
	return &bed{world: b.world, t: b.t, subsystem: other, ns: ns, options: b.options}
}

// onBoth has a path to each server, and prefers the first.
func onBoth(first, second *bed, name string) *node {
	n := first.node(name, 1)
	n.links = append(n.links, newLink(first.world, second.subsystem, name+"-second", "tcp"))
	return n
}

func TestALockOnlyCrashIsFencedOnServersThatShareNothing(t *testing.T) {
	b := reservable(t)
	other := secondServer(b)
	first := onBoth(b, other, "a").start(block.Client{})
	b.pass(5 * time.Second)
	first.wantLog("do not share them")
	land := first.strand(filled(0, 'o'))
	first.crash()

	second := onBoth(b, other, "a2").start(block.Client{})
	newer := second.send(filled(0, 'n'))
	b.pass(2 * time.Second)
	land()
	second.completes(newer, takeoverLimit())
	b.wantBlock('n')
}

func TestARestartKeepsTheVolumeOnServersThatShareNothing(t *testing.T) {
	b := reservable(t)
	other := secondServer(b)
	owner := onBoth(b, other, "a").start(block.Client{})
	b.pass(5 * time.Second)
	waiter := onBoth(b, other, "a2").start(block.Client{})
	stolen := waiter.send(filled(0, 'b'))
	waiter.waits(stolen, 10*time.Second)

	owner.terminate()
	run := owner.host.Run()
	owner.crash()
	b.pass(5 * time.Second) // of the 16 s that it has
	owner.start(block.Client{Resumed: true, Run: run, Token: owner.token})
	if waiter.ended[stolen] != 0 {
		t.Error("the waiting VM wrote during the owner's restart")
	}
	owner.completes(owner.send(filled(0, 'a')), time.Minute)
}

// Both paths reach the namespace, so the sidecar could compare them.
func TestABetterPathThatComesUpLateIsCompared(t *testing.T) {
	begin := func(t *testing.T, used bool) (better, worse *bed, n *node) {
		better = reservable(t)
		if worse = secondServer(better); used {
			better.boot("z").leave()
		}
		n = onBoth(better, worse, "a")
		n.links[0].refusing = true
		n.start(block.Client{}).writes('a')
		n.links[0].refusing = false
		n.pass(time.Minute)
		return better, worse, n
	}
	t.Run("a server that has been used", func(t *testing.T) {
		_, _, n := begin(t, true)
		n.writes('a')
	})
	t.Run("a fresh server", func(t *testing.T) {
		better, worse, source := begin(t, false)
		if w := source.host.Status().Writer; w.Protection != ProtectionLock {
			t.Errorf("the paths pass for sharing reservations: %+v", w)
		}
		source.pause()
		arrived := onBoth(better, worse, "b").start(block.Client{Migrated: true})
		source.leave()
		arrived.writes('b')
		arrived.pass(5 * time.Second)
		arrived.links[0].refusing = true
		arrived.links[0].cut()
		arrived.completes(arrived.send(filled(0, 'c')), time.Minute)
	})
}

// It would reserve one server, and so shut out the VM that it is meant to help.
func TestVolumeTakeIsNotAdvisedOnServersThatShareNothing(t *testing.T) {
	b := reservable(t)
	other := secondServer(b)
	first := onBoth(b, other, "a").start(block.Client{})
	b.pass(5 * time.Second)
	first.pause()
	onBoth(b, other, "a2").start(block.Client{}).leave()
	first.resume()
	if w := first.host.Status().Writer; w.State != WriterLost || !strings.HasSuffix(w.Problem, "stop the VM") {
		t.Errorf("%+v", w)
	}
}
