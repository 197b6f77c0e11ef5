package nvme

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// wantPath checks which link carries a read.
func (b *bed) wantPath(name string) {
	b.t.Helper()
	clear(b.commands)
	if b.quickly(request(block.OpRead, 0, 512)); b.commands[name] != 1 {
		b.t.Fatalf("want a read on %s, got %v", name, b.commands)
	}
}

func TestPathPreference(t *testing.T) {
	b := newBed(t, "tcp", "rdma").open()
	rdma := b.links[1]
	b.wantPath("port1")
	for _, c := range []struct {
		state faketarget.ANAState
		want  string
	}{{faketarget.NonOptimized, "port0"}, {faketarget.Optimized, "port1"}, {faketarget.Inaccessible, "port0"}, {faketarget.Optimized, "port1"}} {
		rdma.port.SetState(c.state)
		b.notify()
		b.wantPath(c.want)
	}

	rdma.refusing = true
	rdma.cut()
	b.wantPath("port0")
	if s := b.host.Status(); s.State != StateDegraded || !s.Paths[0].Active || s.Paths[1].Error == "" {
		t.Errorf("status: %+v", s)
	}
	b.wait(time.Minute)
	rdma.refusing = false
	b.wait(DefaultReconnectDelay + 200*time.Millisecond)
	b.wantPath("port1")
	if n := b.logs.FilterMessageSnippet("cannot connect").Len(); n != 1 {
		t.Errorf("one outage logged %d failed attempts", n)
	}
}

func TestBalancing(t *testing.T) {
	for _, way := range []string{"fast", "refused", "scattered"} {
		for roundRobin, want := range map[bool]int{false: 19, true: 10} {
			b := newBed(t, "rdma", "rdma")
			b.options.RoundRobin = roundRobin
			for _, l := range b.links {
				l.refusesWhole = func() bool { return way == "refused" }
				l.limits.CopyBelow = 4096 // one command for each request
			}
			b.open().links[0].hanging = true
			for range 20 {
				req := request(block.OpRead, 0, 512)
				if way == "scattered" {
					req.Segments = []block.Segment{{Data: make([]byte, 256)}, {Data: make([]byte, 256)}}
				}
				b.submit(req)
				b.wait(20 * time.Millisecond)
			}
			if got := b.commands["port1"]; got != want {
				t.Errorf("%s, round robin %v: the healthy path got %d of 20 reads, want %d", way, roundRobin, got, want)
			}
		}
	}
}

func TestASilentPathIsDroppedByKeepAlive(t *testing.T) {
	b := newBed(t, "rdma", "tcp").open()
	b.links[0].silent = true
	if err := b.takes(DefaultKeepAlive*3/2, write(0)); err != nil {
		t.Error(err)
	}
	b.wantLog("keep-alive")
}

func TestAHungPathTimesOutAndRanksLast(t *testing.T) {
	b := newBed(t, "rdma", "tcp")
	b.options.IOTimeout = time.Second
	b.open().links[0].hanging = true
	if err := b.takes(time.Second, write(0)); err != nil || b.host.Status().Timeouts != 1 {
		t.Errorf("%v; %+v", err, b.host.Status())
	}
	b.links[0].hanging = false
	b.wait(time.Second)
	b.wantPath("port1")
	b.wait(3 * time.Second)
	b.wantPath("port0")
}

func TestWaitingForAPath(t *testing.T) {
	down := func(adjust func(*Options)) *bed {
		b := newBed(t, "rdma")
		adjust(&b.options)
		b.open().links[0].refusing = true
		b.links[0].cut()
		return b
	}
	b, req := down(func(*Options) {}), write(0)
	if b.submit(req); b.work(30*time.Minute, req) || b.host.Status().State != StateWaiting {
		t.Errorf("by default a request must wait: %v", req.Err)
	}
	if b.links[0].refusing = false; !b.work(3*time.Second, req) || req.Err != nil {
		t.Errorf("it did not resume: %v", req.Err)
	}

	b = down(func(o *Options) { o.FailTimeout = 3 * time.Second })
	wantError(t, b.takes(3*time.Second, write(0)), "--fast-io-fail-tmo")
	wantError(t, b.takes(0, write(8192)), "--fast-io-fail-tmo")
	b.links[0].refusing = false
	b.wait(3 * time.Second)
	b.wantPath("port0")

	b = down(func(o *Options) { o.LossTimeout = 7 * time.Second })
	wantError(t, b.takes(7*time.Second, write(0)), "no path")
	b.links[0].refusing = false
	if b.wait(time.Minute); b.host.Status().Paths[0].State != StateFailed {
		t.Errorf("the path was not given up: %+v", b.host.Status())
	}
	b.run(func() { _ = b.host.AddPath(simDialer{b.links[0], b.process}) })
	b.wait(time.Second)
	b.wantPath("port0")
}

