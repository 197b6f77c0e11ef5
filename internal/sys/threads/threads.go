// Package threads finds out how many threads the process may have, and secures them.
// The Go runtime crashes when the kernel refuses it one.
package threads

import (
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const unlimited = 1 << 30

// Allowed is the most threads that the process can have at present, under its
// user's RLIMIT_NPROC and the pids.max of its cgroups. It is about a billion if
// neither is known.
func Allowed() int {
	self, err := procfs.Self()
	if err != nil {
		return unlimited
	}
	groups, _ := self.Cgroups()
	free := freeInCgroups("/sys/fs/cgroup", groups)
	own, _ := self.Stat()
	return min(free+own.NumThreads, leftByOthers(self))
}

// leftByOthers is the user's limit, less the threads of that user's other processes.
func leftByOthers(self procfs.Proc) int {
	var limit unix.Rlimit
	uid := uint64(os.Getuid())
	if uid == 0 || unix.Getrlimit(unix.RLIMIT_NPROC, &limit) != nil || limit.Cur > unlimited {
		return unlimited
	}
	free := int(limit.Cur)
	processes, _ := procfs.AllProcs()
	for _, p := range processes {
		if status, err := p.NewStatus(); err == nil && status.UIDs[0] == uid && p.PID != self.PID {
			stat, _ := p.Stat()
			free -= stat.NumThreads
		}
	}
	return free
}

func freeInCgroups(mount string, groups []procfs.Cgroup) int {
	free := unlimited
	for _, group := range groups {
		root := mount
		if slices.Contains(group.Controllers, "pids") {
			root += "/pids" // cgroup v1
		} else if group.HierarchyID != 0 {
			continue
		}
		for dir := path.Clean("/" + group.Path); ; dir = path.Dir(dir) {
			if limit, ok := readNumber(path.Join(root, dir, "pids.max")); ok {
				used, _ := readNumber(path.Join(root, dir, "pids.current"))
				free = min(free, limit-used)
			}
			if dir == "/" {
				break
			}
		}
	}
	return free
}

func readNumber(file string) (int, bool) {
	text, _ := os.ReadFile(file)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return n, err == nil
}

// Secure makes the runtime start threads until n goroutines can each have one. It
// keeps idle threads for good, so other processes under the same limit can no longer
// take them.
func Secure(n int) {
	var started, ended sync.WaitGroup
	started.Add(n)
	for range n {
		ended.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			started.Done()
			started.Wait()
		})
	}
	ended.Wait()
}
