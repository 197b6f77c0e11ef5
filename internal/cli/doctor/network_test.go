package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

var noNetwork = network{interfaces: fstest.MapFS{}, flowControl: func(string) (flowControl, error) { return flowControl{}, errNoDCB }}

func wantFinding(t *testing.T, name string, f Finding, level Level, text string) {
	t.Helper()
	if f.Level != level || !strings.HasSuffix(f.Detail+" -> "+f.Cure, text) {
		t.Errorf("%s: got %+v, want %s ending in %q", name, f, level, text)
	}
}

func TestMTU(t *testing.T) {
	for name, c := range map[string]struct {
		transport    string
		active, link int
		level        Level
		text         string
	}{
		"jumbo":             {"RoCE", 4096, 4200, OK, "4096; eth0 has 4200 -> "},
		"standard":          {"RoCE", 1024, 1500, Info, "ip link set eth0 mtu 4200"},
		"unknown interface": {"RoCE", 1024, 0, Info, "ip link set eth0 mtu 4200"},
		"narrow VLAN":       {"RoCE", 4096, 1500, Warning, "ip link set eth0 mtu 4200"},
		"no room for heads": {"RoCE", 4096, 4096, Warning, "ip link set eth0 mtu 4200"},
		"held back":         {"RoCE", 1024, 9000, Info, "interfaces under it"},
		"over TCP":          {"iWARP", 4096, 1500, OK, "eth0 has 1500 -> "},
		"subnet manager's":  {"InfiniBand", 2048, 2044, Info, "2048, of a possible 4096 -> "},
	} {
		n := network{interfaces: fstest.MapFS{"eth0/mtu": {Data: fmt.Appendln(nil, c.link)}}}
		p := rdmaclient.PortReport{Number: 1, LinkLayer: "Ethernet", Interface: "eth0", MTU: c.active, MaxMTU: 4096}
		if c.transport == "InfiniBand" {
			p.LinkLayer = c.transport
		}
		wantFinding(t, name, n.mtu(c.transport, p), c.level, c.text)
	}
}

var rocePort = rdmaclient.PortReport{Number: 1, LinkLayer: "Ethernet", Interface: "eth0"}

func TestPFC(t *testing.T) {
	usual := map[uint8]int{0: 0, 24: 3, 26: 3, 48: 6}
	for name, c := range map[string]struct {
		flowControl
		tos   uint8
		level Level
		text  string
	}{
		"lossless":     {flowControl{1 << 3, usual}, 106, OK, "on for priority 3 of eth0; --tos 106 has priority 3 -> "},
		"off":          {flowControl{0, usual}, 106, Warning, "describes"},
		"no class":     {flowControl{1 << 3, usual}, 0, Warning, "use --tos 106"},
		"other class":  {flowControl{1<<6 | 1<<7, usual}, 106, Warning, "use --tos 194"},
		"none to have": {flowControl{1 << 5, usual}, 106, Warning, "describes"},
		"not mapped":   {flowControl{1 << 3, usual}, 32, Info, "use --tos 106"},
		"no table":     {flowControl{1 << 3, nil}, 106, Info, "describes"},
	} {
		n := network{fstest.MapFS{}, func(string) (flowControl, error) { return c.flowControl, nil }, c.tos}
		wantFinding(t, name, n.pfc("RoCE", rocePort)[0], c.level, c.text)
	}
	wantFinding(t, "no DCB", noNetwork.pfc("RoCE", rocePort)[0], Info, "cannot tell for eth0: "+errNoDCB.Error()+" -> ")
	if got := noNetwork.pfc("iWARP", rocePort); got != nil {
		t.Errorf("iWARP got %+v", got)
	}
}

func TestPFCIsReadFromTheInterfacesUnderAVLANOnABond(t *testing.T) {
	var asked []string
	n := network{
		interfaces:  fstest.MapFS{"eth0/lower_bond0": {}, "bond0/lower_a": {}, "bond0/lower_b": {}, "a/upper_bond0": {}},
		flowControl: func(iface string) (flowControl, error) { asked = append(asked, iface); return flowControl{}, nil },
	}
	if findings := n.pfc("RoCE", rocePort); len(findings) != 2 || !slices.Equal(asked, []string{"a", "b"}) {
		t.Errorf("asked %v, and got %+v", asked, findings)
	}
}

// The kernel looks the name up, which it can only in a request that is well formed.
func TestKernelUnderstandsTheDCBRequest(t *testing.T) {
	if _, err := readFlowControl("lo"); !errors.Is(err, errNoDCB) {
		t.Errorf("loopback: %v", err)
	}
	// A kernel without DCB refuses before it looks.
	if _, err := readFlowControl("no-such-name"); !errors.Is(err, unix.ENODEV) && !errors.Is(err, errNoDCB) {
		t.Errorf("a missing interface: %v", err)
	}
}

func dcbReply() []byte {
	attribute := func(kind uint16, parts ...[]byte) []byte {
		value := slices.Concat(parts...)
		header := native.AppendUint16(native.AppendUint16(nil, uint16(4+len(value))), kind)
		return slices.Concat(header, value, make([]byte, -len(value)&3))
	}
	app := func(selector, priority uint8, protocol uint16) []byte {
		return attribute(1, native.AppendUint16([]byte{selector, priority}, protocol))
	}
	pfc := append([]byte{8, 1 << 3}, make([]byte, 134)...)
	peer := append([]byte{8, 0xff}, make([]byte, 134)...)
	body := slices.Concat([]byte{0, 21, 0, 0}, attribute(1, []byte("eth0\x00")),
		attribute(13|unix.NLA_F_NESTED, attribute(1, make([]byte, 59)), attribute(2, pfc),
			attribute(3, app(5, 3, 26), app(5, 1, 26), app(5, 6, 48), app(3, 4, 4791)), attribute(5, peer)),
		attribute(14, []byte{9}))
	header := native.AppendUint16(native.AppendUint32(nil, uint32(16+len(body))), 78)
	return slices.Concat(header, make([]byte, 10), body)
}

func TestDCBReplyIsParsed(t *testing.T) {
	fc, err := parseDCBReply(dcbReply())
	if got := fmt.Sprint(fc); err != nil || got != "{8 map[26:3 48:6]}" {
		t.Errorf("got %s, %v", got, err)
	}
	// Any byte may be wrong, and any length.
	for at := range dcbReply() {
		for _, value := range []byte{0, 5, 0xff} {
			reply := dcbReply()
			reply[at] = value
			_, _ = parseDCBReply(reply)
			_, _ = parseDCBReply(reply[:at])
		}
	}
}
