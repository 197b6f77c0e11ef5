package faketarget

import (
	"slices"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const (
	conflict       = spec.StatusReserved | spec.DoNotRetry
	writeExclusive = 1
)

// Drain is what Preempt and Abort does about the commands that its victim has running.
type Drain uint8

// The behaviours. All remove the victim's key at once.
const (
	DrainWaits   Drain = iota // it completes after them, however long they take
	DrainGivesUp              // it fails if there are any, as SPDK's does after 10 s
	DrainNone                 // it succeeds regardless, as SPDK's did before 26.01
	DrainCrashes              // it takes the target down, as on Linux when the victim is disconnecting
)

// Registrant is a host with a key.
type Registrant struct {
	HostID [16]byte
	Key    uint64
}

// reservations is a namespace's state. Only Write Exclusive is offered.
type reservations struct {
	generation  uint32
	registrants []*Registrant
	holder      *Registrant
	persistent  bool

	// running lists the commands that have passed the reservation's check, and have
	// not been executed yet.
	running []admitted
	// While a Preempt and Abort waits for its victims, the other commands that change
	// reservations wait behind it.
	draining *deferred
	victims  [][16]byte
	blocked  []*deferred
}

type admitted struct {
	queue *Queue
	id    uint16
}

// deferred is a command whose completion [Queue.TakeEvent] returns.
type deferred struct {
	queue *Queue
	entry spec.SQE
	data  []byte
}

// Registrants lists the hosts that have a key.
func (ns *Namespace) Registrants() (all []Registrant) {
	for _, r := range ns.resv.registrants {
		all = append(all, *r)
	}
	return all
}

// Holder returns the host that holds the reservation, if any does.
func (ns *Namespace) Holder() (Registrant, bool) {
	if ns.resv.holder == nil {
		return Registrant{}, false
	}
	return *ns.resv.holder, true
}

// Reserve makes a host the holder, behind the others' backs.
func (ns *Namespace) Reserve(r Registrant) {
	ns.resv.registrants, ns.resv.holder = append(ns.resv.registrants, &r), &r
	ns.resv.generation++
}

// Admit checks an I/O command against the reservation when it arrives, as real
// targets do. One that passes runs whenever Execute is called, whoever holds the
// reservation by then, and a Preempt and Abort waits for it.
func (q *Queue) Admit(e *spec.SQE) spec.Status {
	if q.overfull(e) {
		return badSequence
	}
	ns := q.port.subsystem.Namespace(e.NSID())
	if q.id == 0 || ns == nil || !changesData(e.Opcode()) {
		return spec.StatusOK
	}
	status := ns.resv.allows(q)
	if status == spec.StatusOK {
		ns.resv.running = append(ns.resv.running, admitted{q, e.ID()})
	} else {
		q.retire(e)
	}
	return q.reported(status)
}

// Forget ends an admitted command without executing it. It tells whether there was one.
func (q *Queue) Forget(e *spec.SQE) bool {
	q.retire(e)
	ns := q.port.subsystem.Namespace(e.NSID())
	if ns == nil {
		return false
	}
	i := slices.Index(ns.resv.running, admitted{q, e.ID()})
	if i >= 0 {
		ns.resv.running = slices.Delete(ns.resv.running, i, i+1)
		ns.finishDrain()
	}
	return i >= 0
}

func changesData(op uint8) bool {
	return op == spec.IOWrite || op == spec.IOFlush || op == spec.IOWriteZeroes || op == spec.IODataset
}

func isReservationCommand(op uint8) bool { return op == 0x0d || op == 0x0e || op == 0x11 || op == 0x15 }

func (r *reservations) allows(q *Queue) spec.Status {
	if r.holder != nil && r.holder.HostID != q.controller.hostID {
		return conflict
	}
	return spec.StatusOK
}

// reserve runs a reservation command, unless it has to wait.
func (ns *Namespace) reserve(q *Queue, e *spec.SQE, data []byte) (status spec.Status, completed bool) {
	r, op := &ns.resv, e.Opcode()
	switch {
	case !ns.Reservations:
		return badOpcode, true
	case op == 0x0e:
		return r.report(e, data), true
	case len(data) != map[uint8]int{0x0d: 16, 0x11: 16, 0x15: 8}[op]:
		return badLength, true
	case r.draining != nil:
		r.blocked = append(r.blocked, &deferred{q, *e, slices.Clone(data)})
		return 0, false
	case op == 0x0d:
		return ns.register(q.controller.hostID, e, data), true
	}
	self := r.find(q.controller.hostID)
	switch action := e[40]; {
	case e[41] != writeExclusive, op == 0x15 && action != 0, action > 2:
		return badField, true
	case self == nil || self.Key != le.Uint64(data):
		return conflict, true
	case op == 0x15:
		if r.holder == self {
			r.holder = nil
		}
	case action == 2 && ns.subsystem.Drain == DrainCrashes:
		panic("Preempt and Abort was sent to a target that it crashes")
	case action != 0:
		return ns.preempt(self, le.Uint64(data[8:]), &deferred{queue: q, entry: *e})
	case r.holder != nil && r.holder != self:
		return conflict, true
	default:
		r.holder = self
	}
	return spec.StatusOK, true
}

func (r *reservations) find(hostID [16]byte) *Registrant {
	if i := slices.IndexFunc(r.registrants, func(r *Registrant) bool { return r.HostID == hostID }); i >= 0 {
		return r.registrants[i]
	}
	return nil
}

func (r *reservations) remove(gone *Registrant) {
	r.registrants = slices.DeleteFunc(r.registrants, func(other *Registrant) bool { return other == gone })
	if r.holder == gone {
		r.holder = nil
	}
}

func (ns *Namespace) register(hostID [16]byte, e *spec.SQE, data []byte) spec.Status {
	r, persist := &ns.resv, e[43]>>6 == 3
	self, current, next := r.find(hostID), le.Uint64(data), le.Uint64(data[8:])
	switch action := e[40]; {
	case action > 2, action != 1 && next == 0, persist && !ns.PTPL:
		return badField
	case action == 0 && self == nil:
		r.registrants = append(r.registrants, &Registrant{hostID, next})
	case action == 0 && self.Key == next:
	case action == 0, self == nil, self.Key != current:
		return conflict
	case action == 1:
		r.remove(self)
	default:
		self.Key = next
	}
	r.generation++
	r.persistent = r.persistent || persist
	return spec.StatusOK
}

func (ns *Namespace) preempt(self *Registrant, key uint64, command *deferred) (status spec.Status, completed bool) {
	r := &ns.resv
	if r.holder == self { // Linux removes nobody then
		r.generation++
		return spec.StatusOK, true
	}
	r.victims = nil
	for _, victim := range slices.Clone(r.registrants) {
		if victim.Key == key && victim != self {
			if r.holder == victim {
				r.holder = self
			}
			r.remove(victim)
			r.victims = append(r.victims, victim.HostID)
		}
	}
	if r.victims == nil {
		return conflict, true
	}
	r.generation++
	switch drain := ns.subsystem.Drain; {
	case command.entry[40] == 1 || drain == DrainNone || !r.victimsRun():
		return spec.StatusOK, true
	case drain == DrainGivesUp:
		return spec.StatusInterrupted, true
	}
	r.draining = command
	return 0, false
}

func (r *reservations) victimsRun() bool {
	return slices.ContainsFunc(r.running, func(a admitted) bool { return slices.Contains(r.victims, a.queue.controller.hostID) })
}

// busy tells whether one of a controller's commands is running, on a queue or on any.
func (s *Subsystem) busy(c *controller, on func(queue uint16) bool) bool {
	return slices.ContainsFunc(s.namespaces, func(ns *Namespace) bool {
		return slices.ContainsFunc(ns.resv.running, func(a admitted) bool { return a.queue.controller == c && on(a.queue.id) })
	})
}

func (ns *Namespace) finishDrain() {
	r := &ns.resv
	if r.draining == nil || r.victimsRun() {
		return
	}
	r.draining.complete(spec.StatusOK)
	blocked := r.blocked
	r.draining, r.blocked = nil, nil
	for _, d := range blocked {
		if status, completed := ns.reserve(d.queue, &d.entry, d.data); completed {
			d.complete(status)
		}
	}
}

func (d *deferred) complete(status spec.Status) {
	d.queue.late = append(d.queue.late, spec.NewCQE(d.entry.ID(), d.queue.reported(status), 0))
}

func (r *reservations) report(e *spec.SQE, data []byte) spec.Status {
	if e[44]&1 == 0 {
		return badField
	} else if len(data) != 4*(int(e.Dword(10))+1) {
		return badLength
	}
	page := make([]byte, 64)
	le.PutUint32(page, r.generation)
	page[4], page[9] = bit(r.holder != nil, 0), bit(r.persistent, 0)
	le.PutUint16(page[5:], uint16(len(r.registrants)))
	for _, each := range r.registrants {
		entry := make([]byte, 64)
		entry[0], entry[1], entry[2] = 0xff, 0xff, bit(each == r.holder, 0)
		le.PutUint64(entry[8:], each.Key)
		copy(entry[16:], each.HostID[:])
		page = append(page, entry...)
	}
	clear(data[copy(data, page):])
	return spec.StatusOK
}

func (r *reservations) powerLoss() {
	if r.persistent {
		*r = reservations{registrants: r.registrants, holder: r.holder, persistent: true}
	} else {
		*r = reservations{}
	}
}
