package guestmem_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
)

func placed(addr, size uint64) *guestmem.Region {
	return &guestmem.Region{Layout: guestmem.Layout{Guest: guestmem.GuestAddr(addr), Size: size}}
}

func TestFindAgreesWithALinearSearch(t *testing.T) {
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 0))
		scale := uint64(1) << (1 + rng.IntN(53))
		var regions []*guestmem.Region
		probes := []uint64{0, math.MaxUint64}
		for at, n := rng.Uint64N(scale), rng.IntN(200); n > 0; n-- {
			size := 1 + rng.Uint64N(scale)>>rng.IntN(20)
			regions = append(regions, placed(at, size))
			probes = append(probes, at-1, at, at+rng.Uint64N(size), at+size-1, at+size)
			at += size + uint64(rng.IntN(2))*rng.Uint64N(scale)
		}
		if seed%3 == 0 {
			regions = append(regions, placed(math.MaxUint64-9, 10))
		}
		rng.Shuffle(len(regions), func(i, j int) { regions[i], regions[j] = regions[j], regions[i] })
		m := memtest.Map(t, regions...)
		for _, addr := range probes {
			var want *guestmem.Region
			for _, r := range regions {
				if addr-uint64(r.Guest) < r.Size {
					want = r
				}
			}
			if got := m.Find(guestmem.GuestAddr(addr)); got != want {
				t.Fatalf("seed %d: %#x is in %v, not %v", seed, addr, want, got)
			}
		}
	}
}

func TestTheMemoryOfAPCNeedsNoSearch(t *testing.T) {
	regions := []*guestmem.Region{placed(0, 0xa0000), placed(0xc0000, 3<<30-0xc0000)}
	for i := range uint64(198) {
		regions = append(regions, placed(4<<30+i<<27, 1<<27))
	}
	m, searches := memtest.Map(t, regions...), 0
	for _, r := range regions[1:] {
		for i := range uint64(100) {
			if m.Guess(r.Guest+guestmem.GuestAddr(r.Size/100*i)) == nil {
				searches++
			}
		}
	}
	if searches > 199 {
		t.Errorf("%d of 19900 addresses need a search", searches)
	}
}

func TestOverlappingRegionsAreRefused(t *testing.T) {
	if _, err := guestmem.NewMap([]*guestmem.Region{placed(4095, 10), placed(0, 4096)}); err == nil {
		t.Error("regions that share a byte were accepted")
	}
}

func TestFrontendRangesStayInOneRegion(t *testing.T) {
	m := memtest.Map(t, memtest.Region(t, 4096, 4096), memtest.Region(t, 8192, 4096))
	for _, c := range []struct {
		addr, size uint64
		found      bool
	}{{4096, 4096, true}, {8191, 1, true}, {8191, 2, false}, {4095, 2, false}, {8192, math.MaxUint64, false}, {12288, 1, false}} {
		if b, _ := m.Frontend(guestmem.FrontendAddr(c.addr), c.size); (b != nil) != c.found || c.found && uint64(len(b)) != c.size {
			t.Errorf("%d bytes at %d: got %d", c.size, c.addr, len(b))
		}
	}
}

func TestGuardSurvivesATruncatedFile(t *testing.T) {
	page := unix.Getpagesize()
	r := memtest.Region(t, 0, uint64(2*page))
	if err := unix.Ftruncate(r.FD(), int64(page)); err != nil {
		t.Fatal(err)
	}
	if err := guestmem.Copy(r.Bytes(), make([]byte, page)); err != nil {
		t.Errorf("the page that is left: %v", err)
	}
	if err := guestmem.Copy(r.Bytes(), make([]byte, 2*page)); !errors.Is(err, guestmem.ErrFault) {
		t.Errorf("the page that is gone: %v", err)
	}
}

func TestDirtyLogMarksExactlyThePagesOfARange(t *testing.T) {
	const size, page = 37, 4096 // bytes of log, which end within a word
	file := memtest.Region(t, 0, page)
	log, err := guestmem.NewDirtyLog(file.FD(), 8, size)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	rng := rand.New(rand.NewPCG(1, 0))
	for round := range 2000 {
		addr, n := rng.Uint64N(size*10*page), rng.Uint64N(100*page)>>rng.IntN(20)
		if round%100 == 0 {
			n = math.MaxUint64
		}
		clear(file.Bytes())
		log.Mark(guestmem.GuestAddr(addr), n)
		for bit := range uint64(64 * 8) {
			p := bit - 8*8
			want := n > 0 && p < size*8 && p >= addr/page && (p*page <= addr || p*page-addr < n)
			if got := file.Bytes()[bit/8]>>(bit%8)&1 != 0; got != want {
				t.Fatalf("%d bytes at %#x: page %d is marked: %v", n, addr, int64(p), got)
			}
		}
	}
}
