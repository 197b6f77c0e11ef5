package qemu

import (
	"fmt"
	"strings"

	"libvirt.org/go/libvirtxml"
)

// Definition is what the hook needs of a domain's XML.
type Definition struct {
	Name    string
	Sidecar *Sidecar // nil if the metadata has none
	Disks   []Attached
	User    *User // QEMU's; nil until libvirt has chosen it
}

// ParseDefinition reads a domain's XML.
func ParseDefinition(text string) (Definition, error) {
	domain, err := parseDomain(text)
	if err != nil {
		return Definition{}, err
	}
	sidecar, err := parseSidecar(text)
	return Definition{domain.Name, sidecar, disksIn(domain), labelledUser(domain)}, err
}

// CheckSockets refuses a disk on a socket of the hook's that the domain's own sidecar
// will not serve. QEMU would wait for that socket without a time limit.
func (d Definition) CheckSockets() error {
	for _, disk := range d.Disks {
		if !inSidecarDir(disk.Socket) {
			continue
		}
		if d.Sidecar != nil {
			if _, served := d.Sidecar.Disk(disk.Socket); served {
				continue
			}
		}
		return fmt.Errorf("%s is on %s, and no disk in the domain's <metadata> has that socket; remove %[1]s, and add it again with 'vhost-blk-rdma config libvirt --target'", disk.Name, disk.Socket)
	}
	return nil
}

func inSidecarDir(socket string) bool { return strings.HasPrefix(socket, SidecarDir+"/") }

func running(domain *libvirtxml.Domain) bool { return domain.ID != nil && *domain.ID >= 0 }

// labelledUser returns the user in the domain's "dac" label, or nil.
func labelledUser(domain *libvirtxml.Domain) *User {
	for _, label := range domain.SecLabel {
		if label.Model == "dac" && label.Label != "" {
			return labelUser(label.Label)
		}
	}
	return nil
}
