package rdmaclient

import (
	"runtime"
	"slices"
)

// Status is a snapshot of a Client. Its strings are empty before the first dial.
type Status struct {
	RegMode    string `json:"reg_mode"` // of the first device that has queues
	Protection string `json:"protection"`
	// Detector is how replaced pages are noticed: "userfaultfd", "pagemap",
	// "off" or "none". It is empty where no mode pins.
	Detector string `json:"detector"`

	PinnedBytes     uint64 `json:"pinned_bytes"`     // of guest memory
	PoolBytes       uint64 `json:"pool_bytes"`       // in bounce pools
	RegisteredBytes uint64 `json:"registered_bytes"` // that have a key now, pinned or not
	PendingChunks   int    `json:"pending_chunks"`   // that wait for a background thread

	Registrations uint64 `json:"registrations"` // of guest memory, since the start
	StalePins     uint64 `json:"stale_pins"`    // dropped because the guest replaced a page
	Evictions     uint64 `json:"evictions"`
	Fallbacks     uint64 `json:"fallbacks"` // to the next mode, after a registration failed

	Devices []DeviceStatus `json:"devices"`
}

// DeviceStatus is one device in use.
type DeviceStatus struct {
	Name     string `json:"name"`
	Port     int    `json:"port"` // this and PathMTU are those of the newest queue
	PathMTU  int    `json:"path_mtu"`
	NUMANode int    `json:"numa_node"` // -1 if unknown
	Queues   int    `json:"queues"`

	RegMode        string `json:"reg_mode"` // that most of guest memory is in
	WholePagesOnly bool   `json:"whole_pages_only"`
	Protection     string `json:"protection"`
	// CopyBelow is how many bytes can be copied for the price of one command.
	CopyBelow int `json:"copy_below"`
	// ListKeys says that scattered pages go under one key.
	ListKeys bool `json:"list_keys"`
	// MRs is the number of memory regions that the client has registered, and MRShare its limit.
	MRs     int `json:"mrs"`
	MRShare int `json:"mr_share"`
}

// Status never waits for a device.
func (c *Client) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := Status{
		PinnedBytes: c.pinned, PoolBytes: c.pooled, PendingChunks: c.urgent.Len() + c.later.Len(),
		Registrations: c.counts.registrations, StalePins: c.counts.stale,
		Evictions: c.counts.evictions, Fallbacks: c.counts.failures,
		Devices: []DeviceStatus{},
	}
	for _, d := range c.domains {
		ds, registered := d.status()
		s.Devices = append(s.Devices, ds)
		s.RegisteredBytes += registered
	}
	if len(s.Devices) == 0 {
		return s
	}
	first := s.Devices[max(slices.IndexFunc(s.Devices, func(d DeviceStatus) bool { return d.Queues > 0 }), 0)]
	s.RegMode, s.Protection = first.RegMode, first.Protection
	if slices.ContainsFunc(c.modes, Mode.pins) {
		s.Detector = c.detectorName()
	}
	return s
}

func (c *Client) detectorName() string {
	if c.opts.NeverDiscarded {
		return "off"
	}
	if name, err := c.env.detector(); err == nil {
		return name
	}
	return "none"
}

func (d *domain) status() (s DeviceStatus, registered uint64) {
	mode, sizes := d.mode, map[Mode]uint64{}
	for f, v := range d.views {
		sizes[v.mode()] += f.size
		for _, ch := range v.chunks {
			if ch.reg.Load() != nil {
				registered += ch.size()
			}
		}
	}
	for _, m := range Modes() {
		if sizes[m] > sizes[mode] {
			mode = m
		}
	}
	return DeviceStatus{
		Name: d.dev.id.Name, Port: d.path.Port, PathMTU: d.path.MTU, NUMANode: d.dev.info.NUMANode, Queues: len(d.conns),
		RegMode: string(mode), WholePagesOnly: d.profile.verdict(mode).Result == WholePages,
		Protection: string(d.profile.protection()), CopyBelow: d.profile.costs.command,
		ListKeys: d.profile.lists, MRs: int(d.dev.regions.Load()), MRShare: d.dev.share,
	}, registered
}

// CPUs returns the CPUs near the devices in use, among those on which this
// process may run. It returns nil where that is no reason to prefer any.
func (c *Client) CPUs() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	var cpus []int
	for _, d := range c.domains {
		cpus = append(cpus, d.dev.info.CPUs...)
	}
	slices.Sort(cpus)
	if cpus = allowedCPUs(slices.Compact(cpus)); len(cpus) == 0 || len(cpus) >= runtime.NumCPU() {
		return nil
	}
	return cpus
}
