package checkpoint

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

func load(t *testing.T, dir string) *Set {
	s := Load(dir, 2, zap.NewNop())
	t.Cleanup(s.Close)
	return s
}

func TestAMapOfVersion1Opens(t *testing.T) {
	for name, c := range map[string]struct {
		offset int // of a byte to change
		want   Reason
	}{
		"intact": {4000, Intact}, "another boot": {32, HostRestarted}, "another run": {64, OtherClient},
		"another version": {7, Damaged}, "written while paused": {80, OtherWriter}, "marked": {56, VMLeft},
	} {
		dir := filepath.Join(t.TempDir(), "maps")
		stored, boot := make([]byte, 4096+16), load(t, dir).boot
		copy(stored, "VBRCKPT1")
		copy(stored[32:], boot[:])
		for offset, value := range map[int]uint64{8: 8 << 20, 24: 1_800_000_000, 64: 6, 80: 100, 4096 + 8: 0b101} {
			binary.NativeEndian.PutUint64(stored[offset:], value)
		}
		stored[c.offset]++
		if err := os.Mkdir(dir, 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(dir+"/a%2Fb.map", stored, 0o600); err != nil {
			t.Fatal(err)
		}
		s := load(t, dir)
		s.Attach(block.Client{Resumed: true, Run: 6})
		s.Locked(100)
		changed, err := s.Changes("a/b", 8<<20)
		if got := s.List()[0]; got.Broken != c.want || (err == nil) != (c.want == Intact) {
			t.Errorf("%s: %+v, %v", name, got, err)
		} else if err == nil && (got.Created.Unix() != 1_800_000_000 || changed.Count() != 2*Granularity || !changed.Has(66*Granularity)) {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

// sink notes the last request that reached it.
type sink struct {
	block.Queue
	last *block.Request
}

func (s *sink) Submit(reqs []*block.Request) { s.last = reqs[len(reqs)-1] }

func TestMarkingIsSmallAndLeavesTheRequestAlone(t *testing.T) {
	const size, writes = 1 << 40, 100
	dir := filepath.Join(t.TempDir(), "maps")
	s := load(t, dir)
	for _, name := range []string{"old", "new"} {
		if err := s.Create(name, size); err != nil {
			t.Fatal(err)
		}
	}
	if info, err := os.Stat(dir + "/new.map"); err != nil || info.Size() > 4<<20 {
		t.Fatalf("the map of 1 TiB: %v, %v", info, err)
	}
	below, write := new(sink), &block.Request{Op: block.OpWrite, Offset: Granularity - 512, Length: 1024}
	q, batch := s.Layer(nil).OpenQueue(below, nil), []*block.Request{{Op: block.OpRead, Offset: size - 512, Length: 512}, write}
	if n := testing.AllocsPerRun(writes-1, func() { write.Offset += 1 << 30; q.Submit(batch) }); n > 0 || below.last != write {
		t.Errorf("%v allocations for a write, and storage got %+v", n, below.last)
	}
	for _, c := range s.List() {
		if c.Changed != writes*2*Granularity {
			t.Errorf("%+v", c)
		}
	}
}
