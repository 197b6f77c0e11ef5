package qemu

import (
	"slices"
	"testing"
)

func TestAddToDomainKeepsTheRest(t *testing.T) {
	got, err := AddToDomain(`<?xml version="1.0"?>
<domain type='kvm'>
  <!-- <devices> is below -->
  <metadata><x:devices xmlns:x="urn:x"><memoryBacking/></x:devices></metadata>
  <memoryBacking><locked/><source type='anonymous'/></memoryBacking>
  <os>
    <boot dev='hd'/>
    <bootmenu enable='yes'/>
  </os>
  <devices>
    <disk type='file'><target dev='vda'/></disk>
    <future a='&lt;'/>
  </devices>
</domain>
`, []Disk{{Socket: "/a", Queues: 2, Boot: true}}, "", false)
	check(t, err)
	want := `<?xml version="1.0"?>
<domain type='kvm'>
  <!-- <devices> is below -->
  <metadata><x:devices xmlns:x="urn:x"><memoryBacking/></x:devices></metadata>
  <memoryBacking>
    <locked/>
    <source type="memfd"/>
    <access mode="shared"/>
  </memoryBacking>
  <os>
    <bootmenu enable='yes'/>
  </os>
  <devices>
    <disk type='file'><target dev='vda'/></disk>
    <future a='&lt;'/>
    <disk type="vhostuser" device="disk">
      <driver name="qemu" type="raw" queues="2"/>
      <source type="unix" path="/a">
        <reconnect enabled="yes" timeout="1"/>
      </source>
      <target dev="vdb" bus="virtio"/>
      <boot order="1"/>
    </disk>
  </devices>
</domain>
`
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestAddToDomainRefuses(t *testing.T) {
	for text, want := range map[string]string{
		"":                  "no domain XML",
		"<domain/>":         "empty",
		"<network/>":        "read the domain's XML",
		"<domain><devices>": "read the domain's XML",
		"<domain><cpu><numa><cell memAccess='private'/></numa></cpu></domain>":   "NUMA cell 0",
		"<domain><os><boot dev='cdrom'/></os></domain>":                          "<boot> in <os>",
		"<domain><devices><disk><boot order='1'/></disk></devices></domain>":     "boot order 1",
		"<domain><devices><disk><target dev='vdc'/></disk></devices></domain>":   "already has a disk vdc",
		"<domain><devices>" + vhostDisk("/a", "", "vdz") + "</devices></domain>": "already has /a as vdz",
	} {
		_, err := AddToDomain(text, []Disk{{Socket: "/a", Boot: true}}, "vdc", false)
		wantError(t, err, want)
	}
}

func TestBootOrderIsSharedByEveryKindOfDevice(t *testing.T) {
	for _, kind := range []string{"disk", "interface", "hostdev", "redirdev", "future"} {
		add := func(order string, boot bool) error {
			device := "<" + kind + " type='" + map[string]string{"interface": "user", "redirdev": "spicevmc", "hostdev": "pci"}[kind] + "' mode='subsystem'>"
			text := "<domain><devices>" + device + "<boot order='" + order + "'/></" + kind + "></devices></domain>"
			_, err := AddToDomain(text, []Disk{{Socket: "/a", Boot: boot}}, "", false)
			return err
		}
		wantError(t, add("1", true), "<"+kind+"> has boot order 1")
		wantError(t, add("01", true), "<"+kind+"> has boot order 1")
		check(t, add("2", true))
		check(t, add("1", false))
	}
}

func vhostDisk(socket, inSource, dev string) string {
	return "<disk type='vhostuser'><source type='unix' path='" + socket + "'>" + inSource + "</source><target dev='" + dev + "'/></disk>"
}

func TestTargetsRunOnAfterZ(t *testing.T) {
	taken := targets{"vdb": true}
	var names []string
	for range 53 {
		name, err := taken.take("")
		check(t, err)
		check(t, CheckTarget(name))
		names = append(names, name)
	}
	if got := []string{names[0], names[1], names[24], names[25], names[51]}; !slices.Equal(got, []string{"vda", "vdc", "vdz", "vdaa", "vdba"}) {
		t.Errorf("got %q", got)
	}
}

func TestUnsharedMemory(t *testing.T) {
	const shared = "<memoryBacking><access mode='shared'/></memoryBacking>"
	for body, want := range map[string]int{
		"":     1,
		shared: 0,
		"<memoryBacking><source type='memfd'/></memoryBacking>":                 1,
		"<cpu><numa><cell memAccess='shared'/></numa></cpu>":                    0,
		"<cpu><numa><cell memAccess='shared'/><cell/><cell/></numa></cpu>":      2,
		shared + "<cpu><numa><cell/><cell memAccess='private'/></numa></cpu>":   1,
		shared + "<devices><memory model='dimm' access='private'/></devices>":   1,
		shared + "<devices><memory model='virtio-mem'/><memballoon/></devices>": 0,
	} {
		domain, err := parseDomain("<domain>" + body + "</domain>")
		check(t, err)
		if got := unsharedIn(domain); len(got) != want {
			t.Errorf("%s: got %q, want %d", body, got, want)
		}
	}
}

func TestFirmwareAndBootDisk(t *testing.T) {
	const pc = "<type arch='x86_64'>hvm</type>"
	for _, c := range []struct {
		os, before    string
		seaBIOS, boot bool
	}{
		{"<os>" + pc + "</os>", "", true, true},
		{"<os>" + pc + "</os>", "<disk device='cdrom'/>", true, true},
		{"<os>" + pc + "</os>", "<disk device='disk'/>", true, false},
		{"<os>" + pc + "<kernel>/k</kernel></os>", "", true, false},
		{"<os firmware='efi'>" + pc + "</os>", "", false, true},
		{"<os>" + pc + "<loader type='pflash'>/code</loader></os>", "", false, true},
		{"<os>" + pc + "<loader type='rom'>/usr/share/ovmf/OVMF.fd</loader></os>", "", false, true},
		{"<os><type arch='aarch64'>hvm</type></os>", "", false, true},
	} {
		domain, err := parseDomain("<domain>" + c.os + "<devices>" + c.before + vhostDisk("/a", "<reconnect enabled='no'/>", "vdb") + "</devices></domain>")
		check(t, err)
		if disks := disksIn(domain); seaBIOSIn(domain) != c.seaBIOS || !slices.Equal(disks, []Attached{{Name: "vdb", Socket: "/a", Reconnect: No, Boot: c.boot}}) {
			t.Errorf("%+v: SeaBIOS %v, disks %+v", c, seaBIOSIn(domain), disks)
		}
	}
}

func TestDroppedReconnect(t *testing.T) {
	for daemon, want := range map[string]Answer{"8.0.0": No, "9.0.0": No, "10.0.0": Unknown, "": Unknown, "11.3.0": Yes, "12.0.0": Yes} {
		f := Facts{
			PlugReconnect: plugReconnect("Using library: libvirt 11.9.0\nRunning against daemon: " + daemon),
			Disks:         []Attached{{Socket: "/a,b", Reconnect: Yes}, {Socket: "/a", Reconnect: Yes}},
		}
		markDropped(&f, []string{"-chardev", "socket,id=x,path=/a,,b,reconnect=1"})
		if first, plugged := f.Disks[0], f.Disks[1]; first.Dropped || plugged.Reconnect != want || plugged.Dropped != (want != Yes) {
			t.Errorf("libvirt %s: %+v", daemon, f.Disks)
		}
	}
}

func TestRemoteLibvirtIsRefused(t *testing.T) {
	wantError(t, checkLocal("qemu+ssh://root@other.invalid/system"), "another host")
	check(t, checkLocal("qemu+unix:///session?socket=/tmp/s"))
}
