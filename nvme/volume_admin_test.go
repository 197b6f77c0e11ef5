package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestAStrangersReservationIsLeftAlone(t *testing.T) {
	b, stranger := reservable(t), faketarget.Registrant{HostID: [16]byte{9}, Key: 0xabc}
	b.ns.Reserve(stranger)
	n := b.boot("a")
	req := n.send(filled(0, 'a'))
	n.waits(req, 10*time.Minute)
	n.wantWriter(WriterWaiting, "another program (key 0x0000000000000abc")
	_, err := b.operate("a", (*volumeAdmin).release)
	if wantError(t, err, "volume take"); len(b.ns.Registrants()) != 1 || b.ns.Registrants()[0] != stranger {
		t.Fatalf("the registrants are now %v", b.ns.Registrants())
	}
	if _, err := b.operate("a", (*volumeAdmin).take); err != nil {
		t.Fatal(err)
	}
	n.completes(req, fenceTime()+5*time.Second)
}

func TestVolumeTakeStopsARunningVM(t *testing.T) {
	b := reservable(t)
	n := b.boot("a")
	status, err := b.operate("a", (*volumeAdmin).take)
	if err != nil || len(status.Registrants) != 1 || status.Registrants[0].Role != "grant" || !status.Registrants[0].Holder {
		t.Fatalf("%v; %+v", err, status)
	}
	n.waits(n.send(write(0)), time.Minute)
	next := b.boot("a2")
	req := next.send(write(0))
	if profile.Drain != faketarget.DrainGivesUp {
		next.waits(req, fenceTime()-3*time.Second) // for what the evicted VM has sent
	}
	next.completes(req, 5*time.Second)
}

func TestVolumeReleaseRemovesOnlyWhatTheDeadLeft(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		n := b.boot("a")
		_, err := b.operate("a", (*volumeAdmin).release)
		wantError(t, err, "is in use by", "stop its VM")
		n.writes('a')
		n.crash()
		if status, err := b.operate("a", (*volumeAdmin).release); err != nil || len(status.Registrants) != 0 || status.LockHolder != "" {
			t.Fatalf("%v; %+v", err, status)
		}
		next := b.boot("a2")
		next.completes(next.send(write(0)), fenceTime()+time.Second)
	})
}

func TestVolumeReleaseKeepsTheFenceOfACrashedSidecar(t *testing.T) {
	b := lockOnly(t)
	first := b.boot("a")
	land := first.strand(filled(0, 'a'))
	first.crash()
	if _, err := b.operate("a", (*volumeAdmin).release); err != nil {
		t.Fatal(err)
	}
	second := b.boot("a2")
	req := second.send(filled(0, 'b'))
	b.pass(2 * time.Second)
	land()
	second.completes(req, takeoverLimit())
	b.wantBlock('b')
}
