package verbs

/*
#cgo CFLAGS: -O2 -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -libverbs -lrdmacm
#cgo noescape vbr_post
#cgo nocallback vbr_post
#cgo noescape vbr_poll
#cgo nocallback vbr_poll
#include "batch.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	_ [C.sizeof_struct_vbr_work]byte    = [unsafe.Sizeof(SendWR{})]byte{}
	_ [C.sizeof_struct_vbr_receive]byte = [unsafe.Sizeof(Receive{})]byte{}
	_ [C.sizeof_struct_ibv_wc]byte      = [unsafe.Sizeof(Completion{})]byte{}

	_ [unsafe.Offsetof(C.struct_ibv_wc{}.wc_flags)]byte = [unsafe.Offsetof(Completion{}.Flags)]byte{}
)

var errPoll = errors.New("the completion queue failed")

type queuePair struct {
	qp      *C.struct_ibv_qp
	cq      *C.struct_ibv_cq
	channel *C.struct_ibv_comp_channel
	id      *C.struct_rdma_cm_id // nil if the connection manager has no part in it
	windows []*C.struct_ibv_mw
	inline  int
	armed   C.int
	closed  func() // releases what the connection rests on
}

// check turns an errno that C returned into an error.
func check(what string, errno C.int) error {
	if errno == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", what, unix.Errno(errno))
}

// failed is for calls that set errno, or should have.
func failed(what string, errno error) error {
	if errno == nil {
		errno = unix.EIO
	}
	return fmt.Errorf("%s: %w", what, errno)
}

func (d *device) newQueuePair(id *C.struct_rdma_cm_id, size QueueSize) (*queuePair, error) {
	q := &queuePair{id: id}
	if err := q.create(d, size); err != nil {
		_ = q.Close()
		return nil, err
	}
	return q, nil
}

func (q *queuePair) create(d *device, size QueueSize) (err error) {
	if q.channel, err = C.ibv_create_comp_channel(d.context); q.channel == nil {
		return failed("create a completion channel", err)
	}
	if err := unix.SetNonblock(q.FD(), true); err != nil {
		return failed("create a completion channel", err)
	}
	vector := C.int(d.nextVector.Add(1) % uint32(max(d.context.num_comp_vectors, 1)))
	if q.cq, err = C.ibv_create_cq(d.context, C.int(size.Sends+size.Receives), nil, q.channel, vector); q.cq == nil {
		return failed("create a completion queue", err)
	}
	// No device tells how much it can send inline, other than by refusing.
	for _, q.inline = range []int{size.Inline, 0} {
		attr := C.struct_ibv_qp_init_attr{send_cq: q.cq, recv_cq: q.cq, qp_type: C.IBV_QPT_RC, cap: C.struct_ibv_qp_cap{
			max_send_wr: C.uint32_t(size.Sends), max_recv_wr: C.uint32_t(size.Receives),
			max_send_sge: C.uint32_t(size.SGEs), max_recv_sge: 1, max_inline_data: C.uint32_t(q.inline),
		}}
		if q.id == nil {
			q.qp, err = C.ibv_create_qp(d.pd, &attr)
		} else {
			_, err = C.rdma_create_qp(q.id, d.pd, &attr)
			q.qp = q.id.qp
		}
		if q.qp != nil {
			return nil
		}
	}
	return failed("create a queue pair", err)
}

func (q *queuePair) Inline() int { return q.inline }

func (q *queuePair) FD() int { return int(q.channel.fd) }

func (q *queuePair) NewWindow() (Window, error) {
	mw, err := C.vbr_alloc_window(q.qp.pd)
	if mw == nil {
		return Window{}, failed("allocate a memory window", err)
	}
	q.windows = append(q.windows, mw)
	return Window{Handle: uintptr(unsafe.Pointer(mw)), Key: uint32(mw.rkey)}, nil
}

// number is for memory that C owns.
func number[T any](p *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p))) }

func (q *queuePair) Post(receives []Receive, sends []SendWR) error {
	r := (*C.struct_vbr_receive)(unsafe.Pointer(unsafe.SliceData(receives)))
	s := (*C.struct_vbr_work)(unsafe.Pointer(unsafe.SliceData(sends)))
	return check("post work requests", C.vbr_post(number(q.qp), r, C.int(len(receives)), s, C.int(len(sends))))
}

func (q *queuePair) Poll(done []Completion) (int, error) {
	wc := (*C.struct_ibv_wc)(unsafe.Pointer(unsafe.SliceData(done)))
	n := int(C.vbr_poll(number(q.cq), wc, C.int(len(done))))
	if n < 0 {
		return 0, errPoll
	}
	return n, nil
}

func (q *queuePair) Arm() error {
	errno := C.vbr_arm(q.cq, q.armed)
	q.armed = 1
	return check("ask for a completion event", errno)
}

func (q *queuePair) path() (Path, error) {
	var attr C.struct_ibv_qp_attr
	var init C.struct_ibv_qp_init_attr
	errno := C.ibv_query_qp(q.qp, &attr, C.IBV_QP_AV|C.IBV_QP_PATH_MTU|C.IBV_QP_PKEY_INDEX, &init)
	path := Path{
		Port: int(q.id.port_num), GIDIndex: int(attr.ah_attr.grh.sgid_index), MTU: mtuBytes(attr.path_mtu),
		PKeyIndex: int(attr.pkey_index),
	}
	return path, check("query the queue pair", errno)
}

func (q *queuePair) Close() error {
	var errs []error
	if q.qp != nil {
		// A disconnect alone lets an iWARP send queue drain.
		attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}
		C.ibv_modify_qp(q.qp, &attr, C.IBV_QP_STATE)
		if q.id != nil {
			C.rdma_disconnect(q.id)
			q.id.qp = nil
		}
		// Soft-RoCE keeps a queue pair that has windows bound, and
		// rdma_destroy_qp would not tell us.
		for _, mw := range q.windows {
			errs = append(errs, check("free a memory window", C.vbr_free_window(mw)))
		}
		errs = append(errs, check("destroy the queue pair", C.ibv_destroy_qp(q.qp)))
	}
	if q.cq != nil {
		errs = append(errs, check("destroy the completion queue", C.ibv_destroy_cq(q.cq)))
	}
	if q.channel != nil {
		errs = append(errs, check("destroy the completion channel", C.ibv_destroy_comp_channel(q.channel)))
	}
	if q.closed != nil {
		q.closed()
	}
	*q = queuePair{}
	return errors.Join(errs...)
}
