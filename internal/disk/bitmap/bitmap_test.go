package bitmap

import (
	"math/rand/v2"
	"testing"
)

func TestMapAgreesWithAListOfBytes(t *testing.T) {
	const chunk = 4
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 0))
		size := 1 + rng.Uint64N(1000)
		m, model := New(size, chunk), make([]bool, size)
		paint := func(offset, length uint64, set bool) {
			for i := offset / chunk * chunk; i < min((offset+length+chunk-1)/chunk*chunk, size); i++ {
				model[i] = set
			}
		}
		for range 40 {
			offset := rng.Uint64N(size)
			length := 1 + rng.Uint64N(size>>rng.IntN(8)+1)
			switch set := rng.IntN(2) == 0; rng.IntN(4) {
			case 0:
				m.Set(offset, length)
				paint(offset, length, true)
			case 1:
				if m.Swap(offset, set) != model[offset] {
					t.Fatalf("seed %d: Swap(%d) returned the wrong bit", seed, offset)
				}
				paint(offset, 1, set)
			}
			within, want, count := min(length, size-offset), uint64(0), uint64(0)
			for want < within && model[offset+want] == model[offset] {
				want++
			}
			for _, set := range model {
				if set {
					count++
				}
			}
			if run, set := m.Run(offset, within); run != want || set != model[offset] || m.Has(offset) != set ||
				m.All(offset, length) != (set && want == within) || m.Count() != count {
				t.Fatalf("seed %d: at %d+%d: a run of %d, want %d; %d bytes set, want %d", seed, offset, length, run, want, m.Count(), count)
			}
		}
		if grown := m.Resized(size + 300); !grown.All(size, 300) || size > chunk && grown.Has(0) != model[0] {
			t.Fatalf("seed %d: the larger copy is wrong", seed)
		}
	}
}
