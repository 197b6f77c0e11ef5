package reactor

import (
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

// yieldInterval is well within the 10 ms after which the runtime preempts.
const yieldInterval = 2 * time.Millisecond

// thread is a worker's dealings with the runtime and the kernel's scheduler.
type thread struct {
	nextYield time.Duration

	// Of a worker that is confined, and so locked to its thread. That ends with the
	// worker, and its affinity with it.
	id        int
	cpus, all unix.CPUSet
}

// confine keeps the calling goroutine on the given CPUs.
func (t *thread) confine(cpus []int) error {
	for _, cpu := range cpus {
		t.cpus.Set(cpu)
	}
	runtime.LockOSThread()
	t.id = unix.Gettid()
	if err := unix.SchedGetaffinity(0, &t.all); err != nil {
		return err
	}
	return unix.SchedSetaffinity(0, &t.cpus)
}

// yield keeps the runtime from preempting a busy worker, if it is called often.
func (t *thread) yield() {
	if now := now(); now >= t.nextYield {
		t.nextYield = now + yieldInterval
		t.yieldNow(poller.Yield)
	}
}

// yieldNow lets go of a locked thread meanwhile, or the goroutine would make a round
// trip through another. It nearly always gets the same one back.
func (t *thread) yieldNow(yield func()) {
	if t.id == 0 {
		yield()
		return
	}
	runtime.UnlockOSThread()
	yield()
	runtime.LockOSThread()
	if id := unix.Gettid(); id != t.id {
		_ = unix.SchedSetaffinity(t.id, &t.all)
		_ = unix.SchedSetaffinity(0, &t.cpus)
		t.id = id
	}
}

func checkCPUs(cpus []int) error {
	var allowed unix.CPUSet
	if len(cpus) == 0 || unix.SchedGetaffinity(0, &allowed) != nil {
		return nil
	}
	for _, cpu := range cpus {
		if cpu < 0 || !allowed.IsSet(cpu) {
			return fmt.Errorf("this process may not run on CPU %d: choose from those that `taskset -cp $$` lists", cpu)
		}
	}
	return nil
}
