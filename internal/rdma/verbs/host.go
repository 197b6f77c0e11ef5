package verbs

import (
	"bytes"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

func readLine(dir fs.FS, name string) string {
	text, _ := fs.ReadFile(dir, name)
	return strings.TrimSpace(string(text))
}

// leadingNumber reads the 16 of "16.0 GT/s PCIe", or returns 0.
func leadingNumber(text string) float64 {
	word, _, _ := strings.Cut(text, " ")
	n, _ := strconv.ParseFloat(word, 64)
	return n
}

// readPlacement fills in where the device sits, from its folder in sysfs.
func (info *Info) readPlacement(dir fs.FS) {
	info.NUMANode = -1
	if node, err := strconv.Atoi(readLine(dir, "device/numa_node")); err == nil && node >= 0 {
		info.NUMANode = node
		for span := range strings.SplitSeq(readLine(dir, "device/local_cpulist"), ",") {
			var first, last int
			n, _ := fmt.Sscanf(span, "%d-%d", &first, &last)
			for cpu := first; n > 0 && cpu <= max(first, last); cpu++ {
				info.CPUs = append(info.CPUs, cpu)
			}
		}
	}
	speed := leadingNumber(readLine(dir, "device/current_link_speed"))
	lanes := leadingNumber(readLine(dir, "device/current_link_width"))
	if speed == 0 || lanes == 0 {
		return
	}
	coding := 128.0 / 130
	switch {
	case speed < 8:
		coding = 8.0 / 10
	case speed > 32:
		coding = 242.0 / 256
	}
	info.PCIeLink, info.PCIeGbps = fmt.Sprintf("%g GT/s x%g", speed, lanes), speed*lanes*coding
}

// link is a network interface with its addresses.
type link struct {
	net.Interface
	addresses []netip.Prefix
}

func networkLinks() (links []link) {
	interfaces, _ := net.Interfaces()
	for _, ifc := range interfaces {
		l := link{Interface: ifc}
		addresses, _ := ifc.Addrs()
		for _, a := range addresses {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				l.addresses = append(l.addresses, prefix)
			}
		}
		links = append(links, l)
	}
	return links
}

// locate finds the entry's interface and addresses. On RoCE the GID is an IP
// address. On InfiniBand it ends the hardware address of an IPoIB interface.
func (g *GID) locate(links []link, index int, roce bool) {
	for _, l := range links {
		if l.Index != index && !bytes.HasSuffix(l.HardwareAddr, g.Value.AsSlice()) {
			continue
		}
		g.Interface = l.Name
		for _, a := range l.addresses {
			if !roce || a.Addr() == g.Value.Unmap() {
				g.Addresses = append(g.Addresses, a)
			}
		}
	}
}
