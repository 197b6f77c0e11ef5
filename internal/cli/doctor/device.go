package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// Devices checks every RDMA device, and moves data through each way to register
// memory. It sends nothing to another host.
func Devices(o rdmaclient.Options) Check {
	return func(ctx context.Context) []Finding {
		return thisNetwork(o.TrafficClass).devices(rdmaclient.Probe(ctx, o))
	}
}

// ProbedDevices is Devices for what [rdmaclient.Probe] has returned.
func ProbedDevices(reports []rdmaclient.DeviceReport, err error, trafficClass uint8) Check {
	return func(context.Context) []Finding { return thisNetwork(trafficClass).devices(reports, err) }
}

func (n network) devices(reports []rdmaclient.DeviceReport, err error) (findings []Finding) {
	if err != nil {
		f := Finding{Subject: "host", Name: "RDMA", Level: Failure, Detail: err.Error()}
		if errors.Is(err, rdmaclient.ErrNoDevice) {
			// Files and NVMe/TCP work all the same. An RDMA target fails its own check.
			f.Level = Warning
		}
		findings = append(findings, f)
	}
	for _, d := range reports {
		findings = append(findings, within("device "+d.Name, n.device(d)...)...)
	}
	return findings
}

func (n network) device(d rdmaclient.DeviceReport) []Finding {
	findings := []Finding{{Name: "adapter", Level: Info, Detail: d.Transport + ", firmware " + cmp.Or(d.Firmware, "unknown")}}
	for _, p := range d.Ports {
		findings = slices.Concat(findings, []Finding{link(p), n.mtu(d.Transport, p)}, n.pfc(d.Transport, p), []Finding{gids(p)})
	}
	numa := Finding{Name: "NUMA node", Level: Info, Detail: "none"}
	if d.NUMANode >= 0 {
		numa.Detail = fmt.Sprintf("%d, where the VM's memory is best placed too", d.NUMANode)
	}
	findings = slices.Concat(findings, []Finding{numa, pcie(d)}, limits(d))
	if d.SelfTestError != "" {
		findings = append(findings, Finding{Name: "self-test", Level: Warning, Detail: "could not run: " + d.SelfTestError})
	}
	for _, v := range d.Modes {
		findings = append(findings, verdict(v))
	}
	if d.ListKeys.Result != "" {
		findings = append(findings, listKeys(d.ListKeys))
	}
	return findings
}

func link(p rdmaclient.PortReport) Finding {
	f := Finding{Name: fmt.Sprintf("port %d link", p.Number), Level: OK, Detail: fmt.Sprintf("%s, %s, %g Gb/s", p.State, p.LinkLayer, p.RateGbps)}
	if p.Interface != "" {
		f.Detail += ", on " + p.Interface
	}
	switch {
	case p.Active:
	case p.LinkLayer == "InfiniBand":
		f.Level, f.Cure = Warning, "check the cable, and that a subnet manager runs"
	default:
		f.Level, f.Cure = Warning, "check the cable, and run: ip link set "+cmp.Or(p.Interface, "INTERFACE")+" up"
	}
	return f
}

func gids(p rdmaclient.PortReport) Finding {
	f := Finding{Name: fmt.Sprintf("port %d GIDs", p.Number), Level: Info, Detail: strings.Join(p.GIDs, "\n")}
	if len(p.GIDs) == 0 {
		f.Detail, f.Cure = "none", "give its interface an IP address"
	}
	return f
}

// pcie compares the slot with the fastest port. A slot is seldom meant to carry
// all ports at once.
func pcie(d rdmaclient.DeviceReport) Finding {
	if d.PCIeGbps == 0 {
		return Finding{Name: "PCIe", Level: Info, Detail: "no PCIe link is visible"}
	}
	rate := 0.0
	for _, p := range d.Ports {
		if p.Active {
			rate = max(rate, p.RateGbps)
		}
	}
	f := Finding{Name: "PCIe", Level: OK, Detail: fmt.Sprintf("%s carries %.0f Gb/s, and the link %g Gb/s", d.PCIeLink, d.PCIeGbps, rate)}
	if d.PCIeGbps < rate {
		f.Level, f.Cure = Warning, "move the card to a slot with more or faster lanes"
	}
	return f
}

func verdict(v rdmaclient.Verdict) Finding {
	f := Finding{Name: "mode " + v.Name, Level: Info, Detail: v.Result}
	if v.Name == "window" {
		f.Name = "memory windows"
	}
	if v.Detail != "" {
		f.Detail += ": " + v.Detail
	}
	switch {
	case v.Result == rdmaclient.Works:
		f.Level = OK
	case v.Result == rdmaclient.Unsupported:
	case v.Name == string(rdmaclient.Bounce):
		f.Level, f.Cure = Failure, "the device cannot move data at all: update its driver and firmware"
	default:
		f.Level, f.Cure = Warning, "none is needed, since the defaults pass it over; a newer driver may fix it"
	}
	return f
}
