package reactor

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestConfinementFollowsAWorkerToAnotherThread(t *testing.T) {
	affinity := func(id int) (set unix.CPUSet) {
		if err := unix.SchedGetaffinity(id, &set); err != nil {
			t.Error(err)
		}
		return set
	}
	all, cpu := affinity(0), 0
	for !all.IsSet(cpu) {
		cpu++
	}
	var th thread
	if err := th.confine([]int{cpu}); err != nil {
		t.Fatal(err)
	}
	first, release := th.id, make(chan struct{})
	defer close(release)
	// Goroutines take threads for themselves, until one has got ours.
	th.yieldNow(func() {
		for unix.Gettid() == first {
			locked := make(chan struct{})
			go func() {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				close(locked)
				<-release
			}()
			<-locked
		}
	})
	if own := affinity(0); th.id != unix.Gettid() || own.Count() != 1 || !own.IsSet(cpu) || affinity(first) != all {
		t.Errorf("the worker may run on %d CPUs, and its old thread on %v", own.Count(), affinity(first))
	}
}
