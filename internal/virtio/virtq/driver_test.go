package virtq

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
)

// The test guest has two neighbouring regions. The ring lies in the first, with
// the available ring as badly aligned as the specification allows.
const (
	regionSize = 0x8000
	descAt     = 0x0000
	availAt    = 0x1002
	usedAt     = 0x2004
	tableAt    = 0x3000
	ringSize   = 8
)

type desc struct {
	addr        uint64
	size        uint32
	flags, next uint16
}

// driver plays the guest.
type driver struct {
	mem       *guestmem.Map
	low, high []byte
	avail     uint16
	used      uint16
}

func newDriver(t testing.TB) *driver {
	low, high := memtest.Region(t, 0, regionSize), memtest.Region(t, regionSize, regionSize)
	return &driver{mem: memtest.Map(t, low, high), low: low.Bytes(), high: high.Bytes()}
}

// reset empties the ring, with both indices at idx.
func (d *driver) reset(idx uint16) {
	clear(d.low[:tableAt])
	d.avail, d.used = idx, idx
	le.PutUint16(d.low[availAt+2:], idx)
	le.PutUint16(d.low[usedAt+2:], idx)
}

func (d *driver) start(features uint64, base uint16, record Record) (*Ring, []uint16, error) {
	return Start(Layout{Size: ringSize, Desc: descAt, Avail: availAt, Used: usedAt}, d.mem, features, base, record)
}

func (d *driver) mustStart(t testing.TB, features uint64) *Ring {
	t.Helper()
	r, _, err := d.start(features, d.avail, Record{})
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// write puts descriptors at a guest address, in either region or both.
func (d *driver) write(at int, descs ...desc) {
	var raw []byte
	for _, e := range descs {
		raw = le.AppendUint16(le.AppendUint16(le.AppendUint32(le.AppendUint64(raw, e.addr), e.size), e.flags), e.next)
	}
	copy(d.high, raw[copy(d.low[at:], raw):])
}

func (d *driver) post(head uint16) {
	le.PutUint16(d.low[availAt+4+2*int(d.avail%ringSize):], head)
	d.avail++
	le.PutUint16(d.low[availAt+2:], d.avail)
}

// reap returns the heads that were published since the last call.
func (d *driver) reap() (heads []uint16) {
	for ; d.used != le.Uint16(d.low[usedAt+2:]); d.used++ {
		heads = append(heads, uint16(le.Uint32(d.low[usedAt+4+8*int(d.used%ringSize):])))
	}
	return heads
}

// takeAll posts heads and has the ring take them.
func (d *driver) takeAll(t testing.TB, r *Ring, heads ...uint16) {
	t.Helper()
	for _, head := range heads {
		d.post(head)
		if err := r.Take(head); err != nil {
			t.Fatal(err)
		}
	}
}
