package nvmeof

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// mostServices bounds the discovery controllers that one search visits.
const mostServices = 32

// Discover asks the discovery controllers at the addresses, and those that they
// refer to, for every way to every subsystem. It returns what it found together
// with the errors of those that did not answer, and of entries that it left out.
func (t Transports) Discover(ctx context.Context, addresses []URL, opts nvme.Options) (found []URL, err error) {
	var toAsk []URL
	for _, u := range addresses {
		toAsk = appendNew(toAsk, u.Endpoint())
	}
	for i := 0; i < min(len(toAsk), mostServices) && ctx.Err() == nil; i++ {
		asked := toAsk[i]
		entries, askErr := nvme.Discover(ctx, t.Dialer(asked), opts)
		paths, referrals, leftOut := t.readEntries(entries, asked)
		if problem := cmp.Or(askErr, leftOut); problem != nil {
			err = errors.Join(err, fmt.Errorf("%v: %w", asked, problem))
		}
		toAsk, found = appendNew(toAsk, referrals...), appendNew(found, paths...)
	}
	return found, errors.Join(err, ctx.Err())
}

func appendNew(list []URL, more ...URL) []URL {
	for _, u := range more {
		if !slices.Contains(list, u) {
			list = append(list, u)
		}
	}
	return list
}

// readEntries makes URLs of a service's log. leftOut is about the first entry that is
// well formed, but of no use to this host.
func (t Transports) readEntries(entries []nvme.DiscoveryEntry, asked URL) (paths, referrals []URL, leftOut error) {
	for _, e := range entries {
		u, valid := t.entryURL(e, asked)
		switch {
		case !valid:
		case e.NeedsTLS:
			leftOut = cmp.Or(leftOut, fmt.Errorf("it lists %s only with TLS, which is not supported; add a port without TLS", u.Address()))
		case u.Transport == TCP && lacksScope(u.Host):
			leftOut = cmp.Or(leftOut, fmt.Errorf("it lists the link-local %s, whose interface is unknown; ask it at a link-local address with %%INTERFACE", u.Address()))
		case e.Referral:
			referrals = append(referrals, u)
		default:
			paths = append(paths, u)
		}
	}
	return paths, referrals, leftOut
}

func lacksScope(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == ""
}

// entryURL checks an entry as if a user had typed it.
func (t Transports) entryURL(e nvme.DiscoveryEntry, asked URL) (URL, bool) {
	u := URL{Transport: e.Transport, Host: e.Host, Port: e.Port}
	if !e.Referral {
		u.Subsystem = e.Subsystem
	}
	switch addr, err := netip.ParseAddr(e.Host); {
	case err != nil:
	case addr.WithZone("").IsUnspecified():
		// A port that listens on every address is reachable where we reached this one.
		u.Host = asked.Host
	case addr.IsLinkLocalUnicast():
		// A scope in the log names an interface of the target's. Ours is the one that led there.
		via, _ := netip.ParseAddr(asked.Host)
		from, _ := netip.ParseAddr(t.TCP.SourceAddress)
		u.Host = addr.WithZone(cmp.Or(via.Zone(), from.Zone())).String()
	default:
		u.Host = addr.WithZone("").String()
	}
	checked, err := ParseAddress(u.String())
	return checked, err == nil && checked.Subsystem == u.Subsystem && checked.NamespaceID == 0 && checked.Volume == "" && (e.Referral || u.Subsystem != "")
}
