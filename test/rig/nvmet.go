package rig

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
)

const nvmetRoot = "/sys/kernel/config/nvmet"

// Transport is the kind of a port.
type Transport string

// The transports of the lab's target.
const (
	RDMA Transport = "rdma"
	TCP  Transport = "tcp"
)

var serial atomic.Int32

// nextID numbers subsystems, ports and disks.
func nextID() int { return int(serial.Add(1)) }

// makeNode makes a configfs folder and sets attributes in it.
func makeNode(t testing.TB, dir string, attributes map[string]any) {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755))
	for name, value := range attributes {
		writeAttribute(t, filepath.Join(dir, name), value)
	}
}

// removeNodes removes the configfs folders or links that match a pattern.
func removeNodes(t testing.TB, pattern string) {
	t.Helper()
	paths, _ := filepath.Glob(pattern)
	for _, path := range paths {
		must(t, os.Remove(path))
	}
}

// Target is the usual set-up: one namespace behind one RDMA port.
type Target struct {
	*Subsystem
	Namespace *Namespace
	Port      *Port
	URL       string
}

// NewTarget exports a namespace over RDMA on the lab's IPv4 address.
func NewTarget(t testing.TB, o NamespaceOptions) *Target {
	t.Helper()
	s := NewSubsystem(t)
	namespace := s.AddNamespace(o)
	port := s.AddPort(RDMA, IPv4)
	return &Target{s, namespace, port, port.URL()}
}

// Subsystem is a subsystem of the kernel's target. It remembers its set-up, so
// that it can be torn down and built again as a rebooted server would be.
type Subsystem struct {
	NQN string

	t          testing.TB
	dir        string
	storeDir   string
	attributes map[string]any
	hosts      map[string]Auth
	namespaces []*Namespace
	ports      []*Port
}

// NewSubsystem makes a subsystem that admits any host.
func NewSubsystem(t testing.TB) *Subsystem {
	t.Helper()
	RequireLab(t)
	name := fmt.Sprintf("rig%d-%d", os.Getpid(), nextID())
	s := &Subsystem{
		NQN: "nqn.2026-01.test.lab:" + name, t: t, storeDir: Dir(t), hosts: map[string]Auth{},
		attributes: map[string]any{"attr_allow_any_host": 1, "attr_serial": name},
	}
	s.dir = filepath.Join(nvmetRoot, "subsystems", s.NQN)
	t.Cleanup(func() {
		for _, n := range s.namespaces {
			n.endStalls()
		}
		s.Destroy()
		for _, n := range s.namespaces {
			n.close()
		}
	})
	s.Rebuild()
	return s
}

// Set sets an attribute of the subsystem, such as attr_qid_max.
func (s *Subsystem) Set(attribute string, value any) {
	s.t.Helper()
	s.attributes[attribute] = value
	writeAttribute(s.t, filepath.Join(s.dir, attribute), value)
}

// Auth is what the target demands of a host. The zero value demands nothing.
type Auth struct {
	Key           string // DHHC-1:…
	ControllerKey string
	Hash          string // Such as hmac(sha256).
	Group         string // null, or such as ffdhe2048.
}

// AllowHost admits a host, and from then on only those so named. It may be
// called again to change the host's keys.
func (s *Subsystem) AllowHost(nqn string, auth Auth) {
	s.t.Helper()
	s.Set("attr_allow_any_host", 0)
	s.forgetHost(nqn)
	s.hosts[nqn] = auth
	s.createHost(nqn)
}

// SetHostKey changes the key of a host, which stays admitted throughout.
func (s *Subsystem) SetHostKey(nqn, key string) {
	s.t.Helper()
	auth := s.hosts[nqn]
	auth.Key = key
	s.hosts[nqn] = auth
	writeAttribute(s.t, filepath.Join(nvmetRoot, "hosts", nqn, "dhchap_key"), key)
}

func (s *Subsystem) createHost(nqn string) {
	s.t.Helper()
	auth, dir := s.hosts[nqn], filepath.Join(nvmetRoot, "hosts", nqn)
	attributes := map[string]any{
		"dhchap_key": auth.Key, "dhchap_ctrl_key": auth.ControllerKey, "dhchap_hash": auth.Hash, "dhchap_dhgroup": auth.Group,
	}
	maps.DeleteFunc(attributes, func(_ string, value any) bool { return value == "" })
	makeNode(s.t, dir, attributes)
	must(s.t, os.Symlink(dir, filepath.Join(s.dir, "allowed_hosts", nqn)))
}

// forgetHost fails quietly where the host is absent, or still in use by
// another subsystem.
func (s *Subsystem) forgetHost(nqn string) {
	os.Remove(filepath.Join(s.dir, "allowed_hosts", nqn))
	os.Remove(filepath.Join(nvmetRoot, "hosts", nqn))
}

// Destroy removes the subsystem and its ports from the kernel. The data stays.
func (s *Subsystem) Destroy() {
	s.t.Helper()
	for _, p := range s.ports {
		p.Down()
		removeNodes(s.t, p.dir+"/referrals/*")
		removeNodes(s.t, p.dir+"/ana_groups/[2-9]")
		removeNodes(s.t, p.dir+"/ana_groups/??*")
		removeNodes(s.t, p.dir)
	}
	for nqn := range s.hosts {
		s.forgetHost(nqn)
	}
	removeNodes(s.t, s.dir+"/namespaces/*")
	removeNodes(s.t, s.dir)
}

