package rig

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
)

// The lab's addresses on fabric0. The names "storage" and "storage6" resolve
// to them.
const (
	IPv4 = "192.0.2.1"
	IPv6 = "2001:db8::1"
)

const labMTU = 4200 // Room for RDMA packets of 4096 bytes.

// The drivers of the lab's RDMA devices, as scripts/lab --provider names them.
const (
	SoftRoCE  = "rxe"
	SoftIWARP = "siw" // It has no memory windows and no on-demand paging.
)

// Provider returns the driver of every RDMA device in this lab.
func Provider() string { return cmp.Or(os.Getenv("VBR_LAB_PROVIDER"), SoftRoCE) }

// FabricDevice returns the name of the RDMA device on fabric0: rxe0 or siw0.
func FabricDevice() string { return Provider() + "0" }

// Link is a network between the sidecar and the target, with the lab's Provider on it.
type Link struct {
	HostIP, TargetIP string
	Device           string // The RDMA device at the sidecar's end.
	Interface        string // The network interface under it.

	t         testing.TB
	ends      []string
	configure string // What the kernel forgets when an interface goes down.
}

// ip runs lines of ip(8) commands in one process.
func ip(t testing.TB, format string, args ...any) {
	t.Helper()
	script := Dir(t) + "/ip"
	must(t, os.WriteFile(script, fmt.Appendf(nil, format+"\n", args...), 0o600))
	Run(t, "ip", "-batch", script)
}

// Fabric returns the lab's own link, and restores it when the test ends. Both
// ends are FabricDevice, which hands packets to itself: Netem has no effect.
func Fabric(t testing.TB) *Link {
	t.Helper()
	RequireLab(t)
	l := &Link{
		HostIP: IPv4, TargetIP: IPv4, Device: FabricDevice(), Interface: "fabric0", t: t, ends: []string{"fabric0"},
		configure: "address replace " + IPv6 + "/64 dev fabric0 nodad",
	}
	t.Cleanup(func() {
		l.SetMTU(labMTU)
		l.Up()
		l.AddRDMA()
	})
	return l
}

// Both ends of a link are this machine, whose table of local addresses would
// send their packets through the loopback interface. Moving that table back
// lets the links' own rules come first.
var demoteLocalRoutes sync.Once

// NewLink makes a pair of interfaces, each with an RDMA device of its own.
// Packets really cross it, over RDMA and TCP, so faults on it take effect.
func NewLink(t testing.TB) *Link {
	t.Helper()
	RequireLab(t)
	demoteLocalRoutes.Do(func() {
		if strings.HasPrefix(Run(t, "ip", "rule"), "0:") {
			ip(t, "rule add pref 1000 lookup local\nrule del pref 0")
		}
	})
	n := 1
	for exists(fmt.Sprint("/sys/class/net/host", n)) {
		n++
	}
	host, target := fmt.Sprint("host", n), fmt.Sprint("target", n)
	l := &Link{
		HostIP: fmt.Sprintf("198.18.%d.1", n), TargetIP: fmt.Sprintf("198.18.%d.2", n),
		Device: Provider() + "_" + host, Interface: host, t: t, ends: []string{host, target},
	}
	targetDevice := Provider() + "_" + target
	ip(t, "link add %s mtu %d type veth peer name %s mtu %[2]d", host, labMTU, target)
	t.Cleanup(func() {
		l.DeleteRDMA()
		Try(t, "rdma", "link", "delete", targetDevice)
		ip(t, "link del %s\nrule del pref %d\nrule del pref %[2]d", host, n)
	})
	addresses := []string{l.HostIP, l.TargetIP}
	for i, end := range l.ends {
		own, peer := addresses[i], addresses[1-i]
		writeAttribute(t, "/proc/sys/net/ipv4/conf/"+end+"/accept_local", 1)
		writeAttribute(t, "/proc/sys/net/ipv4/conf/"+end+"/rp_filter", 0)
		// The last route keeps packets from taking the short cut while the link is down.
		ip(t, "address add %s/24 dev %s\nrule add pref %d iif lo to %s lookup %[3]d\nroute replace unreachable %[4]s metric 9 table %[3]d",
			own, end, n, peer)
		// A device's self-test talks to its own address, and must not cross the link.
		ip(t, "rule add pref 0 from %s to %[1]s lookup local", own)
		t.Cleanup(func() { ip(t, "rule del pref 0 from %s", own) })
		l.configure += fmt.Sprintf("route replace %s dev %s src %s table %d\n", peer, end, own, n)
	}
	ip(t, "link set %s up", target)
	l.Up()
	Run(t, "rdma", "link", "add", targetDevice, "type", Provider(), "netdev", target)
	l.AddRDMA()
	return l
}

