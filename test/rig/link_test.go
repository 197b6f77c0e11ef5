//go:build e2e

package rig

import (
	"strconv"
	"strings"
	"testing"
)

// The kernel's own initiator is the peer, so that a fault in the rig is not
// taken for one in the sidecar.
func TestLabLinkCarriesPackets(t *testing.T) {
	link := NewLink(t)
	s := NewSubsystem(t)
	s.AddNamespace(NamespaceOptions{ANAGroup: 2})
	s.AddNamespace(NamespaceOptions{BlockSize: 4096})
	s.AddNamespace(NamespaceOptions{Null: true})
	s.AddNamespace(NamespaceOptions{Zoned: true})
	Run(t, "modprobe", "-a", "nvme_rdma", "nvme_tcp")
	for _, transport := range []Transport{RDMA, TCP} {
		port := s.AddPort(transport, link.TargetIP)
		discover := func(limit string) bool {
			r := Try(t, "timeout", limit, "nvme", "discover", "-t", string(transport), "-a", port.Address, "-s", strconv.Itoa(port.Service))
			return strings.Contains(r.Stdout, s.NQN)
		}
		sent := func() string { return readAttribute(t, "/sys/class/net/"+link.Interface+"/statistics/tx_packets") }
		link.Down()
		if discover("1") {
			t.Errorf("%s crossed a link that is down", transport)
		}
		link.Up()
		// A soft-RoCE device that was used while its interface was down may never connect again.
		link.DeleteRDMA()
		link.AddRDMA()
		Eventually(t, "the link to carry "+string(transport), func() bool { return discover("20") })
		s.Destroy()
		s.Rebuild()
		before := sent()
		if !discover("60") || sent() == before {
			t.Errorf("%s did not cross the link: %s packets sent before, %s after", transport, before, sent())
		}
	}
}
