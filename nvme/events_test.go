package nvme

import (
	"testing"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func (b *bed) addNeighbour() {
	b.subsystem.AddNamespace(faketarget.Namespace{ID: 7, Size: 1 << 20, UUID: [16]byte{7}})
	b.deliverEvents()
}

func TestAnotherNamespacesEventPausesOnlyUntilItsLogIsRead(t *testing.T) {
	for p, trusted := range map[faketarget.Personality]bool{faketarget.Linux: true, faketarget.SPDK: true, {Model: "An array"}: false} {
		b := newBed(t, "rdma")
		b.subsystem.Personality = p
		b.open().links[0].adminDelay = 2 * time.Second
		b.addNeighbour()
		readLog, req := b.intercept(b.links[0], spec.AdminGetLogPage), write(0)
		if b.submit(req); b.work(time.Second, req) {
			t.Errorf("%s: a write went out before the log was read", p.Model)
		}
		if readLog(); b.work(time.Second, req) != trusted {
			t.Errorf("%s: the write has ended: %v", p.Model, !trusted)
		}
	}
}

func TestASwapBesideAnotherNamespacesEventIsNoticed(t *testing.T) {
	for _, gap := range []time.Duration{0, 100 * time.Millisecond} {
		b := newBed(t, "rdma").open()
		b.links[0].adminDelay = time.Second
		b.addNeighbour()
		b.pass(gap)
		other := b.replaceVolume(0)
		b.notify()
		b.submit(filled(0, 'x'))
		b.wait(5 * time.Second)
		b.wantUntouched(other)
	}
}

func TestAnotherNamespacesEventClearsNoOtherDoubt(t *testing.T) {
	b := newBed(t, "rdma", "tcp").open()
	b.wait(time.Second)
	b.links[0].adminDelay = time.Second
	b.addNeighbour()
	readLog := b.intercept(b.links[0], spec.AdminGetLogPage)
	b.pass(100 * time.Millisecond)
	b.run(func() { b.host.change(func() { b.host.revalidateOthers(b.host.paths[1]) }) })
	readLog()
	if b.pass(500 * time.Millisecond); b.host.Status().Paths[0].Active {
		t.Error("the path is back in use, unchecked")
	}
}

func TestOtherNamespacesEventsDoNotPutOffTheRegularCheck(t *testing.T) {
	b := newBed(t, "rdma").open()
	b.ns.Size *= 2 // with no event
	for range recheckEvery/time.Second + 1 {
		b.addNeighbour()
		b.wait(time.Second)
	}
	if got := b.host.Info().Size; got != b.ns.Size {
		t.Errorf("the disk has %d bytes, want %d", got, b.ns.Size)
	}
}

func TestAChangedNamespaceListThatIsEmptyOrFullNamesNobody(t *testing.T) {
	for list, want := range map[string]bool{"\x02\x00\x00\x00": true, "\x02\x00\x00\x00\x01": false, "": false, "\xff\xff\xff\xff": false} {
		page := make([]byte, spec.ChangedNamespacesBytes)
		if copy(page, list); spec.ListsOnlyOthers(page, 1) != want {
			t.Errorf("%q lists only others: %v", list, !want)
		}
	}
}
