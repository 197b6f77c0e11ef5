//go:build e2e

package lab

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The workers sleep between requests, so a wake-up that is lost stops the load. Name a
// sidecar that was built with -race in VBR_BINARY to check their locking too.
func TestWorkersShareAQueueWhenTheTargetGrantsFewer(t *testing.T) {
	rig.OnlyInSoak(t)
	for _, c := range []struct {
		name      string
		transport rig.Transport
		flags     []string
	}{
		{"rdma", rig.RDMA, nil},
		{"rdma with copies", rig.RDMA, []string{"--reg-modes", "bounce"}},
		{"tcp", rig.TCP, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			const size = units.MiB
			subsystem := rig.NewSubsystem(t)
			namespace := subsystem.AddNamespace(rig.NamespaceOptions{Size: size})
			port := subsystem.AddPort(c.transport, rig.IPv4)
			disk := faultrig.Start(t, append(c.flags, "--target", port.URL(), "--workers", "2", "--poll", "never", "--io-timeout", "1h", "--reconnect-delay", "100ms")...)
			load := disk.StartLoad(loadtest.Load{Seed: 1, Length: size, Depth: 4, MaxSize: 32 * units.KiB})
			// Each change drops the controller. One of the queues is the control queue.
			for _, queues := range []int{2, 128} {
				before := disk.Now().Reconnects
				subsystem.Set("attr_qid_max", queues)
				disk.Until("a new controller", func(s control.Status) bool { return s.Reconnects > before && s.LivePaths() == 1 })
				load.Advance(uint64(rig.Count(200, 5000)))
			}
			load.Finish(namespace)
			if log := disk.Log(); !strings.Contains(log, "workers share") || strings.Contains(log, "DATA RACE") {
				t.Errorf("want a controller with a shared queue, and no race:\n%s", log)
			}
		})
	}
}
