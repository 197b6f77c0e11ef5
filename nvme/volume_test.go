package nvme

import (
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestParseVolumeID(t *testing.T) {
	const id = "6f1c1e2a-0b7d-4c55-9a31-5d2e7f40c1ab"
	digits := strings.ReplaceAll(id, "-", "")
	for text, want := range map[string]string{
		"uuid." + id: "uuid." + id, " UUID." + strings.ToUpper(id) + "\r\n": "uuid." + id, "uuid." + digits: "uuid." + id,
		"eui." + digits: "eui." + digits, "nguid." + id: "eui." + digits, "EUI.00:25:38:B5:71:B0:01:02": "eui.002538b571b00102",
		id: "", "uuid.12": "", "uuid.": "", "eui.xyz": "", "nguid.002538b571b00102": "", "eui.0000000000000000": "",
	} {
		if got, err := ParseVolumeID(text); string(got) != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q and %v", text, got, err)
		}
	}
}

// replaceVolume puts another volume under namespace ID 1, and ours under the given one.
func (b *bed) replaceVolume(id uint32) (other *faketarget.Namespace) {
	other = b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{2}})
	if id != 0 {
		b.subsystem.Attach(b.ns, id)
	}
	return other
}

func (b *bed) wantUntouched(other *faketarget.Namespace) {
	b.t.Helper()
	if other.Read(0, 512)[0] != 0 {
		b.t.Error("a write reached another volume")
	}
}

func TestAVolumeIsFoundByAnyOfItsIdentifiers(t *testing.T) {
	for _, id := range []VolumeID{uuidVolume(simVolume), "eui.07000000000000000000000000000000", "EUI.0800000000000000"} {
		b := newBed(t, "rdma")
		b.ns.NGUID[0], b.ns.EUI64[0], b.options.Volume = 7, 8, id
		other := b.replaceVolume(5)
		b.subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 1 << 20, Zoned: true})
		b.open().quickly(filled(0, 'x'))
		b.wantBlock('x')
		b.wantUntouched(other)
	}
}

func TestAVolumeThatIsMissingOrAmbiguousIsRefused(t *testing.T) {
	b := newBed(t, "rdma")
	b.options.Volume = uuidVolume(simVolume)
	b.subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 1 << 30, UUID: simVolume})
	wantError(t, b.tryOpen(), "namespaces 1, 2", "identifier of its own")
	b.subsystem.RemoveNamespace(2)
	b.replaceVolume(0)
	wantError(t, b.tryOpen(), "has no volume uuid.01", "discover --by-id")
}

func TestAVolumeIsFollowedToItsNewNamespaceID(t *testing.T) {
	for _, reconnect := range []bool{false, true} {
		b := newBed(t, "rdma", "tcp")
		b.options.Volume = uuidVolume(simVolume)
		other := b.open().replaceVolume(7)
		if reconnect {
			b.rebootTarget()
		}
		b.notify()
		b.quickly(filled(0, 'x'))
		b.wantBlock('x')
		if b.wantUntouched(other); b.host.Status().NamespaceID != 7 {
			t.Errorf("%+v", b.host.Status())
		}
	}
}

func TestAURLWithANamespaceIDWarnsOfAnotherVolume(t *testing.T) {
	b := newBed(t, "rdma")
	b.options.NamespaceID = 1
	b.open().crash()
	if b.open().crash(); b.logs.FilterMessageSnippet("has changed").Len() != 0 {
		t.Error("it warned of the same volume")
	}
	b.replaceVolume(2)
	b.open().wantLog("the volume under this namespace ID has changed")
}

func TestAURLWithNoNamespaceRemembersTheOneItFound(t *testing.T) {
	b := newBed(t, "rdma").open()
	b.crash()
	b.subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 1 << 20, UUID: [16]byte{3}})
	b.open().crash()

	b.replaceVolume(4)
	if b.open().crash(); b.host.volume.NamespaceID != 4 {
		t.Errorf("it did not follow its volume: %+v", b.host.volume)
	}
	b.subsystem.RemoveNamespace(4)
	b.subsystem.RemoveNamespace(2)
	wantError(t, b.tryOpen(), "used last is gone", "discover --by-id")

	// Such a URL has always meant the only namespace, even one that was made anew.
	b.subsystem.RemoveNamespace(1)
	b.subsystem.AddNamespace(faketarget.Namespace{ID: 4, Size: 1 << 20, UUID: [16]byte{4}})
	b.open().wantLog("has changed")
}

func TestAMismatchOnOnePathStopsTheOthers(t *testing.T) {
	for _, reconnect := range []bool{false, true} {
		b := newBed(t, "tcp", "rdma").open()
		b.wait(time.Second)
		other := b.replaceVolume(0)
		b.links[1].conns[0].queue.TakeEvent() // the busy path misses its event
		if reconnect {
			b.links[0].cut()
		}
		b.notify()
		b.submit(filled(0, 'x'))
		b.wait(time.Second)
		b.wantUntouched(other)
	}
}

func TestARefusedCommandDoesNotEndEvents(t *testing.T) {
	for _, matches := range []func(*spec.SQE) bool{
		func(e *spec.SQE) bool { return e.Opcode() == spec.AdminAsyncEvent },
		func(e *spec.SQE) bool {
			return e.Opcode() == spec.AdminGetLogPage && e[40] == spec.LogChangedNamespaces
		},
	} {
		b, refusals := newBed(t, "rdma"), 3
		b.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
			if queue == 0 && matches(e) && refusals > 0 {
				refusals--
				return spec.StatusInternal
			}
			return spec.StatusOK
		}
		b.open().subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 1 << 20})
		b.notify()
		b.wait(time.Minute + time.Second)
		other := b.replaceVolume(0)
		b.notify()
		b.submit(filled(0, 'x'))
		b.wait(time.Second)
		if b.wantUntouched(other); refusals != 0 || b.host.Status().Reconnects != 0 {
			t.Errorf("%d refusals are left; %+v", refusals, b.host.Status())
		}
	}
}

func TestPathsToANamespaceWithNoIdentifierAreNotJoined(t *testing.T) {
	b := newBed(t, "rdma", "rdma")
	b.ns.UUID = [16]byte{}
	wantError(t, b.tryOpen(), "no UUID, NGUID or EUI-64", "use one path")

	second := b.links[1]
	b.links = b.links[:1]
	b.open().wantLog("would go unnoticed")
	b.run(func() { _ = b.host.AddPath(simDialer{second, b.process}) })
	b.links[0].cut()
	for range 10 {
		b.quickly(request(block.OpRead, 0, 512))
	}
	if s := b.host.Status(); b.commands["port1"] != 0 || !strings.Contains(s.Paths[1].Error, "use one path") {
		t.Errorf("%v; %+v", b.commands, s.Paths)
	}
}
