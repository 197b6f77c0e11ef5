package verbs

// #include "batch.h"
import "C"

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// endpoint is one identifier of the connection manager, on a channel of its own.
type endpoint struct {
	channel *C.struct_rdma_event_channel
	events  *eventFile
	id      *C.struct_rdma_cm_id
	qp      *queuePair
}

// cmEvent is a copy of an event, which has been acknowledged.
type cmEvent struct {
	kind    C.enum_rdma_cm_event_type
	status  int
	id      *C.struct_rdma_cm_id
	private []byte
}

var errRemoved = errors.New("the RDMA device was removed")

func (e cmEvent) err() error {
	switch {
	case e.kind == C.RDMA_CM_EVENT_REJECTED:
		return &RejectError{Reason: e.status, Private: e.private}
	case e.kind == C.RDMA_CM_EVENT_DISCONNECTED:
		return errors.New("the target closed the connection")
	case e.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return errRemoved
	case e.kind == C.RDMA_CM_EVENT_ADDR_CHANGE:
		return errors.New("the local address moved to another port")
	case e.status < 0:
		return unix.Errno(-e.status)
	}
	return fmt.Errorf("%s, status %d", C.GoString(C.rdma_event_str(e.kind)), e.status)
}

// checkDeviceFile fails at once where the module is loaded and its file is missing
// or forbidden. librdmacm would wait five seconds for udev to make another.
func checkDeviceFile() error {
	if unix.Access("/sys/class/misc/rdma_cm", unix.F_OK) != nil {
		return nil // librdmacm has the kernel load it.
	}
	fd, err := unix.Open("/dev/infiniband/rdma_cm", unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch {
	case err == nil:
		return unix.Close(fd)
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EACCES), errors.Is(err, unix.EPERM):
		return errors.Join(ErrNoCM, err)
	}
	return nil
}

func newEndpoint() (*endpoint, error) {
	if err := checkDeviceFile(); err != nil {
		return nil, err
	}
	e := new(endpoint)
	var err error
	if e.channel, err = C.rdma_create_event_channel(); e.channel == nil {
		if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENOMEM) {
			return nil, failed("open RDMA CM", err)
		}
		return nil, errors.Join(ErrNoCM, err)
	}
	if e.events, err = newEventFile(int(e.channel.fd)); err == nil {
		var id *C.struct_rdma_cm_id
		if r, errno := C.rdma_create_id(e.channel, &id, nil, C.RDMA_PS_TCP); r != 0 {
			err = failed("create a connection identifier", errno)
		}
		e.id = id
	}
	if err != nil {
		_ = e.Close()
		return nil, err
	}
	return e, nil
}

func (system) CheckCM() error {
	e, err := newEndpoint()
	if err != nil {
		return err
	}
	return e.Close()
}

func (e *endpoint) read() (cmEvent, error) {
	var raw *C.struct_rdma_cm_event
	if r, errno := C.rdma_get_cm_event(e.channel, &raw); r != 0 {
		return cmEvent{}, failed("read a connection event", errno)
	}
	defer C.rdma_ack_cm_event(raw)
	var length C.int
	data := C.vbr_private_data(raw, &length)
	return cmEvent{raw.event, int(raw.status), raw.id, C.GoBytes(data, length)}, nil
}

// expect waits for the next event, which must be of the given kind.
func (e *endpoint) expect(ctx context.Context, kind C.enum_rdma_cm_event_type) (event cmEvent, err error) {
	err = e.events.wait(ctx, func() (err error) {
		event, err = e.read()
		return err
	})
	if err == nil && event.kind != kind {
		err = event.err()
	}
	return event, err
}

// sockaddr returns nil for the zero address.
func sockaddr(a netip.Addr, port uint16) *C.struct_sockaddr {
	if !a.IsValid() {
		return nil
	}
	raw := new(unix.RawSockaddrInet6)
	raw.Port = binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port))
	if a.Is4() {
		v4 := (*unix.RawSockaddrInet4)(unsafe.Pointer(raw))
		v4.Family, v4.Addr = unix.AF_INET, a.As4()
	} else {
		raw.Family, raw.Addr = unix.AF_INET6, a.As16()
		if index, err := strconv.ParseUint(a.Zone(), 10, 32); err == nil {
			raw.Scope_id = uint32(index)
		} else if ifc, err := net.InterfaceByName(a.Zone()); err == nil {
			raw.Scope_id = uint32(ifc.Index)
		}
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw))
}

// local is the address that the endpoint is bound to.
func (e *endpoint) local() netip.AddrPort {
	raw := (*unix.RawSockaddrInet6)(unsafe.Pointer(C.rdma_get_local_addr(e.id)))
	port := binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, raw.Port))
	if raw.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(raw.Addr).WithZone(strconv.Itoa(int(raw.Scope_id))), port)
}

