//go:build e2e

package host

import (
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestStatusTellsWhoIsSlow(t *testing.T) {
	type trouble func(*fakeStorage, *faultrig.Disk) (mend func())
	concurrently(t, map[string]trouble{
		"target": func(s *fakeStorage, _ *faultrig.Disk) func() { return s.Hold(isFakeWrite).Release },
		"path": func(s *fakeStorage, d *faultrig.Disk) func() {
			s.ports[0].Down()
			d.UntilLive(0)
			return s.ports[0].Up
		},
		"limit": func(s *fakeStorage, d *faultrig.Disk) func() {
			set := func(limit string) { rig.Run(s.t, d.Binary, "set", d.Socket, "--write-iops", limit) }
			set("1")
			for block := range uint64(40) {
				d.Begin(0, frontend.TypeWrite, 1+block, 'a')
			}
			return func() { set("off") }
		},
	}, func(t *testing.T, begin trouble) {
		cause := t.Name()[strings.LastIndex(t.Name(), "/")+1:]
		s := newFakeStorage(t, 1, nil)
		disk := s.start()
		mend := begin(s, disk)
		write := disk.Begin(0, frontend.TypeWrite, 0, 'a')
		status := disk.Until("the write to count as stuck", func(s control.Status) bool { return s.Oldest.Stuck })
		if shown := rig.Try(t, disk.Binary, "status", disk.Socket); status.Oldest.Cause != cause || shown.Code != 1 || !strings.Contains(shown.Stdout, "has been stuck for") {
			t.Errorf("%+v; exit code %d with:\n%s", status.Oldest, shown.Code, shown.Stdout)
		}
		mend()
		disk.Must(write.Wait())
		status = disk.Until("health", func(s control.Status) bool { return s.Healthy })
		if !slices.ContainsFunc(status.Incidents, func(i control.Incident) bool {
			return map[string]float64{"target": i.TargetSeconds, "path": i.PathSeconds, "limit": i.LimitSeconds}[cause] > 9
		}) {
			t.Errorf("the incidents are %+v", status.Incidents)
		}
		if lost := status.LastError.Message != ""; lost != (cause == "path") {
			t.Errorf("the last error is %+v", status.LastError)
		}
	})
}
