package sidecar

import (
	"fmt"
	"runtime"
	"sync"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/threads"
)

const (
	// runtimeThreads run no goroutine of ours: the runtime's monitor, its template
	// for new threads, and two for signals.
	runtimeThreads = 4
	// waitingThreads may sit in system calls: for the network poller, the log, the
	// session, and the size watcher or a scrape.
	waitingThreads = 4
	// ampleThreads is the margin above which a limit needs no care.
	ampleThreads = 512

	threadsCure = "raise ulimit -u, or the service's TasksMax or LimitNPROC"
)

// threadBudget shares what a limit on threads allows among the file disks.
type threadBudget struct {
	mu    sync.Mutex
	taken int // for their system calls
	rings int // what the kernel may start for io_uring
}

// takeForFile returns how many system calls each worker may have under way on a
// file. Each takes a thread, and Go crashes if a limit denies it one. The threads of
// io_uring count against the limit too, so it is used only where there is ample room for them.
func (b *threadBudget) takeForFile(workers int, log *zap.Logger) (each int, ring bool, giveBack func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	each, err = b.share(workers, log)
	b.taken += workers * each
	var rings int
	if need := workers * localdisk.RingThreads; threads.Allowed() >= runtime.GOMAXPROCS(0)+b.taken+b.rings+need+ampleThreads {
		rings = need
	}
	b.rings += rings
	return each, rings > 0, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.taken, b.rings = b.taken-workers*each, b.rings-rings
	}, err
}

// checkJob refuses a job for whose system calls a limit leaves too few threads.
func (b *threadBudget) checkJob(disks int) error {
	const eachDisk = 48
	b.mu.Lock()
	defer b.mu.Unlock()
	if allowed, needed := threads.Allowed(), runtimeThreads+waitingThreads+runtime.GOMAXPROCS(0)+b.taken+disks*eachDisk; allowed < needed {
		return fmt.Errorf("a limit leaves this process %d threads, and the job needs %d; %s", allowed, needed, threadsCure)
	}
	return nil
}

func (b *threadBudget) share(workers int, log *zap.Logger) (int, error) {
	needed := func(procs, each int) int { return runtimeThreads + waitingThreads + b.taken + procs + workers*(1+each) }
	// Lowered first: on a large host, one garbage collection starts dozens of threads.
	procs := workers + 2
	usual := runtime.GOMAXPROCS(procs)
	allowed := threads.Allowed()
	if allowed >= needed(max(usual, procs), localdisk.MaxThreads)+ampleThreads {
		runtime.GOMAXPROCS(usual)
		return localdisk.MaxThreads, nil
	}
	least := needed(procs, 1)
	if allowed < least {
		return 0, fmt.Errorf("a limit leaves this process %d threads, and a file disk needs %d; %s", allowed, least, threadsCure)
	}
	// Half of what is spare stays for the other processes under the limit.
	each := min(1+(allowed-least)/2/workers, localdisk.MaxThreads)
	if each < localdisk.MaxThreads {
		log.Warn("a limit on threads slows the disk; "+threadsCure, zap.Int("allowed", allowed), zap.Int("requests_at_once", each*workers))
	}
	// Meanwhile the runtime may start one more for each P, and one for the poller.
	threads.Secure(needed(procs, each) - runtimeThreads - procs - 1)
	return each, nil
}
