package nvme

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestOpenNamesCauseAndCure(t *testing.T) {
	replace := func(like faketarget.Namespace) func(*bed) {
		like.Size = 1 << 20
		return func(b *bed) { b.subsystem.AddNamespace(like) }
	}
	const key = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	for want, spoil := range map[string]func(*bed){
		"nothing listens":             func(b *bed) { b.links[0].refusing = true },
		"vhost-blk-rdma discover":     func(b *bed) { b.options.Subsystem += "x" },
		"allowed hosts":               func(b *bed) { b.subsystem.AllowedHosts = []string{"another"} },
		"no namespace 7 (it has 1)":   func(b *bed) { b.options.NamespaceID = 7 },
		"no namespace 5000":           func(b *bed) { b.options.NamespaceID = 5000 },
		"has no namespace; enable":    func(b *bed) { b.subsystem.RemoveNamespace(1) },
		"several namespaces (1, 3)":   replace(faketarget.Namespace{ID: 3}),
		"format it without metadata":  replace(faketarget.Namespace{MetadataBytes: 8}),
		"zoned":                       replace(faketarget.Namespace{Zoned: true}),
		"blocks of 512 to 65536":      replace(faketarget.Namespace{BlockSize: 256}),
		"less than one block":         func(b *bed) { b.subsystem.MDTS, b.ns.BlockSize = 1, 16384 },
		"raise its queue size":        func(b *bed) { b.subsystem.MQES = 0 },
		"set --fence-time":            func(b *bed) { b.subsystem.KeepAliveStep = 1 << 31 },
		"did not authenticate itself": func(b *bed) { b.options.HostSecret, b.options.ControllerSecret = key, key },
		"needs a host key":            func(b *bed) { b.options.ControllerSecret = key },
		"no UUID":                     func(b *bed) { b.options.HostID = "1234" },
		"1 to 223":                    func(b *bed) { b.options.HostNQN = strings.Repeat("n", 224) },
		"name each path once":         func(b *bed) { b.links = append(b.links, b.links[0]) },
		"--state-file":                func(b *bed) { b.full = true },
		"device_uuid": func(b *bed) {
			other := faketarget.New(testNQN)
			other.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{2}})
			b.links = append(b.links, newLink(b.world, other, "other", "tcp"))
		},
	} {
		t.Run(want, func(t *testing.T) {
			b := newBed(t, "rdma")
			spoil(b)
			start := b.now
			wantError(t, b.tryOpen(), want)
			if took := b.now - start; took > 2*time.Second || len(b.links[0].conns) > 0 {
				t.Errorf("it took %v, and left %d queues open", took, len(b.links[0].conns))
			}
		})
	}
}

