package doctor

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakemlx5"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

func TestLimitsAndListKeysOfEachDriver(t *testing.T) {
	system := verbs.System
	defer func() { verbs.System = system }()
	for _, c := range []struct {
		driver   string
		flaws    fakeverbs.Flaws
		noDEVX   bool
		problems string
		want     []string
	}{
		{driver: "mlx5", want: []string{"ok list keys works", "max MRs 16777216, of which a sidecar takes at most 32768", "max work requests 6553", "max SGEs 30"}},
		{driver: "mlx5", flaws: fakeverbs.Flaws{ListsStayOpen: true}, problems: "warning: list keys", want: []string{"list keys broken", "a revoked list key"}},
		{driver: "mlx5", noDEVX: true, problems: "warning: list keys", want: []string{"they need DEVX"}},
		{driver: "irdma", want: []string{"only mlx5 has them", "ok max windows 4194302"}},
		{driver: "bnxt_re", want: []string{"at most 8192", "max windows 262144; none are used"}},
	} {
		nic := fakeverbs.NewNIC("fake0")
		nic.Flaws = c.flaws
		fakeverbs.Profiles[c.driver](nic)
		adapter := nic.Adapter()
		if c.driver == "mlx5" {
			adapter.Open = (&fakemlx5.Host{NoDEVX: c.noDEVX}).Wrap(nic.Open)
		}
		verbs.System = func() verbs.Provider { return &fakeverbs.Machine{Adapters: []fakeverbs.Adapter{adapter}} }

		findings := noNetwork.devices(rdmaclient.Probe(t.Context(), rdmaclient.Options{}))
		text := FormatFindings(findings)
		if got := strings.Join(problems(findings), ", "); got != c.problems {
			t.Errorf("%s: got %q, want %q, in:\n%s", c.driver, got, c.problems, text)
		}
		for _, want := range c.want {
			if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
				t.Errorf("%s: no %q in:\n%s", c.driver, want, text)
			}
		}
	}
}

func TestLimitsThatDoNotConstrain(t *testing.T) {
	working := []rdmaclient.Verdict{{Name: "window", Result: rdmaclient.Works}}
	for name, d := range map[string]rdmaclient.DeviceReport{
		"not opened":   {},
		"not reported": {Modes: working, Limits: rdmaclient.DeviceLimits{MaxWork: 4096, MaxSGEs: 2, MRShare: 32768}},
		"no windows":   {Limits: rdmaclient.DeviceLimits{MaxMRs: 1 << 15, MaxWindows: 1, MaxWork: 256, MaxSGEs: 2, MRShare: 1024}},
	} {
		if got := problems(limits(d)); got != nil {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
