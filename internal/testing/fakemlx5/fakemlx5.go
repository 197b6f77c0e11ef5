// Package fakemlx5 runs the product's C code for mlx5 without an adapter. That code calls
// a strict stand-in for libmlx5, and a fake NIC carries out the requests that arrive there.
package fakemlx5

// #cgo CFLAGS: -O2 -Wall -Wextra -Werror -Wno-unused-parameter
// #include "library.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// Host is what the kernel and the firmware offer. The zero value has everything.
type Host struct {
	NoDEVX   bool
	NoTags   bool // a list key keeps its low byte, as on older kernels
	WQEBytes int  // the most in one work request
	// DestroyError, unless 0, is the errno with which destroying a list key fails.
	DestroyError atomic.Int32
}

// Wrap puts the library in front of a device of package fakeverbs.
func (h *Host) Wrap(open func() (verbs.Device, error)) func() (verbs.Device, error) {
	return func() (verbs.Device, error) {
		lib, err := verbs.BindMLX5(func(name string) unsafe.Pointer {
			text := C.CString(name)
			defer C.free(unsafe.Pointer(text))
			return C.fake_symbol(text)
		})
		if err != nil {
			return nil, err
		}
		inner, err := open()
		return &device{inner, h, lib}, err
	}
}

type device struct {
	verbs.Device
	host *Host
	lib  *verbs.MLX5
}

func (d *device) Loopback(ctx context.Context, p verbs.Path, size verbs.QueueSize) (a, b verbs.QueuePair, err error) {
	if a, b, err = d.Device.Loopback(ctx, p, size); err != nil || !size.ListKeys {
		return a, b, err
	}
	const blocksInWork = verbs.ListWorkBytes / 64
	adapter := C.fake_new()
	adapter.no_devx, adapter.no_tags = C.bool(d.host.NoDEVX), C.bool(d.host.NoTags)
	adapter.max_wqe_bytes, adapter.max_wqe_blocks = C.uint32_t(cmp.Or(d.host.WQEBytes, 1024)), C.uint32_t(d.Info().MaxListWork*blocksInWork)
	q := &queuePair{QueuePair: a, host: d.host, adapter: adapter, lists: map[uint32]verbs.ListKey{}, windows: map[uintptr]*C.struct_ibv_mw{}}
	q.product, q.refusal = d.lib.NewQueue(unsafe.Pointer(&adapter.pd), unsafe.Pointer(&adapter.cq), size)
	return q, b, nil
}

// queuePair sends through the product's code once it has a list key, as a real one does.
type queuePair struct {
	verbs.QueuePair
	host    *Host
	adapter *C.struct_fake_adapter
	product *verbs.MLX5Queue
	refusal error // why there is none

	lists   map[uint32]verbs.ListKey     // the NIC's, by the handle that it knows
	windows map[uintptr]*C.struct_ibv_mw // likewise
}

// handle is how the fake NIC names the object behind a key.
func handle(key C.uint32_t) uintptr { return uintptr(key >> 8) }

func (q *queuePair) NewWindow() (verbs.Window, error) {
	w, err := q.QueuePair.NewWindow()
	if err == nil {
		q.windows[w.Handle] = (*C.struct_ibv_mw)(C.calloc(1, C.sizeof_struct_ibv_mw))
		q.windows[w.Handle].rkey = C.uint32_t(w.Key)
	}
	return w, err
}

func (q *queuePair) NewListKey() (verbs.ListKey, error) {
	if q.refusal != nil {
		return verbs.ListKey{}, q.refusal
	}
	inner, err := q.QueuePair.NewListKey()
	if err != nil {
		return inner, err
	}
	q.lists[inner.Key>>8], q.adapter.next_key = inner, C.uint32_t(inner.Key)
	return q.product.NewListKey()
}

func (q *queuePair) Post(receives []verbs.Receive, sends []verbs.SendWR) error {
	if q.adapter.keys == 0 || len(sends) == 0 {
		return q.QueuePair.Post(receives, sends)
	}
	// C wants libibverbs' objects in place of the fake NIC's handles.
	sends = append([]verbs.SendWR(nil), sends...)
	for i := range sends {
		if w := &sends[i]; w.Op == verbs.OpBind {
			mr := (*C.struct_ibv_mr)(C.calloc(1, C.sizeof_struct_ibv_mr))
			defer C.free(unsafe.Pointer(mr))
			mr.lkey = C.uint32_t(w.Region << 8)
			w.Window, w.Region = uintptr(unsafe.Pointer(q.windows[w.Window])), uintptr(unsafe.Pointer(mr))
		}
	}
	if err := q.product.Post(nil, sends); err != nil {
		return err
	}
	sends = sends[:0]
	for i, built := 0, unsafe.Slice(q.adapter.requests, q.adapter.posted); i < len(built); i++ {
		sends = append(sends, q.decode(&built[i]))
	}
	return q.QueuePair.Post(receives, sends)
}

func (q *queuePair) decode(r *C.struct_fake_request) verbs.SendWR {
	w := verbs.SendWR{
		ID: uint64(r.id), Op: verbs.Op(r.op), Flags: verbs.Flags(r.flags), Count: uint8(r.count), Window: handle(r.object), Region: handle(r.region),
		Addr: uint64(r.addr), Key: uint32(r.key), Length: uint32(r.length), Access: verbs.Access(r.access),
	}
	entries := w.SGEs[:]
	if w.Op == verbs.OpConfigure {
		entries = q.lists[w.Key>>8].Entries[:]
	}
	for i, e := range r.entries[:r.count] {
		entries[i] = verbs.SGE{Addr: uint64(e.addr), Length: uint32(e.length), Key: uint32(e.lkey)}
	}
	return w
}

func (q *queuePair) FreeListKey(k verbs.ListKey) error {
	q.adapter.destroy_error = C.int(q.host.DestroyError.Load())
	if err := q.product.FreeListKey(k); err != nil {
		return err
	}
	return q.QueuePair.FreeListKey(q.lists[k.Key>>8])
}

func (q *queuePair) FreeKeys() (err error) {
	if q.adapter.destroy_error = C.int(q.host.DestroyError.Load()); q.product != nil {
		err = q.product.FreeListKeys()
	}
	if q.adapter.keys != 0 {
		err = fmt.Errorf("%d list keys are left", q.adapter.keys)
	}
	for _, mw := range q.windows {
		C.free(unsafe.Pointer(mw))
	}
	C.fake_free(q.adapter)
	return errors.Join(err, q.QueuePair.FreeKeys())
}
