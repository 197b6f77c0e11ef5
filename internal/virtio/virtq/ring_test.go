package virtq

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

func describe(c *Chain) string {
	var pieces []string
	for i, b := range c.Buffers {
		pieces = append(pieces, fmt.Sprintf("%c%x+%d", "wr"[min(max(c.Readable-i, 0), 1)], uint64(b.Region.Guest)+b.Offset, len(b.Data)))
	}
	return fmt.Sprint(pieces, c.Fault)
}

func TestWalk(t *testing.T) {
	const n, w, in = descNext, descWrite, descIndirect
	status := desc{0x5000, 1, w, 0}
	header := desc{0x4000, 16, n, 1}
	unmapped := "[w5000+1] " + ErrUnmapped.Error()
	for name, c := range map[string]struct {
		ring, table []desc
		tableAt     int
		want        string // or corrupt, if empty
	}{
		"direct":                 {ring: []desc{header, {0x6000, 512, w | n, 2}, status}, want: "[r4000+16 w6000+512 w5000+1] <nil>"},
		"empty buffers":          {ring: []desc{header, {math.MaxUint64, 0, n, 2}, status}, want: "[r4000+16 w5000+1] <nil>"},
		"buffer across regions":  {ring: []desc{{0x7ff0, 48, n, 1}, status}, want: "[r7ff0+16 r8000+32 w5000+1] <nil>"},
		"indirect":               {ring: []desc{{tableAt, 32, in | w, 0}}, table: []desc{header, status}, want: "[r4000+16 w5000+1] <nil>"},
		"direct, then indirect":  {ring: []desc{header, {tableAt, 16, in, 0}}, table: []desc{status}, want: "[r4000+16 w5000+1] <nil>"},
		"table across regions":   {ring: []desc{{0x7feb, 32, in, 0}}, table: []desc{header, status}, tableAt: 0x7feb, want: "[r4000+16 w5000+1] <nil>"},
		"wild buffer":            {ring: []desc{{1 << 40, 16, n, 1}, status}, want: unmapped},
		"buffer past the end":    {ring: []desc{{0xffff, 2, n, 1}, status}, want: unmapped},
		"buffer that wraps":      {ring: []desc{{math.MaxUint64, 17, n, 1}, status}, want: unmapped},
		"wild status":            {ring: []desc{header, {1 << 40, 1, w, 0}}, want: "[] " + ErrUnmapped.Error()},
		"status that wraps":      {ring: []desc{header, {math.MaxUint64, 17, w, 0}}, want: "[] " + ErrUnmapped.Error()},
		"more than 4 GiB":        {ring: []desc{{0, math.MaxUint32, n, 1}, status}, want: "[w5000+1] " + ErrTooLarge.Error()},
		"loop":                   {ring: []desc{header, {0x4000, 16, n, 0}}},
		"loop of empty buffers":  {ring: []desc{{0, 0, n, 0}}},
		"loop in a table":        {ring: []desc{{tableAt, 32, in, 0}}, table: []desc{header, {0x4000, 16, n, 0}}},
		"next beyond the ring":   {ring: []desc{{0x4000, 16, n, ringSize}}},
		"next beyond the table":  {ring: []desc{{tableAt, 16, in, 0}}, table: []desc{header, status}},
		"nested table":           {ring: []desc{{tableAt, 16, in, 0}}, table: []desc{{tableAt, 16, in, 0}}},
		"table with a next":      {ring: []desc{{tableAt, 16, in | n, 1}, status}, table: []desc{status}},
		"empty table":            {ring: []desc{{tableAt, 0, in, 0}}},
		"ragged table":           {ring: []desc{{tableAt, 17, in, 0}}, table: []desc{status}},
		"oversized table":        {ring: []desc{{tableAt, (maxTable + 1) * 16, in, 0}}, table: []desc{status}},
		"table past the end":     {ring: []desc{{0xfff0, 32, in, 0}}},
		"readable after written": {ring: []desc{{0x5000, 1, w | n, 1}, {0x4000, 16, 0, 0}}},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t)
			d.write(descAt, c.ring...)
			d.write(max(c.tableAt, tableAt), c.table...)
			chain := Chain{}
			switch err := d.mustStart(t, 0).Walk(0, &chain); {
			case c.want == "" && !errors.Is(err, ErrCorrupt):
				t.Errorf("accepted as %s (%v)", describe(&chain), err)
			case c.want != "" && (err != nil || describe(&chain) != c.want):
				t.Errorf("got %s (%v), want %s", describe(&chain), err, c.want)
			}
		})
	}
}

