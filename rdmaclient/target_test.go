package rdmaclient

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
)

const (
	testNQN     = "nqn.2026-01.test:rdma"
	capsuleRoom = 64 + 4096
	stagingRoom = 1 << 20
	volumeBytes = 64 << 20
)

// farEnd is the target's end of one queue, worked by a test or by a server.
type farEnd struct {
	fakeverbs.Peer
	buffer  buffer // data on its way, a message, then the capsules
	sleeper *poller.Poller
	arrived fifo.Queue[verbs.Completion]
	stopped atomic.Bool
}

// keyed is a range that a command opens to the target.
type keyed struct {
	addr        uint64
	length, key uint32
}

// call is a command as the target sees it.
type call struct {
	entry  nvmespec.SQE
	inline []byte
	ranges []keyed
	revoke bool // the host asks the target to revoke the key
}

func newFarEnd(peer fakeverbs.Peer) (f *farEnd, err error) {
	f = &farEnd{Peer: peer}
	if f.buffer, err = newBuffer(peer.Device, stagingRoom+page+f.entries()*capsuleRoom, verbs.LocalWrite); err != nil {
		return nil, err
	}
	if f.sleeper, err = poller.New(); err == nil {
		err = f.sleeper.Watch(peer.QueuePair.FD(), false)
	}
	for i := 0; i < f.entries() && err == nil; i++ {
		err = f.expect(i)
	}
	return f, err
}

func (f *farEnd) entries() int { return int(binary.LittleEndian.Uint16(f.Request[4:])) }

func (f *farEnd) acceptance() []byte { return append([]byte{0, 0}, f.Request[4:6]...) }

func (f *farEnd) close() {
	_ = f.buffer.close(f.Device)
	_ = f.sleeper.Close()
}

func (f *farEnd) capsule(i int) []byte {
	return f.buffer.mem[stagingRoom+page+i*capsuleRoom:][:capsuleRoom]
}

func (f *farEnd) expect(i int) error {
	return f.QueuePair.Post([]verbs.Receive{{ID: idReceive | uint64(i), SGE: f.buffer.sge(f.capsule(i))}}, nil)
}

// await polls until a send has completed, or with sent false until a capsule is in.
func (f *farEnd) await(sent bool) error {
	var done [1]verbs.Completion
	for armed := false; sent || f.arrived.Len() == 0; {
		switch n, err := f.QueuePair.Poll(done[:]); {
		case err != nil:
			return err
		case n == 1 && done[0].Status != 0:
			return done[0].Status
		case n == 1 && done[0].ID&idReceive == 0:
			return nil
		case n == 1:
			f.arrived.Push(done[0])
		case f.stopped.Load():
			return errors.New("stopped")
		case armed:
			f.sleeper.Wait(time.Second)
			armed = false
		default:
			armed = f.QueuePair.Arm() == nil
		}
	}
	return nil
}

func (f *farEnd) next() (c call, err error) {
	if err := f.await(false); err != nil {
		return c, err
	}
	got := f.arrived.Pop()
	capsule := f.capsule(int(got.ID & idIndex))[:got.Length]
	c.entry = nvmespec.SQE(capsule)
	sgl, rest := c.entry.SGL(), capsule[commandBytes:]
	list := sgl[:]
	switch sgl.Kind() {
	case nvmespec.SGLInCapsule:
		c.inline, list = append(c.inline, rest[:sgl.Length()]...), nil
	case nvmespec.SGLList:
		list = rest[:sgl.Length()]
	}
	for ; len(list) > 0; list = list[descriptorBytes:] {
		if addr, length, key := (*nvmespec.SGL)(list).Keyed(); length > 0 {
			c.ranges = append(c.ranges, keyed{addr, length, key})
		}
	}
	c.revoke = sgl.Kind() == nvmespec.SGLKeyedInvalidate
	return c, f.expect(int(got.ID & idIndex))
}

func (f *farEnd) run(w verbs.SendWR, mem []byte) error {
	w.Flags, w.Count, w.SGEs[0] = verbs.Signaled, 1, f.buffer.sge(mem)
	if err := f.QueuePair.Post(nil, []verbs.SendWR{w}); err != nil {
		return err
	}
	return f.await(true)
}

// transfer reads the ranges into data, or writes data over them.
func (f *farEnd) transfer(op verbs.Op, ranges []keyed, data []byte) error {
	for _, r := range ranges {
		staged := f.buffer.mem[:r.length]
		copy(staged, data)
		if err := f.run(verbs.SendWR{Op: op, Addr: r.addr, Key: r.key}, staged); err != nil {
			return err
		}
		data = data[copy(data, staged):]
	}
	return nil
}

