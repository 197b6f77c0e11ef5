package rdmaclient

import (
	"flag"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakemlx5"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
)

var driver = flag.String("profile", "", "give the fake device the limits and quirks of this driver: mlx5, irdma or bnxt_re")

// newFixture has the device that -profile names, or a flawless one.
func newFixture(t testing.TB) *fixture { return newFixtureOn(t, *driver) }

// become makes the fixture's device one of a driver's.
func (f *fixture) become(driver string) {
	if driver != "" {
		profile := fakeverbs.Profiles[driver]
		if profile == nil {
			f.Fatalf("there is no profile %q", driver)
		}
		profile(f.nic)
	}
	f.machine.Adapters = []fakeverbs.Adapter{f.nic.Adapter()}
	if driver == "mlx5" {
		f.mlx5 = new(fakemlx5.Host)
		f.machine.Adapters[0].Open = f.mlx5.Wrap(f.nic.Open)
	}
}

// A test of windows or on-demand paging adds them to a device that has none, and so
// still runs against the rest of its driver's limits.
func withWindows(f *fixture) { f.nic.Flaws.WindowsMissing = false }
func withODP(f *fixture)     { f.nic.Info.ODP, f.nic.Info.ImplicitODP = true, true }

// withWhatItAsks is for a test that names a mode or a protection.
func withWhatItAsks(opts Options) func(*fixture) {
	return func(f *fixture) {
		implicit := slices.Contains(opts.Modes, ImplicitODP)
		if implicit || slices.Contains(opts.Modes, ODP) {
			withODP(f)
		}
		if implicit || opts.Protect == ProtectWindow {
			withWindows(f)
		}
	}
}

func (f *fixture) with(features ...func(*fixture)) *fixture {
	for _, add := range features {
		add(f)
	}
	return f
}

func TestWhatEachDriverGets(t *testing.T) {
	for driver, want := range map[string]DeviceStatus{
		"mlx5":    {RegMode: "odp", Protection: "window", ListKeys: true, MRShare: 32768},
		"irdma":   {RegMode: "bounce", Protection: "window", MRShare: 32768},
		"bnxt_re": {RegMode: "bounce", Protection: "region", MRShare: 8192},
	} {
		f := newFixtureOn(t, driver).with(limit(8 * mib)).start(Options{})
		f.dial().read(segment(f.addMemory(16*mib, 0), 0, page), 'a')
		s := f.client.Status().Devices[0]
		if got := (DeviceStatus{RegMode: s.RegMode, Protection: s.Protection, ListKeys: s.ListKeys, MRShare: s.MRShare}); got != want {
			t.Errorf("%s: got %+v, want %+v", driver, got, want)
		}
		if reports, err := probe(t.Context(), Options{}, f.machine); err != nil || reports[0].SelfTestError != "" ||
			(reports[0].ListKeys.Result == Works) != want.ListKeys || reports[0].Limits.MRShare != want.MRShare {
			t.Errorf("%s: the probe disagrees: %+v, %v", driver, reports, err)
		}
	}
}
