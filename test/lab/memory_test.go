//go:build e2e

package lab

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// memoryDisk is a sidecar with a VM whose memory the test shapes.
type memoryDisk struct {
	*rig.Sidecar
	t  *testing.T
	vm *frontend.VM
}

func attachMemory(t *testing.T, sidecar *rig.Sidecar, memory frontend.MemoryOptions) memoryDisk {
	t.Helper()
	vm, err := frontend.Dial(sidecar.Socket, frontend.Options{Memory: memory, Timeout: rig.Patience})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { vm.Close() })
	return memoryDisk{sidecar, t, vm}
}

func memoryStatus(t *testing.T, sidecar *rig.Sidecar) (s control.Status, rdma rdmaclient.Status) {
	t.Helper()
	s, err := control.NewClient(sidecar.Socket).Status(t.Context())
	if err == nil && s.RDMA != nil {
		err = json.Unmarshal(s.RDMA, &rdma)
	}
	if err != nil {
		t.Fatal(err)
	}
	return s, rdma
}

func (d memoryDisk) rdma() rdmaclient.Status {
	_, rdma := memoryStatus(d.t, d.Sidecar)
	return rdma
}

func (d memoryDisk) must(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

func (d memoryDisk) alloc(n, align int) frontend.Buffer {
	buffer, err := d.vm.Memory().Alloc(n, align)
	d.must(err)
	return buffer
}

// verify runs a load, and compares its model with the target's store.
func (d memoryDisk) verify(store *rig.Namespace, load loadtest.Load) {
	d.t.Helper()
	load.Length, load.Depth = 512*units.KiB, 8
	v, err := loadtest.NewVerifier(d.vm, load)
	if err == nil {
		_, err = v.Run(d.t.Context())
	}
	if err == nil {
		err = v.Check(store)
	}
	d.must(err)
}

// balloon uses a buffer, discards it, and uses it again, in each direction.
func (d memoryDisk) balloon(store *rig.Namespace, buffer frontend.Buffer, rounds int) error {
	const offset = 8 * units.MiB
	io := buffer.Slice(0, 2*faultrig.Block)
	for round := range 2 * rounds {
		want := bytes.Repeat([]byte{byte(1 + round)}, len(io.Data))
		r := frontend.Request{Type: frontend.TypeRead, Offset: offset, Buffers: []frontend.Buffer{io}}
		d.must(d.vm.Queue(0).Do(&r))
		d.must(d.vm.Memory().Punch(buffer))
		if round%2 == 0 {
			store.Write(offset, want)
		} else {
			r.Type = frontend.TypeWrite
			copy(io.Data, want)
		}
		d.must(d.vm.Queue(0).Do(&r))
		if !bytes.Equal(io.Data, want) || !bytes.Equal(store.Read(offset, int64(len(want))), want) {
			return fmt.Errorf("round %d: %v after a discard: %w", round, &r, loadtest.ErrCorrupt)
		}
	}
	return nil
}

func TestMemoryIsRegisteredAgainOnANewDevice(t *testing.T) {
	link := rig.NewLink(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	port := target.AddPort(rig.RDMA, link.TargetIP)
	sidecar := rig.StartSidecar(t, "--target", port.URL(), "--copy", "avoid", "--reconnect-delay", "200ms")
	d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})
	buffer := d.alloc(2*faultrig.Block, faultrig.Block)
	livePaths := func(n int) {
		rig.Eventually(t, "the path to follow", func() bool { s, _ := memoryStatus(t, sidecar); return s.LivePaths() == n })
	}
	d.must(d.balloon(target.Namespace, buffer, 1))
	link.DeleteRDMA()
	livePaths(0)
	link.AddRDMA()
	livePaths(1)
	d.must(d.balloon(target.Namespace, buffer, 1))
	if s, rdma := memoryStatus(t, sidecar); s.BytesCopied > 0 || len(rdma.Devices) != 1 || rdma.Protection != labProtections()[0] {
		t.Errorf("copies %v; %+v", s.CopiedByReason, rdma)
	}
	link.Down()
	livePaths(0)
	t.Log(sidecar.Log())
}

