package qemu

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"libvirt.org/go/libvirtxml"
)

var targetPattern = regexp.MustCompile(`^vd[a-z]{1,3}$`)

// CheckTarget refuses what libvirt would not take as a virtio disk's name.
func CheckTarget(dev string) error {
	if !targetPattern.MatchString(dev) {
		return fmt.Errorf("%q is not a virtio disk name such as vdb", dev)
	}
	return nil
}

// CheckForLibvirt refuses a socket path that would cost a domain its definition.
// libvirt, as of 11.3, reads this path correctly but writes it without escaping,
// and then cannot load what it saved.
func (d Disk) CheckForLibvirt() error {
	if i := strings.IndexAny(d.Socket, "'<&"); i >= 0 {
		return fmt.Errorf("libvirt would save a broken definition, as it does not escape the %c in %s; rename the socket, or name a link to it", d.Socket[i], d.Socket)
	}
	return nil
}

// targets hands out the disk names that a domain does not use yet.
type targets map[string]bool

func targetsOf(domains ...*libvirtxml.Domain) targets {
	taken := targets{}
	for _, domain := range domains {
		for _, disk := range domain.Devices.Disks {
			if disk.Target != nil {
				taken[disk.Target.Dev] = true
			}
		}
	}
	return taken
}

// take returns want, or the first free name if want is empty.
func (t targets) take(want string) (string, error) {
	if t[want] {
		return "", fmt.Errorf("the domain already has a disk %s; choose another name, or leave --dev out", want)
	}
	for n := 1; want == "" || t[want]; n++ {
		// The names run vda to vdz, then vdaa.
		letters := ""
		for rest := n; rest > 0; rest = (rest - 1) / 26 {
			letters = string(rune('a'+(rest-1)%26)) + letters
		}
		want = "vd" + letters
	}
	t[want] = true
	return want, nil
}

// element describes the disk to libvirt.
func (d Disk) element(dev string) *libvirtxml.DomainDisk {
	optional := func(n uint) *uint {
		if n == 0 {
			return nil
		}
		return &n
	}
	disk := &libvirtxml.DomainDisk{
		Device: "disk",
		Driver: &libvirtxml.DomainDiskDriver{Name: "qemu", Type: "raw", Queues: optional(d.Queues), QueueSize: optional(d.QueueSize)},
		Source: &libvirtxml.DomainDiskSource{VHostUser: &libvirtxml.DomainDiskSourceVHostUser{
			UNIX: &libvirtxml.DomainChardevSourceUNIX{
				Path:      d.Socket,
				Reconnect: &libvirtxml.DomainChardevSourceReconnect{Enabled: "yes", Timeout: optional(1)},
			},
		}},
		Target: &libvirtxml.DomainDiskTarget{Dev: dev, Bus: "virtio"},
	}
	if d.Boot {
		disk.Boot = &libvirtxml.DomainDeviceBoot{Order: 1}
	}
	return disk
}

// DisksXML returns a <disk> for each of disks. The first is named dev, unless
// that is empty.
func DisksXML(disks []Disk, dev string) (string, error) { return disksXML(disks, dev, targets{}, "") }

func disksXML(disks []Disk, dev string, taken targets, indent string) (string, error) {
	var text strings.Builder
	for _, d := range disks {
		name, err := taken.take(dev)
		if err != nil {
			return "", err
		}
		element, err := marshal(d.element(name), "disk", indent)
		if err != nil {
			return "", err
		}
		text.WriteString(element + "\n")
		dev = ""
	}
	return text.String(), nil
}

// MemoryXML returns the <memoryBacking> that lets a sidecar map a domain's RAM.
func MemoryXML(hugePages bool) (string, error) {
	return marshal(shareMemory(nil, hugePages), "memoryBacking", "")
}

// shareMemory keeps what else old asks for.
func shareMemory(old *libvirtxml.DomainMemoryBacking, hugePages bool) *libvirtxml.DomainMemoryBacking {
	var backing libvirtxml.DomainMemoryBacking
	if old != nil {
		backing = *old
	}
	if hugePages && backing.MemoryHugePages == nil {
		backing.MemoryHugePages = &libvirtxml.DomainMemoryHugepages{}
	}
	// Without memfd, libvirt keeps shared RAM in a file on disk, which the
	// kernel writes back and will not pin for RDMA.
	if backing.MemorySource == nil || backing.MemorySource.Type == "anonymous" {
		backing.MemorySource = &libvirtxml.DomainMemorySource{Type: "memfd"}
	}
	backing.MemoryAccess = &libvirtxml.DomainMemoryAccess{Mode: "shared"}
	return &backing
}

// emptyElement is how encoding/xml writes <a/>. It escapes the < and > in values.
var emptyElement = regexp.MustCompile(`(<\w[^<>]*)></[\w:-]+>`)

func marshal(value any, name, indent string) (string, error) {
	var text strings.Builder
	encoder := xml.NewEncoder(&text)
	encoder.Indent(indent, "  ")
	if err := encoder.EncodeElement(value, xml.StartElement{Name: xml.Name{Local: name}}); err != nil {
		return "", err
	}
	return emptyElement.ReplaceAllString(text.String(), "$1/>"), nil
}

