package faketarget

import (
	"bytes"
	"testing"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const testNQN = "nqn.2026-01.test:disk"

// bench is one controller of a subsystem with one namespace.
type bench struct {
	*Subsystem
	ns        *Namespace
	port      *Port
	admin, io *Queue
}

func execute(q *Queue, opcode uint8, nsid uint32, data []byte, dwords ...uint32) spec.Status {
	var e spec.SQE
	e.Reset(opcode, nsid)
	for i, v := range dwords {
		e.SetDword(10+i, v)
	}
	cqe, _ := q.Execute(&e, data)
	return cqe.Status()
}

func connectQueue(q *Queue, id, controller uint16, nqn, host string) spec.Status {
	data := make([]byte, 1024)
	le.PutUint16(data[16:], controller)
	copy(data[256:], nqn)
	copy(data[512:], host)
	return execute(q, spec.OpFabrics, spec.FabricsConnect, data, uint32(id)<<16, 31, 1500)
}

func succeeds(t *testing.T, status spec.Status) {
	t.Helper()
	if status != spec.StatusOK {
		t.Fatal(status)
	}
}

func newBench(t *testing.T) bench {
	s := New(testNQN)
	b := bench{Subsystem: s, ns: s.AddNamespace(Namespace{Size: 1 << 20}), port: s.AddPort("tcp", "127.0.0.1", "4420")}
	b.admin, b.io = s.NewQueue(b.port), s.NewQueue(b.port)
	status := connectQueue(b.admin, 0, 0xffff, testNQN, "host")
	succeeds(t, execute(b.admin, spec.OpFabrics, spec.FabricsPropertySet, nil, 0, spec.PropCC, spec.CCEnable))
	if status |= connectQueue(b.io, 1, b.admin.ControllerID(), testNQN, "host"); status != 0 {
		t.Fatal(status)
	}
	return b
}

func (b bench) write(lba uint32, fill byte, control uint32) spec.Status {
	return execute(b.io, spec.IOWrite, 1, bytes.Repeat([]byte{fill}, 512), lba, 0, control)
}

func TestPowerLossTakesOnlyUnflushedWrites(t *testing.T) {
	b := newBench(t)
	succeeds(t, b.write(0, 'a', 0))
	succeeds(t, b.write(3, 'd', 0))
	succeeds(t, execute(b.io, spec.IOFlush, 1, nil))
	succeeds(t, b.write(1, 'b', spec.ForceUnitAccess))
	succeeds(t, b.write(2, 'c', 0))
	succeeds(t, execute(b.io, spec.IOWriteZeroes, 1, nil, 3))
	firsts := func() string {
		data := b.ns.Read(0, 2048)
		return string([]byte{data[0], data[512], data[1024], data[1536]})
	}
	if got := firsts(); got != "abc\x00" || b.ns.Unflushed() != 2 {
		t.Errorf("before: %q with %d unflushed", got, b.ns.Unflushed())
	}
	b.PowerLoss()
	if got := firsts(); got != "ab\x00d" {
		t.Errorf("after: %q", got)
	}
}

func TestGhostsLandUntilThePowerGoes(t *testing.T) {
	b := newBench(t)
	b.admin.Disconnect()
	b.port.SetState(Inaccessible)
	if status := b.write(0, 'a', spec.ForceUnitAccess); status != 0 || !b.io.Dead() || b.Controllers() != 0 {
		t.Fatalf("a ghost got %v", status)
	}
	b.PowerLoss()
	if b.write(0, 'b', 0) == 0 || b.ns.Read(0, 512)[0] != 'a' {
		t.Error("a ghost outlived the power")
	}
}

func TestEventsStayMaskedUntilTheirLogIsRead(t *testing.T) {
	b := newBench(t)
	succeeds(t, execute(b.admin, spec.AdminSetFeatures, 0, nil, spec.FeatureEvents, spec.EventANA))
	event := func(state ANAState) bool {
		succeeds(t, execute(b.admin, spec.AdminAsyncEvent, 0, nil))
		b.port.SetState(state)
		_, ok := b.admin.TakeEvent()
		return ok
	}
	if !event(Changing) || event(Inaccessible) {
		t.Fatal("want an event for the first change alone")
	}
	page := make([]byte, 64)
	succeeds(t, execute(b.admin, spec.AdminGetLogPage, 0, page, spec.LogANA|15<<16))
	if page[32] != byte(Inaccessible) || b.write(0, 1, 0) != spec.StatusANAInaccessible || !event(Optimized) {
		t.Errorf("after reading % x", page)
	}
}

func TestRefusals(t *testing.T) {
	b := newBench(t)
	b.AllowedHosts, b.MDTS = []string{"host"}, 1
	for name, tc := range map[string][2]spec.Status{
		"past the end":      {b.write(2048, 1, 0), badRange},
		"wrong length":      {b.write(0, 1, 1), badLength},
		"beyond MDTS":       {execute(b.io, spec.IORead, 1, make([]byte, 17*512), 0, 0, 16), badField},
		"other namespace":   {execute(b.io, spec.IOFlush, 2, nil), badNamespace},
		"before Connect":    {execute(b.NewQueue(b.port), spec.AdminKeepAlive, 0, nil), badSequence},
		"other subsystem":   {connectQueue(b.NewQueue(b.port), 0, 0xffff, "nqn.other", "host"), badParameter},
		"other host":        {connectQueue(b.NewQueue(b.port), 0, 0xffff, testNQN, "stranger"), badHost},
		"other controller":  {connectQueue(b.NewQueue(b.port), 2, 99, testNQN, "host"), badParameter},
		"queue number used": {connectQueue(b.NewQueue(b.port), 1, b.admin.ControllerID(), testNQN, "host"), badSequence},
	} {
		if tc[0] != tc[1] {
			t.Errorf("%s: got %v, want %v", name, tc[0], tc[1])
		}
	}
}