// labModes are the ways to register memory that the lab's provider has.
func labModes() []string {
	if rig.Provider() == rig.SoftIWARP {
		return []string{"direct", "locked", "cache", "bounce"}
	}
	return []string{"direct", "odp", "locked", "cache", "bounce"}
}

// labProtections are those that the lab's provider has, with the default first.
func labProtections() []string {
	if rig.Provider() == rig.SoftIWARP {
		return []string{"region"}
	}
	return []string{"window", "region"}
}

func TestMemoryIntegrity(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	rig.HugePages(t, 128*units.MiB)
	for seed, mode := range labModes() {
		for _, protect := range labProtections() {
			t.Run(mode+"/"+protect, func(t *testing.T) {
				args := []string{"--target", target.URL, "--reg-modes", mode, "--protect", protect, "--copy", "avoid"}
				if mode == "cache" {
					args = append(args, "--pin-budget", "6M")
				}
				sidecar := rig.StartSidecar(t, args...)
				for _, huge := range []bool{false, true} {
					t.Run(map[bool]string{false: "small", true: "huge"}[huge], func(t *testing.T) {
						d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 32 * units.MiB, Regions: 2, HugePages: huge})
						checkIntegrity(d, target.Namespace, rdmaclient.Mode(mode), uint64(seed))
						if got := d.rdma(); got.RegMode != mode || got.Protection != protect {
							t.Errorf("ran as %s with %s", got.RegMode, got.Protection)
						}
					})
				}
				if rig.Soak() {
					rig.Eventually(t, "the pins to go with the VM", func() bool {
						_, rdma := memoryStatus(t, sidecar)
						return rdma.PinnedBytes == 0
					})
				}
			})
		}
	}
}

func checkIntegrity(d memoryDisk, store *rig.Namespace, mode rdmaclient.Mode, seed uint64) {
	t := d.t
	before, rdmaBefore := memoryStatus(t, d.Sidecar)
	pageSize := max(d.vm.Memory().PageSize(), 2*faultrig.Block)
	d.must(d.balloon(store, d.alloc(pageSize, pageSize), rig.Count(1, 10)))
	d.verify(store, loadtest.Load{Seed: seed, Requests: uint64(rig.Count(100, 1000)), PunchEvery: 25})

	s, rdma := memoryStatus(t, d.Sidecar)
	if direct := s.BytesZeroCopy - before.BytesZeroCopy; (direct == 0) != (mode == rdmaclient.Bounce) {
		t.Errorf("%d bytes moved in place", direct)
	}
	pins := mode != rdmaclient.Bounce && mode != rdmaclient.ODP
	if stale := rdma.StalePins - rdmaBefore.StalePins; (stale > 0) != pins || (rdma.PinnedBytes > 0) != pins {
		t.Errorf("%d pins went stale, and %d bytes are pinned", stale, rdma.PinnedBytes)
	}
	if mode == rdmaclient.Cache && (rdma.PinnedBytes > 6*units.MiB || rdma.Evictions == rdmaBefore.Evictions) {
		t.Errorf("%d bytes are pinned after %d evictions", rdma.PinnedBytes, rdma.Evictions)
	}
	if s.Reconnects > 0 || rdma.Fallbacks > 0 {
		t.Errorf("%d reconnects, %d fallbacks", s.Reconnects, rdma.Fallbacks)
	}
}

// This shows that the tests of discards can fail.
func TestMemoryDiscardsCorruptWithoutTheDetector(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	sidecar := rig.StartSidecar(t, "--target", target.URL, "--copy", "avoid", "--assume-no-discard")
	d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})
	if err := d.balloon(target.Namespace, d.alloc(2*faultrig.Block, faultrig.Block), 1); !errors.Is(err, loadtest.ErrCorrupt) {
		t.Fatalf("got %v, want corruption", err)
	}
}