func TestTableLongerThanTheRing(t *testing.T) {
	const windows = 515
	d := newDriver(t)
	table := make([]desc, windows)
	for i := range table {
		table[i] = desc{0x9004 + 4*uint64(i), 4, descNext, uint16(i + 1)}
	}
	table[windows-1].flags = descWrite
	d.write(tableAt, table...)
	d.write(descAt, desc{tableAt, windows * descSize, descIndirect, 0})
	var c Chain
	if err := d.mustStart(t, 0).Walk(0, &c); err != nil || c.Fault != nil || len(c.Buffers) != windows {
		t.Errorf("%d buffers: %v, %v", len(c.Buffers), err, c.Fault)
	}
}

func TestCorruptAvailableRing(t *testing.T) {
	d := newDriver(t)
	r := d.mustStart(t, 0)
	d.takeAll(t, r, 3)
	if err := r.Take(3); !errors.Is(err, ErrCorrupt) {
		t.Errorf("a head posted twice: %v", err)
	}
	if err := r.Walk(ringSize, new(Chain)); !errors.Is(err, ErrCorrupt) {
		t.Errorf("a head beyond the ring: %v", err)
	}
	for _, idx := range []uint16{ringSize + 2, 0} {
		le.PutUint16(d.low[availAt+2:], idx)
		if _, err := r.Peek(make([]uint16, 4)); !errors.Is(err, ErrCorrupt) {
			t.Errorf("an index that went from 1 to %d: %v", idx, err)
		}
	}
}

func TestInterruptsFollowTheGuestsWish(t *testing.T) {
	d := newDriver(t)
	publish := func(r *Ring, heads ...uint16) bool {
		d.takeAll(t, r, heads...)
		for _, head := range heads {
			r.Push(head, 0)
		}
		return r.Publish()
	}
	for _, start := range []uint16{0, 65534} {
		for ahead := -2; ahead < 6; ahead++ {
			d.reset(start)
			le.PutUint16(d.low[availAt+4+2*ringSize:], start+uint16(ahead))
			if got, want := publish(d.mustStart(t, FeatureEventIdx), 0, 1, 2), ahead >= 0 && ahead < 3; got != want {
				t.Errorf("three completions from %d, event at %+d: interrupt %v", start, ahead, got)
			}
		}
	}
	for flags := range uint16(2) {
		d.reset(0)
		le.PutUint16(d.low[availAt:], flags)
		if got := publish(d.mustStart(t, 0), 0); got != (flags == 0) {
			t.Errorf("flags %d: interrupt %v", flags, got)
		}
	}
}

func TestKicksAreAskedForOnlyWhenArmed(t *testing.T) {
	for _, features := range []uint64{0, FeatureEventIdx} {
		d := newDriver(t)
		d.reset(65535)
		wantsKick := func() bool {
			if features != 0 {
				return le.Uint16(d.low[usedAt+4+8*ringSize:]) == d.avail
			}
			return le.Uint16(d.low[usedAt:])&usedNoNotify == 0
		}
		r := d.mustStart(t, features)
		if !r.Arm() || !wantsKick() {
			t.Errorf("features %#x: an empty ring is not armed", features)
		}
		r.Mute()
		d.takeAll(t, r, 0)
		if wantsKick() {
			t.Errorf("features %#x: a polled ring wants kicks", features)
		}
		d.post(1)
		if r.Arm() {
			t.Errorf("features %#x: Arm overlooks a request that had no kick", features)
		}
	}
}

