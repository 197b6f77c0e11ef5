package rdmaclient

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestSelfTestVerdicts(t *testing.T) {
	for _, tc := range []struct {
		flaws               fakeverbs.Flaws
		mtu                 int
		pinned, odp, window string
	}{
		{fakeverbs.Flaws{}, 1024, Works, Works, Works},
		{fakeverbs.Flaws{ODPIgnoresOffset: true}, 4096, Works, WholePages, Works},
		{fakeverbs.Flaws{ODPIgnoresOffset: true}, 2048, Works, Broken, Works},
		{fakeverbs.Flaws{ODPGarbles: true}, 4096, Works, Broken, Works},
		{fakeverbs.Flaws{ODPPins: true}, 4096, Works, Broken, Works},
		{fakeverbs.Flaws{WindowsStayOpen: true}, 4096, Works, Works, Broken},
		{fakeverbs.Flaws{WindowsAnyRights: true}, 4096, Works, Works, Broken},
		{fakeverbs.Flaws{WindowsUnbounded: true}, 4096, Works, Works, Works},
		{fakeverbs.Flaws{WindowsMissing: true}, 4096, Works, Works, Unsupported},
		{fakeverbs.Flaws{PinnedGarbles: true}, 4096, Broken, Broken, Broken},
	} {
		f := newFixture(t).with(withODP)
		f.nic.Flaws, f.nic.Ports[0].MTU = tc.flaws, tc.mtu
		reports, err := probe(t.Context(), Options{}, f.machine)
		f.must(err)
		got := map[string]string{}
		for _, v := range reports[0].Modes {
			got[v.Name] = v.Result
			if (v.Detail == "") != (v.Result == Works && (v.Name != "window" || !tc.flaws.WindowsUnbounded)) {
				t.Errorf("%+v: %+v", tc.flaws, v)
			}
		}
		if got["direct"] != tc.pinned || got["bounce"] != tc.pinned || got["odp"] != tc.odp || got["window"] != tc.window {
			t.Errorf("%+v at MTU %d: %v", tc.flaws, tc.mtu, got)
		}
		if f.nic.Objects() != 0 || len(f.nic.Misuses()) > 0 {
			t.Errorf("%d objects left; misuses %q", f.nic.Objects(), f.nic.Misuses())
		}
	}
}

func TestProbeWithoutDeviceOrCM(t *testing.T) {
	f := newFixture(t)
	f.machine.NoCM, f.nic.Ports[0].State = true, "down"
	if reports, err := probe(t.Context(), Options{}, f.machine); !errors.Is(err, ErrNoCM) || len(reports) != 1 || reports[0].SelfTestError == "" {
		t.Errorf("got %+v, %v", reports, err)
	}
	_, err := probe(t.Context(), Options{Device: "mlx5_9"}, f.machine)
	f.wantError(err, "mlx5_9", "fake0")
	if _, err := probe(t.Context(), Options{}, &fakeverbs.Machine{}); !errors.Is(err, ErrNoDevice) {
		t.Errorf("got %v", err)
	}
}

func noODP(f *fixture)      { f.nic.Info.ODP, f.nic.Info.ImplicitODP = false, false }
func pagesOnly(f *fixture)  { f.with(withODP).nic.Flaws.ODPIgnoresOffset = true }
func noWindows(f *fixture)  { f.nic.Info.Windows = false }
func unbounded(f *fixture)  { f.nic.Flaws.WindowsUnbounded = true }
func noLoopback(f *fixture) { f.nic.Flaws.NoLoopback = true }
func noDetector(f *fixture) {
	f.env.detector = func() (string, error) { return "", errors.New("no detector") }
}
func limit(bytes uint64) func(*fixture) { return func(f *fixture) { f.limit = bytes } }

type setup []func(*fixture)

func (s setup) apply(t *testing.T) *fixture { return newFixture(t).with(s...) }

