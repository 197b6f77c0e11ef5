package verbs

/*
#cgo LDFLAGS: -ldl
#cgo noescape vbr_mlx5_post
#cgo nocallback vbr_mlx5_post
#include <dlfcn.h>

#include "mlx5.h"

// dlerror belongs to the thread, so one call must do both.
static void *vbr_mlx5_open(char **why)
{
	void *library = dlopen("libmlx5.so.1", RTLD_NOW);

	*why = dlerror();
	return library;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"
)

var (
	_ [C.VBR_LIST_ENTRIES]byte = [MaxListEntries]byte{}
	_ [C.IBV_WR_DRIVER1]byte   = [OpConfigure]byte{}
)

// MLX5 is the library of NVIDIA's ConnectX adapters, the only ones with list keys.
type MLX5 struct{ calls C.struct_vbr_mlx5 }

// loadMLX5 is called only once such an adapter has been found.
var loadMLX5 = sync.OnceValues(func() (*MLX5, error) {
	var why *C.char
	library := C.vbr_mlx5_open(&why)
	if library == nil {
		return nil, fmt.Errorf("%s: install rdma-core's mlx5 provider", C.GoString(why))
	}
	return BindMLX5(func(name string) unsafe.Pointer {
		text := C.CString(name)
		defer C.free(unsafe.Pointer(text))
		return C.dlsym(library, text)
	})
})

// BindMLX5 finds the library's functions with lookUp, which returns nil for one that is missing.
func BindMLX5(lookUp func(name string) unsafe.Pointer) (*MLX5, error) {
	l := new(MLX5)
	for name, call := range map[string]**[0]byte{
		"mlx5dv_is_supported": &l.calls.is_supported, "mlx5dv_create_qp": &l.calls.create_qp,
		"ibv_qp_to_qp_ex": &l.calls.to_qp_ex, "mlx5dv_qp_ex_from_ibv_qp_ex": &l.calls.to_dv_qp,
		"mlx5dv_create_mkey": &l.calls.create_mkey, "mlx5dv_destroy_mkey": &l.calls.destroy_mkey,
	} {
		if *call = (*[0]byte)(lookUp(name)); *call == nil {
			return nil, fmt.Errorf("libmlx5 has no %s: update rdma-core", name)
		}
	}
	return l, nil
}

// mlx5For returns the library if it drives dev, which is one of NVIDIA's.
func mlx5For(dev *C.struct_ibv_device) (*MLX5, error) {
	l, err := loadMLX5()
	if err == nil && C.vbr_mlx5_drives(&l.calls, dev) == 0 {
		return nil, errors.New("they need a ConnectX-4 or later")
	}
	return l, err
}

// MLX5Queue is the send side of a queue pair that can configure list keys.
type MLX5Queue struct {
	lib  *MLX5
	c    C.struct_vbr_mlx5_qp
	pd   *C.struct_ibv_pd
	keys map[uintptr]*C.struct_vbr_list_key // by handle
}

// NewQueue creates a queue pair on an ibv_pd and an ibv_cq. The caller destroys it.
func (l *MLX5) NewQueue(pd, cq unsafe.Pointer, size QueueSize) (*MLX5Queue, error) {
	q := &MLX5Queue{lib: l, pd: (*C.struct_ibv_pd)(pd), keys: map[uintptr]*C.struct_vbr_list_key{}}
	var created C.struct_vbr_mlx5_qp
	if err := check("create a queue pair for list keys", C.vbr_mlx5_create_qp(&l.calls, q.pd, (*C.struct_ibv_cq)(cq), size.capacity(0), &created)); err != nil {
		return nil, err
	}
	q.c = created
	return q, nil
}

// NewListKey is that of [QueuePair].
func (q *MLX5Queue) NewListKey() (ListKey, error) {
	key, err := C.vbr_mlx5_create_key(&q.lib.calls, q.pd)
	if key == nil {
		return ListKey{}, failed("create a list key", err)
	}
	handle := uintptr(unsafe.Pointer(key))
	q.keys[handle] = key
	return ListKey{Window{handle, uint32(key.mkey.rkey)}, (*[MaxListEntries]SGE)(unsafe.Pointer(&key.entries))}, nil
}

// FreeListKey is that of [QueuePair].
func (q *MLX5Queue) FreeListKey(k ListKey) error { return q.free(k.Handle) }

func (q *MLX5Queue) free(handle uintptr) error {
	err := check("destroy a list key", C.vbr_mlx5_destroy_key(&q.lib.calls, q.keys[handle]))
	if err == nil {
		delete(q.keys, handle)
	}
	return err
}

// FreeListKeys frees those that are left.
func (q *MLX5Queue) FreeListKeys() (err error) {
	for handle := range q.keys {
		err = errors.Join(err, q.free(handle))
	}
	return err
}

// Post is that of [QueuePair].
func (q *MLX5Queue) Post(receives []Receive, sends []SendWR) error {
	return check("post work requests", C.vbr_mlx5_post(q.c, receivesForC(receives), C.int(len(receives)), sendsForC(sends), C.int(len(sends))))
}
