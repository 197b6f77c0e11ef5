package nvme

import (
	"errors"
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/dhchap"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const adminQueueSize = 32

// open takes an admin queue from nothing to an identified controller. It calls
// progress after each step.
func (aq *adminQueue) open(progress func(step string)) (err error) {
	aq.auth = aq.currentKeys()
	if aq.admin, err = aq.dial(QueueSpec{Size: adminQueueSize}); err != nil {
		return err
	}
	progress(fmt.Sprintf("reached %s over %s", aq.dialer.Address(), aq.dialer.Transport()))
	if size := aq.admin.Limits().Size; size <= callKinds {
		return fmt.Errorf("the target grants an admin queue of only %d entries; raise its limit to %d", size, adminQueueSize)
	}
	if err := aq.connect(aq.admin, 0); err != nil {
		return err
	}
	progress(fmt.Sprintf("admitted to %s as %s", aq.Subsystem, aq.HostNQN))
	if err := aq.enable(); err != nil {
		return fmt.Errorf("enable the controller: %w", err)
	}
	data, err := aq.identify(spec.IdentifyController, 0)
	if err == nil {
		aq.identity, err = spec.ParseController(data, aq.caps)
	}
	if err != nil {
		return fmt.Errorf("identify the controller: %w", err)
	}
	progress(fmt.Sprintf("controller %d is ready (%s)", aq.controllerID, aq.identity.Model))
	return nil
}

// connect sends a queue's Connect, and authenticates if the target asks.
func (aq *adminQueue) connect(conn Conn, queue uint16) error {
	controller, keepAlive := aq.controllerID, uint32(0)
	if queue == 0 {
		controller = spec.AnyController
	}
	if queue == 0 && aq.lasting() {
		keepAlive = uint32(aq.KeepAlive.Milliseconds())
	}
	data := spec.ConnectData(aq.initiator.hostID, controller, aq.Subsystem, aq.HostNQN)
	result, err := aq.doOn(conn, spec.Connect(queue, conn.Limits().Size, keepAlive), data)
	if queue == 0 && refused(err) {
		return connectRefusal{aq.explainRefusal(result, err)}
	} else if err != nil {
		return aq.explainRefusal(result, err)
	}
	if queue == 0 {
		aq.controllerID = uint16(result)
	}
	switch asked := result&spec.ConnectAuthenticate != 0; {
	case result&spec.ConnectSecureChannel != 0:
		return errors.New("the target demands TLS, which is not supported; allow this host without it")
	case asked && aq.auth.Host == nil:
		return fmt.Errorf("the target demands authentication of %s; give its key with --dhchap-secret-file", aq.HostNQN)
	case asked:
		return dhchap.Authenticate(authChannel{aq, conn}, aq.auth)
	case queue == 0 && aq.auth.Controller != nil && aq.Subsystem != spec.DiscoveryNQN:
		// Otherwise an impostor would only have to stay silent.
		return fmt.Errorf("the target did not authenticate itself; set both keys for %s on it, or drop --dhchap-ctrl-secret-file", aq.HostNQN)
	}
	return nil
}

// connectRefusal marks the target's answer that it will not make us a controller.
type connectRefusal struct{ error }

func (r connectRefusal) Unwrap() error { return r.error }

func (aq *adminQueue) explainRefusal(result uint64, err error) error {
	var status spec.Status
	if !errors.As(err, &status) {
		return fmt.Errorf("connect: %w", err)
	}
	field, inData := spec.RefusedField(result)
	parameter := status.Code() == spec.StatusConnectParameter
	switch {
	case status.Code() == spec.StatusConnectHost, parameter && inData && field == spec.ConnectHostAt:
		return fmt.Errorf("the target does not allow host %s into %s; add it to the subsystem's allowed hosts, or choose another with --hostnqn", aq.HostNQN, aq.Subsystem)
	case parameter && inData && field == spec.ConnectSubsystemAt && aq.Subsystem == spec.DiscoveryNQN:
		return errors.New("the target has no discovery service on this port; try TCP port 8009, or name the subsystem's NQN in the URL and serve it without --discover")
	case parameter && inData && field == spec.ConnectSubsystemAt:
		return fmt.Errorf("the target has no subsystem %s on this port; list its NQNs with: vhost-blk-rdma discover nvme+%s://%s", aq.Subsystem, aq.dialer.Transport(), aq.dialer.Address())
	case parameter && inData && field == spec.ConnectControllerAt:
		return errors.New("the target has dropped the controller, or uses static ones; check its log")
	case parameter:
		return fmt.Errorf("the target refused the field at byte %d of Connect; try a smaller --queue-size or fewer --workers, and check its log", field)
	}
	return fmt.Errorf("the target refused to connect: %w; check its log", err)
}

// authChannel carries DH-HMAC-CHAP messages on one queue.
type authChannel struct {
	adminQueue *adminQueue
	conn       Conn
}

func (c authChannel) Send(msg []byte) error    { return c.carry(spec.FabricsAuthSend, msg) }
func (c authChannel) Receive(buf []byte) error { return c.carry(spec.FabricsAuthReceive, buf) }

func (c authChannel) carry(kind uint8, data []byte) error {
	_, err := c.adminQueue.doOn(c.conn, spec.Authentication(kind, len(data)), data)
	return err
}

func (aq *adminQueue) configuration() uint32 {
	return spec.CCEnable | aq.caps.AllCommandSets() | uint32(aq.caps.PageShift()-12)<<7
}

func (aq *adminQueue) enable() error {
	caps, err := aq.do(spec.PropertyGet(spec.PropCAP), nil)
	if err != nil {
		return err
	}
	aq.caps = spec.Capabilities(caps)
	if _, err := aq.do(spec.PropertySet(spec.PropCC, aq.configuration()), nil); err != nil {
		return err
	}
	limit := time.Duration(aq.caps.ReadyHalfSeconds()+1) * time.Second / 2
	for start := aq.sys.Now(); ; {
		status, err := aq.do(spec.PropertyGet(spec.PropCSTS), nil)
		switch {
		case err != nil:
			return err
		case status&spec.CSTSFatal != 0:
			return errors.New("it reports a fatal error; check the target's log")
		case status&spec.CSTSReady != 0:
			aq.keepAliveEvery, aq.keepAliveSent = aq.KeepAlive/2, start
			return nil
		case aq.sys.Now() > start+limit:
			return silence(limit)
		}
		if err := aq.pause(5 * time.Millisecond); err != nil {
			return err
		}
	}
}

func (aq *adminQueue) identify(structure, nsid uint32) ([]byte, error) {
	data := make([]byte, spec.IdentifyBytes)
	_, err := aq.do(spec.Admin(spec.AdminIdentify, nsid, structure), data)
	return data, err
}

// logPartBytes is the most that one command can read of a log.
func (aq *adminQueue) logPartBytes() int {
	most := aq.admin.Limits().CopyBytes
	if aq.identity.TransferBytes > 0 {
		most = min(most, aq.identity.TransferBytes)
	}
	return most &^ (spec.DiscoveryRecordBytes - 1)
}

func (aq *adminQueue) readLog(page, specific uint8, offset, length int) ([]byte, error) {
	data, most := make([]byte, length), aq.logPartBytes()
	for at := 0; at < length; at += most {
		part := data[at:min(at+most, length)]
		if _, err := aq.do(spec.GetLog(page, specific, uint64(offset+at), len(part)), part); err != nil {
			return nil, fmt.Errorf("read log page %#x: %w", page, err)
		}
	}
	return data, nil
}

// refused tells whether err is the target's answer, after which the adminQueue is
// still good.
func refused(err error) bool { return errors.As(err, new(spec.Status)) }

// optional drops the target's refusal of a command that we can do without.
func optional(err error) error {
	if refused(err) {
		return nil
	}
	return err
}