func parseDomain(text string) (*libvirtxml.Domain, error) {
	var domain libvirtxml.Domain
	if err := domain.Unmarshal(text); errors.Is(err, io.EOF) {
		return nil, errors.New("there is no domain XML; pass what 'virsh dumpxml --inactive' prints")
	} else if err != nil {
		return nil, fmt.Errorf("read the domain's XML: %w", err)
	}
	if domain.Devices == nil {
		domain.Devices = &libvirtxml.DomainDeviceList{}
	}
	return &domain, nil
}

// AddToDomain returns a domain's XML with shared memory and the disks. It edits
// the text, so that comments and what a newer libvirt knows stay as they are.
func AddToDomain(text string, disks []Disk, dev string, hugePages bool) (string, error) {
	domain, err := parseDomain(text)
	if err != nil {
		return "", err
	}
	if err := checkAddition(domain, disks); err != nil {
		return "", err
	}
	if slices.ContainsFunc(disks, func(d Disk) bool { return d.Boot }) {
		if err := checkFirstBootIsFree(text); err != nil {
			return "", err
		}
	}
	domain.MemoryBacking = shareMemory(domain.MemoryBacking, hugePages)
	if parts := unsharedIn(domain); len(parts) > 0 {
		return "", fmt.Errorf("%s; make that shared first", strings.Join(parts, ", "))
	}
	memory, err := marshal(domain.MemoryBacking, "memoryBacking", "  ")
	if err != nil {
		return "", err
	}
	added, err := disksXML(disks, dev, targetsOf(domain), "    ")
	if err != nil {
		return "", err
	}
	if text, err = putElement(text, "memoryBacking", func(string) string { return memory[2:] }); err != nil {
		return "", err
	}
	if disks[0].Boot && domain.OS != nil {
		// libvirt adds <boot dev='hd'/> by itself, and refuses a boot order beside it.
		if text, err = putElement(text, "os", func(old string) string { return bootElement.ReplaceAllString(old, "") }); err != nil {
			return "", err
		}
	}
	return appendTo(text, "devices", added)
}

// appendTo adds lines to the end of a child of the root element.
func appendTo(text, name, lines string) (string, error) {
	return putElement(text, name, func(old string) string {
		body := "<" + name + ">"
		if end := strings.LastIndex(old, "</"); end >= 0 {
			body = strings.TrimRight(old[:end], " \t\r\n")
		}
		return body + "\n" + lines + "  </" + name + ">"
	})
}

var bootElement = regexp.MustCompile(`\s*<boot\s[^<>]*(/>|>\s*</boot>)`)

func checkAddition(domain *libvirtxml.Domain, disks []Disk) error {
	facts := Facts{Disks: disksIn(domain)}
	for _, d := range disks {
		if err := d.CheckForLibvirt(); err != nil {
			return err
		}
		if have, ok := facts.Disk(d.Socket); ok {
			return fmt.Errorf("the domain already has %s as %s", d.Socket, have.Name)
		}
		if d.Boot && domain.OS != nil && slices.ContainsFunc(domain.OS.BootDevices, func(b libvirtxml.DomainBootDevice) bool { return b.Dev != "hd" }) {
			return errors.New("libvirt refuses a disk's boot order beside <boot> in <os>; remove that element, or leave --boot out")
		}
	}
	return nil
}

// checkFirstBootIsFree looks at devices of every kind, even one that only a newer
// libvirt knows: they share one boot order, and libvirt refuses a number used twice.
func checkFirstBootIsFree(text string) error {
	var domain struct {
		Devices struct {
			All []struct {
				XMLName xml.Name
				Boot    struct {
					Order uint `xml:"order,attr"`
				} `xml:"boot"`
			} `xml:",any"`
		} `xml:"devices"`
	}
	if err := xml.Unmarshal([]byte(text), &domain); err != nil {
		return fmt.Errorf("read the domain's XML: %w", err)
	}
	for _, device := range domain.Devices.All {
		if device.Boot.Order == 1 {
			return fmt.Errorf("the domain's <%s> has boot order 1; change that, or leave --boot out", device.XMLName.Local)
		}
	}
	return nil
}

// putElement replaces a child of the root element with what edit makes of it.
// If there is none, edit gets "" and its result comes last.
func putElement(text, name string, edit func(old string) string) (string, error) {
	return putElementAt(text, []xml.Name{{Local: name}}, edit)
}

// putElementAt is putElement for an element further down, whose parents exist.
func putElementAt(text string, path []xml.Name, edit func(old string) string) (string, error) {
	decoder := xml.NewDecoder(strings.NewReader(text))
	for inRoot := false; ; {
		start := decoder.InputOffset()
		token, err := decoder.Token()
		if err != nil {
			return "", err
		}
		switch token := token.(type) {
		case xml.StartElement:
			if !inRoot {
				inRoot = true
				continue
			}
			if len(path) > 1 && token.Name == path[0] {
				path = path[1:]
				continue
			}
			if err := decoder.Skip(); err != nil {
				return "", err
			}
			if end := decoder.InputOffset(); token.Name == path[0] {
				return text[:start] + edit(text[start:end]) + text[end:], nil
			}
		case xml.EndElement:
			if start == decoder.InputOffset() {
				return "", errors.New("the domain's XML is empty; pass what 'virsh dumpxml --inactive' prints")
			}
			return text[:start] + "  " + edit("") + "\n" + text[start:], nil
		}
	}
}
