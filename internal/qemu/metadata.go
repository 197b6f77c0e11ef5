package qemu

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	// MetadataNamespace marks this program's element in a domain's <metadata>. The
	// element is a stored format, and migrates between hosts with different releases.
	MetadataNamespace = "https://github.com/vhost-blk-rdma/vhost-blk-rdma/libvirt/1"
	metadataPrefix    = "vbr"

	// SidecarDir holds a folder of sockets for each sidecar that the hook runs.
	SidecarDir = ServiceDir + "/vm"

	// maxSidecarName keeps the sidecar's user, "vbr-NAME", within systemd's 31 bytes.
	maxSidecarName = 27
	// maxDiskName keeps a socket's path within 107 bytes under the longest sidecar name.
	maxDiskName = 23
)

var (
	// A user name cannot have a dot.
	sidecarName      = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)
	notInSidecarName = regexp.MustCompile(`[^A-Za-z0-9_-]+`)
	diskName         = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
)

// Sidecar is a domain's sidecar, as its <metadata> describes it. It has a name of its
// own, so that the sockets stay where they are when the domain is renamed.
type Sidecar struct {
	Name  string
	Disks []SidecarDisk
}

// SidecarDisk is one disk of a [Sidecar].
type SidecarDisk struct {
	Name     string
	Settings []Setting
}

// Setting is a key of the settings file with one value.
type Setting struct{ Key, Value string }

// metadataKeys describe a volume and how to use it, and mean the same on every host.
// A domain's XML may come from a tenant or another host, so it cannot name a file, a
// listening address, a device or an identity of this one.
var metadataKeys = []string{
	"target", "discover", "read-only", "serial", "logical-block-size", "stop-timeout", "no-memory-slots",
	"queue-size", "keep-alive-tmo", "hdr-digest", "data-digest", "single-writer", "fua",
	"iopolicy", "cache", "on-enospc", "io-timeout", "reconnect-delay", "ctrl-loss-tmo", "fast-io-fail-tmo", "fence-time",
	"iops", "read-iops", "write-iops", "bandwidth", "read-bandwidth", "write-bandwidth",
}

// CheckSidecarName refuses what cannot be part of a unit's and a user's name.
func CheckSidecarName(name string) error {
	if !sidecarName.MatchString(name) || len(name) > maxSidecarName {
		return fmt.Errorf("%.64q cannot name a sidecar; use up to %d letters, digits, - and _, starting with a letter or digit", name, maxSidecarName)
	}
	return nil
}

// sidecarNameFor returns the domain's name if that will do, and otherwise what
// is usable of it, with a checksum to keep similar names apart.
func sidecarNameFor(domain string) string {
	if CheckSidecarName(domain) == nil {
		return domain
	}
	sum := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(domain)))
	stem := strings.Trim(notInSidecarName.ReplaceAllString(domain, "_"), "_-")
	return strings.TrimPrefix(stem[:min(len(stem), maxSidecarName-len(sum)-1)]+"-"+sum, "-")
}

// Validate checks the name and the keys. The sidecar checks the values.
func (d SidecarDisk) Validate() error {
	if !diskName.MatchString(d.Name) || len(d.Name) > maxDiskName {
		return fmt.Errorf("%.64q cannot name a disk; use up to %d letters, digits, -, _ and ., starting with a letter or digit", d.Name, maxDiskName)
	}
	for _, s := range d.Settings {
		if !slices.Contains(metadataKeys, s.Key) {
			return fmt.Errorf("disk %s: a domain cannot set %.64q; correct the key, or if it is a setting of the host, put it in /etc/vhost-blk-rdma/libvirt.defaults", d.Name, s.Key)
		}
		if !utf8.ValidString(s.Value) || strings.ContainsFunc(s.Value, unprintable) {
			return fmt.Errorf("disk %s: the value of %s has a control character or is not UTF-8; retype it", d.Name, s.Key)
		}
	}
	if !slices.ContainsFunc(d.Settings, func(s Setting) bool { return s.Key == "target" }) {
		return fmt.Errorf("disk %s has no target; give it the URL of its volume", d.Name)
	}
	return nil
}

