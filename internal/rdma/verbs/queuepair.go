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

	_ [unsafe.Offsetof(C.struct_ibv_wc{}.wc_flags)]byte   = [unsafe.Offsetof(Completion{}.Flags)]byte{}
	_ [unsafe.Offsetof(C.struct_ibv_wc{}.vendor_err)]byte = [unsafe.Offsetof(Completion{}.VendorError)]byte{}

	_ [C.IBV_DEVICE_MEM_WINDOW | C.IBV_DEVICE_MEM_WINDOW_TYPE_2A | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B]struct{} = [CapWindow | CapWindow2A | CapWindow2B]struct{}{}
	_ [C.IBV_ACCESS_HUGETLB]byte                                                                            = [HugePages]byte{}
)

var errPoll = errors.New("the completion queue failed")

type queuePair struct {
	qp      *C.struct_ibv_qp
	cq      *C.struct_ibv_cq
	channel *C.struct_ibv_comp_channel
	id      *C.struct_rdma_cm_id // nil if the connection manager has no part in it
	inline  int
	armed   C.int
	tag     C.uintptr_t // see listen
	closed  func()      // releases what the connection rests on

	windows      []*C.struct_ibv_mw
	windowsFirst bool // they must be freed before the queue pair
	mlx5         *MLX5Queue
	noListKeys   error // why mlx5 is nil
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
	q := &queuePair{id: id, windowsFirst: d.attributes.windowsHoldQueuePair(), noListKeys: unix.EOPNOTSUPP}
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
	if size.ListKeys && d.info.MaxListWork > 0 {
		if q.noListKeys = q.createForListKeys(d, size); q.noListKeys == nil {
			return nil
		}
	}
	// No device tells how much it can send inline, other than by refusing.
	for _, q.inline = range []int{size.Inline, 0} {
		attr := C.struct_ibv_qp_init_attr{send_cq: q.cq, recv_cq: q.cq, qp_type: C.IBV_QPT_RC, cap: size.capacity(q.inline)}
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

func (q *queuePair) createForListKeys(d *device, size QueueSize) error {
	lib, err := mlx5For(d.context.device)
	if err != nil {
		return err
	}
	if q.mlx5, err = lib.NewQueue(unsafe.Pointer(d.pd), unsafe.Pointer(q.cq), size); err == nil {
		q.qp, q.inline = q.mlx5.c.qp, size.Inline
	}
	return err
}

func (s QueueSize) capacity(inline int) C.struct_ibv_qp_cap {
	return C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(s.Sends), max_recv_wr: C.uint32_t(s.Receives),
		max_send_sge: C.uint32_t(s.SGEs), max_recv_sge: 1, max_inline_data: C.uint32_t(inline),
	}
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

func (q *queuePair) NewListKey() (ListKey, error) {
	if q.mlx5 == nil {
		return ListKey{}, q.noListKeys
	}
	return q.mlx5.NewListKey()
}

// number is for memory that C owns.
func number[T any](p *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p))) }

func receivesForC(r []Receive) *C.struct_vbr_receive {
	return (*C.struct_vbr_receive)(unsafe.Pointer(unsafe.SliceData(r)))
}

func sendsForC(s []SendWR) *C.struct_vbr_work {
	return (*C.struct_vbr_work)(unsafe.Pointer(unsafe.SliceData(s)))
}

func (q *queuePair) Post(receives []Receive, sends []SendWR) error {
	// Without keys, as when the self-test has ruled them out, libmlx5's own calls stay unused.
	if q.mlx5 != nil && len(q.mlx5.keys) > 0 {
		return q.mlx5.Post(receives, sends)
	}
	return check("post work requests", C.vbr_post(number(q.qp), receivesForC(receives), C.int(len(receives)), sendsForC(sends), C.int(len(sends))))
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

func (q *queuePair) query(mask C.int) (attr C.struct_ibv_qp_attr, err error) {
	var init C.struct_ibv_qp_init_attr
	err = check("query the queue pair", C.ibv_query_qp(q.qp, &attr, mask, &init))
	return attr, err
}

func (q *queuePair) Close() error {
	queueListeners.Delete(q.tag)
	var errs []error
	if q.qp != nil {
		// A disconnect alone lets an iWARP send queue drain.
		attr := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}
		C.ibv_modify_qp(q.qp, &attr, C.IBV_QP_STATE)
		if q.id != nil {
			C.rdma_disconnect(q.id)
			q.id.qp = nil // rdma_destroy_qp would not report a failure
		}
		// A device with type 2A windows refuses while any is bound.
		if q.windowsFirst || C.ibv_destroy_qp(q.qp) != 0 {
			errs = append(errs, q.freeWindows())
			if err := check("destroy it", C.ibv_destroy_qp(q.qp)); err != nil {
				return fmt.Errorf("%w: %w", ErrNotStopped, err)
			}
		}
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
	*q = queuePair{windows: q.windows, mlx5: q.mlx5}
	return errors.Join(errs...)
}

func (q *queuePair) FreeListKey(k ListKey) error { return q.mlx5.FreeListKey(k) }

func (q *queuePair) FreeKeys() error {
	err := q.freeWindows()
	if q.mlx5 != nil {
		err = errors.Join(err, q.mlx5.FreeListKeys())
	}
	return err
}

func (q *queuePair) freeWindows() (err error) {
	for _, mw := range q.windows {
		err = errors.Join(err, check("free a memory window", C.vbr_free_window(mw)))
	}
	q.windows = nil
	return err
}
