package verbs

// #include "batch.h"
import "C"

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// QueueError is the device's reason for stopping a queue pair. Its completions say
// only that they were flushed, and after an overrun there are none.
type QueueError string

func (e QueueError) Error() string { return string(e) }

var queueErrors = map[C.int]QueueError{
	C.IBV_EVENT_QP_FATAL:      "the RDMA device reports a fatal error of the queue pair",
	C.IBV_EVENT_QP_REQ_ERR:    "the RDMA device found a request from the target invalid",
	C.IBV_EVENT_QP_ACCESS_ERR: "the RDMA device refused the target access to memory",
	C.IBV_EVENT_CQ_ERR:        "the RDMA device reports a failed or overrun completion queue",
}

// queueListeners has a func(error) for each connection, by the tag of its queues. It is
// global because librdmacm opens a device once, and any of its users may read an event.
var (
	queueListeners sync.Map
	lastQueueTag   atomic.Uintptr
)

// listen has failures that the device reports passed to lost, until Close.
func (q *queuePair) listen(lost func(error)) {
	q.tag = C.uintptr_t(lastQueueTag.Add(1))
	queueListeners.Store(q.tag, lost)
	C.vbr_tag(q.qp, q.tag)
}

// nextEvent reads one asynchronous event.
func (d *device) nextEvent(notify func(Event)) error {
	var kind, port C.int
	var tag C.uintptr_t
	if errno := C.vbr_next_event(d.context, &kind, &port, &tag); errno != 0 {
		return unix.Errno(errno)
	}
	switch kind {
	case C.IBV_EVENT_PORT_ERR:
		notify(Event{PortDown, int(port)})
	case C.IBV_EVENT_PORT_ACTIVE:
		notify(Event{PortUp, int(port)})
	case C.IBV_EVENT_DEVICE_FATAL:
		notify(Event{Kind: Fatal})
	default:
		if lost, ok := queueListeners.Load(tag); ok {
			lost.(func(error))(queueErrors[kind])
		}
	}
	return nil
}
