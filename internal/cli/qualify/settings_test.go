package qualify

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

func TestCasesCoverEveryModeAndProtection(t *testing.T) {
	// The default settings, two protections for each mode, and only one for implicit-odp.
	if all := rdmaCases(nil, false); len(all) != 2*len(rdmaclient.Modes()) || all[0] != defaults {
		t.Errorf("got %q", all)
	}
	got := fmt.Sprintf("%q", rdmaCases([]rdmaclient.Mode{rdmaclient.Bounce, rdmaclient.ImplicitODP}, true))
	want := `["" "--reg-modes implicit-odp --protect window --copy avoid" "--reg-modes implicit-odp --protect window --copy avoid --no-list-keys" ` +
		`"--reg-modes bounce --protect window" "--reg-modes bounce --protect region"]`
	if got != want {
		t.Errorf("got %s", got)
	}
	for _, with := range rdmaCases(nil, true) {
		o := with.rdmaOptions(rdmaclient.Options{TrafficClass: 106})
		if err := o.Validate(); err != nil || o.TrafficClass != 106 || with.mode != "" && o.Modes[0] != with.mode {
			t.Errorf("%v: %+v, %v", with, o, err)
		}
	}
}

func deviceWith(verdicts ...string) (d rdmaclient.DeviceReport) {
	for pair := range slices.Chunk(verdicts, 2) {
		d.Modes = append(d.Modes, rdmaclient.Verdict{Name: pair[0], Result: pair[1], Detail: "why"})
	}
	return d
}

func TestSelfTestRulesCasesOut(t *testing.T) {
	d := deviceWith("direct", rdmaclient.Works, "odp", rdmaclient.WholePages, "implicit-odp", rdmaclient.Broken, "window", rdmaclient.Unsupported)
	for with, want := range map[settings]string{
		defaults: "", {mode: "direct", protect: "region"}: "", {mode: "odp", protect: "region"}: "",
		{mode: "direct", protect: "window"}: "unsupported: why", {mode: "implicit-odp", protect: "window"}: "broken: why",
	} {
		if got := with.objection(d); got != want {
			t.Errorf("%v: got %q, want %q", with, got, want)
		}
	}
}

// passing is the cases of a device on which all work, and the default mode is direct.
func passing() (cases []Case) {
	for _, with := range rdmaCases(nil, true) {
		c := Case{settings: with, Settings: with.String(), Result: Passed, RegMode: string(with.mode), Protection: string(with.protect), ListKeys: !with.noListKeys}
		if with == defaults {
			c.RegMode, c.Protection = "direct", "window"
		}
		cases = append(cases, c)
	}
	return cases
}

func TestOnlyVerifiedSettingsAreMeasured(t *testing.T) {
	cases := passing()
	want := `["--reg-modes odp" "--reg-modes implicit-odp" "--reg-modes bounce" "--protect region" "--copy avoid" "--no-list-keys"]`
	if got := fmt.Sprintf("%q", alternatives(cases)); got != want {
		t.Errorf("got %s", got)
	}
	for i, c := range cases {
		if cases[i].wholePages = c.RegMode == "odp"; c.RegMode == "implicit-odp" || c.Protection == "region" || c.settings.noListKeys {
			cases[i].Result = RuledOut
		}
	}
	if got := fmt.Sprintf("%q", alternatives(cases)); got != `["--reg-modes bounce" "--copy avoid"]` {
		t.Errorf("got %s", got)
	}
}

func TestRecommendations(t *testing.T) {
	speeds := func(seconds, first, second float64) func(*Report, *rdmaclient.DeviceReport) {
		return func(r *Report, _ *rdmaclient.DeviceReport) {
			for i, iops := range []float64{100, 100, first, second} {
				m := Measurement{Load: fmt.Sprint("load ", i%2), Result: bench.Result{IOPS: iops, Seconds: seconds}}
				if i >= 2 {
					m.settings.protect = rdmaclient.ProtectRegion
				}
				r.Measurements = append(r.Measurements, m)
			}
		}
	}
	const usual = "The default settings passed. They use the mode direct, with the protection window and list keys."
	for name, c := range map[string]struct {
		change func(*Report, *rdmaclient.DeviceReport)
		want   string
	}{
		"faster":      {speeds(2, 100, 150), usual + " Consider --protect region: it was 50% faster for load 1. The target then has lasting keys to all guest memory."},
		"a little":    {speeds(2, 110, 110), usual},
		"slower, too": {speeds(2, 150, 70), usual},
		"too brief":   {speeds(0.1, 150, 150), usual},
		"broken ODP":  {func(_ *Report, d *rdmaclient.DeviceReport) { *d = deviceWith("odp", rdmaclient.WholePages) }, usual + " Leave odp out of --reg-modes: on-demand paging is broken on this device (why)."},
		"narrow path": {func(r *Report, d *rdmaclient.DeviceReport) {
			r.PathMTU, d.Ports = 1024, []rdmaclient.PortReport{{MTU: 4096}}
		}, usual + " Raise the MTU on the way to the target: the path has 1024, and this port 4096."},
		"bad defaults": {func(r *Report, _ *rdmaclient.DeviceReport) { r.Cases[0].Result = Failed }, "Do not serve a VM with the default settings. Until the cause is known, use --reg-modes bounce --protect window, which passed and copies every byte."},
	} {
		r, d := Report{Cases: passing()}, rdmaclient.DeviceReport{}
		c.change(&r, &d)
		if got := strings.Join(recommend(&r, d), " "); got != c.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestRecorderKeepsReasonsAndTheFirstWarnings(t *testing.T) {
	var r recorder
	log := r.logger()
	log.Info("passed over", zap.String("mode", "direct"), zap.String("reason", "no room"))
	for i := range 2 * mostLogLines {
		log.Warn("lost", zap.Int("n", i), zap.Error(errors.New("reset")))
	}
	if lines := r.lines(); len(lines) != mostLogLines || lines[0] != `lost error="reset" n="0"` || r.whyNot(rdmaclient.Direct) != "no room" || r.lastError() != "reset" {
		t.Errorf("got %q, %q and %q", lines, r.whyNot(rdmaclient.Direct), r.lastError())
	}
}

func TestCountersThatRose(t *testing.T) {
	dir := fstest.MapFS{"lost": {Data: []byte("3\n")}, "same": {Data: []byte("7\n")}, "odd": {Data: []byte("N/A\n")}}
	before := readCounters(dir)
	dir["lost"].Data = []byte("8\n")
	if got := fmt.Sprint(risen(before, readCounters(dir))); got != "map[lost:5]" {
		t.Errorf("got %s", got)
	}
}
