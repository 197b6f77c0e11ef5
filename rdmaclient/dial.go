package rdmaclient

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// What a machine may lack.
var (
	ErrNoDevice = errors.New("no RDMA device found: load the adapter's driver and ib_uverbs, " +
		"add a software one with 'rdma link add rxe0 type rxe netdev IFACE', or use nvme+tcp://")
	ErrNoCM = errors.New("RDMA CM is unavailable: run 'modprobe rdma_ucm', and give this user or container /dev/infiniband/rdma_cm")
)

// connectTimeout cuts the connection manager's own minute of retries short.
const connectTimeout = 4 * time.Second

type dialer struct {
	client *Client
	host   string
	port   uint16
	// controller is where the last admin queue went. A name may stand for several
	// machines, and I/O queues must reach the same one.
	controller *atomic.Pointer[netip.Addr]
}

// Dialer returns a dialer for a target's address or name.
func (c *Client) Dialer(host string, port uint16) nvme.Dialer {
	return dialer{c, host, port, new(atomic.Pointer[netip.Addr])}
}

func (dialer) Transport() string { return "rdma" }

func (d dialer) Address() string { return net.JoinHostPort(d.host, strconv.Itoa(int(d.port))) }

func (d dialer) Dial(ctx context.Context, spec nvme.QueueSpec) (nvme.Conn, error) {
	q, err := d.connect(ctx, spec)
	if err == nil {
		if err = d.prepare(ctx, q, spec); err == nil {
			return q, nil
		}
		d.client.complain(q.Close())
	}
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) {
		if limit, unlimited := d.client.env.limit(); !unlimited {
			err = fmt.Errorf("%w: the locked-memory limit is %s; %s", err, units.FormatSize(limit), raiseLimit(limit))
		}
	}
	return nil, err
}

// connect asks again, on another queue pair, while there is no answer: the connection
// manager would repeat a lost request only after 4.6 s. The first answer wins.
func (d dialer) connect(ctx context.Context, spec nvme.QueueSpec) (*conn, error) {
	c := d.client
	endpoint, err := d.resolve(ctx, spec.ID == 0)
	if err != nil {
		return nil, err
	}
	type answer struct {
		conn  *conn
		err   error
		first bool
	}
	answers, open := make(chan answer), 1
	limited, cancel := context.WithTimeout(ctx, max(connectTimeout, 2*c.opts.ResolveTimeout))
	defer func() {
		for cancel(); open > 0; open-- {
			if late := <-answers; late.conn != nil {
				c.complain(late.conn.Close())
			}
		}
	}()
	go func() {
		q, err := d.request(limited, endpoint, spec)
		answers <- answer{q, err, true}
	}()
	for resend, refusal := time.Tick(c.env.resend), error(nil); ; {
		select {
		case <-resend:
			open++
			go func() {
				var a answer
				var endpoint verbs.Endpoint
				if endpoint, a.err = d.resolve(limited, false); a.err == nil {
					a.conn, a.err = d.request(limited, endpoint, spec)
				}
				answers <- a
			}()
		case a := <-answers:
			open--
			switch {
			case a.err == nil:
				return a.conn, nil
			case a.first && limited.Err() != nil:
				return nil, d.explain(ctx, cmp.Or(refusal, a.err))
			case a.first:
				return nil, d.explain(ctx, a.err)
			case errors.As(a.err, new(*verbs.RejectError)):
				// A slow target may refuse it only for being the second.
				refusal, resend = a.err, nil
			}
		}
	}
}

// request makes one connection request. It closes the endpoint if that fails.
func (d dialer) request(ctx context.Context, endpoint verbs.Endpoint, spec nvme.QueueSpec) (_ *conn, err error) {
	c := d.client
	q := &conn{client: c, endpoint: endpoint}
	var link verbs.Connection
	if q.dev, err = c.openDevice(endpoint); err == nil {
		q.shape = shapeFor(spec, q.dev.info, c.opts.Protect, !c.opts.NoListKeys && !q.dev.noListKeys.Load())
		link, err = endpoint.Connect(ctx, q.dev.Device, q.shape.QueueSize, connectRequest(spec, q.shape.entries), func(err error) {
			// Flushed completions usually arrive first, and would be all that the log shows.
			if errors.As(err, new(verbs.QueueError)) {
				c.log.Warn(err.Error(), zap.String("target", d.Address()), zap.Uint16("queue", spec.ID))
			}
			q.fail(err)
		})
	}
	if err != nil {
		c.complain(q.Close())
		return nil, err
	}
	q.qp, q.path, q.acceptance = link.QueuePair, link.Path, link.Private
	return q, nil
}

