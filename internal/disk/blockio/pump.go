package blockio

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

// pump is the goroutine that runs a queue for its callers.
type pump struct {
	queue block.Queue
	epoll *poller.Poller
	ended chan struct{}

	mu       sync.Mutex
	incoming []*block.Request
	open     map[*block.Request]chan struct{} // closed when the request has ended
	canceled map[*block.Request]bool
	closing  bool
}

func startPump(dev block.Device) (*pump, error) {
	epoll, err := poller.New()
	if err != nil {
		return nil, err
	}
	p := &pump{epoll: epoll, ended: make(chan struct{}), open: map[*block.Request]chan struct{}{}, canceled: map[*block.Request]bool{}}
	if p.queue, err = dev.OpenQueue(epoll); err != nil {
		return nil, errors.Join(err, epoll.Close())
	}
	go p.run()
	return p, nil
}

func (p *pump) tell(change func()) {
	p.mu.Lock()
	change()
	p.mu.Unlock()
	p.epoll.Wake()
}

// do returns only when nothing touches the request's memory any more.
func (p *pump) do(ctx context.Context, r *block.Request) error {
	done, limit := make(chan struct{}), time.NewTimer(Timeout)
	defer limit.Stop()
	p.tell(func() { p.incoming, p.open[r] = append(p.incoming, r), done })
	cause := ErrTimeout
	select {
	case <-done:
		return r.Err
	case <-ctx.Done():
		cause = context.Cause(ctx)
	case <-limit.C:
	}
	p.tell(func() { p.canceled[r] = true })
	if <-done; errors.Is(r.Err, block.ErrCanceled) {
		return cause
	}
	return r.Err
}

func (p *pump) run() {
	defer close(p.ended)
	var done [32]*block.Request
	for p.takeCalls() {
		n := p.queue.Poll(done[:])
		p.mu.Lock()
		for _, r := range done[:n] {
			close(p.open[r])
			delete(p.open, r)
		}
		p.mu.Unlock()
		if n == 0 {
			if wait := p.queue.Arm(); wait > 0 {
				p.epoll.Wait(wait)
			}
		}
	}
	_ = p.queue.Close()
	_ = p.epoll.Close()
}

func (p *pump) takeCalls() (goOn bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.incoming) > 0 {
		p.queue.Submit(p.incoming)
		p.incoming = p.incoming[:0]
	}
	if len(p.canceled) > 0 {
		p.queue.Cancel(func(r *block.Request) bool { return p.canceled[r] })
		clear(p.canceled)
	}
	return !p.closing
}

func (p *pump) close() {
	p.tell(func() { p.closing = true })
	<-p.ended
}
