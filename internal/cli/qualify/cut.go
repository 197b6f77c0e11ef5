package qualify

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

var errCut = errors.New("qualify cut the connection on purpose")

// cuttablePath is a path whose admin queue fails on cue. The host then destroys the I/O
// queues with their commands in flight, as after a real fault. Those are not wrapped, so
// requests take the same route as in a sidecar.
type cuttablePath struct {
	nvme.Dialer
	cuts   atomic.Uint64
	waiter atomic.Pointer[block.Waiter] // of the path's control loop
}

func (p *cuttablePath) Dial(ctx context.Context, spec nvme.QueueSpec) (nvme.Conn, error) {
	conn, err := p.Dialer.Dial(ctx, spec)
	if err != nil || spec.ID != 0 {
		return conn, err
	}
	return &cuttableConn{Conn: conn, path: p, cuts: p.cuts.Load()}, nil
}

// cut fails the admin queues that exist now.
func (p *cuttablePath) cut() {
	p.cuts.Add(1)
	if w := p.waiter.Load(); w != nil {
		(*w).Wake()
	}
}

type cuttableConn struct {
	nvme.Conn
	path *cuttablePath
	cuts uint64 // before it was dialed
}

func (c *cuttableConn) isCut() bool { return c.path.cuts.Load() != c.cuts }

func (c *cuttableConn) Attach(w block.Waiter) error {
	c.path.waiter.Store(&w)
	return c.Conn.Attach(w)
}

func (c *cuttableConn) Arm() bool { return c.Conn.Arm() && !c.isCut() }

func (c *cuttableConn) Poll(done []nvme.Completion) (int, error) {
	if c.isCut() {
		return 0, errCut
	}
	return c.Conn.Poll(done)
}
