// Package reactor runs pollers on a few threads, which poll for as long as that pays off
// and then sleep. It knows neither virtio nor NVMe.
package reactor

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// The ends of the range of [Options.Poll].
const (
	PollNever  time.Duration = -1
	PollAlways               = block.Forever
)

const maxWorkers = 256

// Options configure a [Pool].
type Options struct {
	Workers int           // 0 is one for every four CPUs, and at most four
	CPUs    []int         // that confine them; with as many as Workers, each gets its own
	Poll    time.Duration // the longest that one looks for work before it sleeps; 0 adapts
	Logger  *zap.Logger
}

// Pool is a set of workers. Each runs only while somebody has acquired it.
type Pool struct {
	options Options
	pacer   pacer // as each worker starts with it

	mu      sync.Mutex
	workers []*Worker // nil where none runs
}

// NewPool checks the options, and starts no thread.
func NewPool(o Options) (*Pool, error) {
	if err := checkCPUs(o.CPUs); err != nil {
		return nil, err
	}
	if o.Workers < 0 || o.Workers > maxWorkers {
		return nil, fmt.Errorf("%d workers are impossible: choose 1 to %d, or 0 for the default", o.Workers, maxWorkers)
	}
	if o.Workers == 0 {
		o.Workers = min(max(cmp.Or(len(o.CPUs), runtime.NumCPU())/4, 1), 4)
	}
	o.Logger = cmp.Or(o.Logger, zap.NewNop())
	return &Pool{options: o, pacer: newPacer(o.Poll, sleepCost), workers: make([]*Worker, o.Workers)}, nil
}

// Size is the most workers that the pool runs.
func (p *Pool) Size() int { return len(p.workers) }

// AlwaysPolls tells whether its workers never sleep.
func (p *Pool) AlwaysPolls() bool { return p.options.Poll == PollAlways }

// Acquire returns the worker with the fewest users, other than those that the caller has
// already, which must be fewer than Size. It starts the worker if need be.
func (p *Pool) Acquire(have []*Worker) (*Worker, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	best := slices.Index(p.workers, nil)
	if best >= 0 {
		cpus := p.options.CPUs
		if len(cpus) == len(p.workers) {
			cpus = cpus[best : best+1]
		}
		w, err := startWorker(p, cpus)
		if err != nil {
			return nil, err
		}
		p.workers[best] = w
	} else {
		for i, w := range p.workers {
			if !slices.Contains(have, w) && (best < 0 || w.users < p.workers[best].users) {
				best = i
			}
		}
	}
	p.workers[best].users++
	return p.workers[best], nil
}

// Release undoes Acquire, after the caller has removed its poller. The last user ends the worker.
func (p *Pool) Release(w *Worker) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if w.users--; w.users == 0 {
		p.workers[slices.Index(p.workers, w)] = nil
		w.stop()
	}
}