// Values groups the settings by key.
func (d SidecarDisk) Values() map[string][]string {
	values := map[string][]string{}
	for _, s := range d.Settings {
		values[s.Key] = append(values[s.Key], s.Value)
	}
	return values
}

// WithValues returns the disk with other values for some keys, which come first.
func (d SidecarDisk) WithValues(values map[string][]string) SidecarDisk {
	edited := SidecarDisk{Name: d.Name}
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(values))) {
		for _, value := range values[key] {
			edited.Settings = append(edited.Settings, Setting{key, value})
		}
	}
	for _, s := range d.Settings {
		if _, replaced := values[s.Key]; !replaced {
			edited.Settings = append(edited.Settings, s)
		}
	}
	return edited
}

// Socket returns the path on which the sidecar serves a disk.
func (s Sidecar) Socket(disk string) string {
	return filepath.Join(SidecarDir, s.Name, s.Name+"-"+disk+".sock")
}

// Disk finds a disk by its name, by "SIDECAR/NAME", or by its socket.
func (s Sidecar) Disk(name string) (SidecarDisk, bool) {
	for _, d := range s.Disks {
		if name == d.Name || name == s.Name+"/"+d.Name || sameSocket(name, s.Socket(d.Name)) {
			return d, true
		}
	}
	return SidecarDisk{}, false
}

// With returns the sidecar with a disk added, in place of any of the same name.
func (s Sidecar) With(disk SidecarDisk) Sidecar {
	return Sidecar{s.Name, append(s.Without(disk.Name).Disks, disk)}
}

// Without returns the sidecar less a disk.
func (s Sidecar) Without(name string) Sidecar {
	return Sidecar{s.Name, slices.DeleteFunc(slices.Clone(s.Disks), func(d SidecarDisk) bool { return d.Name == name })}
}

// node is an element of the metadata, at any of its three levels.
type node struct {
	XMLName   xml.Name
	Namespace string `xml:"xmlns:vbr,attr,omitempty"`
	Name      string `xml:"name,attr,omitempty"`
	Text      string `xml:",chardata"`
	Children  []node `xml:",any"`
}

var sidecarElement = xml.Name{Space: MetadataNamespace, Local: "sidecar"}

// parseSidecar reads a domain's XML. It returns nil if the domain has no sidecar.
func parseSidecar(text string) (*Sidecar, error) {
	var domain struct {
		Metadata node `xml:"metadata"`
	}
	if err := xml.Unmarshal([]byte(text), &domain); err != nil {
		return nil, fmt.Errorf("read the domain's XML: %w", err)
	}
	ours := slices.DeleteFunc(domain.Metadata.Children, func(n node) bool { return n.XMLName.Space != MetadataNamespace })
	if len(ours) == 0 {
		return nil, nil
	}
	sidecar, err := sidecarFrom(ours)
	if err != nil {
		return nil, fmt.Errorf("the domain's <metadata>: %w", err)
	}
	return sidecar, nil
}

func sidecarFrom(elements []node) (*Sidecar, error) {
	root := elements[0]
	if len(elements) > 1 || root.XMLName != sidecarElement {
		return nil, errors.New("it must have one element of this program, <sidecar>; put every <disk> in that")
	}
	if err := CheckSidecarName(root.Name); err != nil {
		return nil, err
	}
	sidecar := &Sidecar{Name: root.Name}
	for _, element := range root.Children {
		if element.XMLName.Local != "disk" {
			return nil, fmt.Errorf("<sidecar> holds a <%.64s>; only <disk> goes there", element.XMLName.Local)
		}
		disk := SidecarDisk{Name: element.Name}
		for _, setting := range element.Children {
			if len(setting.Children) > 0 {
				return nil, fmt.Errorf("<%.64s> holds other elements; give it only its value", setting.XMLName.Local)
			}
			disk.Settings = append(disk.Settings, Setting{setting.XMLName.Local, strings.TrimSpace(setting.Text)})
		}
		if err := disk.Validate(); err != nil {
			return nil, err
		}
		if _, twice := sidecar.Disk(disk.Name); twice {
			return nil, fmt.Errorf("two disks are called %s; rename one", disk.Name)
		}
		sidecar.Disks = append(sidecar.Disks, disk)
	}
	return sidecar, nil
}

