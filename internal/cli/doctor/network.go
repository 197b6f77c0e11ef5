package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

const (
	// leastHeaders is what IPv4, UDP and RoCE add to the data of an RDMA write.
	leastHeaders = 20 + 8 + 12 + 16 + 4
	// mostHeaders is the same for IPv6 and any operation, rounded up.
	mostHeaders = 104

	guide = "docs/hardware.md"
)

// network is the interfaces under the RDMA ports, and the traffic that a sidecar would
// send through them.
type network struct {
	interfaces   fs.FS // as /sys/class/net
	flowControl  func(iface string) (flowControl, error)
	trafficClass uint8
}

func thisNetwork(trafficClass uint8) network {
	return network{os.DirFS("/sys/class/net"), readFlowControl, trafficClass}
}

// interfaceMTU is 0 if it is unknown.
func (n network) interfaceMTU(iface string) int {
	text, _ := fs.ReadFile(n.interfaces, iface+"/mtu")
	mtu, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return mtu
}

// physical lists the interfaces under a VLAN or a bond, or else the interface itself.
func (n network) physical(iface string) (names []string) {
	entries, _ := fs.ReadDir(n.interfaces, iface)
	for _, entry := range entries {
		if lower, ok := strings.CutPrefix(entry.Name(), "lower_"); ok {
			names = append(names, n.physical(lower)...)
		}
	}
	if names == nil {
		return []string{iface}
	}
	return names
}

// mtu compares the port's RDMA MTU with its maximum, and with the interface's MTU.
func (n network) mtu(transport string, p rdmaclient.PortReport) Finding {
	f := Finding{Name: fmt.Sprintf("port %d MTU", p.Number), Level: OK, Detail: fmt.Sprint(p.MTU)}
	if p.MTU < p.MaxMTU {
		f.Level, f.Detail = Info, fmt.Sprintf("%d, of a possible %d", p.MTU, p.MaxMTU)
	}
	if p.LinkLayer != "Ethernet" {
		return f
	}
	iface, frames := cmp.Or(p.Interface, "INTERFACE"), n.interfaceMTU(p.Interface)
	if frames > 0 {
		f.Detail += fmt.Sprintf("; %s has %d", iface, frames)
	}
	switch {
	case transport == "iWARP": // TCP cuts its data to fit
	case frames > 0 && frames < p.MTU+leastHeaders:
		f.Level, f.Detail = Warning, f.Detail+", too little for the port's full packets"
		f.Cure = fmt.Sprintf("if the switches and the target take such frames: ip link set %s mtu %d", iface, p.MTU+mostHeaders)
	case p.MTU < p.MaxMTU && frames >= p.MaxMTU+mostHeaders:
		f.Cure = "the interface has room for more, so look at the MTU of the physical function, or of the interfaces under it"
	case p.MTU < p.MaxMTU:
		f.Cure = fmt.Sprintf("if the switches and the target take jumbo frames: ip link set %s mtu %d", iface, p.MaxMTU+mostHeaders)
	}
	return f
}

// pfc says whether the traffic class is lossless at this end of the link. Only RoCE
// depends on that: InfiniBand has credits, and iWARP has TCP.
func (n network) pfc(transport string, p rdmaclient.PortReport) (findings []Finding) {
	name := fmt.Sprintf("port %d PFC", p.Number)
	if transport != "RoCE" || p.LinkLayer != "Ethernet" {
		return nil
	} else if p.Interface == "" {
		return []Finding{{Name: name, Level: Info, Detail: "cannot tell: the port has no network interface here"}}
	}
	for _, iface := range n.physical(p.Interface) {
		f := Finding{Level: Info}
		if fc, err := n.flowControl(iface); err != nil {
			f.Detail = fmt.Sprintf("cannot tell for %s: %v", iface, err)
		} else {
			f = fc.check(iface, n.trafficClass)
		}
		f.Name = name
		findings = append(findings, f)
	}
	return findings
}

func (fc flowControl) isLossless(priority int) bool { return fc.lossless>>priority&1 != 0 }

func (fc flowControl) check(iface string, trafficClass uint8) Finding {
	if fc.lossless == 0 {
		return Finding{
			Level: Warning, Detail: "off for every priority of " + iface + ", so congestion may drop packets, which stalls RoCE",
			Cure: "unless the network is built for lossy RoCE, set PFC up as " + guide + " describes",
		}
	}
	var on []string
	for priority := range 8 {
		if fc.isLossless(priority) {
			on = append(on, strconv.Itoa(priority))
		}
	}
	f := Finding{Level: OK, Detail: fmt.Sprintf("on for priority %s of %s; ", strings.Join(on, ", "), iface)}
	dscp := trafficClass >> 2
	priority, mapped := fc.priorities[dscp]
	switch {
	case !mapped:
		f.Level, f.Detail = Info, f.Detail+fmt.Sprintf("cannot tell the priority of --tos %d, since no entry maps DSCP %d", trafficClass, dscp)
		f.Cure = cmp.Or(fc.betterClass(), "unless a VLAN tag carries the priority, map a DSCP to it as "+guide+" describes")
	case fc.isLossless(priority):
		f.Detail += fmt.Sprintf("--tos %d has priority %d", trafficClass, priority)
	default:
		f.Level, f.Detail = Warning, f.Detail+fmt.Sprintf("--tos %d has priority %d, which may lose packets", trafficClass, priority)
		f.Cure = cmp.Or(fc.betterClass(), "map a DSCP to a lossless priority as "+guide+" describes")
	}
	return f
}

// betterClass suggests a traffic class that is lossless, if there is one.
func (fc flowControl) betterClass() string {
	const usual, ecnCapable = 26, 2
	for _, dscp := range append([]uint8{usual}, slices.Sorted(maps.Keys(fc.priorities))...) {
		if priority, mapped := fc.priorities[dscp]; mapped && fc.isLossless(priority) {
			return fmt.Sprintf("if the switches keep DSCP %d lossless too, use --tos %d", dscp, dscp<<2|ecnCapable)
		}
	}
	return ""
}