func (system) Resolve(ctx context.Context, r Route) (Endpoint, error) {
	e, err := newEndpoint()
	if err != nil {
		return nil, err
	}
	if err := e.resolve(ctx, r); err != nil {
		_ = e.Close()
		return nil, err
	}
	return e, nil
}

func (e *endpoint) resolve(ctx context.Context, r Route) error {
	// The kernel keeps the time; this limit is for one that does not.
	ctx, cancel := context.WithTimeout(ctx, 2*r.Timeout+2*time.Second)
	defer cancel()
	ms := C.int(min(max(r.Timeout.Milliseconds(), 1), 1<<30))
	source, destination := sockaddr(r.Source, 0), sockaddr(r.Destination.Addr(), r.Destination.Port())
	if result, errno := C.rdma_resolve_addr(e.id, source, destination, ms); result != 0 {
		return errno
	}
	if _, err := e.expect(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED); err != nil {
		return err
	}
	if e.id.verbs == nil {
		return unix.ENODEV
	}
	if err := errors.Join(
		e.setOption("set the traffic class", C.RDMA_OPTION_ID_TOS, r.TrafficClass),
		e.setOption("set the ACK timeout", C.RDMA_OPTION_ID_ACK_TIMEOUT, r.ACKTimeout),
	); err != nil {
		return err
	}
	if result, errno := C.rdma_resolve_route(e.id, ms); result != 0 {
		return errno
	}
	_, err := e.expect(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED)
	return err
}

func (e *endpoint) setOption(what string, name C.int, value uint8) error {
	if value == 0 {
		return nil
	}
	if r, errno := C.rdma_set_option(e.id, C.RDMA_OPTION_ID, name, unsafe.Pointer(&value), 1); r != 0 {
		return failed(what, errno)
	}
	return nil
}

func (e *endpoint) Device() DeviceID {
	dev := e.id.verbs.device
	return DeviceID{C.GoString(C.ibv_get_device_name(dev)), int(C.ibv_get_device_index(dev))}
}

func (e *endpoint) Port() int { return int(e.id.port_num) }

func boundEndpoint(a netip.Addr) (*endpoint, error) {
	e, err := newEndpoint()
	if err != nil {
		return nil, err
	}
	if r, errno := C.rdma_bind_addr(e.id, sockaddr(a, 0)); r != 0 {
		_ = e.Close()
		return nil, failed("bind to "+a.String(), errno)
	}
	return e, nil
}

// anchor returns an idle endpoint on the same device. It keeps librdmacm from
// closing the device under us, and hears of its removal between connections.
func (e *endpoint) anchor() (*endpoint, error) {
	a, err := newEndpoint()
	if err != nil {
		return nil, err
	}
	// Binding alone would pick no device for a loopback address.
	source := sockaddr(e.local().Addr(), 0)
	if r, errno := C.rdma_resolve_addr(a.id, source, C.rdma_get_peer_addr(e.id), 2000); r != 0 {
		err = errno
	} else if _, err = a.expect(context.Background(), C.RDMA_CM_EVENT_ADDR_RESOLVED); err == nil && a.id.verbs != e.id.verbs {
		err = errors.New("the route moved to another device")
	}
	if err != nil {
		_ = a.Close()
		return nil, failed("open the device", err)
	}
	return a, nil
}

func (e *endpoint) OpenDevice(notify func(Event)) (Device, error) {
	anchor, err := e.anchor()
	if err != nil {
		return nil, err
	}
	async, err := newEventFile(int(anchor.id.verbs.async_fd))
	if err != nil {
		_ = anchor.Close()
		return nil, err
	}
	var removed atomic.Bool
	d, err := newDevice(anchor.id.verbs, func() {
		async.close()
		_ = anchor.Close()
		if removed.Load() {
			forgetRemovedDevices()
		}
	})
	if err != nil {
		return nil, err
	}
	d.address = e.local().Addr()
	gone := func(error) {
		removed.Store(true)
		notify(Event{Kind: Removed})
	}
	async.follow(func() error { return d.nextEvent(notify) }, gone)
	anchor.events.follow(func() error {
		event, err := anchor.read()
		if err == nil && event.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL {
			return errRemoved
		}
		return err
	}, gone)
	return d, nil
}

// forgetRemovedDevices makes librdmacm close them, which it does only while it
// lists devices. The kernel may be waiting for that to finish the removal.
func forgetRemovedDevices() {
	if list := C.rdma_get_devices(nil); list != nil {
		C.rdma_free_devices(list)
	}
}

func (e *endpoint) Close() (err error) {
	if e.events != nil {
		e.events.close()
	}
	if e.qp != nil {
		if err = e.qp.Close(); errors.Is(err, ErrNotStopped) {
			return err
		}
	}
	if e.id != nil {
		C.rdma_destroy_id(e.id)
	}
	C.rdma_destroy_event_channel(e.channel)
	return err
}
