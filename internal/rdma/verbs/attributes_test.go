package verbs

import "testing"

func TestAnyOfTheThreeBitsClaimsWindows(t *testing.T) {
	for flags, want := range map[uint32]bool{0: false, 1 << 16: false, CapWindow: true, CapWindow2A: true, CapWindow2B: true} {
		if got := (Attributes{Flags: flags}).Info().Windows; got != want {
			t.Errorf("flags %#x: got %v", flags, got)
		}
	}
}

func TestOnlyMLX5CountsItsSendQueueInBlocks(t *testing.T) {
	for vendor, want := range map[uint32][2]int{VendorMellanox: {6553, 2048}, 0x8086: {32768, 0}} {
		info := Attributes{Vendor: vendor, MaxWork: 32768}.Info()
		if got := [2]int{info.MaxWork, info.MaxListWork}; got != want {
			t.Errorf("vendor %#x: got %v, want %v", vendor, got, want)
		}
	}
}
