package sector512

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

var errInjected = errors.New("injected failure")

// below is a disk that checks what it is given, and does nothing until told to.
type below struct {
	block.Fencer // only Recovered is called
	t            *testing.T
	blockSize    int
	data         []byte
	open, done   []*block.Request
	seen         []block.Request
	recovered    []uint64
	owedPoll     bool
}

func newBelow(t *testing.T, blockSize, blocks int) *below {
	return &below{t: t, blockSize: blockSize, data: make([]byte, blockSize*blocks)}
}

func (b *below) Info() block.Info {
	size := uint64(len(b.data))
	return block.Info{
		Identity: "below", Size: size, MaxDiscard: size, MaxWriteZeroes: size,
		BlockSize: uint32(b.blockSize), PhysicalBlockSize: uint32(b.blockSize),
	}
}

func (b *below) OpenQueue(block.Waiter) (block.Queue, error) { return b, nil }
func (b *below) Close() error                                { return nil }
func (b *below) Recovered(run uint64)                        { b.recovered = append(b.recovered, run) }

func (b *below) Submit(reqs []*block.Request) {
	for _, r := range reqs {
		var carried, want uint64
		for _, s := range r.Segments {
			carried += uint64(len(s.Data))
			if len(s.Data) == 0 {
				b.t.Fatalf("a %v has an empty segment", r.Op)
			}
		}
		if r.Op == block.OpRead || r.Op == block.OpWrite {
			want = r.Length
		}
		if (r.Offset|r.Length)%uint64(b.blockSize) != 0 || r.Offset+r.Length > uint64(len(b.data)) ||
			carried != want || (r.Length == 0) != (r.Op == block.OpFlush) {
			b.t.Fatalf("a %v of %d bytes at %d, with %d in segments, breaks the contract", r.Op, r.Length, r.Offset, carried)
		}
		b.seen = append(b.seen, *r)
	}
	b.open, b.owedPoll = append(b.open, reqs...), true
}

func (b *below) Poll(done []*block.Request) int {
	n := copy(done, b.done)
	b.done, b.owedPoll = slices.Delete(b.done, 0, n), false
	return n
}

func (b *below) Arm() time.Duration {
	if b.owedPoll {
		b.t.Fatal("Arm follows Submit without a Poll")
	}
	return block.Forever
}

func (b *below) Cancel(match func(*block.Request) bool) {
	for i := len(b.open) - 1; i >= 0; i-- {
		// Reads get their true result, as the contract allows.
		if r := b.open[i]; match(r) && r.Op == block.OpRead {
			b.complete(i, nil)
		} else if match(r) {
			b.complete(i, block.ErrCanceled)
		}
	}
}

// complete ends the i-th open request. One that fails has no effect.
func (b *below) complete(i int, err error) {
	r := b.open[i]
	b.open, b.done, r.Err = slices.Delete(b.open, i, i+1), append(b.done, r), err
	if err != nil {
		return
	}
	stored := b.data[r.Offset:][:r.Length]
	if r.Op == block.OpDiscard || r.Op == block.OpWriteZeroes {
		clear(stored)
	}
	for _, s := range r.Segments {
		if r.Op == block.OpRead {
			copy(s.Data, stored)
		} else {
			copy(stored, s.Data)
		}
		stored = stored[len(s.Data):]
	}
}

// completeOne ends a random open request, and fails one in failEvery.
func (b *below) completeOne(rng *rand.Rand, failEvery int) {
	var err error
	if rng.IntN(failEvery) == 0 {
		err = errInjected
	}
	if len(b.open) > 0 {
		b.complete(rng.IntN(len(b.open)), err)
	}
}

func (*below) Run() uint64 { return 1 }
