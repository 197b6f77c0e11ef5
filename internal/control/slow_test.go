package control

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestAStuckRequestIsReportedWithItsCause(t *testing.T) {
	live := []Path{{State: StateLive}}
	for name, c := range map[string]struct {
		status Status
		want   string
	}{
		"a fence":                    {Status{Paths: live, Oldest: Oldest{Seconds: 10, Cause: nvme.WaitFence}}, nvme.WaitFence},
		"a hung target, and a limit": {Status{Paths: live, Oldest: Oldest{Seconds: 9, Cause: nvme.WaitTarget}, ThrottledNow: 9, InFlight: 10}, CauseTarget},
		"a limit, and a slow target": {Status{Paths: live, Oldest: Oldest{Seconds: 1, Cause: nvme.WaitTarget}, ThrottledNow: 1, InFlight: 10}, CauseLimit},
		"a limit on a file":          {Status{ThrottledNow: 9, InFlight: 10}, CauseLimit},
		"a hung file, and a limit":   {Status{ThrottledNow: 1, InFlight: 10}, CauseTarget},
	} {
		early, s := c.status, c.status
		early.State, s.State = StateLive, StateLive
		early.SetOldest(StuckTime - 1)
		s.SetOldest(StuckTime)
		early.Complete()
		s.Complete()
		if early.Health() != Healthy || s.Health() != Down || s.State != StateStuck || s.Oldest.Cause != c.want || !strings.Contains(s.Problems[0], causeTexts[c.want]) {
			t.Errorf("%s: %+v, and before that %+v", name, s, early)
		}
	}
}

func TestEveryCauseHasItsWords(t *testing.T) {
	for _, cause := range []string{nvme.WaitTarget, nvme.WaitRefused, nvme.WaitSpace, nvme.WaitFence, nvme.WaitCredit, nvme.WaitPath, nvme.WaitOwner} {
		if !slices.Contains(causes, cause) {
			t.Errorf("%s has none", cause)
		}
	}
}

func TestTheSlowestIncidentComesFirst(t *testing.T) {
	now := time.Date(2026, 1, 2, 3, 0, 0, 0, time.Local)
	var s Status
	s.SetIncidents([]meter.Incident{
		{Ended: now.Add(-time.Minute), Requests: 32, Op: block.OpWrite, Took: 20 * time.Second, Waits: block.Waits{block.WaitFence: 15000, block.WaitCredit: 1}},
		{Ended: now.Add(-2 * time.Second), Requests: 1, Op: block.OpRead, Took: time.Millisecond, Err: errors.New("media error")},
	}, 32)
	want := []string{
		"02:59:00 (1m00s ago): a write took 20 s: fence 15 s, target 5 s; 31 more like it",
		"02:59:58 (2 s ago): a read took 1 ms: target 1 ms; it failed: media error",
	}
	if got := s.describeIncidents(now); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
