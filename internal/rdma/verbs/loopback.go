package verbs

// #include "batch.h"
import "C"

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"time"
)

// loopbackThroughCM is Loopback for iWARP, whose queue pairs only the connection
// manager can connect. It listens on the device's address for a moment.
func (d *device) loopbackThroughCM(ctx context.Context, size QueueSize) (a, b QueuePair, err error) {
	if !d.address.IsValid() {
		return nil, nil, errors.New("an iWARP device can be tested only on the way to a target")
	}
	listener, err := boundEndpoint(d.address)
	if err != nil {
		return nil, nil, err
	}
	client, err := newEndpoint()
	if err == nil {
		if listener.qp, err = d.meet(ctx, listener, client, size); err != nil {
			_ = client.Close()
		}
	}
	if err != nil {
		_ = listener.Close()
		return nil, nil, err
	}
	near, far := client.qp, listener.qp
	client.qp, listener.qp = nil, nil
	accepted := far.id
	near.closed = func() { _ = client.Close() }
	far.closed = func() {
		C.rdma_destroy_id(accepted)
		_ = listener.Close()
	}
	return near, far, nil
}

// meet connects client to listener, and returns the listener's queue pair.
func (d *device) meet(ctx context.Context, listener, client *endpoint, size QueueSize) (*queuePair, error) {
	if r, errno := C.rdma_listen(listener.id, 1); r != 0 {
		return nil, failed("listen for the loopback connection", errno)
	}
	to := netip.AddrPortFrom(d.address, listener.local().Port())
	if err := client.resolve(ctx, Route{Source: d.address, Destination: to, Timeout: 2 * time.Second}); err != nil {
		return nil, err
	}
	token := []byte(rand.Text())
	if err := client.request(d, size, token); err != nil {
		return nil, err
	}
	request, err := listener.expect(ctx, C.RDMA_CM_EVENT_CONNECT_REQUEST)
	if err != nil {
		return nil, err
	}
	var far *queuePair
	if !bytes.HasPrefix(request.private, token) {
		err = errors.New("a stranger connected to the loopback test")
	} else if far, err = d.newQueuePair(request.id, size); err == nil {
		param := C.struct_rdma_conn_param{initiator_depth: 1, retry_count: 7, rnr_retry_count: 7}
		if r, errno := C.rdma_accept(request.id, &param); r != 0 {
			err = failed("accept the loopback connection", errno)
		} else if _, err = client.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED); err == nil {
			_, err = listener.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
		}
		if err == nil {
			return far, nil
		}
		_ = far.Close()
	}
	C.rdma_destroy_id(request.id)
	return nil, err
}
