package rdmaclient

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func onMLX5(t testing.TB) *fixture { return newFixtureOn(t, "mlx5") }

// scatteredPages are every other page from the end of r, which is pinned in several chunks.
func scatteredPages(r *guestmem.Region, n int) (segs []block.Segment) {
	for i := range n {
		segs = append(segs, segment(r, int(r.Size)-(1+i*32)*page, page))
	}
	return segs
}

func TestScatteredPagesGoUnderOneKey(t *testing.T) {
	for _, protect := range []Protection{ProtectWindow, ProtectRegion} {
		l := onMLX5(t).start(Options{Protect: protect, Copy: CopyAvoid}).dial()
		segs := scatteredPages(l.addMemory(8*mib, 0), verbs.MaxListEntries)
		pieces := l.resolve(segs...)
		data := make([]byte, len(segs)*page)
		for round := range 3 * ioQueue.Size { // until each key has been used again
			toTarget := round%2 == 1
			c := l.send(command(0, nvme.Direct, toTarget, pieces))
			if len(c.ranges) != 1 || c.ranges[0].addr != 0 || int(c.ranges[0].length) != len(data) || !c.revoke {
				t.Fatalf("%s: the target got %+v", protect, c)
			}
			op := verbs.OpRead
			if _, _ = rand.NewChaCha8([32]byte{byte(round)}).Read(data); !toTarget {
				op = verbs.OpWrite
			}
			l.must(l.far.transfer(op, c.ranges, data))
			c.revoke = round%3 == 0
			l.answer(c)
			l.must(l.finish().Err)
			for i, seg := range segs {
				if !bytes.Equal(seg.Data, data[i*page:][:page]) {
					t.Fatalf("%s: round %d: page %d differs", protect, round, i)
				}
			}
		}
		l.Release(pieces)
	}
}

// A list key belongs to the protection domain, so the target may try it on any queue.
func TestAListKeyEndsWithItsCommand(t *testing.T) {
	for name, end := range map[string]func(l *link, c call){
		"revoked by the target": func(l *link, c call) { l.answer(c); l.finish() },
		"revoked by us":         func(l *link, c call) { c.revoke = false; l.answer(c); l.finish() },
		"its queue was lost":    func(l *link, _ call) { l.hangUp() },
	} {
		t.Run(name, func(t *testing.T) {
			f := onMLX5(t).start(avoid)
			l, other := f.dial(), f.dial()
			f.holdKeys()
			segs := scatteredPages(f.addMemory(2*mib, 0), 2)
			pieces := l.resolve(segs...)
			defer l.Release(pieces)
			c := l.send(command(0, nvme.Direct, false, pieces))
			f.must(other.far.transfer(verbs.OpWrite, c.ranges, bytes.Repeat([]byte{'a'}, 2*page)))
			end(l, c)
			err := other.far.transfer(verbs.OpWrite, c.ranges, bytes.Repeat([]byte{'b'}, 2*page))
			if !errors.Is(err, verbs.StatusRemoteAccess) || segs[0].Data[0] != 'a' {
				t.Errorf("a late write gave %v, and the guest has %q", err, segs[0].Data[:4])
			}
		})
	}
}

func TestCloseWaitsForAListKeyUntilTheDeviceIsGone(t *testing.T) {
	f := onMLX5(t)
	f.env.retry = time.Millisecond
	l := f.start(avoid).dial()
	pieces := l.resolve(scatteredPages(f.addMemory(2*mib, 0), 2)...)
	l.send(command(0, nvme.Direct, false, pieces))
	f.mlx5.DestroyError.Store(int32(unix.EBUSY))
	var closed atomic.Bool
	go func() {
		l.hangUp()
		closed.Store(true)
	}()
	f.eventually("a refusal", func() bool { return f.logged("I/O waits", "list key") > 0 })
	if closed.Load() {
		t.Error("the queue closed while its key was open")
	}
	f.mlx5.DestroyError.Store(int32(unix.EIO))
	f.eventually("the queue to close", closed.Load)
	l.Release(pieces)
	if f.settle(); f.logged("clean-up failed") > 0 {
		t.Errorf("log %v", f.logs.All())
	}
}