// prepare makes a connection ready for commands.
func (d dialer) prepare(ctx context.Context, q *conn, spec nvme.QueueSpec) error {
	size, err := grantedSize(q.acceptance, q.shape.entries)
	if err != nil {
		return fmt.Errorf("%s %w: check the port", d.Address(), err)
	}
	p, err := d.client.profileOf(ctx, q.dev, q.path)
	if err != nil {
		return err
	}
	poolBytes, err := q.join(p, spec)
	if err != nil {
		return err
	}
	return q.equip(spec, size, poolBytes)
}

// join enters the queue in its domain, and sets memory aside for its first pool.
func (q *conn) join(p profile, spec nvme.QueueSpec) (poolBytes int, err error) {
	c := q.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if q.domain, err = c.domainFor(q.dev, p, q.path); err != nil {
		return 0, err
	}
	if poolBytes = minPool; spec.ID != 0 && !spec.Control {
		poolBytes = q.firstPoolSize()
	}
	q.domain.conns = append(q.domain.conns, q)
	q.setAside(poolBytes)
	c.rings += q.shape.ringBytes()
	return poolBytes, nil
}

// connectRequest is the private data of NVMe over RDMA.
func connectRequest(spec nvme.QueueSpec, entries int) []byte {
	data := make([]byte, 32)
	for i, field := range []uint16{0 /* format */, spec.ID, uint16(entries), uint16(entries - 1), spec.ControllerID} {
		binary.LittleEndian.PutUint16(data[2*i:], field)
	}
	return data
}

// grantedSize reads the private data of the target's accept.
func grantedSize(accept []byte, asked int) (int, error) {
	if len(accept) < 4 || binary.LittleEndian.Uint16(accept) != 0 {
		return 0, errors.New("does not speak NVMe over RDMA")
	}
	size := int(binary.LittleEndian.Uint16(accept[2:]))
	if size < 2 {
		return 0, fmt.Errorf("granted a queue of %d entries, as no NVMe target would", size)
	}
	return min(size, asked), nil
}

var rejections = map[uint16]string{
	1: "our request has the wrong length: check that it is an NVMe target",
	2: "our request has a format that it does not know: check that it is an NVMe target",
	3: "it has no queue of that number: lower --workers",
	4: "the send queue is too deep: lower --queue-size",
	5: "the receive queue is too deep: lower --queue-size",
	6: "it is out of resources: close other connections, or see its log",
	7: "it cannot meet our incoming read depth: see its log",
	8: "it cannot meet our outgoing read depth: see its log",
	9: "it no longer knows our controller: connect again",
}

// explain puts a failed connection request into words.
func (d dialer) explain(ctx context.Context, err error) error {
	var reject *verbs.RejectError
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, unix.ETIMEDOUT):
		return fmt.Errorf("no answer over RDMA from %s: check that it has an RDMA device, and that no firewall drops UDP port 4791", d.Address())
	case !errors.As(err, &reject):
		return fmt.Errorf("connect to %s: %w", d.Address(), err)
	case reject.Reason == verbs.RejectNoListener, reject.Reason == -int(unix.ECONNREFUSED) && len(reject.Private) == 0:
		return fmt.Errorf("nothing is listening for RDMA at %s: start the target, or check the address, port and transport", d.Address())
	case reject.Reason == verbs.RejectStale:
		return fmt.Errorf("%s still holds an old connection of ours: try again shortly", d.Address())
	case len(reject.Private) >= 4 && (reject.Reason == verbs.RejectByConsumer || reject.Reason < 0):
		if why, ok := rejections[binary.LittleEndian.Uint16(reject.Private[2:])]; ok {
			return fmt.Errorf("%s refused the connection because %s", d.Address(), why)
		}
	}
	return fmt.Errorf("%s refused the connection (RDMA CM reason %d): see the target's log", d.Address(), reject.Reason)
}

// HasDevice tells whether this host has any RDMA device at the moment.
func (c *Client) HasDevice() bool {
	_, err := deviceNames(c.env.verbs)
	return err == nil
}

// deviceNames is never empty.
func deviceNames(provider verbs.Provider) ([]string, error) {
	names, err := provider.Names()
	if errors.Is(err, fs.ErrPermission) || err == nil && len(names) == 0 {
		return nil, ErrNoDevice
	}
	return names, err
}