// Each device has pins of its own, and one's new pin must not hide the other's
// stale one.
func TestMemoryDiscardsWithTwoDevices(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	second := target.AddPort(rig.RDMA, rig.NewLink(t).TargetIP)
	for _, policy := range []string{"avoid", "auto"} {
		t.Run(policy, func(t *testing.T) {
			sidecar := rig.StartSidecar(t, "--target", target.URL, "--target", second.URL(), "--iopolicy", "round-robin", "--copy", policy)
			d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})
			rig.Eventually(t, "both paths", func() bool { s, _ := memoryStatus(t, sidecar); return s.LivePaths() == 2 })
			buffer := d.alloc(2*faultrig.Block, faultrig.Block)
			for range rig.Count(3, 20) {
				d.must(d.balloon(target.Namespace, buffer, 1))
				_, err := d.vm.ReadAt(make([]byte, 512), 0) // lets the other path have the next turn
				d.must(err)
			}
			d.verify(target.Namespace, loadtest.Load{Requests: uint64(rig.Count(100, 1000)), PunchEvery: 10})
			if got := d.rdma(); len(got.Devices) != 2 || got.Devices[0].RegMode != "direct" || got.Devices[1].RegMode != "direct" || got.StalePins == 0 {
				t.Errorf("status %+v", got)
			}
		})
	}
}

func TestMemoryODPThenLocked(t *testing.T) {
	fabric := rig.Fabric(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	for _, mtu := range []struct{ link, path int }{{1500, 1024}, {4200, 4096}} {
		t.Run(fmt.Sprint(mtu.path), func(t *testing.T) {
			fabric.SetMTU(mtu.link)
			sidecar := rig.StartSidecar(t, "--target", target.URL, "--reg-modes", "odp,locked", "--copy", "avoid")
			d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})
			requests := uint64(rig.Count(60, 1000))
			d.verify(target.Namespace, loadtest.Load{
				Requests: requests, Shapes: loadtest.Aligned | loadtest.Scattered, Unit: 4096, Arena: d.alloc(2*units.MiB, 4096),
			})
			s, rdma := memoryStatus(t, sidecar)
			if s.BytesCopied != 0 || rdma.Devices[0].PathMTU != mtu.path {
				t.Errorf("copied %v of whole pages at MTU %d", s.CopiedByReason, rdma.Devices[0].PathMTU)
			}
			switch {
			case rdma.RegMode == "odp" && rdma.PinnedBytes == 0:
			case mtu.path == 1024 && rdma.RegMode == "locked" && strings.Contains(sidecar.Log(), "came out wrong"):
			default:
				t.Errorf("mode %s, with %d bytes pinned", rdma.RegMode, rdma.PinnedBytes)
			}
			d.verify(target.Namespace, loadtest.Load{Seed: 1, Requests: requests})
			t.Logf("%+v", rdma.Devices[0])
		})
	}
}

func startAsOrdinaryUser(t *testing.T, target *rig.Target) *rig.Sidecar {
	sidecar := rig.NewSidecar(t, "--target", target.URL)
	sidecar.AsUser, sidecar.MemLock = true, 8*units.MiB
	sidecar.Start()
	return sidecar
}

func TestMemoryAsOrdinaryUser(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	sidecar := startAsOrdinaryUser(t, target)
	d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: units.GiB})
	d.verify(target.Namespace, loadtest.Load{Requests: 100, MaxSize: 256 * units.KiB})
	target.Port.Down()
	target.Port.Up()
	d.verify(target.Namespace, loadtest.Load{Seed: 1, Requests: 50, Arena: d.alloc(8*units.MiB, 4096)})
	if log := sidecar.Log(); strings.Count(log, "passed over") == 0 || !strings.Contains(log, "LimitMEMLOCK") {
		t.Error("the log does not say how to get a faster mode")
	}
}

// The limit may hold a cache but not the VM, and the detector needs no privilege.
func TestMemoryCacheAsOrdinaryUser(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	sidecar := rig.NewSidecar(t, "--target", target.URL, "--copy", "avoid")
	sidecar.AsUser, sidecar.MemLock = true, 96*units.MiB
	sidecar.Start()
	d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: units.GiB})
	d.must(d.balloon(target.Namespace, d.alloc(2*faultrig.Block, faultrig.Block), 1))
	d.verify(target.Namespace, loadtest.Load{Requests: uint64(rig.Count(10, 200)), Shapes: loadtest.Aligned})
	if got := d.rdma(); got.RegMode != "cache" && got.RegMode != "odp" || got.PinnedBytes > 64*units.MiB || got.Fallbacks > 0 {
		t.Errorf("status %+v", got)
	}
}
