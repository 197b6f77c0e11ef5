package mark

import (
	"bytes"
	"testing"
)

func TestAMarkOfVersion1NamesItsVolume(t *testing.T) {
	const sum = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad" // of abc
	for _, m := range []Mark{"moved", "unfinished"} {
		stored := make([]byte, 512)
		copy(stored, "vhost-blk-rdma mark 1\n"+string(m)+"\n"+sum+"\n00000000000000ff\n")
		if Find(stored, "abc") != m || !bytes.Equal(m.Sector("abc", 255), stored) {
			t.Errorf("the mark is %q now", m.Sector("abc", 255))
		}
		if err := Check(stored, "abd"); err != nil {
			t.Errorf("a copy on another volume counts: %v", err)
		}
	}
}