func TestInfoAndLimitsFollowTheTarget(t *testing.T) {
	b := newBed(t, "rdma")
	b.ns.BlockSize, b.subsystem.WZSL, b.subsystem.DMRSL, b.subsystem.IOQueues = 4096, 2, 8, 4
	b.options.Queues = 8
	want := block.Info{
		Identity: "nvme " + testNQN + " uuid.01000000-0000-0000-0000-000000000000 4096",
		Size:     1 << 30, BlockSize: 4096, PhysicalBlockSize: 4096, MaxDiscard: 32 << 10, MaxWriteZeroes: 16 << 10, MaxQueues: 3, SplitsRanges: true,
	}
	if got := b.open().host.Info(); got != want {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	// A later controller may have lower limits than the guest was told.
	const size = 3 << 20
	for _, op := range []block.Op{block.OpWriteZeroes, block.OpDiscard} {
		b.quickly(request(block.OpWrite, 0, size))
		b.quickly(request(op, 4096, size-8192))
		if got := b.ns.Read(0, size); bytes.Count(got, []byte{0}) != size-8192 || got[4095] == 0 || got[size-4096] == 0 {
			t.Errorf("the %v missed its range", op)
		}
	}
}

func TestRequestsBeyondTheCreditWaitInOrder(t *testing.T) {
	b := withoutFlushes(t)
	b.options.QueueSize = 2
	var order []uint64
	b.open().links[0].executed = func(e *spec.SQE) {
		lba, _ := e.Range()
		order = append(order, lba/8)
	}
	var reqs []*block.Request
	for i := range uint64(20) {
		reqs = append(reqs, write(i*4096))
	}
	b.submit(reqs...)
	b.work(time.Second, reqs[19])
	for i := range uint64(20) {
		if len(order) != 20 || order[i] != i {
			t.Fatalf("executed in the order %v", order)
		}
	}
	if s := b.host.Status(); s.Stalls < 19 || s.Stalls > 20 || s.StallSeconds <= 0 || s.BytesZeroCopy+s.BytesCopied != 20*4096 {
		t.Errorf("counters: %+v", s.Counters)
	}
}

func TestDurability(t *testing.T) {
	durable := func(req *block.Request) *block.Request {
		req.Flags = block.Durable
		return req
	}
	b := newBed(t, "rdma", "tcp").open()
	b.quickly(write(0))
	if b.quickly(request(block.OpWriteZeroes, 0, 512)); b.ns.Unflushed() != 0 {
		t.Error("by default, a change stayed in the target's cache")
	}
	if b.quickly(request(block.OpFlush, 0, 0)); b.commands["port1"] != 0 {
		t.Errorf("a flush went to a standby controller that has cached nothing: %v", b.commands)
	}

	b = newBed(t, "rdma")
	b.options.Writeback = true
	if b.open().quickly(durable(write(0))); b.ns.Unflushed() != 0 {
		t.Error("a durable write stayed in the cache")
	}
	for i, flush := range []bool{false, true} {
		if b.quickly(write(0)); b.ns.Unflushed() == 0 {
			t.Error("a write bypassed the cache")
		}
		if flush {
			b.quickly(request(block.OpFlush, 0, 0))
		}
		b.links[0].cut()
		if b.wait(5 * time.Second); b.host.Status().UnflushedLosses != 1 {
			t.Errorf("after loss %d: %+v", i+1, b.host.Status().Counters)
		}
	}
	b.wantLog("writes unflushed")
}

func TestAFlushWaitsForAControllerThatIsBeingChecked(t *testing.T) {
	b := newBed(t, "rdma", "tcp")
	b.options.Writeback = true
	b.open().quickly(write(0))
	b.host.revalidate(b.host.snapshot.Load().usable[0])
	if b.quickly(request(block.OpFlush, 0, 0)); b.commands["port0"] != 2 {
		t.Errorf("the controller with the write got no flush: %v", b.commands)
	}
}

func TestResize(t *testing.T) {
	b := newBed(t, "rdma", "tcp").open()
	b.ns.Resize(2 << 30)
	if b.notify(); len(b.host.Resized()) != 1 || b.host.Info().Size != 2<<30 {
		t.Fatalf("growth was not announced: %+v", b.host.Info())
	}
	b.quickly(write(1 << 30))

	b.ns.Size = 3 << 30 // with no event
	if b.wait(recheckEvery + time.Second); b.host.Info().Size != 3<<30 {
		t.Error("silent growth was not noticed")
	}

	b.ns.Resize(1 << 20)
	b.notify()
	b.wantLog("shrunk")
	wantError(t, b.takes(0, write(1<<20-512)), "shrunk")
	if b.quickly(write(0)); b.host.Info().Size != 3<<30 {
		t.Error("the disk shrank under the guest")
	}
}

func TestAnotherNamespaceIsNeverWritten(t *testing.T) {
	for _, reconnect := range []bool{false, true} {
		b := newBed(t, "rdma").open()
		other := b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{2}})
		if reconnect {
			b.links[0].cut()
		}
		b.notify()
		req := write(0)
		b.submit(req)
		// A target that was rebuilt wrongly may yet be put right. A live one has lost the disk.
		if ended := b.work(time.Minute, req); ended == reconnect || ended && req.Err == nil || other.Read(0, 512)[0] != 0 {
			t.Errorf("reconnect %v: ended %v with %v", reconnect, ended, req.Err)
		}
		b.wantLog("device_uuid")
		b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{1}})
		b.wait(3 * time.Second)
		b.quickly(write(4096))
	}
}

func TestAnUnknownAnswerCostsTheConnection(t *testing.T) {
	for queue, id := range []uint16{0, 100, 5000} {
		b := newBed(t, "rdma").open()
		c := b.links[0].conns[min(queue, 1)]
		c.received = append(c.received, Completion{Entry: spec.NewCQE(id, spec.StatusOK, 0)})
		c.wake()
		b.quickly(write(0))
		if b.wait(time.Second); b.host.Status().Reconnects != 1 {
			t.Errorf("identifier %d: %+v", id, b.host.Status())
		}
		b.wantLog("not outstanding")
	}
}

func TestAnUnknownOperationChangesNothing(t *testing.T) {
	b, req := newBed(t, "rdma").open(), request(block.OpWriteZeroes+1, 0, 4096)
	if b.submit(req); !b.work(time.Second, req) || !errors.Is(req.Err, errors.ErrUnsupported) || b.commands["port0"] != 0 {
		t.Errorf("it ended with %v, after %d commands", req.Err, b.commands["port0"])
	}
}

func TestAReadOnlyHostSendsNoWrite(t *testing.T) {
	b := newBed(t, "rdma")
	b.options.ReadOnly = true
	b.open()
	for _, req := range []*block.Request{write(0), request(block.OpDiscard, 0, 4096), request(block.OpWriteZeroes, 0, 4096)} {
		if b.submit(req); !b.work(time.Second, req) || !errors.Is(req.Err, errReadOnly) || b.commands["port0"] != 0 {
			t.Errorf("a %v ended with %v, after %d commands", req.Op, req.Err, b.commands["port0"])
		}
	}
}
