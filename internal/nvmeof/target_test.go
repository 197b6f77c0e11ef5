package nvmeof

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]URL{
		"nvme+rdma://storage/nqn.2026-01.a:B":         {Transport: RDMA, Host: "storage", Port: 4420, Subsystem: "nqn.2026-01.a:B"},
		" NVMe+TCP://Storage.Example:8009/x/12/ \r\n": {Transport: TCP, Host: "storage.example", Port: 8009, Subsystem: "x", NamespaceID: 12},
		"rdma://[2001:DB8:0::1]/x":                    {Transport: RDMA, Host: "2001:db8::1", Port: 4420, Subsystem: "x"},
		"nvme+rdma://[fe80::1%25ib0]:1/a%2Fb":         {Transport: RDMA, Host: "fe80::1%ib0", Port: 1, Subsystem: "a/b"},
		"nvme+tcp://192.0.2.1/7":                      {Transport: TCP, Host: "192.0.2.1", Port: 4420, Subsystem: "7"},
		"null:1G":                                     {Transport: Null, NullSize: 1 << 30},
		"null:1G/ 10 us":                              {Transport: Null, NullSize: 1 << 30, NullLatency: 10_000},
		"NULL:// 1 GiB":                               {Transport: Null, NullSize: 1 << 30},
	} {
		if got, err := Parse(text); got != want {
			t.Errorf("%q: got %+v, want %+v (%v)", text, got, want, err)
		}
	}
}

func TestParseNamesTheCure(t *testing.T) {
	for text, want := range map[string]string{
		"":                          "nvme+rdma://HOST",
		"iscsi://host/x":            "nvme+rdma://HOST",
		"/dev/sda":                  "--blk-file",
		"nvme+rdma:host/x":          "//",
		"nvme+rdma:///x":            "not a host name",
		"nvme+rdma://a b/x":         "not a host name",
		"nvme+rdma://2001:db8::1/x": "brackets",
		"nvme+rdma://[::1/x":        "malformed",
		"nvme+rdma://host:70000/x":  "1 to 65535",
		"nvme+rdma://host:/x":       "1 to 65535",
		"nvme+rdma://host":          "discover nvme+rdma://host:4420",
		"nvme+rdma://host//1":       "1 to 223",
		"nvme+rdma://host/x/0":      "from 1 up",
		"nvme+rdma://host/x/1/2":    "%2F",
		"nvme+rdma://host/100%":     "%25",
		"nvme+rdma://host/a%00b":    "printable",
		"null:1000":                 "multiple of 512",
		"null:0":                    "multiple of 512",

		"nvme+rdma://host/" + strings.Repeat("n", 224): "1 to 223",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: want an error with %q, got %v", text, want, err)
		}
	}
}

func TestAnyNQNSurvivesItsURLAndAShell(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		nqn := make([]byte, 1+r.IntN(20))
		for i := range nqn {
			nqn[i] = byte(' ' + r.IntN(95))
		}
		u := URL{Transport: TCP, Host: "host", Port: 1, Subsystem: string(nqn), NamespaceID: r.Uint32N(3)}
		if got, err := Parse(u.String()); got != u || strings.ContainsAny(u.String(), " \"'`$&|;<>()*?!#\\{}") {
			t.Fatalf("%q is written %s and read as %+v (%v)", nqn, u, got, err)
		}
	}
}

func TestOneDisk(t *testing.T) {
	a, a2, a3 := URL{Subsystem: "a"}, URL{Subsystem: "a", NamespaceID: 2}, URL{Subsystem: "a", NamespaceID: 3}
	named, other := URL{Subsystem: "a", Volume: "eui.0000000000000001"}, URL{Subsystem: "a", Volume: "eui.0000000000000002"}
	var o nvme.Options
	if err := OneDisk([]URL{a, a2, a}, &o); o.Subsystem != "a" || o.NamespaceID != 2 {
		t.Errorf("got %+v, %v", o, err)
	}
	if err := OneDisk([]URL{a, named, a}, &o); o.Volume != named.Volume || o.NamespaceID != 0 {
		t.Errorf("got %+v, %v", o, err)
	}
	for _, urls := range [][]URL{{a2, a, a3}, {a, {Subsystem: "b"}}, {{Transport: Null}, {Transport: Null}}, {named, a, other}, {named, a2}, {a2, named}} {
		if OneDisk(urls, &o) == nil {
			t.Errorf("%v passed for one disk", urls)
		}
	}
}

func TestVolumesAreNamedAsLinuxWritesThem(t *testing.T) {
	const prefix = "nvme+tcp://host:4420/x/"
	for text, want := range map[string]string{
		"UUID.6F1C2B9E-3D4A-4E57-9A60-1B2C3D4E5F60/ ": "uuid.6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60",
		"eui.0025385B71B07E2F":                        "eui.0025385b71b07e2f",
		"eui.0000000000000012":                        "eui.0000000000000012",
		"nguid.6F1C2B9E3D4A4E579A601B2C3D4E5F60":      "eui.6f1c2b9e3d4a4e579a601b2c3d4e5f60",
	} {
		if u, err := Parse(prefix + text); string(u.Volume) != want || u.NamespaceID != 0 || u.String() != prefix+want {
			t.Errorf("%q: got %+v, %v", text, u, err)
		}
	}
	for _, text := range []string{"uuid", "uuid.1", "eui.1", "eui.", "eui.0025385b71b07e2f/1", "1/eui.0025385b71b07e2f", "6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60"} {
		if u, err := Parse(prefix + text); err == nil {
			t.Errorf("%q was read as %+v", text, u)
		}
	}
}

func TestDiscover(t *testing.T) {
	subsystem := faketarget.New("nqn.2026-01.com.example:a b")
	subsystem.AddPort("rdma", "0.0.0.0", "4421")
	subsystem.AddPort("fc", "nn-1:pn-2", "none")
	subsystem.AddPort("tcp", "evil/nqn.other", "4420")
	port := faketarget.Serve(t, subsystem, faketarget.Framing{}).Listen()
	address, _ := ParseAddress("nvme+tcp://" + port.Address())
	found, err := Transports{}.Discover(t.Context(), []URL{address, address}, nvme.Options{})
	address.Subsystem = subsystem.NQN
	want := []URL{{Transport: RDMA, Host: address.Host, Port: 4421, Subsystem: subsystem.NQN}, address}
	if err != nil || !slices.Equal(found, want) {
		t.Errorf("got %v, want %v (%v)", found, want, err)
	}
}
