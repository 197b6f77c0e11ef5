package nvme

import (
	"bytes"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// refuseIO has the first link answer the workers' commands with a status, for so long.
// It returns their count.
func (b *bed) refuseIO(status spec.Status, d time.Duration) (attempts *int) {
	attempts, end := new(int), b.now+d
	b.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue == 0 || e.Opcode() == spec.OpFabrics || b.now >= end {
			return spec.StatusOK
		}
		*attempts++
		return status
	}
	return attempts
}

func TestRetriesAreBoundedByTime(t *testing.T) {
	const firstDelay, forever = 1 << 11, 24 * time.Hour
	for _, c := range []struct {
		status       spec.Status
		lasts, takes time.Duration
		fails        bool
	}{
		{spec.StatusWriteFault | spec.DoNotRetry, forever, 0, true},
		{spec.StatusNotReady | spec.DoNotRetry, forever, 0, true},
		{spec.StatusCapacityExceeded | spec.DoNotRetry, forever, 0, true},
		{spec.StatusWriteFault, forever, mediaErrorTime, true},
		{spec.StatusInternal, 20 * time.Second, 20 * time.Second, false},
		{spec.StatusInternal, forever, DefaultIOTimeout, true},
		{spec.StatusNotReady, 5 * time.Minute, 5 * time.Minute, false},
		{spec.StatusFormatting, 5 * time.Minute, 5 * time.Minute, false},
		{spec.StatusNotReady, forever, temporaryErrorTime, true},
		{spec.StatusInternal | firstDelay, time.Second, 3 * time.Second, false},
		{spec.StatusANAChanging, 5 * time.Minute, 5 * time.Minute, false},
		{spec.StatusPathError, forever, temporaryErrorTime, true},
	} {
		b, req := newBed(t, "rdma"), write(0)
		b.subsystem.CRDT[0] = 30
		attempts, start := b.open().refuseIO(c.status, c.lasts), b.now
		b.submit(req)
		b.work(20*time.Minute, req)
		took := b.ended[req] - start
		if (req.Err != nil) != c.fails || took < c.takes || took > c.takes+c.takes/50+2*time.Second || *attempts > 10+int(took.Seconds()) {
			t.Errorf("%v for %v: %d attempts in %v ended with %v", c.status, c.lasts, *attempts, took, req.Err)
		}
	}
}

func TestAnOutageDoesNotUseUpARequestsRetries(t *testing.T) {
	b, req := newBed(t, "rdma").open(), write(0)
	b.refuseIO(spec.StatusInternal, 10*time.Minute+10*time.Second)
	b.submit(req)
	b.wait(time.Second)
	b.links[0].refusing = true
	b.links[0].cut()
	b.wait(10 * time.Minute)
	if b.links[0].refusing = false; !b.work(time.Minute, req) || req.Err != nil {
		t.Errorf("the write ended with %v", req.Err)
	}
}

func TestWritesWaitForSpaceIfAsked(t *testing.T) {
	b, req := newBed(t, "rdma"), write(0)
	b.options.WaitForSpace = true
	b.open().refuseIO(spec.StatusCapacityExceeded|spec.DoNotRetry, 30*time.Minute)
	if b.submit(req); b.work(29*time.Minute, req) || !b.host.Status().Full || b.logs.FilterMessageSnippet("no space").Len() != 1 {
		t.Fatalf("%v; %+v", req.Err, b.host.Status())
	}
	b.work(2*time.Minute, req)
	if b.wait(5 * time.Second); b.ended[req] == 0 || req.Err != nil || b.host.Status().State != StateLive {
		t.Errorf("%v; %+v", req.Err, b.host.Status())
	}
}

func TestADemandForAuthenticationGetsANewController(t *testing.T) {
	b := newBed(t, "tcp").open()
	l := b.links[0]
	first := l.conns[0]
	l.answer = func(queue uint16, _ *spec.SQE) spec.Status {
		if queue != 0 && !first.closed {
			return spec.StatusAuthRequired | spec.DoNotRetry
		}
		return spec.StatusOK
	}
	b.quickly(write(0))
}

func TestACommandThatIsSlowerThanTheTimeoutFinishes(t *testing.T) {
	for _, slow := range []uint8{spec.IODataset, spec.IOFlush} {
		b := newBed(t, "rdma")
		b.options.FUA = FUAFlush
		b.open().links[0].delay = func(e *spec.SQE) time.Duration { return map[uint8]time.Duration{slow: 100 * time.Second}[e.Opcode()] }
		req := write(0)
		if slow == spec.IODataset {
			req = request(block.OpDiscard, 0, 32<<20)
		}
		if _, err := b.do(req); err != nil || b.host.Status().Timeouts > 6 {
			t.Errorf("opcode %d: %v; %+v", slow, err, b.host.Status().Counters)
		}
	}
}

