package virtq

import (
	"math/rand/v2"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// roomyChain is as a worker's is after a while. Only then can walkPlain succeed.
func roomyChain() Chain { return Chain{Buffers: make([]block.Segment, 0, 64)} }

func TestPlainWalkAgreesWithTheFullOne(t *testing.T) {
	d, rng := newDriver(t), rand.New(rand.NewPCG(1, 2))
	r := d.mustStart(t, 0)
	pick := func(usual uint64, others ...uint64) uint64 {
		if rng.IntN(4) > 0 {
			return usual
		}
		return others[rng.IntN(len(others))]
	}
	plain, full, accepted := roomyChain(), roomyChain(), 0
	for range 50000 {
		for _, at := range []int{descAt, tableAt} {
			for i := range uint64(3) {
				d.write(at+int(i)*descSize, desc{
					pick(tableAt, 0, regionSize-16, regionSize, 2*regionSize-16, 1<<40), uint32(pick(48, 0, 16, 17, 32, 1<<32-1)),
					uint16(pick([]uint64{descNext, descWrite | descNext, descWrite}[i], 0, 1, 2, 3, 4, 4, 4, 5, 6)), uint16(pick(i+1, 0, 2, 3, ringSize)),
				})
			}
		}
		head := uint16(pick(0, 1, ringSize))
		if !r.walkPlain(head, &plain) {
			continue
		}
		accepted++
		if err := r.walkAny(head, &full); err != nil || describe(&plain) != describe(&full) ||
			plain.ReadBytes != full.ReadBytes || plain.WriteBytes != full.WriteBytes {
			t.Fatalf("the plain walk gives %s, the full one %s: %v", describe(&plain), describe(&full), err)
		}
	}
	if accepted < 5000 {
		t.Errorf("only %d chains were plain", accepted)
	}
}
