package nvme

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

var (
	simSeed   = flag.Uint64("seed", 0, "replay this seed of the simulation, with a trace")
	simSeeds  = flag.Uint64("seeds", 150, "how many seeds of the simulation to run")
	simTarget = flag.String("target", "", "simulate only this kind of target")
)

const (
	testNQN  = "nqn.2026-01.com.example:disk"
	testHost = "nqn.2026-01.com.example:host"
)

func kindsNamed(names ...string) []targetKind {
	return slices.DeleteFunc(slices.Clone(targetKinds), func(k targetKind) bool { return names[0] != "" && !slices.Contains(names, k.name) })
}

// TestSimulation checks, under faults, stops, crashes and rival VMs, that each request
// ends once and truthfully, that the target cannot reach its memory afterwards, that no
// write lands on a later one or on another volume, that none is lost with the power,
// and that no VM writes once another has.
func TestSimulation(t *testing.T) {
	first, last := uint64(1), *simSeeds
	if *simSeed != 0 {
		first, last = *simSeed, *simSeed
	} else if os.Getenv("VBR_SOAK") != "" {
		last = max(last, 60_000)
	}
	kinds := kindsNamed(*simTarget)
	if len(kinds) == 0 {
		t.Fatalf("there is no kind of target named %q", *simTarget)
	}
	totals := map[string]uint64{}
	for seed := first; seed <= last; seed++ {
		s := newScenario(seed, kinds, func(*Options) {})
		s.verbose = *simSeed != 0
		if err := s.run(); err != nil {
			t.Fatalf("%s: %v\nreplay with: go test ./nvme -run TestSimulation$ -target '%s' -seed %d", s.kind.name, err, *simTarget, seed)
		}
		for what, n := range s.totals {
			totals[what] += n
		}
	}
	t.Logf("%d seeds: %v", last-first+1, totals)
	for _, what := range []string{"fences", "writes held", "timeouts", "stalls", "migrations", "VMs displaced", "VMs lost"} {
		if last-first > 100 && totals[what] == 0 {
			t.Errorf("the seeds no longer reach any %s", what)
		}
	}
}

func TestSimulationRepeatsItself(t *testing.T) {
	for seed := range uint64(20) {
		a, b := newScenario(seed, targetKinds, func(*Options) {}), newScenario(seed, targetKinds, func(*Options) {})
		if _, _ = a.run(), b.run(); a.history != b.history || a.now != b.now {
			t.Errorf("seed %d ran two ways", seed)
		}
	}
}

func TestSimulationCatchesMissingSafeguards(t *testing.T) {
	for name, c := range map[string]struct {
		target, want string
		weaken       func(*Options)
	}{
		"no fences":         {"plain", "acknowledged", func(o *Options) { o.FenceTime = 1 }},
		"short fences":      {"plain", "acknowledged", func(o *Options) { o.FenceTime = 2 * o.KeepAlive }},
		"no state file":     {"plain", "acknowledged", func(o *Options) { o.StateFile = "" }},
		"no lock":           {"plain", "wrote after", func(o *Options) { o.SingleWriter = SingleWriterOff }},
		"no reservation":    {"persistent", "wrote after", func(o *Options) { o.SingleWriter = SingleWriterOff }},
		"no drain":          {"persistent", "acknowledged", func(o *Options) { o.HostID = "of the machine" }},
		"trust in FUA":      {"spdk", "acknowledged", func(o *Options) { o.FUA = FUATrust }},
		"a URL with a NSID": {"persistent", "another volume", func(o *Options) { o.Volume, o.NamespaceID = "", 1 }},
	} {
		caught := false
		for seed := uint64(1); seed < 2000 && !caught; seed++ {
			err := newScenario(seed, kindsNamed(c.target), c.weaken).run()
			caught = err != nil && strings.Contains(err.Error(), c.want)
		}
		if !caught {
			t.Errorf("with %s, no seed failed with %q", name, c.want)
		}
	}
}
