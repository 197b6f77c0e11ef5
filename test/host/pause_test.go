//go:build e2e

package host

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

func TestAPauseFailsNoWriteBehindAFenceThatOutlastsTheStopTimeout(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--stop-timeout", "50ms", "--fence-time", "3")
	lost := target.holdFirst(isFakeWrite)
	first := disk.Begin(0, frontend.TypeWrite, 0, 'a')
	target.await(lost)
	target.ports[0].Cut()
	disk.Must(first.Wait())

	fenced := disk.Begin(0, frontend.TypeWrite, 0, 'b')
	disk.Expect(1, 0) // overtakes it
	disk.Until("the write to wait for the fence", func(s control.Status) bool { return s.FenceWaits > 0 })
	disk.Must(disk.VM.Stop())
	disk.Must(disk.VM.Start())
	disk.Must(fenced.Wait())
	disk.Expect(0, 'b')
}
