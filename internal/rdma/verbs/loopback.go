package verbs

// #include "batch.h"
import "C"

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// portTries is how many port numbers a loopback tries. The connection manager picks
// them with no regard for the host's TCP sockets, which soft-iWARP shares them with.
const portTries = 16

// loopbackThroughCM is Loopback for iWARP, whose queue pairs only the connection
// manager can connect. It listens on an address of the device for a moment.
func (d *device) loopbackThroughCM(ctx context.Context, size QueueSize) (a, b QueuePair, err error) {
	for range portTries {
		var m meeting
		if err = m.hold(ctx, d, size); err == nil {
			m.near.closed, m.far.closed = m.dismissCaller, m.dismissListener
			return m.near, m.far, nil
		}
		m.abandon()
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return nil, nil, err
}

// meeting is a connection of a device to itself.
//
// The identifiers know their queue pairs only by number. librdmacm makes queue pairs
// in its own context alone, and a device that was opened by name has another.
type meeting struct {
	listener, caller *endpoint
	accepted         *C.struct_rdma_cm_id
	near, far        *queuePair
}

func (m *meeting) hold(ctx context.Context, d *device, size QueueSize) (err error) {
	if m.listener, err = d.ownEndpoint(); err != nil {
		return err
	}
	if r, errno := C.rdma_listen(m.listener.id, 1); r != 0 {
		return failed("listen for the loopback connection", errno)
	}
	if m.near, err = d.newQueuePair(nil, size); err != nil {
		return err
	}
	if m.far, err = d.newQueuePair(nil, size); err != nil {
		return err
	}
	token := []byte(rand.Text())
	if err := m.call(ctx, token); err != nil {
		return err
	}
	if err := m.answer(ctx, token); err != nil {
		return err
	}
	event, err := m.caller.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	if event.kind == C.RDMA_CM_EVENT_CONNECT_RESPONSE { // Other fabrics have a third message.
		if _, err = m.near.walk(m.caller.id, C.IBV_QPS_RTS); err == nil {
			if r, errno := C.rdma_establish(m.caller.id); r != 0 {
				err = failed("confirm the loopback connection", errno)
			}
		}
	}
	if err == nil {
		_, err = m.listener.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	}
	return err
}

func (m *meeting) call(ctx context.Context, token []byte) (err error) {
	if m.caller, err = newEndpoint(); err != nil {
		return err
	}
	to := m.listener.local()
	if err := m.caller.resolve(ctx, Route{Source: to.Addr(), Destination: to, Timeout: 2 * time.Second}); err != nil {
		return failed("find the way to "+to.Addr().String(), err)
	}
	if _, err := m.near.walk(m.caller.id, C.IBV_QPS_INIT); err != nil {
		return err
	}
	data := C.CBytes(token)
	defer C.free(data)
	param := m.near.loopbackParam()
	param.private_data, param.private_data_len = data, C.uint8_t(len(token))
	return m.caller.sendRequest(ctx, &param)
}

func (m *meeting) answer(ctx context.Context, token []byte) error {
	request, err := m.listener.expect(ctx, C.RDMA_CM_EVENT_CONNECT_REQUEST)
	if err != nil {
		return err
	}
	if m.accepted = request.id; !bytes.HasPrefix(request.private, token) {
		return errors.New("a stranger connected to the loopback test")
	}
	if _, err := m.far.walk(m.accepted, C.IBV_QPS_RTS); err != nil {
		return err
	}
	param := m.far.loopbackParam()
	if r, errno := C.rdma_accept(m.accepted, &param); r != 0 {
		return failed("accept the loopback connection", errno)
	}
	return nil
}

func (m *meeting) dismissCaller() {
	if m.caller != nil {
		_ = m.caller.Close()
	}
}

func (m *meeting) dismissListener() {
	if m.accepted != nil {
		C.rdma_destroy_id(m.accepted)
	}
	if m.listener != nil {
		_ = m.listener.Close()
	}
}

// abandon starts at the listener, since a caller cannot be closed while it awaits an answer.
func (m *meeting) abandon() {
	if m.far != nil {
		_ = m.far.Close()
	}
	m.dismissListener()
	if m.near != nil {
		_ = m.near.Close()
	}
	m.dismissCaller()
}

func (q *queuePair) loopbackParam() C.struct_rdma_conn_param {
	return C.struct_rdma_conn_param{qp_num: q.qp.qp_num, responder_resources: 1, initiator_depth: 1, retry_count: 7, rnr_retry_count: 7}
}

// ownEndpoint returns an endpoint that is bound to an address of the device. The GID
// table of an iWARP device has no addresses, so the kernel is asked about each.
func (d *device) ownEndpoint() (*endpoint, error) {
	for _, address := range candidateAddresses(d.address, networkLinks()) {
		e, err := boundEndpoint(address)
		switch {
		case errors.Is(err, unix.ENODEV) && !errors.Is(err, ErrNoCM), errors.Is(err, unix.EADDRNOTAVAIL):
		case err != nil:
			return nil, err
		case e.id.verbs != nil && e.Device().Name == d.info.Name:
			return e, nil
		default:
			_ = e.Close()
		}
	}
	return nil, fmt.Errorf("%s has no IP address: give its network interface one", d.info.Name)
}

// candidateAddresses lists this host's addresses: known first, and link-local ones last.
func candidateAddresses(known netip.Addr, links []link) (addresses []netip.Addr) {
	if known.IsValid() {
		addresses = append(addresses, known)
	}
	var linkLocal []netip.Addr
	for _, l := range links {
		for _, prefix := range l.addresses {
			if a := prefix.Addr(); a.IsLinkLocalUnicast() {
				linkLocal = append(linkLocal, a.WithZone(strconv.Itoa(l.Index)))
			} else if !a.IsLoopback() {
				addresses = append(addresses, a)
			}
		}
	}
	return append(addresses, linkLocal...)
}
