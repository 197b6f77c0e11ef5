package fakeverbs

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

func (q *queuePair) NewListKey() (verbs.ListKey, error) {
	q.device.nic.mu.Lock()
	defer q.device.nic.mu.Unlock()
	if !q.size.ListKeys {
		return verbs.ListKey{}, unix.EOPNOTSUPP
	}
	g := q.device.newGrant(&grant{pending: new([verbs.MaxListEntries]verbs.SGE)})
	q.keys = append(q.keys, g)
	return verbs.ListKey{Window: verbs.Window{Handle: uintptr(g.key >> 8), Key: g.key}, Entries: g.pending}, nil
}

func (q *queuePair) FreeListKey(k verbs.ListKey) error {
	n := q.device.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	i := slices.Index(q.keys, n.keys[uint32(k.Handle)])
	if i < 0 {
		return n.misuse("freed an unknown list key")
	}
	q.free(i)
	return nil
}

// configure checks more than mlx5 does, which would replace a list that is in use, and
// finds a bad entry only when data moves.
func (q *queuePair) configure(w *verbs.SendWR) verbs.Status {
	n := q.device.nic
	g := n.keys[uint32(w.Window)]
	if g == nil || g.pending == nil || g.valid || g.key == w.Key || g.key>>8 != w.Key>>8 || w.Count == 0 || w.Count > verbs.MaxListEntries {
		_ = n.misuse("bad list key: %+v", *w)
		return verbs.StatusBind
	}
	g.key, g.access, g.valid, g.length = w.Key, w.Access, true, 0
	g.entries = append(g.entries[:0], g.pending[:w.Count]...)
	for i, e := range g.entries {
		if e.Length == 0 || q.lookUp(e.Key, e.Addr, int(e.Length), 0) == nil {
			_ = n.misuse("bad entry of a list: %+v", e)
			return verbs.StatusBind
		}
		if g.length += uint64(e.Length); n.Flaws.ListsIgnoreOffsets {
			g.entries[i].Addr -= e.Addr % page
		}
		if n.Flaws.ListsHaveOneRegion {
			g.entries[i].Key = g.entries[0].Key
		}
	}
	if last := len(g.entries) - 1; n.Flaws.ListsSwapEntries && w.Count == verbs.MaxListEntries {
		g.entries[last-1], g.entries[last] = g.entries[last], g.entries[last-1]
	} else if n.Flaws.ListsUnbounded {
		g.entries[last].Length += page
		g.length += page
	}
	return 0
}

// moveThroughList tells whether key is a list key that allows the access.
func (q *queuePair) moveThroughList(key uint32, offset uint64, data []byte, access verbs.Access) bool {
	flaws := q.device.nic.Flaws
	g := q.device.nic.keys[key>>8]
	if g == nil || g.pending == nil || g.device != q.device || !g.covers(offset, len(data)) ||
		g.key != key && !flaws.ListsAnyTag || !g.valid && !flaws.ListsStayOpen || g.access&access != access && !flaws.ListsAnyRights {
		return false
	}
	var local verbs.Access
	if access == verbs.RemoteWrite {
		local = verbs.LocalWrite
	}
	for _, e := range g.entries {
		skip := min(offset, uint64(e.Length))
		offset -= skip
		part := data[:min(len(data), int(uint64(e.Length)-skip))]
		region := q.lookUp(e.Key, e.Addr+skip, len(part), local)
		if region == nil {
			return false
		}
		if region.access&verbs.OnDemand == 0 || !flaws.ListsGarbleODP {
			q.move(region, e.Addr+skip, part, access == verbs.RemoteWrite)
		}
		data = data[len(part):]
	}
	return true
}
