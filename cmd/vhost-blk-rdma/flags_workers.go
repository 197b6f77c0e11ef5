package main

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

const mostWorkers = 64

// workerFlags trade CPU for speed.
type workerFlags struct {
	count int
	cpus  cpuList
	poll  pollTime
}

func (f *workerFlags) register(fs *pflag.FlagSet) {
	fs.IntVar(&f.count, "workers", 0, "at most `N` threads for I/O (default one for every four CPUs, up to 4)")
	fs.Var(&f.cpus, "cpus", "run them on the CPUs in `LIST`, such as 2,4-7")
	fs.Var(&f.poll, "poll", "spin for work for at most `TIME`; or auto, never, always")
}

// workers is known before any VM attaches, since each has a queue on every path.
func (f *workerFlags) workers() (int, error) {
	switch {
	case f.count < 0 || f.count > mostWorkers:
		return 0, usage.Errorf("--workers takes 1 to %d, not %d", mostWorkers, f.count)
	case f.count > 0:
		return f.count, nil
	case len(f.cpus) > 0:
		return min(len(f.cpus), 4), nil
	}
	return min(max(runtime.NumCPU()/4, 1), 4), nil
}

// cpuList is a flag in the kernel's format for lists of CPUs.
type cpuList []int

func (l *cpuList) Set(text string) error {
	const mostCPUs = 1024 // in an affinity mask
	if strings.Count(text, ",") >= mostCPUs {
		return fmt.Errorf("list at most %d CPUs or ranges, such as 2,4-7", mostCPUs)
	}
	var listed [mostCPUs]bool
	*l = nil
	for part := range strings.SplitSeq(text, ",") {
		from, to, ranged := strings.Cut(part, "-")
		if !ranged {
			to = from
		}
		first, errFirst := strconv.Atoi(strings.TrimSpace(from))
		last, errLast := strconv.Atoi(strings.TrimSpace(to))
		if errFirst != nil || errLast != nil || first > last || last >= mostCPUs {
			return fmt.Errorf("use CPU numbers below %d and ranges of them, such as 2,4-7", mostCPUs)
		}
		for cpu := first; cpu <= last; cpu++ {
			if !listed[cpu] {
				*l, listed[cpu] = append(*l, cpu), true
			}
		}
	}
	return nil
}

func (l cpuList) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint([]int(l)), "[]"), " ", ",")
}

func (cpuList) Type() string { return "list" }

// pollTime is a flag for [vhostuser.Options.Poll].
type pollTime time.Duration

var pollWords = map[string]time.Duration{"auto": 0, "never": vhostuser.PollNever, "always": vhostuser.PollAlways}

func (p *pollTime) Set(text string) error {
	d, known := pollWords[strings.ToLower(strings.TrimSpace(text))]
	if !known {
		var err error
		if d, err = units.ParseDuration(text); err != nil {
			return errors.New("use auto, never, always, or a time such as 50us")
		} else if d == 0 {
			d = vhostuser.PollNever
		}
	}
	*p = pollTime(d)
	return nil
}

func (p pollTime) String() string {
	for word, d := range pollWords {
		if d == time.Duration(p) {
			return word
		}
	}
	return time.Duration(p).String()
}

func (pollTime) Type() string { return "time" }