func TestModeChoice(t *testing.T) {
	type reasons map[Mode]string
	for name, tc := range map[string]struct {
		setup  setup
		opts   Options
		want   Mode
		passed reasons
	}{
		"plenty":        {want: Direct},
		"8 MiB":         {setup{limit(8 * mib)}, Options{}, ODP, reasons{Direct: "LimitMEMLOCK"}},
		"8 MiB, no ODP": {setup{limit(8 * mib), noODP}, Options{}, Bounce, reasons{Direct: "8 MiB", ODP: "has no on-demand", Cache: "8 MiB"}},
		"half the VM":   {setup{limit(128 * mib), noODP}, Options{}, Cache, reasons{Direct: "LimitMEMLOCK=288M", ODP: "has no"}},
		"too little to cache": {setup{limit(64 * mib), noODP}, Options{}, Bounce,
			reasons{Direct: "64 MiB", ODP: "has no", Cache: "LimitMEMLOCK=96M"}},
		"small budget":          {setup{noODP}, Options{PinBudget: 8 * mib}, Cache, reasons{Direct: "--pin-budget 8MiB", ODP: "has no"}},
		"whole pages, unnamed":  {setup{limit(128 * mib), pagesOnly}, Options{}, Cache, reasons{Direct: "limit", ODP: "name it in --reg-modes"}},
		"whole pages, named":    {setup{pagesOnly}, Options{Modes: []Mode{ODP, Bounce}}, ODP, nil},
		"ODP over its cap":      {nil, Options{Modes: []Mode{ODP, Bounce}, ODPMaxSize: 128 * mib}, Bounce, reasons{ODP: "--odp-max-size"}},
		"ODP just at its cap":   {nil, Options{Modes: []Mode{ODP, Bounce}, ODPMaxSize: 256 * mib}, ODP, nil},
		"no detector":           {setup{noDetector, noODP}, Options{}, Bounce, reasons{Direct: "--assume-no-discard", ODP: "has no", Cache: "no detector"}},
		"no detector, no need":  {setup{noDetector}, Options{NeverDiscarded: true}, Direct, nil},
		"implicit":              {nil, Options{Modes: []Mode{ImplicitODP}}, ImplicitODP, nil},
		"implicit, no windows":  {setup{noWindows}, Options{Modes: []Mode{ImplicitODP, Cache}}, Cache, reasons{ImplicitODP: "whole process"}},
		"implicit, region keys": {nil, Options{Modes: []Mode{ImplicitODP, ODP}, Protect: ProtectRegion}, ODP, reasons{ImplicitODP: "whole process"}},
		"implicit, unbounded":   {setup{unbounded}, Options{Modes: []Mode{ImplicitODP, ODP}}, ODP, reasons{ImplicitODP: "whole process"}},
		"untestable":            {setup{noLoopback}, Options{}, Bounce, reasons{Direct: "self-test", ODP: "self-test", Cache: "self-test"}},
		"always copy":           {nil, Options{Copy: CopyAlways}, Bounce, nil},
	} {
		for _, memoryFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", memoryFirst), func(t *testing.T) {
				if tc.opts.Copy == "" {
					tc.opts.Copy = CopyAvoid
				}
				f := newFixture(t).with(withODP, withWindows).with(tc.setup...).start(tc.opts)
				if !memoryFirst {
					f.dial()
				}
				r := f.addMemory(256*mib, 0)
				_, reason := f.dial().read(segment(r, 255*mib, page), 'x')
				if got := f.client.Status().RegMode; got != string(tc.want) || (reason == nvme.NoCopy) == (tc.want == Bounce) {
					t.Errorf("mode %s, and a read moved with reason %v", got, reason)
				}
				for mode, why := range tc.passed {
					if n := f.logged("passed over", "mode:"+string(mode), why); n != 1 {
						t.Errorf("%d lines pass over %s for %q: %v", n, mode, why, f.logs.All())
					}
				}
				if n := f.logged("passed over"); n != len(tc.passed) {
					t.Errorf("%d modes passed over: %v", n, f.logs.All())
				}
			})
		}
	}
}

func TestNoModeLeft(t *testing.T) {
	f := setup{limit(8 * mib), noODP}.apply(t).start(Options{Modes: []Mode{ODP, Locked}})
	_, err := f.tryDial(ioQueue)
	f.wantError(err, "odp: the device has no", "locked: the locked-memory limit of 8 MiB", "add bounce")

	f = setup{limit(64 * mib)}.apply(t).start(Options{Modes: []Mode{Direct}, Copy: CopyAvoid})
	l := f.dial()
	f.wantError(f.client.AddMemory(f.region(f.memoryFile(64*mib), 0, 64*mib)), "direct: 64 MiB of guest memory", "LimitMEMLOCK=96M")
	if reason := l.reasonFor(f.addMemory(32*mib, 0), 0); reason != nvme.NoCopy {
		t.Errorf("a VM that fits is copied: %v", reason)
	}
}