// element returns the <sidecar>. For "virsh metadata" it is not qualified, since
// libvirt adds the namespace there.
func (s Sidecar) element(qualified bool, indent string) (string, error) {
	root, prefix := node{Name: s.Name}, ""
	if qualified {
		root.Namespace, prefix = MetadataNamespace, metadataPrefix+":"
	}
	for _, d := range s.Disks {
		disk := node{XMLName: xml.Name{Local: prefix + "disk"}, Name: d.Name}
		for _, setting := range d.Settings {
			disk.Children = append(disk.Children, node{XMLName: xml.Name{Local: prefix + setting.Key}, Text: setting.Value})
		}
		root.Children = append(root.Children, disk)
	}
	return marshal(root, prefix+"sidecar", indent)
}

// MetadataXML returns the <metadata> that has the hook run a sidecar.
func MetadataXML(s Sidecar) (string, error) {
	element, err := s.element(true, "  ")
	return "<metadata>\n" + element + "\n</metadata>", err
}

// AddToMetadata returns a domain's XML with one more disk in its sidecar, and that
// disk's socket. A new sidecar is called name, or if that is empty, after the domain.
func AddToMetadata(text, name string, disk SidecarDisk) (edited, socket string, err error) {
	definition, err := ParseDefinition(text)
	if err != nil {
		return "", "", err
	}
	old := definition.Sidecar
	sidecar := Sidecar{Name: name}
	switch {
	case old != nil && name != "" && name != old.Name:
		return "", "", fmt.Errorf("the domain's sidecar is called %s; leave --name out", old.Name)
	case old != nil:
		sidecar = *old
	case name == "" && definition.Name == "":
		return "", "", errors.New("the domain has no <name> to call its sidecar after; give it one")
	case name == "":
		sidecar.Name = sidecarNameFor(definition.Name)
	}
	if _, has := sidecar.Disk(disk.Name); has {
		return "", "", fmt.Errorf("the domain's sidecar already has a disk %s; choose another name", disk.Name)
	}
	element, err := sidecar.With(disk).element(true, "    ")
	if err != nil {
		return "", "", err
	}
	if old != nil {
		edited, err = putElementAt(text, []xml.Name{{Local: "metadata"}, sidecarElement}, func(string) string { return element[4:] })
	} else {
		edited, err = appendTo(text, "metadata", element+"\n")
	}
	return edited, sidecar.Socket(disk.Name), err
}

// Scope selects one of a domain's two definitions, by virsh's flag for it.
type Scope string

// The definitions.
const (
	Live  Scope = "--live"   // of the running domain, which a migration carries
	Saved Scope = "--config" // for its next start
)

// Sidecar reads the metadata of one definition. It returns nil if that has no
// sidecar, or if it is the live one and the domain does not run.
func (d *Domain) Sidecar(ctx context.Context, scope Scope) (*Sidecar, error) {
	args := []string{"dumpxml", "--domain=" + d.uuid}
	if scope == Saved {
		args = append(args, "--inactive")
	}
	text, err := d.virsh(ctx, "", args...)
	if err != nil {
		return nil, err
	}
	if domain, err := parseDomain(text); err != nil || scope == Live && !running(domain) {
		return nil, err
	}
	return parseSidecar(text)
}

// SetSidecar replaces the metadata of one definition. nil removes it.
func (d *Domain) SetSidecar(ctx context.Context, scope Scope, s *Sidecar) error {
	args := []string{"metadata", "--domain=" + d.uuid, "--uri=" + MetadataNamespace, string(scope)}
	if s == nil {
		args = append(args, "--remove")
	} else if element, err := s.element(false, "    "); err != nil {
		return err
	} else {
		args = append(args, "--key="+metadataPrefix, "--set="+strings.TrimSpace(element))
	}
	_, err := d.virsh(ctx, "", args...)
	return err
}
