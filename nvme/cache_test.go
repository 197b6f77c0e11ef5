package nvme

import (
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// countFlushes counts those of the workers.
func (b *bed) countFlushes() (count *int) {
	count = new(int)
	b.links[0].executed = func(e *spec.SQE) {
		if e.Opcode() == spec.IOFlush {
			*count++
		}
	}
	return count
}

func TestFUAIsTrustedOnlyWhereItIsKnownToWork(t *testing.T) {
	unknown := faketarget.Personality{Model: "Array", IgnoresFUA: true}
	disguised := faketarget.SPDK
	disguised.Model = "Linux"
	for _, c := range []struct {
		faketarget.Personality
		fua   FUA
		cache bool
		want  string
	}{
		{faketarget.Linux, FUAAuto, true, DurabilityFUA}, {faketarget.Linux, FUAFlush, true, DurabilityFlush},
		{faketarget.Ceph, FUAAuto, true, DurabilityFlush}, {unknown, FUAAuto, true, DurabilityFlush}, {disguised, FUAAuto, true, DurabilityFlush},
		{faketarget.Personality{Model: "Array"}, FUATrust, true, DurabilityFUA}, {unknown, FUAAuto, false, DurabilityNoCache},
	} {
		for _, size := range []uint64{4096, 3 << 20} { // the fast path, and the other
			b := newBed(t, "rdma")
			b.subsystem.Personality, b.subsystem.VWC, b.options.FUA = c.Personality, c.cache, c.fua
			flushes := b.open().countFlushes()
			b.quickly(request(block.OpWrite, 0, size))
			if got := b.host.Status().Durability; got != c.want || b.ns.Unflushed() != 0 || (*flushes > 0) != (c.want == DurabilityFlush) {
				t.Errorf("%+v: %s, with %d flushes and %d blocks unflushed", c, got, *flushes, b.ns.Unflushed())
			}
		}
	}
}

func TestWritesShareAFlush(t *testing.T) {
	b := newBed(t, "rdma")
	b.subsystem.Personality = faketarget.SPDK
	flushes := b.open().countFlushes()
	var reqs []*block.Request
	for i := range uint64(100) {
		reqs = append(reqs, write(i*4096))
	}
	b.submit(reqs...)
	if b.wait(time.Second); len(b.ended) != 100 || *flushes > 25 || b.ns.Unflushed() != 0 {
		t.Errorf("%d writes ended after %d flushes", len(b.ended), *flushes)
	}
}

func TestAWriteIsSentAgainIfThePowerFailsBeforeItsFlush(t *testing.T) {
	b, once := newBed(t, "rdma", "tcp"), true
	b.subsystem.Personality = faketarget.SPDK
	b.open().links[0].executed = func(*spec.SQE) {
		if once {
			once = false
			b.after(0, b.rebootTarget)
		}
	}
	b.quickly(filled(0, 'n'))
	b.rebootTarget()
	b.wantBlock('n')
}

func TestCancelEndsWritesThatWaitForAFlush(t *testing.T) {
	b := newBed(t, "rdma")
	b.subsystem.Personality = faketarget.SPDK
	l, reqs := b.open().links[0], []*block.Request{write(0), write(4096), write(8192)}
	l.executed = func(*spec.SQE) { l.hanging = true } // for the first write's flush
	b.submit(reqs[0])
	b.wait(100 * time.Millisecond)
	l.executed, l.hanging = nil, false
	b.submit(reqs[1:]...)
	b.wait(100 * time.Millisecond)
	b.run(func() { b.queue.Cancel(func(r *block.Request) bool { return r == reqs[1] }) })
	if !b.work(10*time.Millisecond, reqs[1]) || !errors.Is(reqs[1].Err, block.ErrCanceled) || b.ended[reqs[0]] != 0 {
		t.Fatalf("only the second write must end, and at once: %v", reqs[1].Err)
	}
	b.run(func() { b.queue.Cancel(func(r *block.Request) bool { return r == reqs[0] }) })
	if b.wait(time.Second); !errors.Is(reqs[0].Err, block.ErrCanceled) || b.ended[reqs[2]] == 0 || reqs[2].Err != nil || b.queue.Close() != nil {
		t.Errorf("the first write returned %v, and the third %v", reqs[0].Err, reqs[2].Err)
	}
}

func TestWritebackIsFlushedBeforeAHandOver(t *testing.T) {
	for name, handOver := range map[string]func(*node){
		"pause": (*node).pause, "exit": (*node).terminate, "hang-up": (*node).leave,
		"after a reconnect": func(n *node) {
			n.links[0].cut()
			n.pass(time.Second)
			n.pause()
		},
		"after a crash": func(n *node) { n.restart().pause() },
	} {
		for _, b := range []*bed{lockOnly(t), reservable(t)} {
			b.options.Writeback = true
			n := b.boot("a")
			if n.writes('a'); b.ns.Unflushed() == 0 {
				t.Fatal("the write is not in the cache")
			}
			if handOver(n); b.ns.Unflushed() != 0 {
				t.Errorf("%s: %d blocks are unflushed", name, b.ns.Unflushed())
			}
		}
	}
}

func TestAFlushWaitsForADirtyControllerThatIsOutOfUse(t *testing.T) {
	const transition = 10 * time.Second // as the fake target promises
	for _, returns := range []bool{true, false} {
		b, flush := newBed(t, "rdma", "tcp"), request(block.OpFlush, 0, 0)
		b.options.Writeback = true
		b.open().quickly(write(0))
		b.links[0].port.SetState(faketarget.Inaccessible)
		b.notify()
		if b.submit(flush); b.work(transition/2, flush) {
			t.Fatal("the flush skipped the controller that has the write")
		}
		if returns {
			b.links[0].port.SetState(faketarget.Optimized)
			b.notify()
		}
		if !b.work(transition, flush) || (b.commands["port0"] == 2) != returns || (b.host.Status().UnflushedLosses == 0) != returns {
			t.Errorf("returns %v: %v; %+v", returns, b.commands, b.host.Status().Counters)
		}
	}
}

func TestAPathIsFlushedBeforeItIsRemoved(t *testing.T) {
	b := newBed(t, "rdma", "tcp")
	b.options.Writeback = true
	b.open().quickly(write(0))
	if err := b.host.RemovePath("rdma", "port0"); err != nil {
		t.Fatal(err)
	}
	if b.wait(3 * time.Second); b.ns.Unflushed() != 0 || b.host.Status().UnflushedLosses != 0 {
		t.Errorf("%d blocks are unflushed; %+v", b.ns.Unflushed(), b.host.Status().Counters)
	}
}

func TestARepeatedCompletionAcknowledgesNoOtherWrite(t *testing.T) {
	b := newBed(t, "rdma")
	b.options.QueueSize = 2
	l := b.open().links[0]
	b.quickly(write(0))
	l.hanging = true
	req := write(4096)
	b.submit(req)
	b.wait(10 * time.Millisecond)
	l.refusing = true
	if l.conns[1].respond(spec.NewCQE(0, spec.StatusOK, 0)); b.work(100*time.Millisecond, req) {
		t.Error("the first write's completion ended the second")
	}
	b.wantLog("not outstanding")
}

// No path fails, but the host drops both for a new host ID.
func TestAChangeOfHostIDFlushesHealthyControllers(t *testing.T) {
	b := newVolume(t, faketarget.SPDK, faketarget.Namespace{Reservations: true})
	n := b.node("a", 2)
	n.options.Writeback = true
	n.links[1].transport = "tcp"
	n.start(block.Client{})
	b.pass(2 * time.Second)
	n.links[0].hanging = true
	req := n.send(filled(4096, 'a'))
	b.pass(10 * time.Millisecond)
	n.links[0].hanging, n.links[0].refusing = false, true
	n.links[0].cut()
	n.completes(req, 5*time.Second)
	n.writes('b')
	b.pass(time.Minute)
	if lost := n.host.Status().UnflushedLosses; lost != 0 {
		t.Errorf("%d healthy controllers were dropped with writes unflushed", lost)
	}
}

// cachedOnTheStandby has an acknowledged write in the cache behind the second path only.
func cachedOnTheStandby(t *testing.T) *bed {
	b := newBed(t, "rdma", "tcp")
	b.options.Writeback = true
	b.open().links[0].port.SetState(faketarget.NonOptimized)
	b.notify()
	b.quickly(write(0))
	b.links[0].port.SetState(faketarget.Optimized)
	b.notify()
	return b
}

func TestAFlushReachesAStandbyWithAPredecessorsWrites(t *testing.T) {
	for name, meanwhile := range map[string]func(*bed){
		"crash and reconnect":     func(b *bed) { b.crash(); b.open().wait(time.Minute); b.links[1].cut() },
		"crash into writethrough": func(b *bed) { b.crash(); b.options.Writeback = false; b.open().wait(time.Minute) },
	} {
		t.Run(name, func(t *testing.T) {
			b := cachedOnTheStandby(t)
			meanwhile(b)
			b.wait(time.Second)
			b.quickly(request(block.OpFlush, 0, 0))
			if s := b.host.Status(); b.commands["port1"] != 2 && s.UnflushedLosses == 0 {
				t.Errorf("the flush skipped the standby, and no loss was counted: %v; the disk is %s", b.commands, s.State)
			}
		})
	}
}

// The first flush has taken the controller's mark, and has not been answered.
func TestASecondFlushWaitsForTheFirstOnAPathOutOfUse(t *testing.T) {
	for name, sideline := range map[string]func(*bed){
		"removed":      func(b *bed) { b.run(func() { _ = b.host.RemovePath("tcp", "port1") }) },
		"inaccessible": func(b *bed) { b.links[1].port.SetState(faketarget.Inaccessible); b.notify() },
	} {
		t.Run(name, func(t *testing.T) {
			b := cachedOnTheStandby(t)
			b.links[1].delay = func(*spec.SQE) time.Duration { return 900 * time.Millisecond }
			b.submit(request(block.OpFlush, 0, 0))
			b.wait(20 * time.Millisecond)
			sideline(b)
			_, err := b.do(request(block.OpFlush, 0, 0))
			if err == nil && b.commands["port1"] < 2 && b.host.Status().UnflushedLosses == 0 {
				t.Errorf("a flush succeeded before any had run where the write is cached: %v", b.commands)
			}
		})
	}
}
