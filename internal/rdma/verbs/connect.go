package verbs

// #include "batch.h"
import "C"

import "context"

func (e *endpoint) Connect(ctx context.Context, d Device, size QueueSize, private []byte, lost func(error)) (c Connection, err error) {
	connect := e.connect
	if d.Info().IWARP {
		connect = e.connectIWARP
	}
	if c, err = connect(ctx, d.(*device), size, private); err != nil {
		return Connection{}, err
	}
	c.QueuePair, c.Path.Port = e.qp, e.Port()
	e.qp.listen(lost)
	e.events.follow(func() error {
		event, err := e.read()
		if err != nil {
			return err
		}
		return event.err()
	}, lost)
	return c, nil
}

// connect moves the queue pair through its states itself. librdmacm would do that
// only for one that it has created, and would leave the RNR timer at 655 ms.
func (e *endpoint) connect(ctx context.Context, d *device, size QueueSize, private []byte) (c Connection, err error) {
	if e.qp, err = d.newQueuePair(nil, size); err != nil {
		return c, err
	}
	e.qp.id = e.id
	if err := e.request(ctx, d, private); err != nil {
		return c, err
	}
	accept, err := e.expect(ctx, C.RDMA_CM_EVENT_CONNECT_RESPONSE)
	if err != nil {
		return c, err
	}
	if c.Path, err = e.qp.walk(e.id, C.IBV_QPS_RTS); err != nil {
		return c, err
	}
	if r, errno := C.rdma_establish(e.id); r != 0 {
		return c, failed("confirm the connection", errno)
	}
	c.Private = accept.private
	return c, nil
}

// walk takes the queue pair through each state up to last, with the connection manager's
// parameters. It returns the path that those name: ibv_query_qp on irdma has no GID index.
func (q *queuePair) walk(id *C.struct_rdma_cm_id, last C.enum_ibv_qp_state) (p Path, err error) {
	for state := C.enum_ibv_qp_state(C.IBV_QPS_INIT); state <= last; state++ {
		attr := C.struct_ibv_qp_attr{qp_state: state}
		var mask C.int
		if r, errno := C.rdma_init_qp_attr(id, &attr, &mask); r != 0 {
			return p, failed("read the connection's parameters", errno)
		}
		attr.min_rnr_timer = C.VBR_RNR_TIMER
		if err := check("connect the queue pair", C.ibv_modify_qp(q.qp, &attr, mask)); err != nil {
			return p, err
		}
		switch state {
		case C.IBV_QPS_INIT:
			p.PKeyIndex = int(attr.pkey_index)
		case C.IBV_QPS_RTR:
			p.GIDIndex, p.MTU = int(attr.ah_attr.grh.sgid_index), mtuBytes(attr.path_mtu)
		}
	}
	return p, nil
}

// connectIWARP leaves the states to the kernel, as iWARP requires. It has no RNR timer.
func (e *endpoint) connectIWARP(ctx context.Context, d *device, size QueueSize, private []byte) (c Connection, err error) {
	if e.qp, err = d.newQueuePair(e.id, size); err != nil {
		return c, err
	}
	if err := e.request(ctx, d, private); err != nil {
		return c, err
	}
	accept, err := e.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	if err != nil {
		return c, err
	}
	attr, err := e.qp.query(C.IBV_QP_PATH_MTU)
	return Connection{Path: Path{MTU: mtuBytes(attr.path_mtu)}, Private: accept.private}, err
}

// request sends the connection request of a queue pair that the target will read from.
func (e *endpoint) request(ctx context.Context, d *device, private []byte) error {
	data := C.CBytes(private)
	defer C.free(data)
	param := C.struct_rdma_conn_param{
		private_data: data, private_data_len: C.uint8_t(len(private)), qp_num: e.qp.qp.qp_num,
		responder_resources: C.uint8_t(min(d.reads, 254)), // 255 would mean "the most"
		flow_control:        1, retry_count: 7, rnr_retry_count: 7,
	}
	return e.sendRequest(ctx, &param)
}