func TestEveryPageOfAListIsCheckedForAStalePin(t *testing.T) {
	l := onMLX5(t).start(Options{}).dial()
	l.coldCopyTakes(0)
	r := l.addMemory(8*mib, 8*mib)
	segs := scatteredPages(r, verbs.MaxListEntries)
	for i, seg := range segs {
		l.settle()
		l.punchPage(r, int(seg.Offset))
		pieces := l.resolve(segs...)
		if pieces[i].Copy != nvme.CopyStale {
			t.Errorf("page %d was replaced, and moves with reason %v", i, pieces[i].Copy)
		}
		l.Release(pieces)
	}
}

func TestBrokenListKeysAreNoticedAndNoByteIsWrong(t *testing.T) {
	for _, tc := range []struct {
		spoil          func(*fixture)
		result, reason string
	}{
		{func(f *fixture) { f.nic.Flaws.ListsSwapEntries = true }, Broken, "52 pieces under a list key came out wrong"},
		{func(f *fixture) { f.nic.Flaws.ListsIgnoreOffsets = true }, Broken, "came out wrong"},
		{func(f *fixture) { f.nic.Flaws.ListsGarbleODP = true }, Broken, "over odp memory"},
		{func(f *fixture) { f.nic.Flaws.ListsHaveOneRegion = true }, Broken, "the peer refused a key"},
		{func(f *fixture) { f.nic.Flaws.ListsStayOpen = true }, Broken, "a revoked list key"},
		{func(f *fixture) { f.nic.Flaws.ListsAnyTag = true }, Broken, "of an earlier command"},
		{func(f *fixture) { f.nic.Flaws.ListsAnyRights = true }, Broken, "for reading"},
		{func(f *fixture) { f.nic.Flaws.ListsUnbounded = true }, Broken, "past its end"},
		{func(f *fixture) { f.mlx5.NoDEVX = true }, Unsupported, "DEVX"},
		{func(f *fixture) { f.mlx5.NoTags = true }, Unsupported, "tag"},
		{func(f *fixture) { f.mlx5.WQEBytes = 512 }, Unsupported, "create a queue pair for list keys"},
	} {
		t.Run(tc.reason, func(t *testing.T) {
			t.Parallel()
			f := onMLX5(t).with(tc.spoil)
			reports, err := probe(t.Context(), Options{}, f.machine)
			if f.must(err); reports[0].ListKeys.Result != tc.result {
				t.Errorf("the verdict is %+v", reports[0].ListKeys)
			}
			host, err := f.verify(newListServer(), avoid, loadtest.Load{Requests: 60})
			if s := host.Status(); err != nil || s.Reconnects > 0 || s.BytesZeroCopy == 0 || f.client.Status().Devices[0].ListKeys {
				t.Errorf("%v; status %+v", err, s)
			}
			if f.logged("no list keys", tc.reason) != 1 {
				t.Errorf("the log does not say why: %v", f.logs.All())
			}
		})
	}
}

func TestListKeysCanBeTurnedOff(t *testing.T) {
	f := onMLX5(t).start(Options{NoListKeys: true})
	spec := ioQueue
	spec.Descriptors = 16
	if limits := f.dialQueue(spec).Limits(); limits.OneKey || limits.Descriptors != 16 || f.nic.Counts().Lists > 0 || f.logged("no list keys") > 0 {
		t.Errorf("limits %+v, counts %+v", limits, f.nic.Counts())
	}
}

func TestATargetsErrorDoesNotCostTheListKeys(t *testing.T) {
	f, target := onMLX5(t), newServer()
	vm := f.replayer(target, avoid, 2*mib)
	f.must(vm.run(shapeOf(block.OpRead, 0, 0, page))) // by then the host has looked for a mark
	target.refuse(nvmespec.StatusInvalidField | nvmespec.DoNotRetry)
	if err := vm.run(shapeOf(block.OpRead, 0, 0, page, 2*page, page)); err == nil {
		t.Fatal("the request succeeded")
	}
	before := target.refuse(0)
	f.must(vm.run(shapeOf(block.OpRead, 0, 0, page, 2*page, page)))
	if n := target.refuse(0) - before; n != 1 {
		t.Errorf("the next request took %d commands", n)
	}
}

func TestADeepQueueFitsTheSendQueueOfMLX5(t *testing.T) {
	f := onMLX5(t).start(Options{})
	if limits := f.dialQueue(nvme.QueueSpec{ID: 1, Size: 1024, CapsuleBytes: 4096, Descriptors: 16}).Limits(); limits.Size != 512 || !limits.OneKey {
		t.Errorf("limits %+v", limits)
	}
}
