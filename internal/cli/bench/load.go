package bench

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// Run loads the backend at socket. If ctx ends first, the result is of the time
// until then.
func Run(ctx context.Context, socket string, o Options) (Result, error) {
	l, err := NewLoad(ctx, socket, o)
	if err != nil {
		return Result{}, err
	}
	if err := l.Measure(ctx, o.Warmup, o.Duration); err != nil {
		l.vm.Close()
		return Result{}, err
	}
	return l.Take(), l.Close()
}

// Load stays attached between measurements, so that several backends can take
// short turns.
type Load struct {
	vm      *frontend.VM
	threads []*thread
	options Options
	tally   tally
}

// NewLoad attaches to the backend at socket.
func NewLoad(ctx context.Context, socket string, o Options) (*Load, error) {
	vm, threads, err := attach(ctx, socket, o)
	if err != nil {
		return nil, err
	}
	return &Load{vm: vm, threads: threads, options: o}, nil
}

// Measure warms the backend up, and then adds to the result.
func (l *Load) Measure(ctx context.Context, warmup, duration time.Duration) error {
	if warmup > 0 {
		if err := l.run(ctx, warmup); err != nil {
			return err
		}
	}
	backend := l.vm.Conn().PeerPID()
	before, start := CPUTime(backend), time.Now()
	if err := l.run(ctx, duration); err != nil {
		return err
	}
	elapsed := time.Since(start)
	l.tally.add(l.threads, elapsed, CPUTime(backend)-before)
	return nil
}

// Take returns the result so far, and starts the next.
func (l *Load) Take() Result {
	r := l.tally.summarize(l.options)
	l.tally = tally{}
	return r
}

// Close stops the rings and leaves.
func (l *Load) Close() error {
	defer l.vm.Close()
	return l.vm.Stop()
}

func (l *Load) run(ctx context.Context, duration time.Duration) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs := make([]error, len(l.threads))
	var running sync.WaitGroup
	for i, t := range l.threads {
		running.Go(func() {
			if errs[i] = t.run(ctx, duration); errs[i] != nil {
				cancel()
			}
		})
	}
	running.Wait()
	return cmp.Or(errs...)
}
