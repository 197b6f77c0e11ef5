//go:build e2e

package rdmaclient

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

func needSoftRoCE(t testing.TB) {
	if rig.RequireLab(t); rig.Provider() != rig.SoftRoCE {
		t.Skip("only soft-RoCE has memory windows and on-demand paging")
	}
}

// labFixture has the test play the target on the lab's real device, since the
// kernel's target neither misbehaves nor takes several descriptors.
func labFixture(t testing.TB) *fixture {
	needSoftRoCE(t)
	f := newFixtureOn(t, "")
	open := func() (verbs.Device, error) { return verbs.System().Open("rxe0") }
	dev, err := open()
	f.must(err)
	defer dev.Close()
	ports, err := dev.Ports()
	f.must(err)
	path := verbs.Path{Port: 1, GIDIndex: slices.MaxFunc(ports[0].GIDs, compareGIDs).Index, MTU: ports[0].MTU}
	f.machine.Adapters = []fakeverbs.Adapter{{Name: "rxe0", Open: open, Path: path}}
	return f
}

func TestLabKeyIsUselessAfterItsCommand(t *testing.T) { testStaleKeys(t, labFixture) }

func TestLabManyDescriptorsAndLocalRevocation(t *testing.T) {
	target := newListServer()
	target.neverRevokes = true
	host, err := labFixture(t).verify(target, avoid, loadtest.Load{Requests: uint64(rig.Count(100, 1000)), PunchEvery: 20})
	if s := host.Status(); err != nil || s.Reconnects > 0 || target.mostRanges < 2 {
		t.Errorf("%v with up to %d descriptors; status %+v", err, target.mostRanges, s)
	}
}

// The verdict on ODP must match what the device does to real I/O, whether or not
// the lab's kernel still has the bug. So this overrules it and looks.
func TestLabODPVerdictMatchesTheDevice(t *testing.T) {
	needSoftRoCE(t)
	fabric := rig.Fabric(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	for _, mtu := range []int{1500, 4200} {
		t.Run(fmt.Sprint(mtu), func(t *testing.T) {
			fabric.SetMTU(mtu)
			f := newFixture(t)
			f.env.verbs = verbs.System()
			dialer := f.start(Options{Modes: []Mode{ODP, Bounce}, Copy: CopyAvoid}).client.Dialer(rig.IPv4, uint16(target.Port.Service))
			conn, err := dialer.Dial(t.Context(), nvme.QueueSpec{Size: 32})
			f.must(err)
			f.must(conn.Close())
			var verdict string
			for _, dev := range f.client.devices {
				for key, p := range dev.profiles {
					verdict = p.odp.Result
					p.odp, p.results[1] = Verdict{Result: Works}, "overruled"
					dev.profiles[key] = p
				}
			}
			vm := f.serve(f.openHost(dialer, nvme.Options{Subsystem: target.NQN}), vhostuser.Options{}, frontend.Options{Timeout: rig.Patience})
			works := func(load loadtest.Load) bool {
				load.Requests, load.Length = 50, 256<<10
				load.Arena, _ = vm.Memory().Alloc(8*mib, page)
				_, err := loadtest.Verify(t.Context(), vm, load)
				if err != nil && !errors.Is(err, loadtest.ErrCorrupt) {
					t.Fatal(err)
				}
				return err == nil
			}
			device := Broken
			if works(loadtest.Load{Shapes: loadtest.Aligned, Unit: 2 * page, Depth: 1}) { // too long for a capsule
				if device = WholePages; works(loadtest.Load{Depth: 1}) {
					device = Works
				}
			}
			if got := f.client.Status().RegMode; verdict != device || got != string(ODP) {
				t.Errorf("the verdict is %q, but in mode %s the device is %q", verdict, got, device)
			}
			t.Logf("ODP: %s", verdict)
		})
	}
}

// Only the lab has huge pages to spare. The device is a fake, since soft-RoCE fails the self-test.
func TestLabHugePagesAreFaultedInWhole(t *testing.T) {
	rig.HugePages(t, 16*mib)
	for _, broken := range []bool{false, true} {
		t.Run(fmt.Sprint("broken=", broken), func(t *testing.T) {
			f := newFixtureOn(t, "mlx5")
			f.nic.Flaws.HugeODPGarbles = broken
			l := f.start(only(ODP)).dial()
			var whole atomic.Bool
			f.nic.OnRegister = func(mem []byte, access verbs.Access) error {
				if len(mem) > hugePage { // not the self-test's
					whole.Store(access&verbs.HugePages != 0)
				}
				return nil
			}
			l.read(segment(f.addMemory(4*mib, 0), 0, page), 'a')
			if whole.Load() {
				t.Error("small pages got a key for huge ones")
			}
			fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC|unix.MFD_HUGETLB)
			f.must(err)
			defer unix.Close(fd)
			f.must(unix.Ftruncate(fd, 4*mib))
			r := f.region(fd, 0, 4*mib)
			f.must(f.client.AddMemory(r))
			l.read(segment(r, 3*mib, page), 'b')
			if s := f.settle(); whole.Load() == broken || s.RegMode != string(ODP) || broken != (f.logged("4 KiB at a time") == 1) {
				t.Errorf("a key for huge pages: %v; %+v", whole.Load(), s)
			}
		})
	}
}

func TestLabProbe(t *testing.T) {
	needSoftRoCE(t)
	reports, err := Probe(t.Context(), Options{Device: "rxe0"})
	if err != nil {
		t.Fatal(err)
	}
	r := reports[0]
	t.Logf("%+v", r)
	if p := r.Ports[0]; r.Transport != "RoCE" || !p.Active || p.MTU != 4096 || p.Interface != "fabric0" || len(p.GIDs) < 2 {
		t.Error("the port is misreported")
	}
	if len(r.Modes) != 7 || r.Modes[0].Result != Works || r.Modes[6].Result != Works {
		t.Error("pinned memory or windows do not work")
	}
}
