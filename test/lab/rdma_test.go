//go:build e2e

package lab

import (
	"encoding/binary"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestRDMATrafficClassIsOnTheWire(t *testing.T) {
	link := rig.NewLink(t)
	port := rig.NewTarget(t, rig.NamespaceOptions{}).AddPort(rig.RDMA, link.TargetIP)
	sidecar := rig.StartSidecar(t, "--target", port.URL(), "--rdma-device", link.Device, "--tos", "104")
	d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})

	ifc, err := net.InterfaceByName(link.Interface)
	d.must(err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	d.must(err)
	defer unix.Close(tap)
	d.must(unix.Bind(tap, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: ifc.Index}))
	d.must(d.vm.Flush())

	const udp, transport, roce, sendOnly = 20, 28, 4791, 4
	for packet := make([]byte, 64); ; {
		if _, err := unix.Read(tap, packet); err != nil {
			t.Fatalf("saw no command: %v", err)
		}
		if packet[0] == 0x45 && binary.BigEndian.Uint16(packet[udp+2:]) == roce && packet[transport] == sendOnly {
			if packet[1] != 104 {
				t.Errorf("the traffic class is %d", packet[1])
			}
			return
		}
	}
}

func TestStartSurvivesALostPacket(t *testing.T) {
	for name, resolved := range map[string]bool{"ARP request": false, "connect request": true} {
		t.Run(name, func(t *testing.T) {
			link := rig.NewLink(t)
			port := rig.NewTarget(t, rig.NamespaceOptions{}).AddPort(rig.RDMA, link.TargetIP)
			dropped := link.DropNextPacket(resolved)
			sidecar := rig.StartSidecar(t, "--target", port.URL(), "--rdma-device", link.Device)
			d := attachMemory(t, sidecar, frontend.MemoryOptions{Size: 8 * units.MiB})
			d.must(d.vm.Flush())
			if s, _ := memoryStatus(t, sidecar); !dropped() || s.Reconnects > 0 {
				t.Errorf("a packet was dropped: %v; %d reconnects", dropped(), s.Reconnects)
			}
		})
	}
}

func TestRDMADeviceOptions(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	six := target.AddPort(rig.RDMA, rig.IPv6)
	for _, args := range [][]string{
		{"--target", six.URL(), "--rdma-gid", rig.IPv6, "--rdma-ack-timeout", "100ms"},
		{"--target", six.URLVia("storage6"), "--rdma-subnet-prefix", "0x20010db800000000", "--rdma-port", "1"},
		{"--target", target.Port.URLVia("storage"), "--host-traddr", rig.IPv4, "--reg-modes", "odp", "--odp-prefetch", "--odp-numa", "interleave"},
	} {
		t.Run(args[2], func(t *testing.T) {
			d := attachMemory(t, rig.StartSidecar(t, args...), frontend.MemoryOptions{Size: 8 * units.MiB})
			d.verify(target.Namespace, loadtest.Load{Requests: 10})
			if strings.Contains(d.Log(), "--odp-numa") {
				t.Error("the NUMA policy was not set")
			}
		})
	}
}

func TestRDMAOptionsThatCannotBeMet(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	for option, patterns := range map[string][]string{
		"--rdma-device=mlx5_0":     {"no active RDMA port fits", rig.FabricDevice() + " port 1"},
		"--host-traddr=192.0.2.77": {"not an address of this host", "--host-traddr"},
		"--reg-modes=implicit-odp": {"has no implicit on-demand paging", "add bounce"},
	} {
		rig.NewSidecar(t, "--target", target.URL, option).WantRefusal(1, patterns...)
	}
	cramped := rig.NewSidecar(t, "--target", target.URL)
	cramped.AsUser, cramped.MemLock = true, 64*units.KiB
	cramped.WantRefusal(1, "limit is 64 KiB", "LimitMEMLOCK")
}
