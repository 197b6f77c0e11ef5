package bench

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"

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
	return NewLoadThrough(dialSocket(ctx, socket), o)
}

// NewLoadThrough attaches to a backend that need not have a path.
func NewLoadThrough(dial Dialer, o Options) (*Load, error) {
	vm, threads, err := attach(dial, o)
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
	before, start := l.backendCPU(), time.Now()
	if err := l.run(ctx, duration); err != nil {
		return err
	}
	elapsed := time.Since(start)
	l.tally.add(l.threads, elapsed, l.backendCPU()-before)
	return nil
}

// backendCPU leaves out the load's own threads, where they share the backend's process.
func (l *Load) backendCPU() time.Duration {
	if !l.threads[0].inBackend {
		return CPUTime(l.vm.Conn().PeerPID())
	}
	total := clock(unix.CLOCK_PROCESS_CPUTIME_ID)
	for _, t := range l.threads {
		total -= t.cpu
	}
	return total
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
