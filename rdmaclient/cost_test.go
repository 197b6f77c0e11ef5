package rdmaclient

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestSlowBindsMakeCommandsAndDescriptorsDear(t *testing.T) {
	f := newFixture(t).with(withWindows)
	f.nic.OnBind = func() { time.Sleep(2 * time.Millisecond) } // far more than any copy takes
	f.start(Options{Modes: []Mode{Direct}, NoListKeys: true})
	if got := f.dial().Limits(); got.DescriptorCost != timedCopy || got.CopyBelow != timedCopy/2 {
		t.Errorf("limits %+v", got)
	}
}

func TestDescriptorsWithoutWindowsAreFree(t *testing.T) {
	for _, f := range []*fixture{newFixture(t).start(Options{Protect: ProtectRegion}), onMLX5(t).start(Options{})} {
		if got := f.dial().Limits(); got.DescriptorCost != 0 {
			t.Errorf("limits %+v", got)
		}
	}
}

func TestARequestWaitsForAPinThatIsCheaperThanItsCopy(t *testing.T) {
	l := newFixture(t).start(Options{}).dial()
	r := l.addMemory(8*mib, 0)
	resume := l.stall()
	l.client.pinCost.Store(int64(time.Hour))
	l.coldCopyTakes(time.Hour)
	small, large := segment(r, 2*mib, page), segment(r, 4*mib, 256<<10)
	if _, reason := l.read(small, 's'); reason != nvme.CopyUnregistered {
		t.Errorf("a small request moved with reason %v", reason)
	}
	if _, ok := l.Resolve(nil, []block.Segment{large}, false); ok {
		t.Error("a large request did not wait")
	}
	resume()
	l.sleep()
	if _, reason := l.read(large, 'l'); reason != nvme.NoCopy || l.settle().PinnedBytes != 4*mib || l.residentBytes(r) != 4*mib {
		t.Errorf("a large request moved with reason %v: %+v", reason, l.client.Status())
	}
}

func TestARequestDoesNotWaitLongForAPin(t *testing.T) {
	l := newFixture(t).start(Options{}).dial()
	r := l.addMemory(8*mib, 0)
	l.stall()
	l.client.pinCost.Store(int64(time.Millisecond))
	l.coldCopyTakes(time.Millisecond)
	for _, at := range []int{0, 2 * mib} {
		if _, reason := l.read(segment(r, at, 256<<10), 'l'); reason != nvme.CopyUnregistered {
			t.Errorf("it moved with reason %v", reason)
		}
	}
}

func TestMemoryThatTheGuestFillsIsPinnedAhead(t *testing.T) {
	l := newFixture(t).start(Options{}).dial()
	r := l.addMemory(16*mib, 0)
	l.settle()
	fill := func(from, to int) { l.must(unix.Madvise(r.Bytes()[from:to], unix.MADV_POPULATE_WRITE)) }
	want := func(pinned, resident int) {
		t.Helper()
		if l.client.sweep(); int(l.settle().PinnedBytes) != pinned || l.residentBytes(r) != resident {
			t.Errorf("%d bytes are resident: %+v", l.residentBytes(r), l.client.Status())
		}
	}
	fill(mib, 7*mib)
	want(4*mib, 6*mib)
	// While a balloon inflates, nothing is pinned ahead.
	fill(10*mib, 12*mib)
	l.punch(r, mib, 6*mib)
	want(0, 2*mib)
}
