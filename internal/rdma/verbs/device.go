package verbs

// #include "batch.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

type system struct{}

// System returns this machine's RDMA stack.
var System = sync.OnceValue(func() Provider {
	// Without this, libibverbs keeps the objects of a removed device for ever.
	_ = os.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
	return system{}
})

// eachDevice calls f on every device.
func eachDevice(f func(dev *C.struct_ibv_device, name string)) error {
	var n C.int
	list, err := C.ibv_get_device_list(&n)
	if list == nil {
		if errors.Is(err, unix.ENOSYS) { // no RDMA in this kernel
			return nil
		}
		return failed("list RDMA devices", err)
	}
	defer C.ibv_free_device_list(list)
	for _, dev := range unsafe.Slice(list, n) {
		f(dev, C.GoString(C.ibv_get_device_name(dev)))
	}
	return nil
}

func (system) Names() (names []string, err error) {
	err = eachDevice(func(_ *C.struct_ibv_device, name string) { names = append(names, name) })
	return names, err
}

func (system) Open(name string) (Device, error) {
	var opened *C.struct_ibv_context
	var errno error = unix.ENODEV
	err := eachDevice(func(dev *C.struct_ibv_device, found string) {
		if found == name {
			opened, errno = C.ibv_open_device(dev)
		}
	})
	if opened == nil {
		return nil, errors.Join(err, failed("open "+name, errno))
	}
	d, err := newDevice(opened, func() { C.ibv_close_device(opened) })
	if err != nil {
		return nil, err
	}
	return d, nil
}

type device struct {
	context    *C.struct_ibv_context
	pd         *C.struct_ibv_pd
	attributes Attributes
	info       Info
	ports      int
	reads      int        // incoming reads that a queue pair can serve at once
	address    netip.Addr // one of its own, if known
	nextVector atomic.Uint32
	release    func() // lets go of context
}

// newDevice calls release when it fails, and otherwise at Close.
func newDevice(opened *C.struct_ibv_context, release func()) (*device, error) {
	d := &device{context: opened, release: release}
	d.nextVector.Store(uint32(os.Getpid())) // spreads many sidecars over the interrupts
	err := d.query()
	if err == nil {
		var errno error
		if d.pd, errno = C.ibv_alloc_pd(opened); d.pd == nil {
			err = failed("allocate a protection domain", errno)
		}
	}
	if err != nil {
		release()
		return nil, err
	}
	return d, nil
}

func (d *device) query() error {
	var ex C.struct_ibv_device_attr_ex
	if err := check("query the device", C.vbr_query_device(d.context, &ex)); err != nil {
		return err
	}
	const needed = C.IBV_ODP_SUPPORT_SEND | C.IBV_ODP_SUPPORT_WRITE | C.IBV_ODP_SUPPORT_READ
	attr, odp := &ex.orig_attr, &ex.odp_caps
	d.ports, d.reads = int(attr.phys_port_cnt), int(attr.max_qp_rd_atom)
	d.attributes = Attributes{
		Vendor: uint32(attr.vendor_id), Flags: uint32(attr.device_cap_flags), MaxWork: int(attr.max_qp_wr), MaxSGEs: int(attr.max_sge),
		MaxCompletions: int(attr.max_cqe), MaxRegions: int(attr.max_mr), MaxWindows: int(attr.max_mw),
	}
	d.info = d.attributes.Info()
	d.info.Name, d.info.Firmware = C.GoString(C.ibv_get_device_name(d.context.device)), C.GoString(&attr.fw_ver[0])
	d.info.IWARP = d.context.device.transport_type == C.IBV_TRANSPORT_IWARP
	d.info.ODP = odp.general_caps&C.IBV_ODP_SUPPORT != 0 && odp.per_transport_caps.rc_odp_caps&needed == needed
	d.info.ImplicitODP = d.info.ODP && odp.general_caps&C.IBV_ODP_SUPPORT_IMPLICIT != 0
	d.info.readPlacement(os.DirFS(C.GoString(&d.context.device.ibdev_path[0])))
	return nil
}

func (d *device) Info() Info { return d.info }

func mtuBytes(mtu C.enum_ibv_mtu) int { return 128 << mtu }

