package virtq

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
)

type crash struct{}

// crashAfter runs f until it has made so many stores, and tells whether it died.
func crashAfter(stores int, f func()) (died bool) {
	onStore = func() {
		if stores--; stores == 0 {
			panic(crash{})
		}
	}
	defer func() {
		onStore = nil
		if p := recover(); p != nil {
			if p != (crash{}) {
				panic(p)
			}
			died = true
		}
	}()
	f()
	return false
}

// world is what outlives a process: the guest, the area and the front end's base.
type world struct {
	*driver
	t      *testing.T
	area   []byte
	rng    *rand.Rand
	base   uint16
	posted []uint16 // and not completed, oldest first
}

// guest reaps, checks that nothing completes twice, and posts up to n requests.
func (w *world) guest(n int) {
	for _, head := range w.reap() {
		i := slices.Index(w.posted, head)
		if i < 0 {
			w.t.Fatalf("head %d completed, but is not open", head)
		}
		w.posted = slices.Delete(w.posted, i, i+1)
	}
	for _, head := range w.rng.Perm(ringSize) {
		if n > 0 && !slices.Contains(w.posted, uint16(head)) {
			w.post(uint16(head))
			w.posted = append(w.posted, uint16(head))
			n--
		}
	}
}

// process takes the ring over, works for some rounds, and then either finishes all
// that is posted or stops the ring with requests open.
func (w *world) process(rounds int, finish bool) {
	area, err := OpenArea(w.area, "disk", 1, ringSize)
	if err != nil {
		w.t.Fatal(err)
	}
	r, open, err := w.start(FeatureEventIdx, w.base, area.Record(0))
	if err != nil {
		w.t.Fatal(err)
	}
	w.guest(0)
	waiting, err := r.Peek(make([]uint16, ringSize))
	if all := slices.Concat(open, waiting); err != nil || !slices.Equal(all, w.posted) {
		w.t.Fatalf("the guest waits for %v, but the process replays %v and finds %v (%v)", w.posted, open, waiting, err)
	}

	work := func(complete func() bool) {
		heads, _ := r.Peek(make([]uint16, ringSize))
		for _, head := range heads {
			if err := r.Take(head); err != nil {
				w.t.Fatal(err)
			}
		}
		open = append(open, heads...)
		w.rng.Shuffle(len(open), func(i, j int) { open[i], open[j] = open[j], open[i] })
		for ; len(open) > 0 && complete(); open = open[1:] {
			r.Push(open[0], 0)
		}
		r.Publish()
	}
	for range rounds {
		w.guest(1 + w.rng.IntN(5))
		work(func() bool { return w.rng.IntN(3) > 0 })
	}
	if finish {
		work(func() bool { return true })
	}
	r.Requeue(open)
	r.Stop()
	w.base = r.Base()
}

func TestCrashBetweenEveryTwoStores(t *testing.T) {
	d, area, crashes := newDriver(t), memtest.Region(t, 0, AreaSize(1, ringSize)).Bytes(), 0
	for seed := range uint64(12) {
		for first, firstDied := 1, true; firstDied; first++ {
			// The next process dies too, anywhere in its recovery and a little beyond.
			for second := 1; second <= ringSize+4; second++ {
				w := &world{driver: d, t: t, area: area, rng: rand.New(rand.NewPCG(seed, 0)), base: 65525}
				w.reset(w.base)
				clear(area[:atMemory])
				clear(area[atRecords:][:recordHeader])
				for i, stores := range []int{first, second} {
					died := crashAfter(stores, func() { w.process(6, false) })
					if died {
						crashes++
						w.base = le.Uint16(d.low[usedAt+2:]) // QEMU's guess
					}
					if i == 0 {
						firstDied = died
					}
					w.guest(2) // it runs on while no process does
				}
				w.process(0, true)
				if w.guest(0); len(w.posted) != 0 {
					t.Fatalf("seed %d, stores %d and %d: %v never completed", seed, first, second, w.posted)
				}
			}
		}
	}
	if t.Logf("%d crashes", crashes); crashes < 5000 {
		t.Error("the hook is missing from some stores")
	}
}

func TestRecoveryKeepsABaseThatIsAheadOfTheUsedIndex(t *testing.T) {
	d := newDriver(t)
	area, err := OpenArea(memtest.Region(t, 0, AreaSize(1, ringSize)).Bytes(), "disk", 1, ringSize)
	if err != nil {
		t.Fatal(err)
	}
	d.reset(100)
	d.avail = 103
	r, _, _ := d.start(0, 103, area.Record(0))
	d.takeAll(t, r, 4)
	if r, open, err := d.start(0, 100, area.Record(0)); err != nil || r.Base() != 104 || !slices.Equal(open, []uint16{4}) {
		t.Errorf("base %d, open %v: %v", r.Base(), open, err)
	}
}

