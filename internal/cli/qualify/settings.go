package qualify

import (
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// cacheBudget is a part of the guest's memory, so that the cache has to evict.
const cacheBudget = guestMemory / 2

// settings are how a session differs from a sidecar with no flags.
type settings struct {
	mode       rdmaclient.Mode
	protect    rdmaclient.Protection
	copy       rdmaclient.CopyPolicy
	noListKeys bool
}

var (
	defaults = settings{}
	// plainest asks the least of a device.
	plainest = settings{protect: rdmaclient.ProtectRegion, copy: rdmaclient.CopyAlways}
)

// String is the settings as flags of serve.
func (s settings) String() string {
	var flags []string
	if s.mode != "" {
		flags = append(flags, "--reg-modes "+string(s.mode))
	}
	if s.mode == rdmaclient.Cache {
		flags = append(flags, "--pin-budget "+units.Size(cacheBudget).String())
	}
	if s.protect != "" {
		flags = append(flags, "--protect "+string(s.protect))
	}
	if s.copy != "" {
		flags = append(flags, "--copy "+string(s.copy))
	}
	if s.noListKeys {
		flags = append(flags, "--no-list-keys")
	}
	return strings.Join(flags, " ")
}

// rdmaOptions leave the transport a way out of the mode and of windows. It then decides
// by its own rules what this host allows, and a session that took the way out is ruled out.
func (s settings) rdmaOptions(o rdmaclient.Options) rdmaclient.Options {
	o.Modes, o.Protect, o.Copy, o.PinBudget = nil, rdmaclient.ProtectAuto, s.copy, 0
	o.NoListKeys = s.noListKeys
	if s.mode != "" {
		o.Modes = slices.Compact([]rdmaclient.Mode{s.mode, rdmaclient.Bounce})
	}
	if s.mode == rdmaclient.Cache {
		o.PinBudget = cacheBudget
	}
	if s.protect == rdmaclient.ProtectRegion {
		o.Protect = s.protect
	}
	return o
}

func (s settings) tcpOptions(o nvmetcp.Options) nvmetcp.Options {
	o.CopyAlways, o.AvoidCopies = s.copy == rdmaclient.CopyAlways, s.copy == rdmaclient.CopyAvoid
	return o
}

// tcpCases are all that NVMe/TCP can be verified in.
var tcpCases = []settings{defaults, {copy: rdmaclient.CopyAvoid}, {copy: rdmaclient.CopyAlways}}

// rdmaCases are the default settings, and each of the modes with each protection. Those
// avoid copies, which would spare the device the shapes that are hardest for it.
func rdmaCases(modes []rdmaclient.Mode, listKeys bool) []settings {
	cases := []settings{defaults}
	for _, mode := range rdmaclient.Modes() {
		if len(modes) > 0 && !slices.Contains(modes, mode) {
			continue
		}
		for _, protect := range []rdmaclient.Protection{rdmaclient.ProtectWindow, rdmaclient.ProtectRegion} {
			s := settings{mode: mode, protect: protect, copy: rdmaclient.CopyAvoid}
			switch {
			case mode == rdmaclient.ImplicitODP && protect == rdmaclient.ProtectRegion:
				// Its lasting key would open the whole process.
			case mode == rdmaclient.Bounce:
				cases = append(cases, settings{mode: mode, protect: protect})
			case listKeys:
				without := s
				without.noListKeys = true
				cases = append(cases, s, without)
			default:
				cases = append(cases, s)
			}
		}
	}
	return cases
}

// verdictOn is the zero value if the self-test could not run.
func verdictOn(d rdmaclient.DeviceReport, name string) rdmaclient.Verdict {
	if i := slices.IndexFunc(d.Modes, func(v rdmaclient.Verdict) bool { return v.Name == name }); i >= 0 {
		return d.Modes[i]
	}
	return rdmaclient.Verdict{}
}

// objection is what the device's self-test has against the settings, if anything.
func (s settings) objection(d rdmaclient.DeviceReport) string {
	for _, name := range []string{string(s.mode), string(s.protect)} {
		if v := verdictOn(d, name); v.Result == rdmaclient.Broken || v.Result == rdmaclient.Unsupported {
			return v.Result + ": " + v.Detail
		}
	}
	return ""
}

func hasListKeys(d rdmaclient.DeviceReport) bool {
	return d.ListKeys.Result == rdmaclient.Works
}