func TestStopLeavesAnOverwrittenRingAlone(t *testing.T) {
	d := newDriver(t)
	d.reset(0)
	r := d.mustStart(t, 0)
	copy(d.low[usedAt:], "boot")
	r.Stop()
	if got := string(d.low[usedAt:][:4]); got != "boot" {
		t.Errorf("the guest's bytes became %q", got)
	}
}

func TestRequeueOffersEveryOpenRequestAgainOldestFirst(t *testing.T) {
	d := newDriver(t)
	d.reset(65533)
	r := d.mustStart(t, 0)
	d.takeAll(t, r, 5, 1, 6, 2, 0)
	r.Push(6, 0)
	r.Publish()
	if r.Requeue([]uint16{0, 5, 2, 1}); r.Base() != 65534 {
		t.Fatalf("base %d", r.Base())
	}
	if heads, err := r.Peek(make([]uint16, 8)); err != nil || !slices.Equal(heads, []uint16{5, 1, 2, 0}) || r.Take(5) != nil {
		t.Errorf("the ring now offers %v (%v)", heads, err)
	}
}

func TestStartRefusesImpossibleRings(t *testing.T) {
	d := newDriver(t)
	for _, l := range []Layout{
		{Size: 0}, {Size: 6}, {Size: 2 * MaxSize},
		{Size: 8, Avail: 1}, {Size: 8, Used: 2}, {Size: 8, Desc: regionSize - 16}, {Size: 8, Used: math.MaxUint64 - 3},
	} {
		if _, _, err := Start(l, d.mem, 0, 0, Record{}); err == nil {
			t.Errorf("%+v was accepted", l)
		}
	}
}

// FuzzRing runs a ring whose memory is all the fuzzer's.
func FuzzRing(f *testing.F) {
	d := newDriver(f)
	d.write(descAt, desc{0x4000, 16, descNext, 1}, desc{0x7ff0, 32, descWrite, 0}, desc{0, 32, descIndirect, 0})
	f.Add(slices.Clone(d.low[:ringSize*descSize]), []byte{0, 0, 2, 0, 0, 0, 2, 0}, uint16(0), true)
	f.Fuzz(func(t *testing.T, descs, avail []byte, base uint16, eventIdx bool) {
		d.reset(0)
		copy(d.low[descAt:availAt], descs)
		copy(d.low[availAt:usedAt], avail)
		r, _, err := d.start(map[bool]uint64{true: FeatureEventIdx}[eventIdx], base, Record{})
		if err != nil {
			t.Fatal(err)
		}
		heads, _ := r.Peek(make([]uint16, ringSize))
		var taken []uint16
		c := Chain{}
		for _, head := range heads {
			if r.Walk(head, &c) != nil || r.Take(head) != nil {
				break
			}
			taken = append(taken, head)
			var sum uint64
			for _, b := range c.Buffers {
				sum += uint64(len(b.Data))
				if len(b.Data) == 0 || d.mem.Find(b.Region.Guest+guestmem.GuestAddr(b.Offset)) != b.Region ||
					&b.Data[len(b.Data)-1] != &b.Region.Bytes()[int(b.Offset)+len(b.Data)-1] {
					t.Fatalf("a buffer is empty or out of place: %s", describe(&c))
				}
			}
			if c.Fault == nil && sum != c.ReadBytes+c.WriteBytes {
				t.Fatalf("%s does not add up to %d and %d", describe(&c), c.ReadBytes, c.WriteBytes)
			}
			r.Push(head, 0)
		}
		r.Publish()
		if got := d.reap(); !slices.Equal(got, taken) {
			t.Fatalf("took %v, completed %v", taken, got)
		}
	})
}
