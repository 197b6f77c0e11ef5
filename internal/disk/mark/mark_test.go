package mark

import (
	"bytes"
	"testing"
)

func TestAMarkOfVersion1NamesItsVolume(t *testing.T) {
	const sums = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad " + // of abc
		"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855" // and of nothing
	for _, m := range []Mark{"moved", "unfinished"} {
		stored := make([]byte, 512)
		copy(stored, "vhost-blk-rdma mark 1\n"+string(m)+"\n"+sums+"\n00000000000000ff\n")
		if got := m.Sector(Names{"abc", ""}, 255); !bytes.Equal(got, stored) {
			t.Errorf("the mark is %q now", got)
		}
		for _, volume := range []Names{{"abc", "another place"}, {"a new UUID", ""}} {
			if found, job := Find(stored, volume); found != m || job != 255 {
				t.Errorf("%q has the mark %q of job %d", volume, string(found), job)
			}
		}
		if err := Check(stored, Names{"abd", "abc"}); err != nil {
			t.Errorf("a copy on another volume counts: %v", err)
		}
	}
}
