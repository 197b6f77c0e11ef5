package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// problems lists the warnings and failures.
func problems(findings []Finding) (names []string) {
	for _, f := range findings {
		if f.Level == Warning || f.Level == Failure {
			names = append(names, fmt.Sprint(f.Level, ": ", f.Name))
		}
	}
	return names
}

func TestLockedMemory(t *testing.T) {
	const vm = 4 * units.GiB
	needed := rdmaclient.LockedMemoryNeeded(vm)
	if got := problems([]Finding{lockedMemory(0, true, vm), lockedMemory(needed, false, vm), lockedMemory(8*units.MiB, false, 0)}); got != nil {
		t.Errorf("got %v", got)
	}
	f := lockedMemory(needed-1, false, vm)
	var mebibytes, bytes uint64
	_, err := fmt.Sscanf(f.Cure, "in a systemd unit: LimitMEMLOCK=%dM\nin a shell: sudo prlimit --pid $$ --memlock=%d", &mebibytes, &bytes)
	if f.Level != Warning || err != nil || bytes != mebibytes*units.MiB || lockedMemory(bytes, false, vm).Level != OK {
		t.Errorf("the cure does not cure: %+v, %v", f, err)
	}
}

func TestDevicesNamesEachProblemAndNoOther(t *testing.T) {
	type report = rdmaclient.DeviceReport
	for want, spoil := range map[string]func(*report){
		"":                        func(d *report) { d.Ports[0].MTU, d.Modes[1].Result, d.PCIeGbps = 1024, "unsupported", 0 },
		"warning: port 1 link":    func(d *report) { d.Ports[0].Active = false },
		"warning: PCIe":           func(d *report) { d.PCIeGbps = 63 },
		"warning: self-test":      func(d *report) { d.SelfTestError = "no address" },
		"warning: mode odp":       func(d *report) { d.Modes[1].Result = "whole pages only" },
		"warning: memory windows": func(d *report) { d.Modes[2].Result = "broken" },
		"failure: mode bounce":    func(d *report) { d.Modes[0].Result = "broken" },

		"failure: mode bounce, warning: mode odp": func(d *report) { d.Modes[0].Result, d.Modes[1].Result = "whole pages only", "broken" },

		"warning: max MRs":           func(d *report) { d.Limits.MaxMRs, d.Limits.MRShare = 4096, 256 },
		"warning: max windows":       func(d *report) { d.Limits.MaxWindows = 4096 },
		"warning: max work requests": func(d *report) { d.Limits.MaxWork = 1024 },
		"warning: max SGEs":          func(d *report) { d.Limits.MaxSGEs = 1 },
		"warning: list keys":         func(d *report) { d.ListKeys.Result = "broken" },
	} {
		d := report{
			Name: "mlx5_0", PCIeGbps: 126, ListKeys: rdmaclient.Verdict{Result: "works"},
			Limits: rdmaclient.DeviceLimits{MaxMRs: 1 << 24, MaxWindows: 1 << 24, MaxWork: 6553, MaxSGEs: 30, MRShare: 32768},
			Ports:  []rdmaclient.PortReport{{Number: 1, Active: true, LinkLayer: "Ethernet", MTU: 4096, MaxMTU: 4096, RateGbps: 100}},
			Modes:  []rdmaclient.Verdict{{Name: "bounce", Result: "works"}, {Name: "odp", Result: "works"}, {Name: "window", Result: "works"}},
		}
		spoil(&d)
		if got := strings.Join(problems(noNetwork.devices([]report{d}, nil)), ", "); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	got := problems(slices.Concat(noNetwork.devices(nil, rdmaclient.ErrNoDevice), noNetwork.devices(nil, rdmaclient.ErrNoCM), []Finding{detector("", errors.New("forbidden"))}))
	if !slices.Equal(got, []string{"warning: RDMA", "failure: RDMA", "warning: balloon safety"}) {
		t.Errorf("got %v", got)
	}
}

func TestTargetsNamesTheStepThatFails(t *testing.T) {
	const nqn = "nqn.2026-01.example:disk"
	listen := func(id byte) nvmeof.URL {
		subsystem := faketarget.New(nqn)
		subsystem.AddNamespace(faketarget.Namespace{Size: units.MiB, UUID: [16]byte{id}, Reservations: true})
		l := faketarget.Serve(t, subsystem, faketarget.Framing{}).Listen()
		if id == 0 {
			l.Down()
		}
		u, err := nvmeof.Parse(l.URL())
		if err != nil {
			t.Fatal(err)
		}
		return u
	}
	good := listen(1)
	wrongName, wrongNamespace := good, good
	wrongName.Subsystem, wrongNamespace.NamespaceID = nqn+"2", 9
	for want, u := range map[string]nvmeof.URL{
		"": good, "failure: connection": listen(0), "failure: admission": wrongName,
		"failure: namespace": wrongNamespace, "failure: identity": listen(2),
	} {
		findings := Targets(nvmeof.Transports{}, []nvmeof.URL{good, u}, nvme.Options{LockDir: t.TempDir()})(t.Context())
		if got := strings.Join(problems(findings), ", "); got != want {
			t.Errorf("got %q, want %q: %+v", got, want, findings)
		}
		if after := findings[len(stepNames)]; after.Name != "disk" {
			t.Errorf("the steps and their names differ in number: %+v", findings)
		}
	}
}

func TestReport(t *testing.T) {
	check := func(findings ...Finding) Check { return func(context.Context) []Finding { return findings } }
	report := Run(t.Context(), []Check{
		check(Finding{"host", "a", OK, "fine", ""}, Finding{"target", "model", Failure, "\x1b[2Jevil", "one\ntwo"}),
		check(Finding{"host", "b", Info, "first\nsecond", ""}),
	})
	const want = `host
  ok    a      fine
        b      first
               second

target
  FAIL  model  ?[2Jevil
               -> one
               -> two

1 failure, no warnings.
`
	if report.OK || report.String() != want {
		t.Errorf("OK is %v, and the text:\n%v", report.OK, report)
	}
}