// say sends any message, and revokes the key unless that is 0.
func (f *farEnd) say(message []byte, revoke uint32) error {
	w := verbs.SendWR{Op: verbs.OpSend}
	if revoke != 0 {
		w.Op, w.Key = verbs.OpSendInvalidate, revoke
	}
	return f.run(w, append(f.buffer.mem[stagingRoom:stagingRoom], message...))
}

func (f *farEnd) respond(c call, cqe nvmespec.CQE) error {
	if c.revoke {
		return f.say(cqe[:], c.ranges[0].key)
	}
	return f.say(cqe[:], 0)
}

// server is an NVMe over RDMA target.
type server struct {
	mu           sync.Mutex
	subsystem    *faketarget.Subsystem
	port         *faketarget.Port
	neverRevokes bool // as SPDK on some devices
	mostRanges   int
	listRefusal  nvmespec.Status // its answer to a list of descriptors, unless 0
	refusal      nvmespec.Status // its answer to any read or write, unless 0
	transfers    int             // reads and writes so far
	refused      int             // commands, for their descriptors
}

func newServer() *server {
	s := &server{subsystem: faketarget.New(testNQN)}
	s.subsystem.AddNamespace(faketarget.Namespace{Size: volumeBytes, UUID: [16]byte{1}})
	s.port = s.subsystem.AddPort("rdma", "192.0.2.1", "4420")
	return s
}

// newListServer is known to take lists of descriptors.
func newListServer() *server {
	s := newServer()
	s.subsystem.Personality, s.subsystem.MSDBD = faketarget.SPDK, 16
	return s
}

// checkRanges returns the status for a command's descriptors.
func (s *server) checkRanges(ranges []keyed, transfer bool) (status nvmespec.Status) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if transfer {
		s.transfers++
		status = s.refusal
	}
	if len(ranges) > 1 {
		status = s.listRefusal
	}
	for _, r := range ranges {
		if s.subsystem.DwordAligned && (r.addr|uint64(r.length))%4 != 0 {
			status = nvmespec.StatusSGLGranularity | nvmespec.DoNotRetry
		}
	}
	if status != nvmespec.StatusOK {
		s.refused++
	}
	return status
}

// refuse sets the answer to reads and writes, and returns how many have come so far.
func (s *server) refuse(status nvmespec.Status) (transfers int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = status
	return s.transfers
}

func (s *server) accept(_ context.Context, peer fakeverbs.Peer) ([]byte, func(), error) {
	f, err := newFarEnd(peer)
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	queue := s.subsystem.NewQueue(s.port)
	var running sync.WaitGroup
	running.Go(func() {
		for s.serve(f, queue) == nil {
		}
	})
	return f.acceptance(), func() {
		f.stopped.Store(true)
		f.sleeper.Wake()
		running.Wait()
		f.close()
	}, nil
}

func (s *server) serve(f *farEnd, queue *faketarget.Queue) error {
	c, err := f.next()
	if err != nil {
		return err
	}
	onIOQueue := binary.LittleEndian.Uint16(f.Request[2:]) != 0
	transfer := onIOQueue && (c.entry.Opcode() == nvmespec.IORead || c.entry.Opcode() == nvmespec.IOWrite)
	if status := s.checkRanges(c.ranges, transfer); status != nvmespec.StatusOK {
		return f.respond(c, nvmespec.NewCQE(c.entry.ID(), status, 0))
	}
	data, opcode := c.inline, c.entry.Opcode()
	for _, r := range c.ranges {
		data = append(data, make([]byte, r.length)...)
	}
	if opcode == nvmespec.OpFabrics {
		opcode = c.entry.FabricsType()
	}
	toTarget := opcode&1 != 0
	if toTarget {
		if err := f.transfer(verbs.OpRead, c.ranges, data); err != nil {
			return err
		}
	}
	s.mu.Lock()
	cqe, completed := queue.Execute(&c.entry, data)
	s.mostRanges = max(s.mostRanges, len(c.ranges))
	s.mu.Unlock()
	if !completed {
		return nil
	}
	if !toTarget {
		if err := f.transfer(verbs.OpWrite, c.ranges, data); err != nil {
			return err
		}
	}
	c.revoke = c.revoke && !s.neverRevokes
	return f.respond(c, cqe)
}
