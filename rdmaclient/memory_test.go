package rdmaclient

import (
	"sync"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func only(m Mode) Options { return Options{Modes: []Mode{m}, Copy: CopyAvoid} }

// stall holds up all registrations from now on, until the result is called.
func (f *fixture) stall() (resume func()) {
	gate := make(chan struct{})
	f.nic.OnRegister = func([]byte, verbs.Access) error {
		<-gate
		return nil
	}
	resume = sync.OnceFunc(func() { close(gate) })
	f.Cleanup(resume)
	return resume
}

func TestNothingWaitsForRegistration(t *testing.T) {
	for _, mode := range []Mode{Direct, ODP, ImplicitODP, Cache} {
		t.Run(string(mode), func(t *testing.T) {
			opts := Options{Modes: []Mode{mode}}
			l := newFixture(t).with(withWhatItAsks(opts)).start(opts).dial()
			resume := l.stall()
			l.coldCopyTakes(0)
			seg := segment(l.addMemory(8*mib, 8*mib), 5*mib, page)
			if _, reason := l.read(seg, 'a'); reason != nvme.CopyUnregistered {
				t.Errorf("before: %v", reason)
			}
			resume()
			l.settle()
			if _, reason := l.read(seg, 'b'); reason != nvme.NoCopy {
				t.Errorf("after: %v", reason)
			}
		})
	}
}

func TestAvoidingCopiesWaitsAndIsWoken(t *testing.T) {
	l := newFixture(t).start(avoid).dial()
	r := l.addMemory(8*mib, 2*mib)
	l.settle()
	resume := l.stall()
	segs := []block.Segment{segment(r, 0, page), segment(r, 6*mib-page, 2*page)}
	if pieces, ok := l.Resolve(nil, segs, false); ok || len(pieces) > 0 {
		t.Fatalf("got %d pieces", len(pieces))
	}
	resume()
	l.sleep()
	pieces := l.resolve(segs...)
	defer l.Release(pieces)
	if len(pieces) != 3 || pieces[1].Addr+page != pieces[2].Addr || pieces[1].Key == pieces[2].Key {
		t.Errorf("got %d pieces", len(pieces))
	}
}

func TestDirectLeavesHolesAlone(t *testing.T) {
	l := newFixture(t).start(avoid).dial()
	r := l.addMemory(16*mib, 5*mib)
	if s := l.settle(); s.PinnedBytes != 4*mib {
		t.Errorf("%d bytes are pinned", s.PinnedBytes)
	}
	l.read(segment(r, 9*mib, page), 'a')
	if resident := l.residentBytes(r); resident > 8*mib || l.client.Status().PinnedBytes != 6*mib {
		t.Errorf("%d bytes are resident: %+v", resident, l.client.Status())
	}
}

func TestLockedPinsEverythingFirst(t *testing.T) {
	l := newFixture(t).start(Options{Modes: []Mode{Locked}}).dial()
	l.addMemory(9*mib, 0)
	if s := l.client.Status(); s.RegisteredBytes != 9*mib {
		t.Errorf("status %+v", s)
	}
}

func TestSameMemoryIsRegisteredOnce(t *testing.T) {
	for mode, keys := range map[Mode]uint64{Direct: 4, Locked: 1, ODP: 1} {
		f := newFixture(t).with(withODP).start(only(mode))
		l := f.dial()
		whole := f.addMemory(8*mib, 8*mib)
		want := f.settle().Registrations

		f.client.RemoveMemory(whole)
		low, high := f.region(whole.FD(), 0, 640<<10), f.region(whole.FD(), 768<<10, 8*mib-768<<10)
		f.must(f.client.AddMemory(low))
		f.must(f.client.AddMemory(high))
		f.client.tidy()
		l.read(segment(low, 0, page), 'l')
		l.hangUp()
		f.dial().read(segment(high, 5*mib, page), 'h')
		f.dial().read(segment(high, 0, page), 'i')
		if got := f.settle().Registrations; got != want || want != keys {
			t.Errorf("%s: %d registrations, then %d", mode, want, got)
		}
	}
}

func TestRemovedMemoryIsReleased(t *testing.T) {
	f := newFixture(t)
	f.env.linger = time.Millisecond
	l := f.start(Options{Modes: []Mode{Locked}, Protect: ProtectRegion}).dial()
	fd := f.memoryFile(8 * mib)
	low, high := f.region(fd, 0, 2*mib), f.region(fd, 2*mib, 6*mib)
	f.must(f.client.AddMemory(low))
	f.must(f.client.AddMemory(high))
	c, _ := l.read(segment(high, 0, page), 'a')
	f.client.RemoveMemory(high)
	f.eventually("three chunks to go", func() bool { return f.client.Status().PinnedBytes == 2*mib })
	if err := l.far.transfer(verbs.OpWrite, c.ranges, make([]byte, page)); err == nil {
		t.Error("the key of removed memory still works")
	}
	f.client.RemoveMemory(low)
	f.eventually("the last chunk to go", func() bool { return f.client.Status().PinnedBytes == 0 })
}

func TestNextVMGetsTheBudgetAtOnce(t *testing.T) {
	l := setup{limit(reserve + 8*mib)}.apply(t).start(only(Locked)).dial()
	for range 3 {
		r := l.addMemory(8*mib, 0)
		if s := l.client.Status(); s.RegisteredBytes != 8*mib || s.PinnedBytes != 8*mib {
			t.Fatalf("status %+v", s)
		}
		l.client.RemoveMemory(r)
	}
}

func TestOneODPKeyHoldsEveryRegion(t *testing.T) {
	opts := only(ODP)
	opts.ODPPrefetch = true
	l := newFixture(t).with(withODP).start(opts).dial()
	var segs []block.Segment
	for _, size := range []int{4 * mib, 1 * mib, 512 * mib} {
		segs = append(segs, segment(l.addMemory(size, min(size, 2*mib)), size-page, page))
		l.settle()
	}
	pieces := l.resolve(segs...)
	defer l.Release(pieces)
	if s := l.client.Status(); pieces[0].Key != pieces[1].Key || pieces[0].Key != pieces[2].Key || s.PinnedBytes != 0 {
		t.Errorf("keys %d, %d, %d; status %+v", pieces[0].Key, pieces[1].Key, pieces[2].Key, s)
	}
	if n := l.nic.Counts().Prefetches; n != 3 {
		t.Errorf("%d chunks were prefetched, want the 3 resident ones", n)
	}
}

func TestReplacedPageIsCopiedAndPinnedAgain(t *testing.T) {
	for _, mode := range []Mode{Direct, Locked, Cache} {
		l := newFixture(t).start(Options{Modes: []Mode{mode}}).dial()
		l.coldCopyTakes(0)
		r := l.addMemory(4*mib, 4*mib)
		seg := segment(r, 3*mib+512, 2*systemPage)
		for round := range 3 {
			l.read(seg, 'a')
			l.settle()
			l.punchPage(r, 3*mib+2*systemPage) // under the last bytes only
			if reason := l.reasonFor(r, 3*mib); reason != nvme.NoCopy {
				t.Errorf("%s: an intact neighbour moves with reason %v", mode, reason)
			}
			if _, reason := l.read(seg, 'b'); (reason == nvme.CopyStale) == (mode == Locked) { // which waits
				t.Errorf("%s: a replaced page moves with reason %v", mode, reason)
			}
			if s := l.settle(); s.StalePins != uint64(round+1) || s.PinnedBytes != s.RegisteredBytes {
				t.Errorf("%s: status %+v", mode, s)
			}
			if _, reason := l.read(seg, 'c'); reason != nvme.NoCopy {
				t.Errorf("%s: zero-copy did not return: %v", mode, reason)
			}
		}
	}
}

func TestStalePinOutlivesItsLastCommand(t *testing.T) {
	l := newFixture(t).start(avoid).dial()
	r := l.addMemory(2*mib, 0)
	pieces := l.resolve(segment(r, 0, page))
	open := l.send(command(1, nvme.Direct, false, pieces))
	l.punchPage(r, mib)
	l.read(segment(r, mib, page), 'n')
	if s := l.settle(); s.PinnedBytes != 4*mib {
		t.Errorf("status %+v", s)
	}
	l.must(l.far.transfer(verbs.OpWrite, open.ranges, make([]byte, page)))
	l.answer(open)
	l.finish()
	l.Release(pieces)
	if s := l.settle(); s.PinnedBytes != 2*mib {
		t.Errorf("status %+v", s)
	}
}

func TestSweepGivesDiscardedMemoryBack(t *testing.T) {
	f := newFixture(t)
	f.env.sweep = time.Millisecond
	f.start(only(Locked)).dial()
	r := f.addMemory(32*mib, 0)
	f.client.mu.Lock() // so that no sweep comes between the two
	f.punchPage(r, 29*mib)
	f.punch(r, 0, 4*mib)
	f.client.mu.Unlock()
	f.eventually("three pins to go", func() bool { return f.client.Status().PinnedBytes == 26*mib })
	if s, resident := f.settle(), f.residentBytes(r); s.PinnedBytes != 26*mib || resident != 28*mib-systemPage {
		t.Errorf("%d bytes are resident: %+v", resident, s)
	}
}

func TestCacheEvictsTheLeastRecentlyUsed(t *testing.T) {
	opts := only(Cache)
	opts.PinBudget = 6 * mib
	l := newFixture(t).start(opts).dial()
	r := l.addMemory(32*mib, 0)
	for _, step := range []struct{ chunk, pins int }{{0, 1}, {1, 2}, {2, 3}, {0, 3}, {3, 4}, {0, 4}, {1, 5}, {3, 5}, {0, 5}} {
		_, reason := l.read(segment(r, step.chunk*minChunk, page), 'c')
		if s := l.settle(); reason != nvme.NoCopy || s.Registrations != uint64(step.pins) || s.PinnedBytes > 6*mib {
			t.Fatalf("chunk %d: reason %v, status %+v", step.chunk, reason, s)
		}
	}

	// A request that needs more than the budget is served all the same.
	var segs []block.Segment
	for chunk := range 16 {
		segs = append(segs, segment(r, chunk*minChunk, page), segment(r, chunk*minChunk+2*page, page))
	}
	l.Release(l.resolve(segs...))
	if s := l.settle(); s.PinnedBytes > 6*mib {
		t.Errorf("status %+v", s)
	}
}

func TestScatteredIODoesNotThrashAFullCache(t *testing.T) {
	l := newFixture(t).start(Options{Modes: []Mode{Cache}, PinBudget: 4 * mib}).dial()
	r := l.addMemory(32*mib, 0)
	for i := range 200 {
		l.reasonFor(r, i%16*minChunk)
		l.settle()
	}
	if s := l.settle(); s.Evictions > 1 {
		t.Errorf("status %+v", s)
	}
	l.eventually("a busy chunk to get in", func() bool {
		for range 64 {
			l.reasonFor(r, 9*minChunk)
		}
		return l.reasonFor(r, 9*minChunk) == nvme.NoCopy
	})
}

func TestDeviceGoesAndComesBack(t *testing.T) {
	for _, kind := range []verbs.EventKind{verbs.Removed, verbs.Fatal} {
		f := newFixture(t).start(only(Locked))
		l, r := f.dial(), f.addMemory(4*mib, 0)
		pieces := l.resolve(segment(r, 0, page))
		l.send(command(0, nvme.Direct, false, pieces))
		go f.machine.Notify("fake0", verbs.Event{Kind: kind})
		_, err := l.wait()
		f.wantError(err, "removed or has failed")
		l.hangUp()
		l.Release(pieces)
		f.eventually("the device to be closed", func() bool { return f.nic.Objects() == 0 })
		if _, reason := f.dial().read(segment(r, 0, page), 'b'); reason != nvme.NoCopy {
			t.Errorf("afterwards: %v", reason)
		}
	}
}

func TestPortDownEndsOnlyItsQueues(t *testing.T) {
	f := newFixture(t).start(avoid)
	first := f.dial()
	f.machine.Adapters[0].Path.Port = 2
	second := f.dial()
	f.machine.Notify("fake0", verbs.Event{Kind: verbs.PortDown, Port: 1})
	_, err := first.wait()
	f.wantError(err, "port 1 of fake0 went down")
	second.read(segment(f.addMemory(2*mib, 0), 0, page), 'a')
}

func TestUnusedDeviceIsClosed(t *testing.T) {
	f := newFixture(t)
	f.env.sweep, f.env.idle = time.Millisecond, 20*time.Millisecond
	l := f.start(only(Locked)).dial()
	r := f.addMemory(2*mib, 0)
	time.Sleep(50 * time.Millisecond)
	l.read(segment(r, 0, page), 'a')
	l.hangUp()
	f.eventually("the device to be closed", func() bool { return f.nic.Objects() == 0 })
}

func TestDevicesShareTheBudget(t *testing.T) {
	f := setup{limit(reserve + 12*mib), withODP}.apply(t)
	other := fakeverbs.NewNIC("fake1")
	f.machine.Adapters = append(f.machine.Adapters, other.Adapter())
	r := f.start(avoid).addMemory(8*mib, 8*mib)
	first := f.dial()
	f.machine.Route = func(verbs.Route) (int, error) { return 1, nil }
	for _, l := range []*link{first, f.dial()} {
		f.punchPage(r, 0)
		l.read(segment(r, 0, page), 'a')
	}
	if s := f.settle(); len(s.Devices) != 2 || s.Devices[0].RegMode != "direct" || s.Devices[1].RegMode != "odp" {
		t.Errorf("status %+v", s)
	}
}