// For returns the link for use in a subtest. It still ends with the test that made it.
func (l *Link) For(t testing.TB) *Link {
	borrowed := *l
	borrowed.t = t
	return &borrowed
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// Down takes the sidecar's interface down.
func (l *Link) Down() {
	l.t.Helper()
	ip(l.t, "link set %s down", l.Interface)
}

// Up undoes Down.
func (l *Link) Up() {
	l.t.Helper()
	ip(l.t, "link set %s up\n%s", l.Interface, l.configure)
}

// Netem impairs both directions, as in "loss 5%" or "delay 10ms". An empty
// string ends that.
func (l *Link) Netem(impairment string) {
	l.t.Helper()
	for _, end := range l.ends {
		if impairment == "" {
			Try(l.t, "tc", "qdisc", "del", "dev", end, "root") // Fails if there was none.
			continue
		}
		Run(l.t, "tc", append([]string{"qdisc", "replace", "dev", end, "root", "netem"}, strings.Fields(impairment)...)...)
	}
}

// DropNextPacket loses the next packet that the sidecar's end sends, and no other.
// With resolved, that is no ARP request. The result tells whether a packet has been lost.
func (l *Link) DropNextPacket(resolved bool) (dropped func() bool) {
	l.t.Helper()
	writeAttribute(l.t, "/proc/sys/net/ipv6/conf/"+l.Interface+"/disable_ipv6", 1)
	for i, end := range l.ends {
		peer, err := net.InterfaceByName(l.ends[1-i])
		must(l.t, err)
		if resolved {
			ip(l.t, "neigh replace %s lladdr %s dev %s", []string{l.TargetIP, l.HostIP}[i], peer.HardwareAddr, end)
		}
	}
	// The model starts in a state that loses everything, and leaves it for good with its first packet.
	Run(l.t, "tc", "qdisc", "replace", "dev", l.Interface, "root", "netem", "loss", "gemodel", "100%", "0%", "0%", "100%")
	return func() bool {
		return strings.Contains(Run(l.t, "tc", "-s", "qdisc", "show", "dev", l.Interface), "dropped 1,")
	}
}

// SetMTU sets the interfaces' MTU: 1500 gives an RDMA MTU of 1024, and 4200 one
// of 4096.
func (l *Link) SetMTU(mtu int) {
	l.t.Helper()
	for _, end := range l.ends {
		ip(l.t, "link set %s mtu %d", end, mtu)
	}
}

func (l *Link) hasRDMA() bool { return exists("/sys/class/infiniband/" + l.Device) }

// DeleteRDMA removes the sidecar's RDMA device, if it is there. The kernel
// holds this call until every process has closed the device.
func (l *Link) DeleteRDMA() {
	l.t.Helper()
	if l.hasRDMA() {
		Run(l.t, "rdma", "link", "delete", l.Device)
	}
}

// AddRDMA undoes DeleteRDMA.
func (l *Link) AddRDMA() {
	l.t.Helper()
	if !l.hasRDMA() {
		Run(l.t, "rdma", "link", "add", l.Device, "type", Provider(), "netdev", l.Interface)
	}
}
