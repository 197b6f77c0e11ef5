package nvmeof

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestLinkLocalEntriesTakeOurScope(t *testing.T) {
	for _, c := range []struct{ asked, source, listed, want string }{
		{"fe80::1%eth0", "", "fe80::2", "[fe80::2%eth0]:4420"},
		{"fe80::1%eth0", "", "fe80::2%theirs", "[fe80::2%eth0]:4420"},
		{"fe80::1%eth0", "", "::", "[fe80::1%eth0]:4420"},
		{"fe80::1%eth0", "", "2001:db8::2", "[2001:db8::2]:4420"},
		{"fe80::1%eth0", "", "169.254.0.2", "169.254.0.2:4420"},
		{"storage", "fe80::9%eth1", "fe80::2", "[fe80::2%eth1]:4420"},
		{"192.0.2.1", "", "fe80::2%theirs", "whose interface is unknown"},
	} {
		entries := []nvme.DiscoveryEntry{{Transport: TCP, Host: c.listed, Port: 4420, Subsystem: "nqn.a"}, {Transport: TCP, Host: c.listed, Port: 4420, Referral: true}}
		paths, referrals, leftOut := Transports{TCP: nvmetcp.Options{SourceAddress: c.source}}.readEntries(entries, URL{Transport: TCP, Host: c.asked})
		if got := fmt.Sprint(paths, referrals, leftOut); leftOut == nil && strings.Count(got, c.want) != 2 || !strings.Contains(got, c.want) {
			t.Errorf("%s from %s: got %s, want %s", c.listed, c.asked, got, c.want)
		}
	}
}

const followedNQN = "nqn.2026-01.test:followed"

// node is a discovery service that does not list its own port.
type node struct {
	*faketarget.Server
	port    *faketarget.Listener
	address URL
}

func newNode(t *testing.T) node {
	subsystem := faketarget.New(followedNQN)
	subsystem.Discovery = faketarget.DiscoveryEvents
	server := faketarget.Serve(t, subsystem, faketarget.Framing{})
	port := server.Listen()
	port.SetListed(false)
	return node{server, port, URL{Transport: TCP, Host: port.Host, Port: port.Number}}
}

// list adds an entry. Nothing connects to those that are no referrals.
func (n node) list(number uint16, referral bool) (unlist func()) {
	var p *faketarget.Port
	n.Do(func(s *faketarget.Subsystem) {
		p = s.AddPort(TCP, n.port.Host, fmt.Sprint(number))
		p.Referral = referral
	})
	return func() { n.Do(func(*faketarget.Subsystem) { p.SetListed(false) }) }
}

func follow(t *testing.T, root node, remembered []nvme.DiscoveryLog) *Directory {
	d := Transports{}.Follow([]URL{root.address}, remembered, nvme.Options{Subsystem: followedNQN, ReconnectDelay: 10 * time.Millisecond})
	t.Cleanup(d.Close)
	return d
}

func awaitListing(t *testing.T, d *Directory, troubled bool, ports ...uint16) Listing {
	t.Helper()
	for limit := time.After(time.Minute); ; {
		l := d.Listing()
		if !l.Pending && (l.Problem != nil) == troubled && slices.EqualFunc(l.Paths, ports, func(u URL, port uint16) bool { return u.Port == port }) {
			return l
		}
		select {
		case <-d.Changed():
		case <-limit:
			t.Fatalf("the listing is %+v, want the ports %v", l, ports)
		}
	}
}

func TestReferralsComeAndGo(t *testing.T) {
	root, other := newNode(t), newNode(t)
	root.list(1, false)
	other.list(2, false)
	other.list(root.address.Port, true)
	d := follow(t, root, nil)
	awaitListing(t, d, false, 1)
	unlist := root.list(other.address.Port, true)
	awaitListing(t, d, false, 1, 2)
	other.list(3, false)
	awaitListing(t, d, false, 1, 2, 3)
	unlist()
	awaitListing(t, d, false, 1)
}

func TestWhatAServiceListedStandsWhileItIsDownOrEmpty(t *testing.T) {
	root, other := newNode(t), newNode(t)
	root.list(other.address.Port, true)
	root.list(1, false)
	unlist := other.list(2, false)
	d := follow(t, root, nil)
	awaitListing(t, d, false, 1, 2)
	other.port.Down()
	awaitListing(t, d, true, 1, 2)
	unlist()
	other.port.Up()
	logs := awaitListing(t, d, false, 1, 2).Logs

	root.port.Down()
	awaitListing(t, follow(t, root, logs), true, 1, 2)
}

func TestOnlySoManyEntriesOfALogAreKept(t *testing.T) {
	root := newNode(t)
	var first []uint16
	for port := range uint16(2 * mostListed) {
		root.list(port+1, false)
		first = append(first, port+1)
	}
	awaitListing(t, follow(t, root, nil), false, first[:mostListed]...)
}
