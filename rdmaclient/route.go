package rdmaclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// source is a local address, which is how the connection manager is made to use
// a certain device, port and GID. The zero value leaves it to the route.
type source struct {
	address netip.Prefix
	device  string
	port    int
	gid     verbs.GID
	near    bool // to the CPUs that we may run on
}

// resolve finds the way to the target, trying each of its addresses.
func (d dialer) resolve(ctx context.Context, admin bool) (verbs.Endpoint, error) {
	c := d.client
	names, err := deviceNames(c.env.verbs)
	if err != nil {
		return nil, err
	}
	var addresses []netip.Addr
	if known := d.controller.Load(); known != nil && !admin {
		addresses = append(addresses, *known)
	} else if addresses, err = c.env.lookUp(ctx, d.host); err != nil {
		return nil, err
	}
	// Listing opens devices, which is slow on a host with many.
	var sources []source
	switch {
	case slices.Contains(names, c.opts.Device):
		sources = listSources(c.env.verbs, []string{c.opts.Device})
	case c.opts.choosesDevice(), len(names) > 1 && !c.opts.Source.IsValid() && slices.ContainsFunc(addresses, onSeveralLinks):
		sources = listSources(c.env.verbs, names)
	}
	var first error
	for _, address := range addresses {
		candidates, err := c.opts.rank(sources, address)
		for _, s := range candidates {
			var e verbs.Endpoint
			if e, err = d.resolveFrom(ctx, s, address); err == nil {
				d.controller.Store(&address)
				return e, nil
			}
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(ctx.Err(), first)
}

// onSeveralLinks tells whether more than one local subnet holds the address.
func onSeveralLinks(address netip.Addr) bool {
	local, _ := net.InterfaceAddrs()
	return len(slices.DeleteFunc(local, func(a net.Addr) bool {
		subnet, ok := a.(*net.IPNet)
		return !ok || !subnet.Contains(address.AsSlice())
	})) > 1
}

func lookUp(ctx context.Context, host string) ([]netip.Addr, error) {
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address.Unmap()}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil || len(addresses) == 0 {
		return nil, fmt.Errorf("the name %q does not resolve: check it, or give the target's address", host)
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap()
	}
	return addresses, nil
}

// resolveTries outlast a lost ARP request, which the kernel repeats after a second, and a
// lost path query on InfiniBand, which it does not repeat.
const resolveTries = 3

func (d dialer) resolveFrom(ctx context.Context, s source, to netip.Addr) (verbs.Endpoint, error) {
	o := &d.client.opts
	from := s.address.Addr()
	if from.Is6() && from.IsLinkLocalUnicast() && from.Zone() == "" {
		from = from.WithZone(cmp.Or(s.gid.Interface, o.Source.Zone()))
	}
	route := verbs.Route{
		Source: from, Destination: netip.AddrPortFrom(to, d.port),
		Timeout: o.ResolveTimeout, TrafficClass: o.TrafficClass, ACKTimeout: o.ackExponent(),
	}
	e, err := d.client.env.verbs.Resolve(ctx, route)
	for try := 1; try < resolveTries && errors.Is(err, unix.ETIMEDOUT); try++ {
		e, err = d.client.env.verbs.Resolve(ctx, route)
	}
	switch {
	case errors.Is(err, verbs.ErrNoCM):
		return nil, ErrNoCM
	case errors.Is(err, unix.ETIMEDOUT), errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("no route to %s was found within %v: check the address and the link, or raise --resolve-timeout", to, resolveTries*o.ResolveTimeout)
	case errors.Is(err, unix.EADDRNOTAVAIL) && from.IsValid():
		return nil, fmt.Errorf("%s is not an address of this host: check --host-traddr against 'ip address'", from)
	case errors.Is(err, unix.ENODEV):
		return nil, fmt.Errorf("no RDMA device is on the route to %s: compare 'ip route get %[1]s' with 'rdma link', or use nvme+tcp://", to)
	case err != nil:
		return nil, fmt.Errorf("no route to %s over RDMA (%w): check the address, and 'ip route get %[1]s'", to, err)
	}
	if s.device != "" && (e.Device().Name != s.device || e.Port() != s.port) {
		err = fmt.Errorf("%s leads through %s port %d, not %s port %d: give each port an address of its own",
			from, e.Device().Name, e.Port(), s.device, s.port)
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// listSources skips devices that cannot be opened, and ports that are down.
func listSources(provider verbs.Provider, names []string) (sources []source) {
	for _, name := range names {
		dev, err := provider.Open(name)
		if err != nil {
			continue
		}
		near := len(allowedCPUs(dev.Info().CPUs)) > 0
		ports, _ := dev.Ports()
		_ = dev.Close()
		for _, p := range ports {
			for _, gid := range p.GIDs {
				for _, address := range gid.Addresses {
					if p.State == verbs.PortActive {
						sources = append(sources, source{address, name, p.Number, gid, near})
					}
				}
			}
		}
	}
	return sources
}

// allowedCPUs returns those of cpus on which this process may run.
func allowedCPUs(cpus []int) []int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(unix.Getpid(), &set) != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(cpus), func(cpu int) bool { return !set.IsSet(cpu) })
}

func (o *Options) choosesDevice() bool {
	return o.Device != "" || o.Port != 0 || o.GID.IsValid() || o.GIDIndex != nil || o.SubnetPrefix.IsValid()
}

func (o *Options) admits(s source) bool {
	return (o.Device == "" || o.Device == s.device) &&
		(o.Port == 0 || o.Port == s.port) &&
		(o.GIDIndex == nil || *o.GIDIndex == s.gid.Index) &&
		(!o.GID.IsValid() || o.GID.Unmap() == s.gid.Value.Unmap()) &&
		(!o.SubnetPrefix.IsValid() || o.SubnetPrefix.Contains(s.gid.Value)) &&
		(!o.Source.IsValid() || o.Source.WithZone("") == s.address.Addr())
}

// rank returns the sources to try for an address, best first.
func (o *Options) rank(all []source, to netip.Addr) ([]source, error) {
	if o.Source.IsValid() && o.Source.Is4() != to.Is4() {
		return nil, fmt.Errorf("--host-traddr %s cannot reach %s: use IPv4 for both, or IPv6", o.Source, to)
	}
	var fit []source
	for _, s := range all {
		a := s.address.Addr()
		if o.admits(s) && a.Is4() == to.Is4() && a.IsLinkLocalUnicast() == to.IsLinkLocalUnicast() &&
			(to.Zone() == "" || to.Zone() == s.gid.Interface) &&
			!slices.ContainsFunc(fit, func(f source) bool { return f.address == s.address && f.device == s.device && f.port == s.port }) {
			fit = append(fit, s)
		}
	}
	distance := func(s source) (n int) {
		if !s.address.Contains(to.WithZone("")) {
			n += 2
		}
		if !s.near {
			n++
		}
		return n
	}
	slices.SortStableFunc(fit, func(a, b source) int { return distance(a) - distance(b) })
	if o.choosesDevice() {
		if len(fit) == 0 {
			return nil, noSourceError(all, to)
		}
		return fit, nil
	}
	route := source{address: netip.PrefixFrom(o.Source, o.Source.BitLen())}
	// Devices on the target's own subnet are equals, and the routing table would
	// take the first. Only a nearer one among them is a reason to overrule it.
	if len(fit) > 0 && distance(fit[0]) == 0 && slices.ContainsFunc(fit, func(s source) bool { return distance(s) == 1 }) {
		return []source{fit[0], route}, nil
	}
	return []source{route}, nil
}

func noSourceError(all []source, to netip.Addr) error {
	var have []string
	for _, s := range all {
		if s.address.Addr().Is4() == to.Is4() && len(have) < 6 {
			have = append(have, fmt.Sprintf("%s port %d GID %d (%s)", s.device, s.port, s.gid.Index, s.address.Addr()))
		}
	}
	return fmt.Errorf("no active RDMA port fits the --rdma-* options and has an address to reach %s from: choose among [%s], or see 'vhost-blk-rdma doctor'",
		to, strings.Join(have, ", "))
}
