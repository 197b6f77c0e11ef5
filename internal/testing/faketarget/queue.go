package faketarget

import (
	"bytes"
	"slices"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// Refusals. None may be retried, though not every target says so.
const (
	badOpcode    = spec.StatusInvalidOpcode | spec.DoNotRetry
	badField     = spec.StatusInvalidField | spec.DoNotRetry
	badNamespace = spec.StatusInvalidNamespace | spec.DoNotRetry
	badSequence  = spec.StatusSequenceError | spec.DoNotRetry
	badLength    = spec.StatusSGLLength | spec.DoNotRetry
	badRange     = spec.StatusOutOfRange | spec.DoNotRetry
	badParameter = spec.StatusConnectParameter | spec.DoNotRetry
	badHost      = spec.StatusConnectHost | spec.DoNotRetry
	tooManyAsync = 0x105 | spec.DoNotRetry
)

// Offsets in Connect's data and command. A refusal names one in its result.
const (
	connectBytes     = 1024
	connectID        = 16
	connectSubsystem = 256
	connectHost      = 512
	connectQueueID   = 42
	connectQueueSize = 44
	inConnectData    = 1 << 16
)

const adminQueueSize = 32

// controller lives from an admin queue's Connect to that queue's end.
type controller struct {
	id        uint16
	port      *Port
	host      string
	hostID    [16]byte
	discovery bool
	keepAlive uint32 // in milliseconds
	cc        uint32
	asked     uint16 // I/O queues, by Set Features
	ioQueues  []uint16
	gone      bool
	events
}

func (c *controller) ready() bool { return c.cc&1 != 0 && c.cc>>16&0xff == 0x46 }

// Queue is the target's end of one queue pair.
type Queue struct {
	port        *Port
	controller  *controller // nil before Connect
	id          uint16
	closed      bool
	powerLosses int        // when it was made
	late        []spec.CQE // of reservation commands that had to wait
	outstanding []uint16   // commands, where the target counts them
}

// NewQueue returns a queue that waits for its Connect command.
func (s *Subsystem) NewQueue(port *Port) *Queue {
	return &Queue{port: port, powerLosses: s.powerLosses}
}

// ID is the queue's number, once it is connected: 0 for an admin queue.
func (q *Queue) ID() uint16 { return q.id }

// ControllerID is 0 until the queue is connected.
func (q *Queue) ControllerID() uint16 {
	if q.controller == nil {
		return 0
	}
	return q.controller.id
}

// HostID is that of the queue's controller, once it is connected.
func (q *Queue) HostID() [16]byte { return q.controller.hostID }

// KeepAlive is the timeout that the queue's controller granted. Enforcing it is
// up to whoever has a clock.
func (q *Queue) KeepAlive() time.Duration {
	if q.controller == nil {
		return 0
	}
	return time.Duration(q.controller.keepAlive) * time.Millisecond
}

// Dead tells whether the queue was disconnected, lost its controller or lost
// power. Its transport should then deliver nothing more.
func (q *Queue) Dead() bool {
	return q.closed || q.lostPower() || q.controller != nil && q.controller.gone
}

func (q *Queue) lostPower() bool { return q.powerLosses != q.port.subsystem.powerLosses }

// Disconnect ends the queue. An admin queue takes its controller with it.
func (q *Queue) Disconnect() {
	c, s := q.controller, q.port.subsystem
	switch {
	case q.closed || c == nil:
	case q.id == 0:
		c.gone, s.ended = true, append(s.ended, c)
		s.controllers = slices.DeleteFunc(s.controllers, func(other *controller) bool { return other == c })
	default:
		c.ioQueues = slices.DeleteFunc(c.ioQueues, func(id uint16) bool { return id == q.id })
	}
	q.closed = true
}

// Execute runs a command. data is its whole buffer, to be read or filled; the data
// pointer in e is the transport's business. An accepted Asynchronous Event Request
// does not complete, nor does a reservation command that has to wait: see [Queue.TakeEvent].
//
// A dead I/O queue still executes I/O commands, whatever its port's state, as a
// target does with those that it had passed to its disks. Only a power loss
// stops such ghosts.
func (q *Queue) Execute(e *spec.SQE, data []byte) (cqe spec.CQE, completed bool) {
	var result uint64
	var status spec.Status
	q.retire(e)
	switch {
	case q.lostPower(), q.Dead() && q.id == 0:
		status = spec.StatusPathError
	case e[1] != 0x40: // SGLs, and no fusing
		status = badField
	case q.port.subsystem.Pedantic && q.setsReserved(e, data):
		q.Forget(e)
		status = badField
	case e.Opcode() == spec.OpFabrics:
		result, status = q.fabrics(e, data)
	case q.controller == nil || !q.controller.ready() && !q.Dead():
		status = badSequence
	case q.id != 0:
		if status, completed = q.io(e, data); !completed {
			return cqe, false
		}
	case e.Opcode() == spec.AdminAsyncEvent:
		if q.controller.await(e.ID(), q.port.subsystem.AERL) {
			return cqe, false
		}
		status = tooManyAsync
	default:
		result, status = q.admin(e, data)
	}
	cqe = spec.NewCQE(e.ID(), q.reported(status), result)
	le.PutUint16(cqe[10:], q.id)
	return cqe, true
}

func (q *Queue) fabrics(e *spec.SQE, data []byte) (uint64, spec.Status) {
	kind := e.FabricsType()
	switch {
	case kind == spec.FabricsConnect:
		return q.connect(e, data)
	case q.controller == nil:
		return 0, badSequence
	case q.id != 0 || kind != spec.FabricsPropertyGet && kind != spec.FabricsPropertySet:
		return 0, badOpcode
	case len(data) != 0:
		return 0, badLength
	}
	wide, offset := e[40]&1 != 0, le.Uint32(e[44:])
	if wide != (offset == spec.PropCAP) {
		return 0, badField
	}
	if kind == spec.FabricsPropertyGet {
		return q.property(offset)
	}
	if offset != spec.PropCC {
		return 0, badField
	}
	q.controller.cc = le.Uint32(e[48:])
	return 0, spec.StatusOK
}

const version = 0x00020100

func (q *Queue) property(offset uint32) (uint64, spec.Status) {
	c := q.controller
	switch offset {
	case spec.PropCAP:
		const timeout, nvmCommandSet, moreCommandSets = 15 << 24, 1 << 37, 1 << 43
		return uint64(q.port.subsystem.MQES) | timeout | nvmCommandSet | moreCommandSets, spec.StatusOK
	case 0x08:
		return version, spec.StatusOK
	case spec.PropCC:
		return uint64(c.cc), spec.StatusOK
	case spec.PropCSTS:
		var csts uint64
		if c.ready() {
			csts = spec.CSTSReady
		} else if c.cc&1 != 0 {
			csts = spec.CSTSFatal
		}
		if c.cc>>14&3 != 0 {
			csts |= spec.CSTSShutdownOK
		}
		return csts, spec.StatusOK
	}
	return 0, badField
}

func (q *Queue) connect(e *spec.SQE, data []byte) (uint64, spec.Status) {
	s := q.port.subsystem
	id, last := le.Uint16(e[connectQueueID:]), le.Uint16(e[connectQueueSize:])
	switch {
	case len(data) != connectBytes:
		return 0, badLength
	case q.controller != nil:
		return 0, spec.StatusConnectBusy | spec.DoNotRetry
	case le.Uint16(e[40:]) != 0:
		return 0, spec.StatusConnectFormat | spec.DoNotRetry
	case last == 0, id == 0 && last >= adminQueueSize:
		return connectQueueSize, badParameter
	}
	nqn, host := cString(data[connectSubsystem:connectHost]), cString(data[connectHost:connectHost+256])
	switch {
	case nqn != s.NQN && (nqn != DiscoveryNQN || s.Discovery == DiscoveryOff), nqn == s.NQN && q.port.Referral:
		return inConnectData | connectSubsystem, badParameter
	case host == "", nqn == s.NQN && !s.admits(host):
		return inConnectData | connectHost, badHost
	case s.OnlyHostID != [16]byte{} && s.OnlyHostID != [16]byte(data):
		return inConnectData, badHost
	case nqn == DiscoveryNQN && le.Uint32(e[48:]) != 0 && s.Discovery == DiscoveryBrief:
		return 48, badParameter
	case id != 0:
		return q.join(id, last, le.Uint16(data[connectID:]), host)
	case le.Uint16(data[connectID:]) != 0xffff:
		return inConnectData | connectID, badParameter
	}
	if s.ReusesIDs {
		s.lastID = 0
	}
	for taken := true; taken; taken = s.controller(s.lastID) != nil {
		s.lastID = s.lastID%0xffef + 1
	}
	q.controller = &controller{id: s.lastID, port: q.port, host: host, hostID: [16]byte(data), discovery: nqn == DiscoveryNQN}
	q.setKeepAlive(le.Uint32(e[48:]))
	s.controllers = append(s.controllers, q.controller)
	return uint64(s.lastID), spec.StatusOK
}

// controller finds one that is connected, or has a command running.
func (s *Subsystem) controller(id uint16) *controller {
	s.ended = slices.DeleteFunc(s.ended, func(c *controller) bool { return !s.busy(c, func(uint16) bool { return true }) })
	for _, c := range slices.Concat(s.controllers, s.ended) {
		if c.id == id {
			return c
		}
	}
	return nil
}

// join connects an I/O queue to its controller. The checks are in Linux's order.
func (q *Queue) join(id, last, controllerID uint16, host string) (uint64, spec.Status) {
	s := q.port.subsystem
	c := s.controller(controllerID)
	switch {
	case c == nil || c.host != host || c.discovery:
		return inConnectData | connectID, badParameter
	case id > s.granted(c):
		return connectQueueID, badParameter
	case !c.gone && slices.Contains(c.ioQueues, id), s.busy(c, func(queue uint16) bool { return queue == id }):
		return 0, badSequence
	case last > s.MQES:
		return connectQueueSize, badParameter
	case c.gone || c.port != q.port:
		return inConnectData | connectID, badParameter
	case !c.ready():
		return 0, badSequence
	}
	c.ioQueues = append(c.ioQueues, id)
	q.controller, q.id = c, id
	return uint64(c.id), spec.StatusOK
}

func (q *Queue) setKeepAlive(ms uint32) {
	step := max(q.port.subsystem.KeepAliveStep, 1)
	q.controller.keepAlive = (ms + step - 1) / step * step
}

func cString(field []byte) string {
	text, _, _ := bytes.Cut(field, []byte{0})
	return string(text)
}
