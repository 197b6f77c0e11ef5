package nvme

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

var onlyProfile = flag.String("profile", "", "run the scripted tests on only this profile of the fake target")

// profile is the kind of target that [newBed] makes.
var profile = faketarget.NvmetProfile

// firstPassOnly matches the slow tests that choose their own targets, or need none.
const firstPassOnly = "^(TestSimulation|TestPlan|TestADrainWaitsForAWriteHoweverLate)"

// TestMain runs the tests once for each profile, so that no new test is left out.
func TestMain(m *testing.M) {
	flag.Parse()
	profiles := slices.DeleteFunc(slices.Clone(faketarget.Profiles), func(p faketarget.Profile) bool {
		return *onlyProfile != "" && p.Name != *onlyProfile
	})
	if len(profiles) == 0 {
		fmt.Fprintf(os.Stderr, "there is no profile named %q\n", *onlyProfile)
		os.Exit(2)
	}
	given := func(name string) string { return flag.Lookup(name).Value.String() }
	if given("test.fuzz")+given("test.bench")+given("test.list") != "" || given("test.run") == "TestSimulation$" {
		profiles = profiles[:1]
	}
	skip, code := strings.TrimPrefix(given("test.skip")+"|"+firstPassOnly, "|"), 0
	for _, profile = range profiles {
		if failed := m.Run(); failed != 0 {
			fmt.Printf("the failures above were with -profile %s\n", profile.Name)
			code = failed
		}
		_ = flag.Set("test.skip", skip)
	}
	os.Exit(code)
}

// fenceTime is what a fence must last on the profile, with the default keep-alive timeout.
func fenceTime() time.Duration {
	step := time.Duration(profile.KeepAliveStep) * time.Millisecond
	return profile.Lingers((5*time.Second+step-1)/step*step) + 500*time.Millisecond
}

// longWait is for a time that only the host's own timers care about. Simulating it in
// full on one profile is enough.
func longWait(d time.Duration) time.Duration {
	if profile == faketarget.NvmetProfile {
		return d
	}
	return d / 10
}

// latestWrite is about how late a lost write can land on the profile, and still do no harm.
func latestWrite() time.Duration {
	if profile.Personality == faketarget.Linux {
		return 5 * time.Minute // or any time, since the host sees its controller end
	}
	return fenceTime() - 3*time.Second
}

func TestLongRequestsStayWithinTheTargetsLimits(t *testing.T) {
	const size = 3 << 20
	b := newBed(t, "rdma").open()
	unmap := request(block.OpWriteZeroes, 0, size)
	unmap.Flags = block.Unmap
	for _, req := range []*block.Request{unmap, request(block.OpWriteZeroes, 0, size), request(block.OpDiscard, 0, size)} {
		b.quickly(request(block.OpWrite, 0, size))
		b.quickly(req)
		read := request(block.OpRead, 0, size)
		if b.quickly(read); !bytes.Equal(read.Segments[0].Data, make([]byte, size)) {
			t.Errorf("the %v left data", req.Op)
		}
	}
	if s := b.host.Status(); s.Retries != 0 || s.Reconnects != 0 {
		t.Errorf("the target refused something: %+v", s.Counters)
	}
}

func TestALongANALogIsReadWithinItsEnd(t *testing.T) {
	// With 511 other groups the log ends just past a read of 16 KiB.
	for _, groups := range []int{0, 127, 510, 511, 512, 4095} {
		if profile.IgnoresANAOffset && groups > 127 {
			break // nvmet has at most 128
		}
		b := newBed(t, "rdma")
		b.subsystem.OtherANAGroups = groups
		b.links[0].port.SetState(faketarget.NonOptimized)
		if got := b.open().host.Status().Paths[0].ANA; got != "non-optimized" {
			t.Errorf("after %d groups: %s", groups, got)
		}
	}
}
