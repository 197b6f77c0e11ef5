// Package nvmeof parses the URLs of disks, and dials either transport for them.
package nvmeof

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// The values of [URL.Transport].
const (
	RDMA = "rdma"
	TCP  = "tcp"
	Null = "null"
)

// DefaultPort is that of NVMe over Fabrics.
const DefaultPort = 4420

// URL names a namespace on a target, or a null disk.
type URL struct {
	Transport string
	Host      string
	Port      uint16
	Subsystem string // empty in the address of a discovery controller
	// At most one of these is set. With neither, the URL names the only namespace.
	NamespaceID uint32
	Volume      nvme.VolumeID

	NullSize    uint64
	NullLatency time.Duration
}

const forms = "nvme+rdma://HOST[:PORT]/SUBNQN[/uuid.UUID|/eui.HEX|/NSID], the same with nvme+tcp, or null:SIZE[/LATENCY]"

// Parse reads the URL of a disk.
func Parse(text string) (URL, error) {
	u, err := ParseAddress(text)
	if err == nil && u.Transport != Null && u.Subsystem == "" {
		return URL{}, fmt.Errorf("target %q names no subsystem NQN; use a URL that this lists: vhost-blk-rdma discover %v --by-id", strings.TrimSpace(text), u)
	}
	return u, err
}

// ParseAddress is Parse for a URL that may end after the port.
func ParseAddress(text string) (URL, error) {
	text = strings.TrimSpace(text)
	u, err := parse(text)
	if err != nil {
		return URL{}, fmt.Errorf("target %q: %w", text, err)
	}
	return u, nil
}

func parse(text string) (u URL, err error) {
	scheme, rest, _ := strings.Cut(text, ":")
	switch scheme = strings.ToLower(scheme); scheme {
	case Null:
		return parseNull(strings.TrimPrefix(rest, "//"))
	case "nvme+rdma", "nvme+tcp", RDMA, TCP:
		u.Transport = strings.TrimPrefix(scheme, "nvme+")
	default:
		if strings.HasPrefix(text, "/") || strings.HasPrefix(text, ".") {
			return u, errors.New("that is a file's path; serve a file with --blk-file")
		}
		return u, errors.New("unknown kind of URL; write " + forms)
	}
	rest, ok := strings.CutPrefix(rest, "//")
	if !ok {
		return u, errors.New("// must follow the scheme; write " + forms)
	}
	authority, path, _ := strings.Cut(rest, "/")
	if u.Host, u.Port, err = parseAuthority(authority); err != nil {
		return u, err
	}
	err = u.parsePath(strings.TrimRight(path, "/"))
	return u, err
}

func parseNull(text string) (URL, error) {
	text, delay, slow := strings.Cut(text, "/")
	size, err := units.ParseSize(text)
	if err != nil {
		return URL{}, err
	}
	if size == 0 || size%512 != 0 || size > math.MaxInt64 {
		return URL{}, errors.New("the size must be a positive multiple of 512 bytes, as in null:1G")
	}
	var latency units.Duration
	if slow && (latency.Set(delay) != nil || latency < 0 || time.Duration(latency) > time.Second) {
		return URL{}, errors.New("a null disk's latency is a time of at most a second, as in null:1G/100us")
	}
	return URL{Transport: Null, NullSize: size, NullLatency: time.Duration(latency)}, nil
}

func parseAuthority(text string) (host string, port uint16, err error) {
	if !strings.HasPrefix(text, "[") && strings.Count(text, ":") > 1 {
		return "", 0, errors.New("put an IPv6 address in brackets, as in [2001:db8::1]:4420; the NQN comes after a slash")
	}
	if !strings.Contains(text, ":") || strings.HasSuffix(text, "]") {
		text += ":" + strconv.Itoa(DefaultPort)
	}
	host, service, err := net.SplitHostPort(text)
	if err != nil {
		return "", 0, errors.New("the host is malformed; write " + forms)
	}
	number, err := strconv.ParseUint(service, 10, 16)
	if err != nil || number == 0 {
		return "", 0, fmt.Errorf("the port %q is not a number from 1 to 65535; the usual one is %d", service, DefaultPort)
	}
	if addr, err := netip.ParseAddr(strings.Replace(host, "%25", "%", 1)); err == nil {
		return addr.String(), uint16(number), nil
	}
	odd := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9') && !strings.ContainsRune("-._", r)
	}
	if host = strings.ToLower(host); host == "" || strings.ContainsFunc(host, odd) {
		return "", 0, fmt.Errorf("%q is not a host name or an IP address; write %s", host, forms)
	}
	return host, uint16(number), nil
}

