package cpucache

import (
	"bytes"
	"testing"
)

// Of arm64's instructions that drop a cache line, one loses what was not written back,
// and is privileged.
func TestEvictKeepsWhatWasWritten(t *testing.T) {
	want := bytes.Repeat([]byte("cold"), 1025)
	for _, size := range []int{0, 1, 64, 65, len(want) - 1} {
		mem := bytes.Clone(want)
		Evict(mem[1:][:size])
		if !bytes.Equal(mem, want) {
			t.Errorf("evicting %d bytes changed them", size)
		}
	}
}