// The bytes are spelled out because a running VM carries them across upgrades.
func TestAreaFormat(t *testing.T) {
	d, file := newDriver(t), memtest.Region(t, 0x1000, AreaSize(2, 128))
	mem := file.Bytes()
	area, err := OpenArea(mem, "abc", 2, 128)
	if err != nil {
		t.Fatal(err)
	}
	area.SwapRun(0x1122)
	area.SaveMemory([]*guestmem.Region{file})
	d.reset(0x0705)
	r, _, _ := d.start(0, 0x0705, area.Record(1))
	d.takeAll(t, r, 6, 2)
	const record = 28672 + 64 + 8*1024
	for at, want := range map[int]string{
		0:  "VBRINFLT\x01\x00\x00\x00\x02\x00\x00\x00\x00\x04\x00\x00\x01\x00\x00\x00\x22\x11\x00",
		32: "\xba\x78\x16\xbf", 64: "abc\x00", 256: "\x00\x10\x00",
		record: "\x05\x07\x00\x00\x08\x00\x00\x00", record + 64 + 8*6: "\x01\x00", record + 64 + 8*2: "\x02\x00",
	} {
		if got := string(mem[at:][:len(want)]); got != want {
			t.Errorf("at %d: %q, want %q", at, got, want)
		}
	}
	if got := area.Memory(); !slices.Equal(got, []SavedRegion{{file.Layout, file.File}}) {
		t.Errorf("the saved memory is %+v", got)
	}
}

func TestAreasThatAreRefused(t *testing.T) {
	for want, spoil := range map[string]func([]byte) []byte{
		`using the disk "old", not "new"`: func(b []byte) []byte { return b },
		"has format 2":                    func(b []byte) []byte { b[atVersion] = 2; return b },
		"another kind of backend":         func(b []byte) []byte { clear(b[:8]); return b },
		"too small":                       func(b []byte) []byte { clear(b); return b[:len(b)-1] },
	} {
		mem := memtest.Region(t, 0, AreaSize(1, 128)).Bytes()
		if _, err := OpenArea(mem, "old", 1, 128); err != nil {
			t.Fatal(err)
		}
		mem = spoil(mem)
		before := slices.Clone(mem)
		if _, err := OpenArea(mem, "new", 1, 128); err == nil || !strings.Contains(err.Error(), want) || !slices.Equal(mem, before) {
			t.Errorf("want %q and the area untouched, got %v", want, err)
		}
	}
}

// FuzzInflightArea takes a ring over from an area that is all the fuzzer's.
func FuzzInflightArea(f *testing.F) {
	d, mem := newDriver(f), memtest.Region(f, 0, AreaSize(2, ringSize)).Bytes()
	if _, err := OpenArea(mem, "disk", 2, ringSize); err != nil {
		f.Fatal(err)
	}
	record := append([]byte{1, 0, 0, 0, ringSize, 63: 0}, 5, 0, 0, 0, 0, 0, 0, 0, 3)
	f.Add(slices.Clone(mem[:atMemory]), record, []byte{0, 0, 2, 0, 11: 0, 12: 1})
	f.Fuzz(func(t *testing.T, header, record, used []byte) {
		clear(mem)
		copy(mem, header)
		copy(mem[atRecords:], record)
		d.reset(0)
		copy(d.low[usedAt:tableAt], used)
		area, err := OpenArea(mem, "disk", 2, ringSize)
		if err != nil {
			return
		}
		area.Memory()
		for i := range area.Queues() {
			r, open, err := d.start(0, 0, area.Record(i))
			if err != nil {
				continue
			}
			again, openAgain, err := d.start(0, 77, area.Record(i))
			if err != nil || again.Base() != r.Base() || !slices.Equal(open, openAgain) {
				t.Fatalf("a second recovery differs: %v from %d, then %v (%v)", open, r.Base(), openAgain, err)
			}
			for _, head := range open {
				r.Push(head, 0)
			}
			r.Publish()
			if _, left, err := d.start(0, 0, area.Record(i)); err != nil || len(left) != 0 {
				t.Fatalf("%v are open after their completion (%v)", left, err)
			}
		}
	})
}
