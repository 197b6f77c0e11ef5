package qualify

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
)

const (
	capsuleSize = 64 + 4096
	dataSize    = 1 << 20
	// isReceive marks a work request's ID, whose other bits are the capsule's number.
	isReceive = 1 << 32
)

// rdmaTarget serves a subsystem through a fake NIC. Like Linux's, it takes one descriptor
// a command.
type rdmaTarget struct {
	server *faketarget.Server // guards the subsystem
	port   *faketarget.Port
	// onListRead, if set, may change data that is about to go under a list key.
	onListRead func(data []byte)
}

// rdmaQueue is the target's end of one connection.
type rdmaQueue struct {
	*rdmaTarget
	qp      verbs.QueuePair
	queue   *faketarget.Queue
	memory  []byte // data or a response on its way, and then the capsules
	key     uint32
	sleeper *poller.Poller
	arrived fifo.Queue[verbs.Completion]
}

func (t *rdmaTarget) accept(_ context.Context, peer fakeverbs.Peer) (private []byte, stop func(), err error) {
	entries := int(binary.LittleEndian.Uint16(peer.Request[4:]))
	q := &rdmaQueue{rdmaTarget: t, qp: peer.QueuePair}
	if q.memory, err = unix.Mmap(-1, 0, dataSize+entries*capsuleSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return nil, nil, err
	}
	region, err := peer.Device.Register(q.memory, verbs.LocalWrite)
	if err != nil {
		return nil, nil, err
	}
	if q.sleeper, err = poller.New(); err != nil {
		return nil, nil, err
	}
	q.key, err = region.LocalKey, q.sleeper.Watch(q.qp.FD(), false)
	for i := range entries {
		err = errors.Join(err, q.receive(i))
	}
	t.server.Do(func(s *faketarget.Subsystem) { q.queue = s.NewQueue(t.port) })

	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		for q.serve(ctx) == nil {
		}
	})
	return append([]byte{0, 0}, peer.Request[4:6]...), func() {
		cancel()
		q.sleeper.Wake()
		serving.Wait()
		t.server.Do(func(*faketarget.Subsystem) { q.queue.Disconnect() })
		_, _, _ = peer.Device.Deregister(region), unix.Munmap(q.memory), q.sleeper.Close()
	}, err
}

func (q *rdmaQueue) sge(mem []byte) verbs.SGE {
	return verbs.SGE{Addr: verbs.Address(mem), Length: uint32(len(mem)), Key: q.key}
}

func (q *rdmaQueue) capsule(i int) []byte { return q.memory[dataSize+i*capsuleSize:][:capsuleSize] }

func (q *rdmaQueue) receive(i int) error {
	return q.qp.Post([]verbs.Receive{{ID: isReceive | uint64(i), SGE: q.sge(q.capsule(i))}}, nil)
}

// poll waits for one completion, and keeps it if it is a command's.
func (q *rdmaQueue) poll(ctx context.Context) (sent bool, err error) {
	var done [1]verbs.Completion
	for armed := false; ctx.Err() == nil; armed = !armed {
		switch n, err := q.qp.Poll(done[:]); {
		case err != nil:
			return false, err
		case n == 0 && armed:
			q.sleeper.Wait(time.Second)
		case n == 0:
			_ = q.qp.Arm()
		case done[0].Status != 0:
			return false, done[0].Status
		case done[0].ID&isReceive == 0:
			return true, nil
		default:
			q.arrived.Push(done[0])
			return false, nil
		}
	}
	return false, ctx.Err()
}

func (q *rdmaQueue) run(ctx context.Context, w verbs.SendWR, mem []byte) error {
	w.Flags, w.Count, w.SGEs[0] = verbs.Signaled, 1, q.sge(mem)
	err := q.qp.Post(nil, []verbs.SendWR{w})
	for sent := false; !sent && err == nil; {
		sent, err = q.poll(ctx)
	}
	return err
}

func (q *rdmaQueue) serve(ctx context.Context) error {
	if q.arrived.Len() == 0 {
		_, err := q.poll(ctx)
		return err
	}
	i := int(q.arrived.Pop().ID &^ isReceive)
	entry := spec.SQE(q.capsule(i))
	sgl, opcode := entry.SGL(), entry.Opcode()
	if opcode == spec.OpFabrics {
		opcode = entry.FabricsType()
	}
	addr, length, key := sgl.Keyed()
	data := q.memory[:length]
	if clear(data); sgl.Kind() == spec.SGLInCapsule {
		data, length = append(data[:0], q.capsule(i)[len(entry):][:sgl.Length()]...), 0
	}
	if err := q.receive(i); err != nil {
		return err
	}
	fromHost := opcode&1 != 0
	if length > 0 && fromHost {
		if err := q.run(ctx, verbs.SendWR{Op: verbs.OpRead, Addr: addr, Key: key}, data); err != nil {
			return err
		}
	}
	var (
		cqe       spec.CQE
		completed bool
	)
	if q.server.Do(func(*faketarget.Subsystem) { cqe, completed = q.queue.Execute(&entry, data) }); !completed {
		return nil
	}
	if length > 0 && !fromHost {
		if addr == 0 && q.onListRead != nil {
			q.onListRead(data)
		}
		if err := q.run(ctx, verbs.SendWR{Op: verbs.OpWrite, Addr: addr, Key: key}, data); err != nil {
			return err
		}
	}
	response := verbs.SendWR{Op: verbs.OpSend}
	if sgl.Kind() == spec.SGLKeyedInvalidate {
		response.Op, response.Key = verbs.OpSendInvalidate, key
	}
	return q.run(ctx, response, append(q.memory[:0], cqe[:]...))
}