func TestUnsafeDevicesAreRefused(t *testing.T) {
	f := setup{noWindows}.apply(t).start(Options{Protect: ProtectWindow})
	_, err := f.tryDial(ioQueue)
	f.wantError(err, "--protect window cannot be met", "no type 2")

	f = newFixture(t)
	f.nic.Flaws.PinnedGarbles = true
	_, err = f.start(Options{}).tryDial(ioQueue)
	f.wantError(err, "even with pinned memory", "came out wrong")

	f = newFixture(t).with(withWindows)
	f.nic.Flaws.WindowsStayOpen = true
	if f.start(Options{}).dial(); f.client.Status().Protection != "region" || f.logged("lasting keys", "revoked window") != 1 {
		t.Errorf("broken windows: %+v, %v", f.client.Status(), f.logs.All())
	}
}

func TestSelfTestRunsAgainWhenTheMTUChanges(t *testing.T) {
	f := setup{pagesOnly}.apply(t).start(Options{Modes: []Mode{ODP, Locked}, Copy: CopyAvoid})
	r := f.addMemory(4*mib, 0)
	wide := f.dial()
	tests := f.nic.Counts().Loopbacks
	if f.dial(); f.nic.Counts().Loopbacks != tests {
		t.Error("the self-test ran twice at one MTU")
	}
	f.machine.Adapters[0].Path.MTU = 1024
	narrow := f.dial()
	for l, wholePages := range map[*link]bool{wide: true, narrow: false} {
		pieces := l.resolve(segment(r, 0, page))
		if pieces[0].WholePages != wholePages || pieces[0].Copy != nvme.NoCopy {
			t.Errorf("got %+v", pieces[0].WholePages)
		}
		l.Release(pieces)
		l.read(segment(r, 0, 2*page), 'm')
	}
}

func TestInterruptedSelfTestCostsNoMode(t *testing.T) {
	f := newFixture(t).start(avoid)
	f.dial().hangUp()
	f.machine.Notify("fake0", verbs.Event{Kind: verbs.Removed})
	f.nic.Flaws.NoLoopback = true
	_, err := f.tryDial(ioQueue)
	f.wantError(err, "self-test")
	f.nic.Flaws.NoLoopback = false
	if f.dial(); f.client.Status().RegMode != "direct" {
		t.Errorf("after %v: %+v", err, f.client.Status())
	}
}

func TestASelfTestThatCannotRunIsNotRepeatedForEachQueue(t *testing.T) {
	f := setup{noLoopback}.apply(t).start(Options{})
	for range 3 {
		f.dial()
	}
	if n := f.nic.Counts().Loopbacks; n != 1 {
		t.Errorf("%d attempts", n)
	}
}

func TestFailedRegistrationFallsToTheNextMode(t *testing.T) {
	for _, tc := range []struct {
		modes []Mode
		fails verbs.Access // with or without OnDemand
		want  Mode
	}{
		{nil, 0, ODP},
		{[]Mode{ODP, Locked}, verbs.OnDemand, Locked},
		{[]Mode{Locked, Cache}, 0, Bounce},
	} {
		f := newFixture(t).with(withODP)
		f.nic.OnRegister = func(mem []byte, access verbs.Access) error {
			if len(mem) >= minChunk && access&verbs.OnDemand == tc.fails && f.client.Status().PoolBytes > 0 && len(f.accepted) == 0 {
				return unix.ENOMEM
			}
			return nil
		}
		l := f.start(Options{Modes: tc.modes, Copy: CopyAvoid}).dial()
		r := f.addMemory(8*mib, 8*mib)
		for offset := 0; offset < 8*mib; offset += minChunk {
			if _, reason := l.read(segment(r, offset, page), 'f'); (reason == nvme.NoCopy) == (tc.want == Bounce) {
				t.Errorf("%v: moved with reason %v", tc.modes, reason)
			}
		}
		if s := f.settle(); s.RegMode != string(tc.want) || s.Fallbacks == 0 || f.logged("registration failed") != int(s.Fallbacks) {
			t.Errorf("%v: %+v", tc.modes, s)
		}
	}
}

func TestPoolsFitEightMiB(t *testing.T) {
	f := setup{limit(8 * mib)}.apply(t).start(Options{})
	for range 16 {
		if l := f.dial(); l.Limits().CopyBytes < 64<<10 {
			t.Fatalf("limits %+v", l.Limits())
		}
	}
	if s := f.client.Status(); s.PoolBytes > 7*mib+mib/2 {
		t.Errorf("16 queues pin %d bytes", s.PoolBytes)
	}
}

func TestCopyBelowFollowsThePolicy(t *testing.T) {
	for policy, measured := range map[CopyPolicy]bool{CopyAuto: true, CopyAvoid: false} {
		if got := newFixture(t).start(Options{Copy: policy}).dial().Limits().CopyBelow; (got > 0) != measured {
			t.Errorf("%s: %d", policy, got)
		}
	}
}
