package faketarget

// DiscoveryService is what a subsystem's ports offer for discovery.
type DiscoveryService uint8

// The kinds of service.
const (
	DiscoveryBrief  DiscoveryService = iota // refuses persistent connections
	DiscoveryQuiet                          // takes them, and has no events
	DiscoveryEvents                         // tells them of each change
	DiscoveryOff
)

// SetListed puts the port into the discovery log or takes it out, and tells the hosts.
// The port works either way.
func (p *Port) SetListed(listed bool) {
	p.unlisted = !listed
	p.subsystem.discoveryChanges++
	for _, c := range p.subsystem.controllers {
		c.raise(discoveryNotice)
	}
}

// SetListed is [Port.SetListed].
func (l *Listener) SetListed(listed bool) {
	l.server.Do(func(*Subsystem) { l.port.SetListed(listed) })
}
