package qualify

import (
	"fmt"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// Settings are recommended if they are this much faster under one load, no slower than
// the noise under the other, and were measured for long enough to tell.
const (
	clearGain    = 1.2
	noise        = 0.9
	leastSeconds = 1
)

// recommend needs a report whose first case is that of the default settings.
func recommend(r *Report, device rdmaclient.DeviceReport) []string {
	advice := onFailures(r.Cases)
	if usual := r.Cases[0]; usual.Result == Passed {
		advice = append(advice, onDefaults(usual))
	}
	for _, mode := range []rdmaclient.Mode{rdmaclient.ODP, rdmaclient.ImplicitODP} {
		if v := verdictOn(device, string(mode)); v.Result == rdmaclient.Broken || v.Result == rdmaclient.WholePages {
			advice = append(advice, fmt.Sprintf("Leave %s out of --reg-modes: on-demand paging is broken on this device (%s).", mode, v.Detail))
		}
	}
	if v := device.ListKeys; v.Result == rdmaclient.Broken {
		advice = append(advice, fmt.Sprintf("Add --no-list-keys: list keys are broken on this device (%s).", v.Detail))
	}
	advice = append(advice, onSpeed(r.Measurements)...)
	if len(device.Ports) > 0 && device.Transport != "iWARP" && r.PathMTU < device.Ports[0].MTU {
		advice = append(advice, fmt.Sprintf("Raise the MTU on the way to the target: the path has %d, and this port %d.", r.PathMTU, device.Ports[0].MTU))
	}
	if i := slices.IndexFunc(r.Findings, func(f doctor.Finding) bool { return f.Level == doctor.Warning }); i >= 0 {
		advice = append(advice, "Read the warnings among the findings: each has its remedy.")
	}
	return advice
}

// onFailures names the settings that failed, and a way around if the default ones did.
func onFailures(cases []Case) (advice []string) {
	onlyListKeys := true
	for _, c := range cases {
		if c.Result == Failed {
			advice = append(advice, fmt.Sprintf("Do not serve a VM with %s.", settingsName(c.Settings)))
			onlyListKeys = onlyListKeys && c.ListKeys
		}
	}
	// Each case with list keys has a twin without them, except that of the default settings.
	if onlyListKeys && slices.ContainsFunc(cases[1:], func(c Case) bool { return c.Result == Failed }) {
		return append(advice, "Add --no-list-keys: only cases with list keys failed.")
	}
	bounced := slices.IndexFunc(cases, func(c Case) bool { return c.Result == Passed && c.settings.mode == rdmaclient.Bounce })
	if cases[0].Result == Failed && bounced >= 0 {
		advice = append(advice, fmt.Sprintf("Until the cause is known, use %s, which passed and copies every byte.", cases[bounced].Settings))
	}
	return advice
}

func onDefaults(c Case) string {
	if c.RegMode == "" {
		return "The default settings passed."
	}
	text := fmt.Sprintf("The default settings passed. They use the mode %s, with the protection %s", c.RegMode, c.Protection)
	if c.ListKeys {
		text += " and list keys"
	}
	if c.Detail != "" {
		text += "; " + c.Detail
	}
	return text + "."
}

func onSpeed(all []Measurement) (advice []string) {
	usual := map[string]Measurement{}
	var others []settings
	for _, m := range all {
		if m.settings == defaults {
			usual[m.Load] = m
		} else if !slices.Contains(others, m.settings) {
			others = append(others, m.settings)
		}
	}
	for _, with := range others {
		best, under, sound := 0.0, "", true
		for _, m := range all {
			if m.settings != with {
				continue
			}
			base := usual[m.Load].Result
			sound = sound && base.IOPS > 0 && min(base.Seconds, m.Result.Seconds) >= leastSeconds && m.Result.IOPS >= noise*base.IOPS
			if sound && m.Result.IOPS/base.IOPS > best {
				best, under = m.Result.IOPS/base.IOPS, m.Load
			}
		}
		if sound && best >= clearGain {
			advice = append(advice, fmt.Sprintf("Consider %v: it was %.0f%% faster for %s.%s", with, 100*(best-1), under, price(with)))
		}
	}
	return advice
}

// price is what faster settings cost that a measurement does not show.
func price(with settings) string {
	switch {
	case with.protect == rdmaclient.ProtectRegion:
		return " The target then has lasting keys to all guest memory."
	case with.copy == rdmaclient.CopyAvoid:
		return " Requests then wait until their memory is registered."
	case with.mode == rdmaclient.ODP, with.mode == rdmaclient.ImplicitODP:
		return " The first use of each page then stalls its queue, which was not measured."
	}
	return ""
}
