package faketarget

import (
	"slices"
	"strings"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

func (q *Queue) admin(e *spec.SQE, data []byte) (uint64, spec.Status) {
	switch e.Opcode() {
	case spec.AdminIdentify:
		return 0, q.identify(e, data)
	case spec.AdminGetLogPage:
		return 0, q.logPage(e, data)
	case spec.AdminSetFeatures:
		return q.setFeature(e, data)
	case spec.AdminGetFeatures:
		return q.feature(e[40])
	case spec.AdminKeepAlive:
		return 0, spec.StatusOK
	}
	return 0, badOpcode
}

func (q *Queue) setFeature(e *spec.SQE, data []byte) (uint64, spec.Status) {
	s, id, value := q.port.subsystem, e[40], e.Dword(11)
	if id == spec.FeatureHostBehavior {
		if len(data) != 512 {
			return 0, badLength
		}
		if s.Pedantic && (s.CRDT == [3]uint16{} || data[0] > 1 || anySet(data[1:])) {
			return 0, badField
		}
		return 0, spec.StatusOK
	}
	switch {
	case len(data) != 0:
		return 0, badLength
	case id == spec.FeatureQueues && (uint16(value) == 0xffff || value>>16 == 0xffff):
		return 0, badField
	case id == spec.FeatureQueues && s.FixesQueueCount && len(q.controller.ioQueues) > 0:
		return 0, badSequence
	case id == spec.FeatureQueues && q.controller.asked == 0: // the first request stands
		q.controller.asked = min(uint16(value), uint16(value>>16)) + 1
	case id == spec.FeatureEvents && s.RefusesUnknownEvents && value&^q.supportedEvents() != 0:
		return 0, badField
	case id == spec.FeatureEvents:
		q.controller.enabled = value
	case id == spec.FeatureKeepAlive:
		q.setKeepAlive(value)
	}
	return q.feature(id)
}

func (q *Queue) feature(id uint8) (uint64, spec.Status) {
	switch id {
	case spec.FeatureQueues:
		return uint64(max(q.port.subsystem.granted(q.controller), 1)-1) * 0x10001, spec.StatusOK
	case spec.FeatureEvents:
		return uint64(q.controller.enabled), spec.StatusOK
	case spec.FeatureKeepAlive:
		return uint64(q.controller.keepAlive), spec.StatusOK
	}
	return 0, badField
}

// granted is how many I/O queues a controller may connect.
func (s *Subsystem) granted(c *controller) uint16 {
	if s.GrantsOnRequest {
		return min(c.asked, s.IOQueues)
	}
	return s.IOQueues
}

func (q *Queue) supportedEvents() uint32 {
	switch {
	case q.controller.discovery && q.port.subsystem.Discovery == DiscoveryEvents:
		return discoveryNotice.bit
	case q.controller.discovery:
		return 0
	case q.port.subsystem.ANA:
		return namespaceNotice.bit | anaNotice.bit
	}
	return namespaceNotice.bit
}

func (q *Queue) logPage(e *spec.SQE, data []byte) spec.Status {
	c, s := q.controller, q.port.subsystem
	dwords, offset := uint64(le.Uint32(e[42:]))+1, le.Uint64(e[48:])
	if dwords*4 != uint64(len(data)) {
		return badLength
	}
	if offset%4 != 0 || exceeds(dwords*4, s.MDTS) {
		return badField
	}
	var page []byte
	var read notice
	switch id := e[40]; {
	case c.discovery != (id == spec.LogDiscovery):
		return badField
	case id == spec.LogDiscovery:
		if page, read = s.discoveryLog(c), discoveryNotice; offset >= uint64(len(page)) {
			return badField
		}
	case id == spec.LogANA && s.ANA:
		page, read = q.port.anaLog(e[41]&1 != 0), anaNotice
		if s.IgnoresANAOffset {
			offset = 0
		}
	case id == spec.LogChangedNamespaces && (len(data) == 4096 || !s.WholeChangedList):
		for _, nsid := range c.changed {
			page = le.AppendUint32(page, nsid)
		}
		page = append(page, make([]byte, max(4096-len(page), 0))...)
		c.changed, read = nil, namespaceNotice
	default:
		return badField
	}
	if status := s.LogEnd.readPage(data, page, offset); status != spec.StatusOK {
		return status
	}
	if retain := e[41]&0x80 != 0; !retain {
		c.masked &^= read.bit
	}
	return spec.StatusOK
}

// anaGroup holds every namespace.
const anaGroup = 1

func (p *Port) anaLog(groupsOnly bool) []byte {
	s := p.subsystem
	page := make([]byte, 16)
	le.PutUint64(page[0:], s.anaChanges)
	le.PutUint16(page[8:], uint16(s.OtherANAGroups+1))
	add := func(id uint32, state ANAState, namespaces ...*Namespace) {
		if groupsOnly && !s.IgnoresGroupsOnly {
			namespaces = nil
		}
		page = le.AppendUint64(le.AppendUint32(le.AppendUint32(page, id), uint32(len(namespaces))), s.anaChanges)
		page = le.AppendUint64(le.AppendUint64(page, uint64(state)), 0)
		for _, ns := range namespaces {
			page = le.AppendUint32(page, ns.ID)
		}
	}
	for i := range uint32(s.OtherANAGroups) {
		add(anaGroup+1+i, Optimized, &Namespace{ID: maxNamespaces + i})
	}
	add(anaGroup, p.state, s.namespaces...)
	return page
}

// discoveryLog lists the discovery controller itself, and then the subsystem on
// each of its ports.
func (s *Subsystem) discoveryLog(c *controller) []byte {
	const currentDiscovery, nvmSubsystem, referral = 3, 2, 1
	page := append(make([]byte, 1024), c.port.discoveryEntry(currentDiscovery, DiscoveryNQN)...)
	for _, p := range s.ports {
		switch {
		case p.unlisted:
		case p.Referral:
			page = append(page, p.discoveryEntry(referral, DiscoveryNQN)...)
		case s.admits(c.host):
			page = append(page, p.discoveryEntry(nvmSubsystem, s.NQN)...)
		}
	}
	le.PutUint64(page[0:], s.discoveryChanges)
	le.PutUint64(page[8:], uint64(len(page)/1024-1))
	return page
}

func (p *Port) discoveryEntry(kind uint8, nqn string) []byte {
	entry := make([]byte, 1024)
	entry[0] = byte(slices.Index([]string{"", "rdma", "fc", "tcp"}, p.Transport))
	entry[1] = 1
	if strings.Contains(p.Address, ":") {
		entry[1] = 2
	}
	entry[2] = kind
	if p.NeedsTLS {
		entry[3], entry[768] = 1, 2 // a secure channel is required; TLS 1.3
	}
	le.PutUint16(entry[4:], p.id)
	le.PutUint16(entry[6:], 0xffff)
	le.PutUint16(entry[8:], adminQueueSize)
	padded(entry[32:64], p.Service)
	copy(entry[256:512], nqn)
	padded(entry[512:768], p.Address)
	if p.Transport == "rdma" {
		copy(entry[768:], []byte{1, 1, 1}) // connected, any provider, RDMA CM
	}
	return entry
}

// padded fills an ASCII field, which ends in spaces.
func padded(field []byte, text string) {
	for i := copy(field, text); i < len(field); i++ {
		field[i] = ' '
	}
}