func (u *URL) parsePath(path string) (err error) {
	name, namespace, named := strings.Cut(path, "/")
	if named {
		if err := u.parseNamespace(namespace); err != nil {
			return err
		}
	}
	if u.Subsystem, err = url.PathUnescape(name); err != nil {
		return errors.New("the NQN has a stray percent sign; write it %25")
	}
	if nqn := u.Subsystem; len(nqn) > nvmespec.MaxNQN || named && nqn == "" || strings.ContainsFunc(nqn, func(r rune) bool { return r < ' ' }) {
		return fmt.Errorf("an NQN has 1 to %d printable bytes; copy it from the target", nvmespec.MaxNQN)
	}
	return nil
}

// parseNamespace reads an identifier or a namespace ID.
func (u *URL) parseNamespace(text string) (err error) {
	switch kind, _, _ := strings.Cut(strings.ToLower(text), "."); kind {
	case "uuid", "eui", "nguid":
		u.Volume, err = nvme.ParseVolumeID(text)
		return err
	}
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil || id == 0 || id == math.MaxUint32 {
		return fmt.Errorf("the namespace %q is not uuid.UUID, eui.HEX or a number from 1 up; a slash in an NQN is written %%2F", text)
	}
	u.NamespaceID = uint32(id)
	return nil
}

// Address is the host and port.
func (u URL) Address() string { return net.JoinHostPort(u.Host, strconv.Itoa(int(u.Port))) }

// Endpoint is the URL up to its port.
func (u URL) Endpoint() URL { return URL{Transport: u.Transport, Host: u.Host, Port: u.Port} }

// ParseEndpoints reads URLs that were stored, up to their ports. It skips what is no target's address.
func ParseEndpoints(texts ...string) (urls []URL) {
	for _, text := range texts {
		if u, err := ParseAddress(text); err == nil && u.Transport != Null {
			urls = append(urls, u.Endpoint())
		}
	}
	return urls
}

// Strings applies [URL.String] to each.
func Strings(urls []URL) (texts []string) {
	for _, u := range urls {
		texts = append(texts, u.String())
	}
	return texts
}

// String is the form that Parse reads. Whatever a target calls its subsystem, it
// can be pasted into a shell.
func (u URL) String() string {
	if u.NullLatency > 0 {
		return fmt.Sprintf("null:%d/%v", u.NullSize, u.NullLatency)
	} else if u.Transport == Null {
		return fmt.Sprintf("null:%d", u.NullSize)
	}
	text := "nvme+" + u.Transport + "://" + u.Address()
	if u.Subsystem != "" {
		text += "/" + strings.NewReplacer("$", "%24", "&", "%26").Replace(url.PathEscape(u.Subsystem))
	}
	if u.Volume != "" {
		text += "/" + string(u.Volume)
	} else if u.NamespaceID != 0 {
		text += fmt.Sprintf("/%d", u.NamespaceID)
	}
	return text
}

// OneDisk checks that the URLs are paths to one namespace, and names it in o.
func OneDisk(urls []URL, o *nvme.Options) error {
	var disk URL
	for _, u := range urls {
		disk.NamespaceID, disk.Volume = cmp.Or(disk.NamespaceID, u.NamespaceID), cmp.Or(disk.Volume, u.Volume)
		switch {
		case u.Transport == Null && len(urls) > 1:
			return errors.New("a null disk has no paths; give only one --target")
		case u.Subsystem != urls[0].Subsystem, u.NamespaceID != 0 && u.NamespaceID != disk.NamespaceID, u.Volume != "" && u.Volume != disk.Volume:
			return fmt.Errorf("%v names another disk than the other targets; every --target is a path to one namespace, and each disk needs its own section or process", u)
		case disk.NamespaceID != 0 && disk.Volume != "":
			return fmt.Errorf("one --target names namespace %d and another the volume %s, which may not be the same; end each URL in /%[2]s", disk.NamespaceID, disk.Volume)
		}
		disk.Subsystem = u.Subsystem
	}
	o.Subsystem, o.NamespaceID, o.Volume = disk.Subsystem, disk.NamespaceID, disk.Volume
	return nil
}
