package fakeverbs

import (
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// queuePair does its work during Post. The NIC's lock guards it.
type queuePair struct {
	device     *device
	peer       *queuePair
	size       verbs.QueueSize
	mtu        int
	target     bool // its work is not counted
	connection bool // it is the near end of one, and no loopback test

	receives    fifo.Queue[verbs.Receive]
	completions fifo.Queue[completion]
	keys        []*grant
	// As in hardware, a send queue entry is free once a later completion is polled.
	occupied, unreported  int
	event                 int
	armed, failed, closed bool
}

type completion struct {
	verbs.Completion
	frees int
}

func (q *queuePair) Inline() int { return q.size.Inline }

func (q *queuePair) FD() int { return q.event }

func (q *queuePair) NewWindow() (verbs.Window, error) {
	q.device.nic.mu.Lock()
	defer q.device.nic.mu.Unlock()
	if n := q.device.nic; !n.Info.Windows || n.Flaws.WindowsMissing {
		return verbs.Window{}, unix.EOPNOTSUPP
	}
	g := q.device.newGrant(&grant{window: true})
	q.keys = append(q.keys, g)
	return verbs.Window{Handle: uintptr(g.key >> 8), Key: g.key}, nil
}

func (q *queuePair) Post(receives []verbs.Receive, sends []verbs.SendWR) error {
	n := q.device.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	if q.receives.Len()+len(receives) > q.size.Receives || q.occupied+len(sends) > q.size.Sends {
		return n.misuse("overran a queue of %+v", q.size)
	}
	q.receives.PushAll(receives)
	if q.failed {
		q.fail()
	}
	if !q.target {
		q.count(sends)
	}
	for i := range sends {
		w := &sends[i]
		q.occupied++
		q.unreported++
		status := verbs.StatusFlushed
		if !q.failed {
			status = q.execute(w)
		}
		if status != 0 || w.Flags&verbs.Signaled != 0 {
			c := completion{verbs.Completion{ID: w.ID, Status: status}, q.unreported}
			if status != 0 {
				c.VendorError = n.VendorError
			}
			if q.unreported = 0; n.holding && !q.target {
				n.withheld = append(n.withheld, func() { q.complete(c) })
			} else {
				q.complete(c)
			}
		}
		if status != 0 {
			q.fail()
		}
	}
	return nil
}

func (q *queuePair) count(sends []verbs.SendWR) {
	c := &q.device.nic.counts
	c.Posts++
	for _, w := range sends {
		for counter, applies := range map[*int]bool{
			&c.Sends: w.Op == verbs.OpSend, &c.Binds: w.Op == verbs.OpBind, &c.Revocations: w.Op == verbs.OpInvalidate,
			&c.Lists: w.Op == verbs.OpConfigure, &c.Signaled: w.Flags&verbs.Signaled != 0, &c.Inline: w.Flags&verbs.Inline != 0,
		} {
			if applies {
				*counter++
			}
		}
	}
}

func (q *queuePair) complete(c completion) {
	q.completions.Push(c)
	if q.armed {
		q.armed = false
		_, _ = unix.Write(q.event, binary.NativeEndian.AppendUint64(nil, 1))
	}
}

func (q *queuePair) fail() {
	for q.failed = true; q.receives.Len() > 0; {
		q.complete(completion{Completion: verbs.Completion{ID: q.receives.Pop().ID, Status: verbs.StatusFlushed}})
	}
}

func (q *queuePair) execute(w *verbs.SendWR) verbs.Status {
	switch w.Op {
	case verbs.OpBind:
		return q.bind(w)
	case verbs.OpConfigure:
		return q.configure(w)
	case verbs.OpInvalidate:
		if !q.revoke(w.Key) {
			_ = q.device.nic.misuse("revoked key %#x, which is not bound", w.Key)
			return verbs.StatusBind
		}
		return 0
	}
	length := 0
	for _, p := range w.SGEs[:w.Count] {
		length += int(p.Length)
	}
	if int(w.Count) > q.size.SGEs || w.Flags&verbs.Inline != 0 && (length > q.size.Inline || w.Count != 1) {
		_ = q.device.nic.misuse("a work request has too many parts or inline bytes")
		return verbs.StatusLocalLength
	}
	data := make([]byte, length)
	if w.Flags&verbs.Inline != 0 {
		copy(data, memoryAt(w.SGEs[0].Addr, length)) // the CPU needs no key
	} else if w.Op != verbs.OpRead && !q.local(w.SGEs[:w.Count], data, false) {
		return verbs.StatusLocalProtection
	}
	if q.peer.failed {
		return verbs.StatusRetries
	}
	if w.Op == verbs.OpSend || w.Op == verbs.OpSendInvalidate {
		return q.peer.receive(w, data)
	}
	access := verbs.RemoteWrite
	if w.Op == verbs.OpRead {
		access = verbs.RemoteRead
	}
	if g := q.peer.lookUp(w.Key, w.Addr, length, access); g != nil {
		q.move(g, w.Addr, data, w.Op == verbs.OpWrite)
	} else if !q.peer.moveThroughList(w.Key, w.Addr, data, access) {
		q.peer.fail()
		return verbs.StatusRemoteAccess
	}
	if w.Op == verbs.OpRead && !q.local(w.SGEs[:w.Count], data, true) {
		return verbs.StatusLocalProtection
	}
	return 0
}

// local gathers parts into data, or scatters data over them.
func (q *queuePair) local(parts []verbs.SGE, data []byte, scatter bool) bool {
	var access verbs.Access
	if scatter {
		access = verbs.LocalWrite
	}
	for _, p := range parts {
		g := q.lookUp(p.Key, p.Addr, int(p.Length), access)
		if g == nil {
			return false
		}
		n := min(int(p.Length), len(data))
		q.move(g, p.Addr, data[:n], scatter)
		data = data[n:]
	}
	return true
}

func (q *queuePair) receive(w *verbs.SendWR, data []byte) verbs.Status {
	if q.receives.Len() == 0 {
		return verbs.StatusNotReady
	}
	r := q.receives.Pop()
	c := verbs.Completion{ID: r.ID, Length: uint32(len(data))}
	switch {
	case len(data) > int(r.SGE.Length):
		c.Status = verbs.StatusLocalLength
	case !q.local([]verbs.SGE{r.SGE}, data, true):
		c.Status = verbs.StatusLocalProtection
	case w.Op == verbs.OpSend:
	case q.revoke(w.Key):
		c.Flags, c.Invalidated = q.device.nic.RevokedFlag, w.Key
	default:
		c.Status = verbs.StatusRemoteInvalid
	}
	q.complete(completion{Completion: c})
	if c.Status != 0 {
		q.fail()
		return verbs.StatusRemoteInvalid
	}
	return 0
}

func (q *queuePair) bind(w *verbs.SendWR) verbs.Status {
	n := q.device.nic
	g, region := n.keys[uint32(w.Window)], n.keys[uint32(w.Region)]
	if n.OnBind != nil {
		n.OnBind()
	}
	if g == nil || !g.window || g.valid || g.key == w.Key || g.key>>8 != w.Key>>8 ||
		region == nil || region.access&verbs.BindWindows == 0 || !region.covers(w.Addr, int(w.Length)) {
		_ = n.misuse("bad bind: %+v", *w)
		return verbs.StatusBind
	}
	g.key, g.addr, g.length, g.access = w.Key, w.Addr, uint64(w.Length), w.Access
	g.valid, g.parent, g.qp = true, region, q
	region.bound++
	return 0
}

func (q *queuePair) revoke(key uint32) bool {
	g := q.device.nic.keys[key>>8]
	if g == nil || g.key != key || !g.valid || g.pending == nil && g.qp != q {
		return false
	}
	if g.valid = false; g.window {
		g.parent.bound--
	}
	return true
}

func (q *queuePair) Poll(done []verbs.Completion) (n int, err error) {
	q.device.nic.mu.Lock()
	defer q.device.nic.mu.Unlock()
	for ; n < len(done) && q.completions.Len() > 0; n++ {
		c := q.completions.Pop()
		done[n] = c.Completion
		q.occupied -= c.frees
	}
	return n, nil
}

func (q *queuePair) Arm() error {
	q.device.nic.mu.Lock()
	defer q.device.nic.mu.Unlock()
	q.armed = true
	return nil
}

func (q *queuePair) Close() error {
	n := q.device.nic
	if n.OnStop != nil && q.connection {
		if err := n.OnStop(); err != nil {
			return fmt.Errorf("%w: %w", verbs.ErrNotStopped, err)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	q.failed, q.armed, q.closed = true, false, true
	q.device.count(-1)
	return unix.Close(q.event)
}

func (q *queuePair) FreeKeys() error {
	n := q.device.nic
	if n.OnFreeKeys != nil && q.connection {
		n.OnFreeKeys()
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if !q.closed {
		return n.misuse("freed the keys of a live queue pair")
	}
	for len(q.keys) > 0 {
		q.free(len(q.keys) - 1)
	}
	return nil
}

func (q *queuePair) free(i int) {
	key := q.keys[i].key
	q.revoke(key)
	delete(q.device.nic.keys, key>>8)
	q.keys = slices.Delete(q.keys, i, i+1)
	q.device.count(-1)
}
