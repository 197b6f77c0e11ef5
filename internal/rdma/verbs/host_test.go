package verbs

import (
	"math"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/fstest"
)

func TestPlacement(t *testing.T) {
	file := func(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text + "\n")} }
	var info Info
	info.readPlacement(fstest.MapFS{
		"device/numa_node": file("1"), "device/local_cpulist": file("2-4,9"),
		"device/current_link_speed": file("8.0 GT/s PCIe"), "device/current_link_width": file("16"),
	})
	if info.NUMANode != 1 || !slices.Equal(info.CPUs, []int{2, 3, 4, 9}) || info.PCIeLink != "8 GT/s x16" || math.Round(info.PCIeGbps) != 126 {
		t.Errorf("got %+v", info)
	}
	info = Info{}
	info.readPlacement(fstest.MapFS{"device/numa_node": file("-1"), "device/current_link_speed": file("Unknown")})
	if info.NUMANode != -1 || info.CPUs != nil || info.PCIeLink != "" {
		t.Errorf("got %+v", info)
	}
}

func TestAddressesOfAGID(t *testing.T) {
	prefixes := func(texts ...string) (all []netip.Prefix) {
		for _, text := range texts {
			all = append(all, netip.MustParsePrefix(text))
		}
		return all
	}
	ib := netip.MustParseAddr("fe80::2:c903:0:1491")
	links := []link{
		{net.Interface{Index: 2, Name: "eth0"}, prefixes("10.0.0.1/24", "10.0.0.2/24")},
		{net.Interface{Index: 3, Name: "ib0", HardwareAddr: append([]byte{0x80, 0, 0, 0x48}, ib.AsSlice()...)}, prefixes("10.0.1.1/24")},
	}
	roce := GID{Value: netip.MustParseAddr("::ffff:10.0.0.2")}
	if roce.locate(links, 2, true); roce.Interface != "eth0" || !slices.Equal(roce.Addresses, prefixes("10.0.0.2/24")) {
		t.Errorf("RoCE: %+v", roce)
	}
	infiniBand := GID{Value: ib}
	if infiniBand.locate(links, 0, false); infiniBand.Interface != "ib0" || !slices.Equal(infiniBand.Addresses, prefixes("10.0.1.1/24")) {
		t.Errorf("InfiniBand: %+v", infiniBand)
	}
}
