package rdmaclient

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// guestMRs is the number of MRs beside those of the one queue.
func (f *fixture) guestMRs() int { return f.settle().Devices[0].MRs - 2 }

// lazy lets a test have more guest memory than the machine.
func lazy(f *fixture) { f.nic.LazyPins = true }

func TestALockedGuestTakesAFewMRsForEachRegion(t *testing.T) {
	opts := only(Locked)
	opts.NeverDiscarded = true
	l := newFixture(t).with(lazy).start(opts).dial()
	const low, high = 2 << 30, 62 << 30
	fd := l.memoryFile(low + high)
	l.must(l.client.AddMemory(l.region(fd, 0, low)))
	l.must(l.client.AddMemory(l.region(fd, low, high)))
	if n, s := l.guestMRs(), l.client.Status(); n != 2*runsPerRegion || s.RegisteredBytes != low+high {
		t.Errorf("%d MRs: %+v", n, s)
	}
}

func TestARunIsSplitWhenTheGuestDiscards(t *testing.T) {
	l := newFixture(t).start(only(Locked)).dial()
	r := l.addMemory(16*mib, 0)
	if n := l.guestMRs(); n != 1 {
		t.Fatalf("%d MRs", n)
	}
	l.punch(r, 4*mib, 8*mib)
	l.read(segment(r, 5*mib, page), 'a')
	for range 2 { // the first sees the balloon at work
		l.client.sweep()
	}
	if n, resident := l.guestMRs(), l.residentBytes(r); n != 5 || resident != 10*mib || l.nic.Counts().StaleAccesses > 0 {
		t.Errorf("%d MRs, and %d bytes are resident", n, resident)
	}
}

func TestARunIsSplitWhenPartOfItIsUnplugged(t *testing.T) {
	l := newFixture(t).start(only(Locked)).dial()
	whole := l.addMemory(16*mib, 0)
	l.client.RemoveMemory(whole)
	l.must(l.client.AddMemory(l.region(whole.FD(), 4*mib, 8*mib)))
	l.client.tidy()
	if n, s := l.guestMRs(), l.client.Status(); n != 1 || s.PinnedBytes != 8*mib || s.RegisteredBytes != 8*mib {
		t.Errorf("%d MRs: %+v", n, s)
	}
}

// A new device pins in the background, so a region can go before its turn, or during it.
func TestMemoryThatIsUnpluggedBeforeItsPinEndsIsNotKept(t *testing.T) {
	f := newFixture(t)
	f.env.linger = time.Millisecond
	f.start(only(Locked))
	fd, size := f.memoryFile(int64(maxThreads+2)*minChunk), uint64(minChunk)
	var regions []*guestmem.Region
	for i := range uint64(maxThreads + 2) {
		regions = append(regions, f.region(fd, i*size, size))
		f.must(f.client.AddMemory(regions[i]))
	}
	var pins atomic.Int32
	stalled, resume := context.WithCancel(t.Context())
	f.nic.OnRegister = func(mem []byte, _ verbs.Access) error {
		if isGuests(f.client, mem) {
			pins.Add(1)
			<-stalled.Done()
		}
		return nil
	}
	f.dial()
	f.eventually("each thread to pin", func() bool { return int(pins.Load()) == maxThreads })
	for _, r := range regions[1:] {
		f.client.RemoveMemory(r)
	}
	time.Sleep(20 * f.env.linger)
	resume()
	f.eventually("one pin to be left", func() bool { return f.settle().PinnedBytes == minChunk })
	if n := int(pins.Load()); n > maxThreads+1 {
		t.Errorf("%d pins, which fill the holes of unplugged memory", n)
	}
}

func isGuests(c *Client, mem []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.space != nil && verbs.Address(mem)-verbs.Address(c.space.mem) < uint64(len(c.space.mem))
}

func TestARunIsSplitWhereTheDeviceLimitsAnMRsSize(t *testing.T) {
	l := newFixture(t).start(only(Locked)).dial()
	l.nic.OnRegister = func(mem []byte, _ verbs.Access) error {
		if len(mem) > 4*mib {
			return unix.ENOMEM
		}
		return nil
	}
	l.addMemory(16*mib, 0)
	if n, s := l.guestMRs(), l.client.Status(); n != 4 || s.RegMode != "locked" || s.RegisteredBytes != 16*mib {
		t.Errorf("%d MRs: %+v", n, s)
	}
}

func TestMemoryThatIsNeverDiscardedIsPinnedInRunsAroundItsHoles(t *testing.T) {
	l := newFixture(t).start(Options{NeverDiscarded: true}).dial()
	r := l.region(l.memoryFile(32*mib), 0, 32*mib)
	l.must(unix.Madvise(r.Bytes(), unix.MADV_POPULATE_WRITE))
	l.punchPage(r, 11*mib)
	l.must(l.client.AddMemory(r))
	if n, s := l.guestMRs(), l.client.Status(); n != 2 || s.PinnedBytes != 30*mib {
		t.Errorf("%d MRs: %+v", n, s)
	}
}

func TestNoModeExceedsItsShareOfMRs(t *testing.T) {
	for _, mode := range Modes() {
		for _, files := range []int{1, 40} {
			t.Run(fmt.Sprint(mode, "/", files), func(t *testing.T) {
				opts := only(mode)
				opts.NeverDiscarded = true
				f := newFixture(t).with(lazy, withWhatItAsks(opts))
				f.nic.Info.MaxRegions = 64
				l := f.start(opts).dial()
				copied := 0
				for range files {
					r := f.addMemory(1280*mib/files, 0)
					for at := 0; at < int(r.Size); at += minChunk {
						if l.reasonFor(r, at) != nvme.NoCopy {
							copied++
						}
					}
				}
				f.dial() // there is room for another queue
				s, most := f.settle(), f.nic.Counts().MostRegions
				if share := s.Devices[0].MRShare; share != 32 || most > share || s.Fallbacks > 0 || files == 1 && mode != Bounce && copied > 0 {
					t.Errorf("up to %d MRs, and %d pages copied: %+v", most, copied, s)
				}
			})
		}
	}
}
