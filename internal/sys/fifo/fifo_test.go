package fifo

import (
	"math/rand/v2"
	"testing"
)

func TestKeepsOrderInBoundedSpace(t *testing.T) {
	const most = 50
	rng := rand.New(rand.NewPCG(1, 1))
	var q Queue[int]
	pushed, popped := 0, 0
	for range 20000 {
		for n := rng.IntN(most - q.Len()); n >= 0; n-- {
			q.Push(pushed)
			pushed++
		}
		got := make([]int, 1+rng.IntN(8))
		if got[0] = q.At(0); rng.IntN(2) == 0 {
			q.Drop(1)
		} else {
			got[0] = q.Pop()
		}
		for _, v := range got[:1+q.Drain(got[1:])] {
			if v != popped {
				t.Fatalf("got %d, want %d", v, popped)
			}
			popped++
		}
		if q.Len() != pushed-popped || cap(q.items) > 4*most {
			t.Fatalf("%d values in room for %d, want %d", q.Len(), cap(q.items), pushed-popped)
		}
	}
}