// Rebuild undoes Destroy, with the same identifiers and all ports up.
func (s *Subsystem) Rebuild() {
	s.t.Helper()
	makeNode(s.t, s.dir, s.attributes)
	for nqn := range s.hosts {
		s.createHost(nqn)
	}
	for _, n := range s.namespaces {
		n.create()
	}
	for _, p := range s.ports {
		p.create()
	}
}

// Port is an address at which one subsystem, and discovery, can be reached.
type Port struct {
	Transport Transport
	Address   string
	Service   int

	s          *Subsystem
	dir        string
	attributes map[string]any
	ana        map[int]string
}

// PortOption adjusts a new port.
type PortOption func(*Port)

// Service sets the port number. By default each port gets one of its own.
func Service(number int) PortOption { return func(p *Port) { p.Service = number } }

// InlineSize sets the room for data in a command capsule.
func InlineSize(bytes int) PortOption {
	return func(p *Port) { p.attributes["param_inline_data_size"] = bytes }
}

// AddPort makes the subsystem listen on an address.
func (s *Subsystem) AddPort(transport Transport, address string, options ...PortOption) *Port {
	s.t.Helper()
	ip, err := netip.ParseAddr(address)
	must(s.t, err)
	id := 1000 + nextID()
	p := &Port{
		Transport: transport, Address: address, Service: 10000 + id, s: s, ana: map[int]string{},
		dir:        filepath.Join(nvmetRoot, "ports", strconv.Itoa(id)),
		attributes: map[string]any{"addr_trtype": transport, "addr_traddr": address, "addr_adrfam": "ipv4"},
	}
	if ip.Is6() {
		p.attributes["addr_adrfam"] = "ipv6"
	}
	for _, option := range options {
		option(p)
	}
	p.attributes["addr_trsvcid"] = p.Service
	s.ports = append(s.ports, p)
	p.create()
	return p
}

func (p *Port) create() {
	p.s.t.Helper()
	makeNode(p.s.t, p.dir, p.attributes)
	for _, n := range p.s.namespaces {
		p.addGroup(n.group)
	}
	for group, state := range p.ana {
		p.SetANA(group, state)
	}
	p.Up()
}

// addGroup makes an ANA group optimized. The kernel's default is inaccessible.
func (p *Port) addGroup(group int) {
	p.s.t.Helper()
	if p.ana[group] == "" {
		p.SetANA(group, "optimized")
	}
}

// SetANA sets the state of an ANA group on this port: optimized,
// non-optimized, inaccessible, persistent-loss or change.
func (p *Port) SetANA(group int, state string) {
	p.s.t.Helper()
	p.ana[group] = state
	makeNode(p.s.t, filepath.Join(p.dir, "ana_groups", strconv.Itoa(group)), map[string]any{"ana_state": state})
}

func (p *Port) link() string { return filepath.Join(p.dir, "subsystems", p.s.NQN) }

// Down closes the port and drops its controllers.
func (p *Port) Down() {
	p.s.t.Helper()
	removeNodes(p.s.t, p.link())
}

// Up opens the port, unless it is open.
func (p *Port) Up() {
	p.s.t.Helper()
	if err := os.Symlink(p.s.dir, p.link()); !os.IsExist(err) {
		must(p.s.t, err)
	}
}

// Refer makes this port's discovery log refer to another port, until undo or Destroy.
func (p *Port) Refer(to *Port) (undo func()) {
	p.s.t.Helper()
	dir := filepath.Join(p.dir, "referrals", filepath.Base(to.dir))
	address := maps.Clone(to.attributes)
	maps.DeleteFunc(address, func(name string, _ any) bool { return !strings.HasPrefix(name, "addr_") })
	makeNode(p.s.t, dir, address)
	writeAttribute(p.s.t, dir+"/enable", 1)
	return func() { removeNodes(p.s.t, dir) }
}

// Connections counts the queues that hosts have connected to an IPv4 port, admin
// queues included.
func (p *Port) Connections() int {
	p.s.t.Helper()
	if p.Transport == RDMA {
		// A sidecar also keeps an identifier that it never connects, to hold its device open.
		connected := Run(p.s.t, "rdma", "resource", "show", "cm_id", "state", "CONNECT")
		return strings.Count(connected, fmt.Sprintf("dst-addr %s:%d", p.Address, p.Service))
	}
	const established = "01"
	return strings.Count(readAttribute(p.s.t, "/proc/net/tcp"), fmt.Sprintf(":%04X %s ", p.Service, established))
}

// URL returns the sidecar's --target for this port, with no namespace ID.
func (p *Port) URL() string { return p.URLVia(p.Address) }

// URLByID is URL for one namespace, named by its UUID.
func (p *Port) URLByID(n *Namespace) string { return p.URL() + "/uuid." + n.UUID }

// URLVia is URL with another name or address for the host.
func (p *Port) URLVia(host string) string {
	return fmt.Sprintf("nvme+%s://%s/%s", p.Transport, net.JoinHostPort(host, strconv.Itoa(p.Service)), p.s.NQN)
}
