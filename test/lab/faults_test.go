//go:build e2e

package lab

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// faultSetup is a subtest: disks side by side, each with links of its own.
type faultSetup struct {
	name       string
	transports []rig.Transport
	disks      int
	plan       faultPlan // of each disk
	links      []*rig.Link
}

func numberFromEnv(t *testing.T, name string, otherwise int) uint64 {
	n, err := strconv.ParseUint(cmp.Or(os.Getenv(name), strconv.Itoa(otherwise)), 10, 64)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return n
}

// TestFaultRun breaks the kernel's target and the links to it under a verifying
// load, and checks what status says meanwhile. VBR_SEED picks another run, and
// VBR_FAULTS makes a soak with another least number of faults.
func TestFaultRun(t *testing.T) {
	seed, total := numberFromEnv(t, "VBR_SEED", 1), int(numberFromEnv(t, "VBR_FAULTS", rig.Count(0, 2000)))
	rdma := &faultSetup{name: "rdma", transports: []rig.Transport{rig.RDMA}, disks: 2}
	tcp := &faultSetup{name: "tcp", transports: []rig.Transport{rig.TCP}, disks: 1}
	both := &faultSetup{name: "both", transports: []rig.Transport{rig.RDMA, rig.TCP}, disks: 2}
	for _, s := range []*faultSetup{rdma, tcp, both} {
		s.plan = faultPlan{count: (total + 3*s.disks - 1) / (3 * s.disks), long: longFaults}
		if total == 0 {
			s.disks, s.plan.long = 1, nil
		}
		// A sidecar that has lost a device keeps all others open, and the kernel would
		// wait for it. So links outlive every sidecar, and one at a time loses devices.
		for range s.disks * len(s.transports) {
			s.links = append(s.links, rig.NewLink(t))
		}
	}
	if total == 0 {
		tcp.plan.long = []faultKind{longFaults[(seed-1)%uint64(len(longFaults))]}
	}
	var beside sync.WaitGroup
	defer beside.Wait()
	beside.Go(func() { tcp.run(t, seed) })
	rdma.run(t, seed+1000)
	both.run(t, seed+2000)
}

func (s *faultSetup) run(t *testing.T, seed uint64) {
	t.Run(s.name, func(t *testing.T) {
		times := &faultTimes{pauses: map[string][]time.Duration{}, spent: map[string]time.Duration{}}
		var disks sync.WaitGroup
		for i, links := range slices.Collect(slices.Chunk(s.links, len(s.transports))) {
			plan := s.plan
			plan.deleteDevice = i == 0 && s.transports[0] == rig.RDMA
			disks.Go(func() {
				t.Run(fmt.Sprint("disk", i), func(t *testing.T) {
					startFaultRun(t, seed+100*uint64(i), links, s.transports).follow(plan, times)
				})
			})
		}
		disks.Wait()
		times.log(t)
	})
}

func (r *faultRun) follow(plan faultPlan, times *faultTimes) {
	t := r.t
	if plan.deleteDevice {
		// After the first removal librdmacm keeps every other device open, with
		// two descriptors each. That happens once, and belongs in the baseline.
		r.suffer(deviceFault)
	}
	r.load.Advance(200)
	before := r.steadyUsage()

	faults := plan.draw(r.rng)
	for n, kind := range faults {
		if kind.long {
			// An earlier fault's fence would be a second cause.
			r.Until("the fences to end", func(s control.Status) bool { return len(s.Fences) == 0 })
			r.load.Advance(30)
		}
		start := time.Now()
		r.load.TakePause()
		r.suffer(kind)
		times.add(kind.name, r.load.TakePause(), time.Since(start))
		if (n+1)%100 == 0 {
			t.Logf("after %d faults: %+v", n+1, r.Usage())
		}
	}

	for _, p := range r.paths {
		r.setANA(p, "optimized")
	}
	r.untilMended()
	tally := r.watcher.Finish()
	report := r.load.Finish(r.namespace)
	after, status := r.ExpectNoGrowth(before), r.Now()
	if status.Errors != 0 || status.Reconnects == 0 || !status.Paths[0].Active {
		t.Errorf("%d errors and %d reconnects, and the paths are %+v", status.Errors, status.Reconnects, status.Paths)
	}
	t.Logf("%d faults, %d requests, %d MiB checked, %d reconnects, %d fences, %d writes held; status was right: %+v",
		len(faults), report.Requests, report.BytesChecked>>20, status.Reconnects, status.FencesRaised, status.FenceWaits, tally)
	t.Logf("usage went from %+v to %+v", before, after)
}

// suffer has one fault, and waits until the disk is well again.
func (r *faultRun) suffer(kind faultKind) {
	causes := slices.Clone(recoveryCauses)
	if kind.also != "" {
		causes = append(causes, kind.also)
	}
	r.watcher.Expect(kind.name, causes...)
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the fault was: %s", kind.name)
		}
	}()
	kind.inject(r, r.paths[r.rng.IntN(len(r.paths))])
	r.untilMended()
	r.load.Advance(30)
	r.watcher.UntilFlowing()
}

// faultTimes gathers the figures of a subtest's disks, by kind of fault.
type faultTimes struct {
	mu     sync.Mutex
	pauses map[string][]time.Duration
	spent  map[string]time.Duration
}

func (f *faultTimes) add(kind string, pause, spent time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pauses[kind] = append(f.pauses[kind], pause)
	f.spent[kind] += spent
}

func (f *faultTimes) log(t *testing.T) {
	for _, kind := range slices.Sorted(maps.Keys(f.pauses)) {
		pauses := slices.Sorted(slices.Values(f.pauses[kind]))
		t.Logf("%-14s %3d faults of %5.2f s each, median pause %5.2f s, longest %5.2f s", kind, len(pauses),
			f.spent[kind].Seconds()/float64(len(pauses)), pauses[len(pauses)/2].Seconds(), pauses[len(pauses)-1].Seconds())
	}
}
