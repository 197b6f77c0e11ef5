package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func (n *node) outage() (end func()) {
	n.links[0].refusing = true
	n.links[0].cut()
	return func() { n.links[0].refusing = false }
}

func TestARestartDuringAnOutageAnswersFromTheRecord(t *testing.T) {
	for name, end := range map[string]func(*node){"crash": func(*node) {}, "SIGTERM": (*node).terminate, "paused": (*node).pause} {
		t.Run(name, func(t *testing.T) {
			eachProtection(t, func(t *testing.T, b *bed, _ string) {
				n := b.boot("a")
				n.writes('a')
				info, protection, mend := n.host.Info(), n.host.Status().Writer.Protection, n.outage()
				end(n)
				for range 2 {
					start := n.now
					if n.restart(); n.host.Info() != info || n.now-start > time.Second {
						t.Fatalf("after %v: %+v, want %+v", n.now-start, n.host.Info(), info)
					}
				}
				req := n.send(filled(0, 'b'))
				if n.waits(req, time.Minute); n.host.Status().State != StateWaiting || n.host.Status().Writer.Protection != protection {
					t.Errorf("%+v", n.host.Status())
				}
				mend()
				n.completes(req, time.Minute)
			})
		})
	}
}

func TestARecalledDiskNoticesWhatHappenedDuringTheOutage(t *testing.T) {
	t.Run("a takeover", func(t *testing.T) {
		b := reservable(t)
		n := b.boot("a")
		mend := n.outage()
		req := n.restart().send(filled(0, 'a'))
		other := b.boot("b")
		other.completes(other.send(filled(0, 'b')), takeoverLimit())
		other.leave()
		mend()
		n.waits(req, time.Minute)
		n.wantWriter(WriterLost, "taken by")
	})
	t.Run("another volume", func(t *testing.T) {
		b := lockOnly(t)
		b.options.NamespaceID = 1
		n := b.boot("a")
		mend := n.outage()
		req := n.restart().send(filled(0, 'a'))
		b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{2}})
		mend()
		n.waits(req, time.Minute)
		n.wantLog("not the namespace that was opened")
	})
}

func TestASilentTargetDelaysTheAnswerOnlyBriefly(t *testing.T) {
	n := reservable(t).boot("a")
	n.links[0].adminDelay = time.Hour
	start := n.now
	if n.restart(); n.now-start > recallTime+time.Second {
		t.Errorf("it took %v", n.now-start)
	}
}

func TestAStartWithNoVMToAnswerStillFails(t *testing.T) {
	for name, change := range map[string]func(*node){
		"the VM has left":    (*node).leave,
		"another volume":     func(n *node) { n.options.Volume = uuidVolume([16]byte{2}) },
		"another NSID":       func(n *node) { n.options.NamespaceID = 2 },
		"another subsystem":  func(n *node) { n.options.Subsystem += "2" },
		"the VM never came":  func(n *node) { n.crash(); n.connect() },
		"a program's writes": func(n *node) { n.leave(); n.resume() },
	} {
		t.Run(name, func(t *testing.T) {
			n := lockOnly(t).node("a", 1).start(block.Client{})
			change(n)
			n.pass(time.Second)
			n.outage()
			n.crash()
			wantError(t, n.tryOpen(), "nothing listens")
		})
	}
}

// A start that reached the target would have taken fewer workers.
func TestARecalledDiskConnectsToATargetWithFewQueues(t *testing.T) {
	b := lockOnly(t)
	b.subsystem.IOQueues, b.options.Queues, b.options.QueueSize = 2, 16, 16
	n := b.boot("a")
	n.writes('a')
	mend := n.outage()
	req := n.restart().send(filled(0, 'b'))
	mend()
	n.completes(req, 10*time.Minute)
}

// A start that reached the target would have followed the volume that the record names.
func TestARecalledDiskFollowsItsVolumeToAnotherNSID(t *testing.T) {
	for name, down := range map[string]bool{"control": false, "recalled": true} {
		t.Run(name, func(t *testing.T) {
			b := lockOnly(t)
			n := b.boot("a")
			n.writes('a')
			mend := n.outage()
			n.terminate()
			b.subsystem.RemoveNamespace(b.ns.ID)
			b.subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 1 << 30, UUID: simVolume})
			if !down {
				mend()
			}
			req := n.restart().send(filled(0, 'b'))
			mend()
			n.completes(req, 10*time.Minute)
		})
	}
}

// The record says that no reservation was in use, but only because of the old setting.
func TestARecalledDiskDoesNotClaimTheVolumeByTheLockAlone(t *testing.T) {
	for name, down := range map[string]bool{"control": false, "recalled": true} {
		t.Run(name, func(t *testing.T) {
			b := reservable(t)
			n := b.node("a", 1)
			n.options.SingleWriter = SingleWriterOff
			n.start(block.Client{}).writes('a')
			n.terminate()
			n.crash()
			other, mend := b.boot("b"), n.outage()
			if n.options.SingleWriter = SingleWriterAuto; !down {
				mend()
			}
			req := n.start(block.Client{}).send(filled(0, 'a'))
			mend()
			n.waits(req, 10*time.Second)
			other.leave()
			n.completes(req, time.Minute)
		})
	}
}

func TestARecalledDiskStillFencesTheCrash(t *testing.T) {
	n := watchable(t).boot("a")
	land := n.strand(filled(0, 'o'))
	mend := n.outage()
	n.restart().restart().pass(time.Minute)
	mend()
	req := n.send(filled(0, 'n'))
	n.pass(time.Second)
	land()
	n.completes(req, time.Minute)
	n.wantBlock('n')
}

func TestAVMMigratesFromARecalledDisk(t *testing.T) {
	b := reservable(t)
	source := b.boot("a")
	land := source.strand(filled(0, 'o'))
	mend := source.outage()
	source.restart().pause()
	arrived := b.node("b", 1).start(block.Client{Migrated: true})
	req := arrived.send(filled(0, 'n'))
	b.pass(10 * time.Second)
	mend()
	land()
	arrived.completes(req, takeoverLimit())
	source.resume()
	source.waits(source.send(filled(0, 'a')), time.Minute)
	b.wantBlock('n')
}