var portStates = map[C.enum_ibv_port_state]string{
	C.IBV_PORT_NOP: "unknown", C.IBV_PORT_DOWN: "down", C.IBV_PORT_INIT: "initializing",
	C.IBV_PORT_ARMED: "armed", C.IBV_PORT_ACTIVE: PortActive, C.IBV_PORT_ACTIVE_DEFER: "deferred",
}

func (d *device) Ports() ([]Port, error) {
	ports, room := make([]Port, d.ports), 1
	sysfs := os.DirFS(C.GoString(&d.context.device.ibdev_path[0]))
	for i := range ports {
		var attr C.struct_ibv_port_attr
		if err := check("query a port", C.vbr_query_port(d.context, C.uint8_t(i+1), &attr)); err != nil {
			return nil, err
		}
		ports[i] = Port{
			Number: i + 1, State: portStates[attr.state], LinkLayer: "InfiniBand",
			MTU: mtuBytes(attr.active_mtu), MaxMTU: mtuBytes(attr.max_mtu),
			RateGbps: leadingNumber(readLine(sysfs, fmt.Sprintf("ports/%d/rate", i+1))),
		}
		if attr.link_layer == C.IBV_LINK_LAYER_ETHERNET {
			ports[i].LinkLayer = "Ethernet"
		}
		room += int(attr.gid_tbl_len)
	}
	entries := make([]C.struct_ibv_gid_entry, room)
	n := C.vbr_query_gids(d.context, &entries[0], C.size_t(room))
	if n < 0 {
		return nil, check("read the GID table", C.int(-n))
	}
	links := networkLinks()
	for _, e := range entries[:n] {
		gid := GID{Index: int(e.gid_index), Value: netip.AddrFrom16(e.gid), RoCEv2: e.gid_type == C.IBV_GID_TYPE_ROCE_V2}
		gid.locate(links, int(e.ndev_ifindex), e.gid_type != C.IBV_GID_TYPE_IB && !d.info.IWARP)
		if p := int(e.port_num) - 1; p >= 0 && p < len(ports) {
			ports[p].GIDs = append(ports[p].GIDs, gid)
		}
	}
	return ports, nil
}

func (d *device) Register(mem []byte, access Access) (Region, error) {
	length := C.size_t(len(mem))
	if mem == nil && access&OnDemand != 0 {
		length = math.MaxUint
	}
	var r C.struct_vbr_region
	errno := C.vbr_register(d.pd, C.uintptr_t(Address(mem)), length, C.uint(access), &r)
	return Region{uintptr(r.handle), uint32(r.lkey), uint32(r.rkey)}, check("register memory", errno)
}

func (d *device) Deregister(r Region) error {
	return check("deregister memory", C.vbr_deregister(C.uintptr_t(r.Handle)))
}

func (d *device) Prefetch(r Region, mem []byte) error {
	return check("prefetch", C.vbr_prefetch(d.pd, C.uint64_t(Address(mem)), C.uint32_t(len(mem)), C.uint32_t(r.LocalKey)))
}

func (d *device) Loopback(ctx context.Context, p Path, size QueueSize) (a, b QueuePair, err error) {
	if d.info.IWARP {
		return d.loopbackThroughCM(ctx, size)
	}
	var pair [2]*queuePair
	for i := 0; i < 2 && err == nil; i++ {
		pair[i], err = d.newQueuePair(nil, size)
	}
	mtu := C.enum_ibv_mtu(bits.Len(uint(p.MTU)) - 8)
	for i := 0; i < 2 && err == nil; i++ {
		errno := C.vbr_join(pair[i].qp, pair[1-i].qp.qp_num, C.uint8_t(p.Port), C.int(p.GIDIndex), C.uint16_t(p.PKeyIndex), mtu)
		err = check("connect a loopback queue pair", errno)
	}
	if err != nil {
		for _, q := range pair {
			if q != nil {
				_ = q.Close()
			}
		}
		return nil, nil, err
	}
	return pair[0], pair[1], nil
}

func (d *device) Close() error {
	err := check("free the protection domain", C.ibv_dealloc_pd(d.pd))
	d.release()
	return err
}