func TestARetryRepeatsOnlyWhatIsNotDurable(t *testing.T) {
	const parts, partBytes = 8, 8 << 10
	for _, c := range []struct {
		op    block.Op
		fua   FUA
		again int // commands that the second attempt sends
	}{{block.OpRead, FUAFlush, 5}, {block.OpDiscard, FUAFlush, 5}, {block.OpWrite, FUATrust, 5}, {block.OpWrite, FUAFlush, parts}} {
		b := newBed(t, "rdma")
		b.options.FUA, b.subsystem.MDTS, b.subsystem.DMRSL = c.fua, 1, partBytes/512
		l, arrived, ran := b.open().links[0], 0, 0
		data := make([]byte, parts*partBytes)
		for i := range data {
			data[i] = byte(i / 512)
		}
		req := request(block.OpWrite, 0, parts*partBytes)
		if copy(req.Segments[0].Data, data); c.op != block.OpWrite {
			b.quickly(req)
			req = request(c.op, 0, parts*partBytes)
		}
		l.delay = func(e *spec.SQE) time.Duration {
			if arrived++; arrived == parts/2 {
				return time.Hour
			}
			return 0
		}
		l.executed = func(e *spec.SQE) {
			if e.Opcode() != spec.IOFlush {
				ran++
			}
		}
		_, err := b.do(req)
		if want := parts - 1 + c.again; err != nil || ran != want {
			t.Errorf("%+v: %d commands ran, want %d; %v", c, ran, want, err)
		}
		if c.op != block.OpDiscard && (!bytes.Equal(req.Segments[0].Data, data) || !bytes.Equal(b.ns.Read(0, len(data)), data)) {
			t.Errorf("%+v: the data is wrong", c)
		}
	}
}

func TestAHungStandbyDelaysNoFlush(t *testing.T) {
	for _, writeback := range []bool{false, true} {
		b := newBed(t, "rdma", "tcp")
		b.options.Writeback = writeback
		b.open().links[1].hanging = true
		b.quickly(write(0))
		b.quickly(request(block.OpFlush, 0, 0))
	}
}

func TestAFlushReachesAStandbyThatMayHaveCachedWrites(t *testing.T) {
	for name, meanwhile := range map[string]func(*bed){
		"connected":   func(*bed) {},
		"reconnected": func(b *bed) { b.links[1].cut() },
		"restarted":   func(b *bed) { b.crash(); b.open().wait(time.Minute) },
	} {
		b := newBed(t, "rdma", "tcp")
		b.options.Writeback = true
		b.open().links[0].port.SetState(faketarget.NonOptimized)
		b.notify()
		b.quickly(write(0))
		b.links[0].port.SetState(faketarget.Optimized)
		b.notify()
		meanwhile(b)
		b.wait(time.Second)
		if b.quickly(request(block.OpFlush, 0, 0)); b.commands["port1"] != 2 {
			t.Errorf("%s: %v", name, b.commands)
		}
	}
}

func TestSlowOrBusyAdminCommandsCostNoController(t *testing.T) {
	for _, slow := range []bool{false, true} {
		b := newBed(t, "rdma").open()
		if end := b.now + 50*time.Second; slow {
			b.links[0].adminDelay = 45 * time.Second
		} else {
			b.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
				if queue == 0 && e.Opcode() == spec.AdminIdentify && b.now < end {
					return spec.StatusInterrupted
				}
				return spec.StatusOK
			}
		}
		b.wait(40 * time.Second)
		b.quickly(write(0))
		if b.wait(time.Minute); b.host.Status().Reconnects != 0 {
			t.Errorf("slow %v: %+v", slow, b.host.Status())
		}
	}
}

// Such a request is still being issued when its path is reset.
func TestASlowRequestWithMorePartsThanCreditFinishes(t *testing.T) {
	for name, parts := range map[string]uint64{"control": 4, "more parts": 12} {
		t.Run(name, func(t *testing.T) {
			const partBytes = 8 << 10
			b := newBed(t, "rdma")
			b.options.QueueSize, b.subsystem.DMRSL = 8, partBytes/512
			b.open().links[0].delay = func(e *spec.SQE) time.Duration {
				if e.Opcode() == spec.IODataset {
					return DefaultIOTimeout + 10*time.Second
				}
				return 0
			}
			req := request(block.OpDiscard, 0, parts*partBytes)
			if b.submit(req); !b.work(50*time.Minute, req) {
				t.Errorf("still open after %d timeouts", b.host.Status().Timeouts)
			}
		})
	}
}

// The fence's probes are as slow as the write.
func TestAWriteFinishesOnADiskThatIsSlowerThanTheTimeout(t *testing.T) {
	b, req := newBed(t, "rdma").open(), write(0)
	b.links[0].delay = func(e *spec.SQE) time.Duration {
		if e.Opcode() <= spec.IORead {
			return DefaultIOTimeout + 10*time.Second
		}
		return 0
	}
	if b.submit(req); !b.work(50*time.Minute, req) {
		t.Errorf("still open after %d timeouts", b.host.Status().Timeouts)
	}
}

func TestARetryAfterAPowerLossLeavesNoPartOut(t *testing.T) {
	for _, fua := range []FUA{FUATrust, FUAFlush} {
		for _, writeback := range []bool{false, true} {
			b := newBed(t, "rdma", "tcp")
			b.subsystem.Personality = faketarget.Linux
			b.options.FUA, b.options.Writeback, b.subsystem.MDTS = fua, writeback, 1
			arrived, req := 0, request(block.OpWrite, 0, 64<<10)
			b.open().links[0].delay = func(*spec.SQE) time.Duration {
				if arrived++; arrived == 5 {
					return time.Hour
				}
				return 0
			}
			b.submit(req)
			b.wait(time.Second)
			b.rebootTarget()
			if !b.work(time.Minute, req) || req.Err != nil || !bytes.Equal(b.ns.Read(0, 64<<10), req.Segments[0].Data) {
				t.Errorf("FUA %v, writeback %v: %v", fua, writeback, req.Err)
			}
		}
	}
}
