package faketarget

import (
	"testing"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// benchOf has asked for one I/O queue, and connected it.
func benchOf(t *testing.T, p Profile) bench {
	s := p.New(testNQN)
	b := bench{Subsystem: s, ns: s.AddNamespace(Namespace{Size: 1 << 20}), port: s.AddPort("tcp", "127.0.0.1", "4420")}
	b.admin = s.NewQueue(b.port)
	succeeds(t, connectQueue(b.admin, 0, 0xffff, testNQN, "host"))
	succeeds(t, execute(b.admin, spec.OpFabrics, spec.FabricsPropertySet, nil, 0, spec.PropCC, spec.CCEnable))
	succeeds(t, execute(b.admin, spec.AdminSetFeatures, 0, nil, spec.FeatureQueues, 0))
	b.io = s.NewQueue(b.port)
	succeeds(t, b.join(b.io, 1, 0))
	return b
}

func (b bench) join(q *Queue, id uint16, keepAlive uint32) spec.Status {
	e := spec.Connect(id, 32, keepAlive)
	cqe, _ := q.Execute(&e, spec.ConnectData([16]byte{}, b.admin.ControllerID(), testNQN, "host"))
	return cqe.Status()
}

func (b bench) readLog(page uint8, offset uint64, data []byte) spec.Status {
	e := spec.GetLog(page, 0, offset, len(data))
	cqe, _ := b.admin.Execute(&e, data)
	return cqe.Status()
}

func TestEachProfileRefusesInItsOwnWay(t *testing.T) {
	const ok, field, sequence = spec.StatusOK, spec.StatusInvalidField, spec.StatusSequenceError
	for name, c := range map[string]struct {
		want [4]spec.Status // in the order of Profiles
		try  func(bench) spec.Status
	}{
		"a log past its end":       {[4]spec.Status{ok, ok, field, badField}, func(b bench) spec.Status { return b.readLog(spec.LogANA, 4096, make([]byte, 64)) }},
		"part of the changed list": {[4]spec.Status{badField, ok, ok, ok}, func(b bench) spec.Status { return b.readLog(spec.LogChangedNamespaces, 0, make([]byte, 64)) }},
		"DEAC": {[4]spec.Status{ok, ok, field, ok}, func(b bench) spec.Status {
			return execute(b.io, spec.IOWriteZeroes, 1, nil, 0, 0, spec.Deallocate)
		}},
		"a late queue count": {[4]spec.Status{ok, sequence, sequence, badSequence}, func(b bench) spec.Status {
			return execute(b.admin, spec.AdminSetFeatures, 0, nil, spec.FeatureQueues, 0)
		}},
		"a queue that was not asked for": {[4]spec.Status{ok, ok, ok, badParameter}, func(b bench) spec.Status { return b.join(b.NewQueue(b.port), 2, 0) }},
		"a keep-alive on an I/O queue":   {[4]spec.Status{ok, ok, ok, badField}, func(b bench) spec.Status { return b.join(b.NewQueue(b.port), 2, 1000) }},
		"an unknown event": {[4]spec.Status{badField, ok, ok, badField}, func(b bench) spec.Status {
			return execute(b.admin, spec.AdminSetFeatures, 0, nil, spec.FeatureEvents, 1<<14)
		}},
		"a reserved bit": {[4]spec.Status{ok, ok, ok, badField}, func(b bench) spec.Status { return b.write(0, 1, 1<<16) }},
		"a needless namespace": {[4]spec.Status{ok, ok, ok, badField}, func(b bench) spec.Status {
			return execute(b.admin, spec.AdminKeepAlive, 1, nil)
		}},
		"no such namespace": {[4]spec.Status{badNamespace, badNamespace, badNamespace, badNamespace}, func(b bench) spec.Status {
			return execute(b.io, spec.IOFlush, 2, nil)
		}},
		"a second event request": {[4]spec.Status{ok, ok, ok, tooManyAsync}, func(b bench) spec.Status {
			succeeds(t, execute(b.admin, spec.AdminAsyncEvent, 0, nil))
			return execute(b.admin, spec.AdminAsyncEvent, 0, nil)
		}},
		"33 commands": {[4]spec.Status{ok, ok, ok, badSequence}, func(b bench) (status spec.Status) {
			for id := range uint16(33) {
				e := spec.Admin(spec.IOFlush, 1)
				e.SetID(id)
				status = b.io.Admit(&e)
			}
			return status
		}},
	} {
		for i, p := range Profiles {
			if got := c.try(benchOf(t, p)); got != c.want[i] {
				t.Errorf("%s on %s: got %#x, want %#x", name, p.Name, uint16(got), uint16(c.want[i]))
			}
		}
	}
}
