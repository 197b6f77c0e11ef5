package qemu

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func withMetadata(sidecar string) string {
	return `<domain xmlns:x="` + MetadataNamespace + `"><name>guest</name><metadata>` + sidecar + `</metadata></domain>`
}

func nullDisk(name string) SidecarDisk { return SidecarDisk{name, []Setting{{"target", "null:1G"}}} }

func TestAddToMetadataKeepsTheRest(t *testing.T) {
	text := `<domain>
  <name>guest</name>
  <metadata>
    <!-- theirs -->
    <o:sidecar xmlns:o="urn:other" name='kept'/>
  </metadata>
</domain>`
	text, socket, err := AddToMetadata(text, "", nullDisk("root"))
	check(t, err)
	if socket != "/run/vhost-blk-rdma/vm/guest/guest-root.sock" {
		t.Errorf("the socket is %s", socket)
	}
	text, _, err = AddToMetadata(text, "", SidecarDisk{"data", []Setting{{"target", "a"}, {"target", "b"}, {"serial", "<&>"}}})
	check(t, err)
	want := `<domain>
  <name>guest</name>
  <metadata>
    <!-- theirs -->
    <o:sidecar xmlns:o="urn:other" name='kept'/>
    <vbr:sidecar xmlns:vbr="https://github.com/vhost-blk-rdma/vhost-blk-rdma/libvirt/1" name="guest">
      <vbr:disk name="root">
        <vbr:target>null:1G</vbr:target>
      </vbr:disk>
      <vbr:disk name="data">
        <vbr:target>a</vbr:target>
        <vbr:target>b</vbr:target>
        <vbr:serial>&lt;&amp;&gt;</vbr:serial>
      </vbr:disk>
    </vbr:sidecar>
  </metadata>
</domain>`
	if text != want {
		t.Errorf("got\n%s\nwant\n%s", text, want)
	}
}

func TestMetadataKeepsUsersText(t *testing.T) {
	disk := SidecarDisk{"a.b", []Setting{{"target", "null:1G"}, {"serial", `"' ]]> </a> &amp; é`}, {"read-only", ""}}}
	for _, domain := range []string{
		"<domain><name>guest</name></domain>",
		"<domain><name>guest</name><metadata/></domain>",
		withMetadata(`<x:sidecar name="guest"/>`), // the prefix is declared on the root
	} {
		text, _, err := AddToMetadata(domain, "", disk)
		check(t, err)
		got, err := parseSidecar(text)
		if want := (&Sidecar{"guest", []SidecarDisk{disk}}); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v from\n%s", got, err, text)
		}
	}
}

func TestAddToMetadataRefuses(t *testing.T) {
	has := withMetadata(`<x:sidecar name="old"><x:disk name="root"><x:target>a</x:target></x:disk></x:sidecar>`)
	for _, c := range []struct{ text, name, want string }{
		{has, "", "already has a disk root"},
		{has, "new", "is called old"},
		{"<domain></domain>", "", "no <name>"},
		{"", "", "no domain XML"},
	} {
		if _, _, err := AddToMetadata(c.text, c.name, nullDisk("root")); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestBadMetadataIsRefused(t *testing.T) {
	disk := func(body string) string {
		return `<x:sidecar name="a"><x:disk name="d"><x:target>null:1G</x:target>` + body + `</x:disk></x:sidecar>`
	}
	cases := map[string]string{
		`<x:sidecar/>`:                                          "cannot name a sidecar",
		`<x:sidecar name="../a"/>`:                              "cannot name a sidecar",
		`<x:sidecar name="a*"/>`:                                "cannot name a sidecar",
		`<x:sidecar name="a&#10;"/>`:                            "cannot name a sidecar",
		`<x:sidecar name="` + strings.Repeat("a", 28) + `"/>`:   "up to 27",
		`<x:sidecar name="a"/><x:sidecar name="b"/>`:            "one element",
		`<x:disk name="a"/>`:                                    "one element",
		`<x:sidecar name="a"><x:workers/></x:sidecar>`:          "only <disk>",
		`<x:sidecar name="a"><x:disk name="../d"/></x:sidecar>`: "cannot name a disk",
		`<x:sidecar name="a"><x:disk name="d"/></x:sidecar>`:    "no target",
		disk(`<x:serial>a&#10;blk-file = /a</x:serial>`):        "control character",
		disk(`<x:iops><x:rate/></x:iops>`):                      "only its value",
		disk(`</x:disk><x:disk name="d"><x:target/>`):           "two disks",
	}
	for _, key := range []string{"blk-file", "socket-path", "socket-mode", "peer-pidfile", "state-file", "lock-dir", "dhchap-secret-file", "hostnqn", "metrics", "config", "connect-later", "TARGET"} {
		cases[disk("<x:"+key+">/a</x:"+key+">")] = "a domain cannot set"
	}
	for metadata, want := range cases {
		if _, err := ParseDefinition(withMetadata(metadata)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", metadata, err, want)
		}
	}
}

func TestEveryDomainNameGivesASidecarName(t *testing.T) {
	long := strings.Repeat("x", 40)
	seen := map[string]bool{}
	for _, domain := range []string{"guest", "a.b", "a b", "a_b", `-vm "1", <a> & 'b'`, "é", "ü", long + "1", long + "2"} {
		name := sidecarNameFor(domain)
		if err := CheckSidecarName(name); err != nil || seen[name] {
			t.Errorf("%q gives %q: %v", domain, name, err)
		}
		seen[name] = true
	}
	if !seen["guest"] {
		t.Error("a plain name was changed")
	}
	_, err := SocketPath(Sidecar{Name: long[:maxSidecarName]}.Socket(long[:maxDiskName]))
	check(t, err)
}

func TestADiskThatNoSidecarWouldServeIsRefused(t *testing.T) {
	ours := &Sidecar{"guest", []SidecarDisk{nullDisk("root")}}
	for _, c := range []struct {
		sidecar *Sidecar
		socket  string
		ok      bool
	}{
		{ours, ours.Socket("root"), true},
		{ours, ServiceDir + "/instance.sock", true},
		{ours, ours.Socket("data"), false},
		{ours, Sidecar{Name: "other"}.Socket("root"), false},
		{nil, ours.Socket("root"), false},
	} {
		if err := (Definition{Sidecar: c.sidecar, Disks: []Attached{{Name: "vda", Socket: c.socket}}}).CheckSockets(); (err == nil) != c.ok {
			t.Errorf("%s: got %v", c.socket, err)
		}
	}
}

func TestTheGuideListsTheKeysThatMetadataMaySet(t *testing.T) {
	page, err := os.ReadFile("../../docs/libvirt.md")
	check(t, err)
	_, table, _ := strings.Cut(string(page), "| Subject | Keys |")
	table, _, _ = strings.Cut(table, "\n\n")
	var listed []string
	for _, match := range regexp.MustCompile("`(.*?)`").FindAllStringSubmatch(table, -1) {
		listed = append(listed, match[1])
	}
	if !slices.Equal(listed, metadataKeys) {
		t.Errorf("it lists %q, want %q", listed, metadataKeys)
	}
}
