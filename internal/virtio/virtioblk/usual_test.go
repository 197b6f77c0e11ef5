package virtioblk

import (
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

func TestTheShortCutAgreesWithParse(t *testing.T) {
	const next, write, headerAt = 1, 2, 0x3000
	region, rng := memtest.Region(t, 0, 0x10000), rand.New(rand.NewPCG(1, 2))
	ring, _, err := virtq.Start(virtq.Layout{Size: 8, Avail: 0x1000, Used: 0x2000}, memtest.Map(t, region), 0, 0, virtq.Record{})
	if err != nil {
		t.Fatal(err)
	}
	accepted := 0
	for range 2000 {
		d, table := Disk{info: testInfo, changes: block.Flags(rng.IntN(2))}, region.Bytes()[:0]
		d.info.ReadOnly = rng.IntN(4) == 0
		direction := uint64(next | write*rng.IntN(2))
		for i, desc := range [][3]uint64{{headerAt, 16, next}, {0x4000, 4096, direction}, {0x8000, 512 << rng.IntN(5), direction}, {0x3100, 1, write}} {
			table = le.AppendUint64(le.AppendUint64(table, desc[0]), desc[1]|desc[2]<<32|uint64(i+1)<<48)
		}
		copy(region.Bytes()[headerAt:], header([]uint32{typeIn, typeOut, typeIn, typeOut, typeFlush, typeGetID}[rng.IntN(6)], []uint64{0, 8, 1, 2040, 1 << 55}[rng.IntN(5)]))

		var chain virtq.Chain
		var usual, full Request
		usual.Segments, usual.Flags, usual.Err = make([]block.Segment, 1, 2), block.Replay, errShort // left by the last request
		if !d.ParseUsual(ring, 0, &usual) {
			continue
		}
		accepted++
		_ = ring.Walk(0, &chain)
		submit, err := d.Parse(&chain, &full)
		if !submit || err != nil || !reflect.DeepEqual(usual.Request, full.Request) || usual.Written != full.Written ||
			usual.frame.Status != full.frame.Status || usual.frame.Fills != full.frame.Fills {
			t.Fatalf("the short cut takes a %v of %d bytes at %d, where Parse gives %v, %v", usual.Op, usual.Length, usual.Offset, full.Op, full.Err)
		}
	}
	if accepted < 50 {
		t.Errorf("only %d requests took the short cut", accepted)
	}
}
