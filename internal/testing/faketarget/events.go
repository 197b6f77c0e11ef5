package faketarget

import spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"

// notice is a kind of asynchronous event.
type notice struct {
	bit    uint32 // in OAES and in the feature that enables it
	result uint64 // its log page, its number, and 2 for a notice
}

var (
	namespaceNotice = notice{1 << 8, 0x04_00_02}
	anaNotice       = notice{1 << 11, 0x0c_03_02}
	discoveryNotice = notice{1 << 31, 0x70_f0_02}
)

// events is a controller's asynchronous events. One that was raised stays masked
// until the host reads its log page.
type events struct {
	enabled, masked uint32
	raised          []uint64 // results that wait for a request
	requests        []uint16
	changed         []uint32 // namespaces, for their log page
}

func (ev *events) raise(n notice) {
	if ev.enabled&^ev.masked&n.bit != 0 {
		ev.masked |= n.bit
		ev.raised = append(ev.raised, n.result)
	}
}

func (ev *events) await(id uint16, aerl uint8) bool {
	if len(ev.requests) > int(aerl) {
		return false
	}
	ev.requests = append(ev.requests, id)
	return true
}

// TakeEvent returns the completion of an Asynchronous Event Request or of a
// reservation command that had to wait, if one is due on this queue. Ask after each
// command, and after each change to the subsystem.
func (q *Queue) TakeEvent() (cqe spec.CQE, ok bool) {
	if len(q.late) > 0 && !q.Dead() {
		cqe, q.late = q.late[0], q.late[1:]
		return cqe, true
	}
	c := q.controller
	if c == nil || q.id != 0 || q.Dead() || len(c.raised) == 0 || len(c.requests) == 0 {
		return cqe, false
	}
	cqe = spec.NewCQE(c.requests[0], spec.StatusOK, c.raised[0])
	c.requests, c.raised = c.requests[1:], c.raised[1:]
	return cqe, true
}
