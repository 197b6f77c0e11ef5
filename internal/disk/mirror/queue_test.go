package mirror

import (
	"errors"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/blockio"
)

// silent is storage that answers nothing.
type silent struct {
	block.Queue
	got int
}

func (s *silent) Submit(reqs []*block.Request)   { s.got += len(reqs) }
func (*silent) Poll([]*block.Request) int        { return 0 }
func (*silent) Cancel(func(*block.Request) bool) {}

func TestACanceledWriteThatWaitsForTheWindowIsNeverSent(t *testing.T) {
	m, below := &Mirror{Options: Options{Pacer: blockio.NewPacer()}, ctx: t.Context()}, new(silent)
	q := m.OpenQueue(below, nil)
	open, waiting := &block.Request{Op: block.OpWrite, Length: window}, &block.Request{Op: block.OpWrite, Length: 512}
	q.Submit([]*block.Request{open, waiting})
	q.Cancel(func(*block.Request) bool { return true })
	var done [2]*block.Request
	if n := q.Poll(done[:]); below.got != 1 || n != 1 || done[0] != waiting || !errors.Is(waiting.Err, block.ErrCanceled) {
		t.Errorf("storage got %d writes, and %d ended; the second has %v", below.got, n, waiting.Err)
	}
}
