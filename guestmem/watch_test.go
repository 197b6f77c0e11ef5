package guestmem

import (
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"
)

// watched is a memory file with the guest's mapping of it.
type watched struct {
	*testing.T
	fd       int
	guest    []byte
	pageSize uint64
}

func newWatched(t *testing.T, pages, pageSize uint64, flags int) watched {
	fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC|flags)
	if err == nil {
		t.Cleanup(func() { unix.Close(fd) })
		err = unix.Ftruncate(fd, int64(pages*pageSize))
	}
	m := watched{T: t, fd: fd, pageSize: pageSize}
	if err == nil {
		m.guest, err = unix.Mmap(fd, 0, int(pages*pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(m.guest) })
	return m
}

func (m watched) watch(d detectors) *Watch {
	w, err := d.watch(m.fd, 0, uint64(len(m.guest)), m.pageSize)
	if err != nil {
		m.Fatal(err)
	}
	m.Cleanup(func() { w.Close() })
	return w
}

func (m watched) punch(page, pages uint64) {
	err := unix.Fallocate(m.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(page*m.pageSize), int64(pages*m.pageSize))
	if err != nil {
		m.Fatal(err)
	}
}

// eachDetector runs a test with each detector that this machine allows, alone.
func eachDetector(t *testing.T, test func(*testing.T, detectors)) (count int) {
	all, err := available()
	if err != nil {
		t.Fatal(err)
	}
	for name, d := range map[string]detectors{"userfaultfd": {all.userfault, -1}, "pagemap": {-1, all.pagemap}} {
		if d != (detectors{-1, -1}) {
			t.Run(name, func(t *testing.T) { test(t, d) })
			count++
		}
	}
	return count
}

// checkAgainstModel replaces pages at random, and does all that might hide it:
// the guest faults them back, neighbours are checked, and later watches begin.
func (m watched) checkAgainstModel(d detectors, rounds int) {
	pages := uint64(len(m.guest)) / m.pageSize
	random := rand.New(rand.NewPCG(pages, 0))
	stale := map[*Watch][]bool{}
	for round := range rounds {
		if round%(rounds/4) == 0 {
			stale[m.watch(d)] = make([]bool, pages)
		}
		page := random.Uint64N(pages)
		m.punch(page, 1)
		if random.IntN(4) > 0 {
			m.guest[page*m.pageSize] = 1
		}
		for w, replaced := range stale {
			replaced[page] = true
			batch, intact := []Page{{}}, 1
			for range 20 {
				first := random.Uint64N(pages * m.pageSize)
				length := 1 + random.Uint64N(pages*m.pageSize-first)>>random.IntN(12)
				want := true
				for p := first / m.pageSize; p <= (first+length-1)/m.pageSize; p++ {
					want = want && !replaced[p]
				}
				if got := w.Intact(first, length); got != want {
					m.Fatalf("round %d: Intact(%d, %d) is %v", round, first, length, got)
				}
				// Such a page stands for the whole range.
				if page := w.Page(first, length); page != (Page{}) {
					if batch = append(batch, page); want && intact == len(batch)-1 {
						intact++
					}
				}
			}
			if got := CountIntact(batch); got != intact {
				m.Fatalf("round %d: %d of %d pages count as intact, want %d", round, got, len(batch), intact)
			}
		}
	}
}

func TestWatchSeesExactlyTheReplacedPages(t *testing.T) {
	eachDetector(t, func(t *testing.T, d detectors) {
		m := newWatched(t, 1200, systemPage, 0)
		_ = unix.Madvise(m.guest, unix.MADV_NOHUGEPAGE)
		m.checkAgainstModel(d, 40)
	})
}

func TestWatchSurvivesTruncation(t *testing.T) {
	eachDetector(t, func(t *testing.T, d detectors) {
		m := newWatched(t, 4, systemPage, 0)
		before := m.watch(d)
		if err := unix.Ftruncate(m.fd, int64(systemPage)); err != nil {
			t.Fatal(err)
		}
		for _, w := range []*Watch{before, m.watch(d)} {
			if !w.Intact(0, systemPage) || w.Intact(0, systemPage+1) {
				t.Error("a page beyond the end counts as intact, or the one before it does not")
			}
		}
	})
}

func BenchmarkIntact(b *testing.B) {
	all, _ := available()
	for name, d := range map[string]detectors{"userfaultfd": {all.userfault, -1}, "pagemap": {-1, all.pagemap}} {
		b.Run(name, func(b *testing.B) {
			const size = 64 << 20
			fd, _ := unix.MemfdCreate("guest", unix.MFD_CLOEXEC)
			defer unix.Close(fd)
			_ = unix.Ftruncate(fd, size)
			w, err := d.watch(fd, 0, size, systemPage)
			if err != nil {
				b.Skip(err)
			}
			defer w.Close()
			b.ReportAllocs()
			for at := uint64(0); b.Loop(); at = (at + 4099*systemPage) % size {
				if !w.Intact(at, systemPage) {
					b.Fatal("a page counts as replaced")
				}
			}
		})
	}
}
