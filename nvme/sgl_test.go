package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

func TestARefusalThatOutlastsSGLListsFailsTheRequest(t *testing.T) {
	for transport, wantRetries := range map[string]uint64{"rdma": 2, "tcp": 0} {
		b := newBed(t, transport)
		b.links[0].limits.Descriptors = 2
		b.open().links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
			if queue != 0 && e.Opcode() == spec.IORead {
				return spec.StatusInvalidField | spec.DoNotRetry
			}
			return spec.StatusOK
		}
		req := request(block.OpRead, 0, 8192)
		req.Segments = []block.Segment{{Data: make([]byte, 4096)}, {Data: make([]byte, 4096)}}
		if took, err := b.do(req); err == nil || took > time.Second || b.host.Status().Retries > wantRetries {
			t.Errorf("over %s it took %v and %d retries, and returned %v", transport, took, b.host.Status().Retries, err)
		}
	}
}
