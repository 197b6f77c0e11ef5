package rdmaclient

import (
	"context"
	"fmt"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// DeviceReport is what Probe found out about one device.
type DeviceReport struct {
	Name      string       `json:"name"`
	Transport string       `json:"transport"` // "InfiniBand", "RoCE" or "iWARP"
	Firmware  string       `json:"firmware"`
	NUMANode  int          `json:"numa_node"` // -1 if unknown
	PCIeGbps  float64      `json:"pcie_gbps"` // 0 if it is not on PCIe
	PCIeLink  string       `json:"pcie_link"`
	Ports     []PortReport `json:"ports"`
	Limits    DeviceLimits `json:"limits"`

	// Modes has the verdict on each mode and then on windows, at the MTU of the
	// first active port. It is empty if the self-test could not run.
	Modes []Verdict `json:"modes"`
	// ListKeys is the verdict on keys to scattered pages, which only mlx5 has.
	ListKeys      Verdict `json:"list_keys"`
	SelfTestError string  `json:"self_test_error,omitempty"`
}

// DeviceLimits is what a device has room for.
type DeviceLimits struct {
	MaxMRs     int `json:"max_mrs"`     // for all its users together
	MaxWindows int `json:"max_windows"` // likewise
	MaxWork    int `json:"max_work"`    // requests in one send queue
	MaxSGEs    int `json:"max_sges"`    // in one request
	MRShare    int `json:"mr_share"`    // the most MRs that one client takes
}

// PortReport is one port of a device.
type PortReport struct {
	Number    int      `json:"number"`
	State     string   `json:"state"`
	Active    bool     `json:"active"`
	LinkLayer string   `json:"link_layer"`
	Interface string   `json:"interface"`
	MTU       int      `json:"mtu"`
	MaxMTU    int      `json:"max_mtu"`
	RateGbps  float64  `json:"rate_gbps"`
	GIDs      []string `json:"gids"` // each as "INDEX=GID"
}

// Probe inspects and self-tests every device, or the one that opts names. No
// packet leaves the host. It returns reports along with ErrNoCM.
func Probe(ctx context.Context, opts Options) ([]DeviceReport, error) {
	return probe(ctx, opts.withDefaults(), verbs.System())
}

func probe(ctx context.Context, opts Options, provider verbs.Provider) (reports []DeviceReport, err error) {
	names, err := deviceNames(provider)
	if err != nil {
		return nil, err
	}
	if opts.Device != "" {
		if !slices.Contains(names, opts.Device) {
			return nil, fmt.Errorf("there is no RDMA device %q: choose among %v", opts.Device, names)
		}
		names = []string{opts.Device}
	}
	for _, name := range names {
		r := DeviceReport{Name: name, NUMANode: -1}
		if err := r.fill(ctx, opts, provider); err != nil {
			r.SelfTestError = err.Error()
		}
		reports = append(reports, r)
	}
	if provider.CheckCM() != nil {
		return reports, ErrNoCM
	}
	return reports, ctx.Err()
}

func (r *DeviceReport) fill(ctx context.Context, opts Options, provider verbs.Provider) error {
	dev, err := provider.Open(r.Name)
	if err != nil {
		return err
	}
	defer dev.Close()
	info := dev.Info()
	r.Firmware, r.NUMANode, r.PCIeGbps, r.PCIeLink = info.Firmware, info.NUMANode, info.PCIeGbps, info.PCIeLink
	r.Limits = DeviceLimits{info.MaxRegions, info.MaxWindows, info.MaxWork, info.MaxSGEs, regionShare(info.MaxRegions)}
	ports, err := dev.Ports()
	if err != nil {
		return err
	}
	var path verbs.Path
	for _, p := range ports {
		r.Ports = append(r.Ports, portReport(p))
		if r.Transport = p.LinkLayer; info.IWARP {
			r.Transport = "iWARP"
		} else if p.LinkLayer == "Ethernet" {
			r.Transport = "RoCE"
		}
		if path.Port == 0 && p.State == verbs.PortActive && len(p.GIDs) > 0 && (opts.Port == 0 || opts.Port == p.Number) {
			path = verbs.Path{Port: p.Number, GIDIndex: slices.MaxFunc(p.GIDs, compareGIDs).Index, MTU: p.MTU}
		}
	}
	if path.Port == 0 {
		return fmt.Errorf("%s has no active port with a GID", r.Name)
	}
	p := selfTest(ctx, dev, path, Modes(), ProtectAuto, true)
	if p.failure != nil {
		return p.failure
	}
	for _, m := range Modes() {
		r.Modes = append(r.Modes, p.verdict(m))
	}
	r.Modes, r.ListKeys = append(r.Modes, p.window), p.list
	return nil
}

// compareGIDs prefers the kind of entry that a connection would use.
func compareGIDs(a, b verbs.GID) int {
	score := func(g verbs.GID) (n int) {
		for _, good := range []bool{g.RoCEv2, len(g.Addresses) > 0, !g.Value.IsLinkLocalUnicast()} {
			if n *= 2; good {
				n++
			}
		}
		return n
	}
	return score(a) - score(b)
}

func portReport(p verbs.Port) PortReport {
	r := PortReport{
		Number: p.Number, State: p.State, Active: p.State == verbs.PortActive, LinkLayer: p.LinkLayer,
		MTU: p.MTU, MaxMTU: p.MaxMTU, RateGbps: p.RateGbps,
	}
	for _, gid := range p.GIDs {
		r.GIDs = append(r.GIDs, fmt.Sprintf("%d=%s", gid.Index, gid.Value))
		if r.Interface == "" {
			r.Interface = gid.Interface
		}
	}
	return r
}
