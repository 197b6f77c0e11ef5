package meter

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

type manualQueue struct {
	block.Queue
	ended []*block.Request
}

func (*manualQueue) Submit([]*block.Request) {}
func (*manualQueue) Arm() time.Duration      { return block.Forever }

func (m *manualQueue) Poll(done []*block.Request) int {
	defer func() { m.ended = nil }()
	return copy(done, m.ended)
}

func openManual() (dev *Layer, q block.Queue, end func(...*block.Request)) {
	below := new(manualQueue)
	dev = New()
	q = dev.OpenQueue(below, nil)
	return dev, q, func(reqs ...*block.Request) {
		below.ended = reqs
		q.Poll(make([]*block.Request, len(reqs)))
	}
}

func TestTheOldestRequestsAgeIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 0))
		dev, q, end := openManual()
		var open []*block.Request
		submitted := map[*block.Request]time.Time{}
		for range 5000 {
			if random.IntN(5) < 2 {
				batch := []*block.Request{{}, {}}[:1+random.IntN(2)]
				for _, r := range batch {
					open, submitted[r] = append(open, r), time.Now()
				}
				q.Submit(batch)
			} else if len(open) > 0 {
				i := random.IntN(len(open))
				end(open[i])
				open = slices.Delete(open, i, i+1)
			}
			q.Arm()
			time.Sleep(time.Duration(random.IntN(2) * random.IntN(int(time.Second))))
			least, most := time.Duration(0), time.Duration(0)
			if len(open) > 0 {
				least = time.Since(submitted[open[0]])
				most = least + cohortTime
			}
			if got := dev.Oldest(); got < least || got > most {
				t.Fatalf("the oldest is %v old, want %v", got, least)
			}
		}
	})
}

func TestAWorkerThatNeverSleepsIsNotTakenForStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, q, end := openManual()
		req := new(block.Request)
		q.Submit([]*block.Request{req})
		for range 3 * idlePolls {
			end()
		}
		if time.Sleep(time.Minute); dev.Oldest() != time.Minute {
			t.Errorf("with a request open: %v", dev.Oldest())
		}
		end(req)
		for range idlePolls {
			end()
		}
		if dev.Oldest() != 0 {
			t.Errorf("with none: %v", dev.Oldest())
		}
	})
}

func TestSlowAndFailedRequestsAreRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, q, end := openManual()
		run := func(took time.Duration, change func([]*block.Request)) {
			reqs := []*block.Request{{Offset: 1, Waits: block.Waits{9, 9, 9, 9}}, {Offset: 2}, {Offset: 3}}
			q.Submit(reqs)
			time.Sleep(took)
			change(reqs)
			end(reqs...)
		}
		broken, unchanged := errors.New("broken"), func([]*block.Request) {}
		run(SlowTime-1, unchanged)
		run(0, func(r []*block.Request) { r[0].Err, r[1].Err = block.ErrCanceled, broken })
		run(time.Second, unchanged)
		run(3*time.Second, func(r []*block.Request) { r[2].Waits.Add(block.WaitFence, 2*time.Second) })

		got, slow := dev.Incidents()
		if len(got) != 3 || slow != 6 {
			t.Fatalf("%d slow requests in %+v", slow, got)
		}
		if i := got[0]; i.Offset != 2 || i.Requests != 1 || !errors.Is(i.Err, broken) {
			t.Errorf("the failure: %+v", i)
		}
		if i := got[1]; i.Requests != 5 || i.Took != 3*time.Second || i.Storage() != i.Took {
			t.Errorf("slow storage: %+v", i)
		}
		if i := got[2]; i.Offset != 3 || i.Requests != 1 || i.Storage() != time.Second {
			t.Errorf("the fence: %+v", i)
		}

		for range 3 * mostIncidents {
			time.Sleep(time.Minute)
			run(SlowTime, unchanged)
		}
		if got, _ = dev.Incidents(); len(got) != mostIncidents || got[0].Took != 3*time.Second || time.Since(got[mostIncidents-1].Ended) != 0 {
			t.Errorf("%d incidents, from %+v to %+v", len(got), got[0], got[len(got)-1])
		}
	})
}
