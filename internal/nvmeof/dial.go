package nvmeof

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Transports is how to reach targets of either kind.
type Transports struct {
	RDMA interface {
		Dialer(host string, port uint16) nvme.Dialer
	}
	TCP nvmetcp.Options
}

// Dialer is for any URL but a null disk's.
func (t Transports) Dialer(u URL) nvme.Dialer {
	if u.Transport == RDMA {
		return t.RDMA.Dialer(u.Host, u.Port)
	}
	return nvmetcp.New(u.Host, u.Port, t.TCP)
}
