package nvme

import (
	"encoding/binary"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

const sectorBytes = 512

// operation is a guest's request, through all its replays.
type operation struct {
	block.Request
	buffer     []byte
	stamp      uint64 // in each sector that it writes; 0 for zeroes
	start, end int    // on the model's clock; end is 0 while it is open
	unsure     bool   // it may or may not have happened
}

func (op *operation) sectors() (first, end uint64) {
	return op.Offset / sectorBytes, (op.Offset + op.Length) / sectorBytes
}

// version is a value that a sector may hold, until a write that began after it
// ended has been acknowledged.
type version struct {
	op         *operation
	superseded int
}

// model knows what a disk may hold, given what the guest has been told.
type model struct {
	*world
	ns       *faketarget.Namespace
	clock    int
	versions [][]version // by sector
	seen     []uint64    // on the target
	writer   *vm         // that changed it last
}

func newModel(w *world, ns *faketarget.Namespace) *model {
	m := &model{world: w, ns: ns, clock: 2, seen: make([]uint64, ns.Size/sectorBytes)}
	blank := &operation{start: 1, end: 2}
	for range m.seen {
		m.versions = append(m.versions, []version{{op: blank}})
	}
	return m
}

func stampAt(data []byte, sector uint64) uint64 {
	return binary.LittleEndian.Uint64(data[sector*sectorBytes:])
}

func (m *model) begin(op *operation) {
	m.clock++
	op.start = m.clock
	first, end := op.sectors()
	if op.Op == block.OpWrite {
		op.stamp = uint64(op.start)
		for s := range end - first {
			binary.LittleEndian.PutUint64(op.buffer[s*sectorBytes:], op.stamp)
		}
	}
	for s := first; s < end && op.Op.Modifies(); s++ {
		m.versions[s] = append(m.versions[s], version{op: op})
	}
}

// finish records the end of an operation. A discard promises nothing.
func (m *model) finish(op *operation, succeeded bool) {
	m.clock++
	op.end, op.unsure = m.clock, !succeeded || op.Op == block.OpDiscard
	first, end := op.sectors()
	for s := first; s < end && !op.unsure; s++ {
		if op.Op == block.OpRead {
			if got := stampAt(op.buffer, s-first); !m.allows(s, got, op.start) {
				m.fail("a read of sector %d returned %d, which was stale or never there", s, got)
			}
			continue
		}
		for i := range m.versions[s] {
			if v := &m.versions[s][i]; v.superseded == 0 && v.op.end != 0 && v.op.end < op.start {
				v.superseded = m.clock
			}
		}
		if !m.allows(s, m.seen[s], m.clock) {
			m.fail("write %d was acknowledged, and sector %d still holds %d", op.start, s, m.seen[s])
		}
	}
}

func (m *model) allows(sector, stamp uint64, since int) bool {
	return slices.ContainsFunc(m.versions[sector], func(v version) bool {
		return v.op.stamp == stamp && (v.superseded == 0 || v.superseded > since)
	})
}

// inspect looks at the target after it may have changed.
func (m *model) inspect() {
	data := m.ns.Read(0, int(m.ns.Size))
	for s := range uint64(len(m.seen)) {
		got := stampAt(data, s)
		switch {
		case got == m.seen[s]:
		case !m.allows(s, got, m.clock):
			m.fail("sector %d went from %d back to %d, over an acknowledged write", s, m.seen[s], got)
		case !slices.ContainsFunc(m.versions[s], func(v version) bool { return v.superseded == 0 && (v.op.end == 0 || v.op.unsure) }):
			m.fail("sector %d went from %d to %d after every write to it was acknowledged", s, m.seen[s], got)
		}
		m.seen[s] = got
	}
}

// noteWriter checks that VMs have the disk one after the other, and never again.
func (m *model) noteWriter(v *vm) {
	if v.displaced {
		m.fail("%s wrote after %s had", v.name, m.writer.name)
	}
	if m.writer != nil && m.writer != v {
		m.writer.displaced = true
	}
	m.writer = v
}