func TestConnectLater(t *testing.T) {
	b := newBed(t, "rdma")
	b.options.ConnectLater, b.links[0].refusing = true, true
	if err := b.tryOpen(); err != nil || b.host.Status().State != StateConnecting {
		t.Fatal(err)
	}
	b.after(time.Minute, func() { b.links[0].refusing = false })
	var err error
	if b.run(func() { err = b.host.Ready(context.Background()) }); err != nil || b.host.Info().Size != 1<<30 {
		t.Errorf("%v; %+v", err, b.host.Info())
	}
}

func TestRemovingAPathDrainsIt(t *testing.T) {
	b := newBed(t, "rdma", "tcp").open()
	req := write(0)
	b.submit(req)
	if err := b.host.RemovePath("rdma", "port0"); err != nil {
		t.Fatal(err)
	}
	wantError(t, b.host.RemovePath("tcp", "port1"), "last path")
	b.wait(3 * time.Second)
	b.wantPath("port1")
	if s := b.host.Status(); b.ended[req] == 0 || s.FencesRaised != 0 || len(s.Paths) != 1 || len(b.links[0].conns) != 0 {
		t.Errorf("status: %+v", s)
	}
}

func TestCancelDoesNotWaitForASilentPathThatIsBeingRemoved(t *testing.T) {
	for _, after := range []time.Duration{time.Millisecond, drainTime - cancelTime/2} {
		b, req := newBed(t, "rdma", "tcp").open(), write(0)
		b.links[0].silent = true
		b.submit(req)
		if err := b.host.RemovePath("rdma", "port0"); err != nil {
			t.Fatal(err)
		}
		b.wait(after)
		b.run(func() { b.queue.Cancel(func(*block.Request) bool { return true }) })
		if !b.work(cancelTime+100*time.Millisecond, req) {
			t.Errorf("a request that was canceled %v after the removal is still open", after)
		}
	}
}

func TestCancelSparesAHealthyController(t *testing.T) {
	for _, hanging := range []bool{false, true} {
		b, req := newBed(t, "rdma").open(), write(0)
		b.links[0].hanging = hanging
		for b.submit(req); b.links[0].conns[1].open[0] == nil; {
			b.wait(10 * time.Microsecond)
		}
		b.run(func() { b.queue.Cancel(func(*block.Request) bool { return true }) })
		canceled := hanging || b.host.Status().Durability == DurabilityFlush // which a canceled write does not wait for
		if !b.work(time.Second, req) || errors.Is(req.Err, block.ErrCanceled) != canceled || (len(b.host.Status().Fences) == 1) != hanging {
			t.Errorf("hanging %v: %v; %+v", hanging, req.Err, b.host.Status())
		}
	}
}

func TestAControllerWithFewerQueuesServesEveryWorker(t *testing.T) {
	for _, granted := range []uint16{1, 2, 3} {
		b := newBed(t, "tcp")
		b.options.Queues = 4
		b.open().subsystem.IOQueues = granted
		b.links[0].cut()
		b.wait(time.Second)
		workers := []*bed{b}
		for range 3 {
			w := *b
			w.waiter, _ = b.process.NewSleeper()
			w.queue, _ = b.host.OpenQueue(w.waiter)
			workers = append(workers, &w)
		}
		var reqs []*block.Request
		for i, w := range workers {
			reqs = append(reqs, filled(uint64(i)*4096, byte('a'+i)))
			w.submit(reqs[i])
		}
		for i, w := range workers {
			if !w.work(time.Second, reqs[i]) || reqs[i].Err != nil || b.ns.Read(uint64(i)*4096, 512)[0] != byte('a'+i) {
				t.Errorf("with %d queues, worker %d: %v; %+v", granted, i, reqs[i].Err, b.host.Status())
			}
		}
	}
}

func TestTheANALogIsReadOnlyAsFarAsItGoes(t *testing.T) {
	for _, groupsBefore := range []int{0, 300, 4095} {
		for _, p := range []faketarget.Personality{faketarget.SPDK, faketarget.OldSPDK} {
			b := newBed(t, "tcp")
			b.subsystem.Personality, b.subsystem.MDTS, b.subsystem.OtherANAGroups = p, 5, groupsBefore
			b.links[0].port.SetState(faketarget.NonOptimized)
			if got := b.open().host.Status().Paths[0].ANA; got != "non-optimized" {
				t.Errorf("%s, after %d groups: %s", p.Firmware, groupsBefore, got)
			}
		}
	}
}
