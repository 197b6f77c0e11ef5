package vhostuser

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/reactor"
)

// Group is what the servers of one VM's disks share: workers, and the mappings of guest
// memory. It holds neither while no front end is attached, so it needs no closing.
type Group struct {
	pool     *reactor.Pool
	mappings guestmem.Mappings
}

// NewGroup uses only Workers, CPUs, Poll and Logger of the options.
func NewGroup(o Options) (*Group, error) {
	pool, err := reactor.NewPool(reactor.Options{Workers: o.Workers, CPUs: o.CPUs, Poll: o.Poll, Logger: o.Logger})
	if err != nil {
		return nil, err
	}
	return &Group{pool: pool}, nil
}
