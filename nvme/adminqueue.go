package nvme

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/dhchap"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// A adminQueue has at most one command of each kind outstanding. The kind is the
// command's slot.
const (
	callPlain = iota
	callKeepAlive
	callEvent
	callKinds
)

// dialTimeout backs up the transports' own limits. It is long because the first
// dial on an RDMA device runs its self-test.
const dialTimeout = 30 * time.Second

// adminTimeout is as long as Linux's.
const adminTimeout = time.Minute

var errKeepAliveRefused = errors.New("the target refused a keep-alive")

// call is one command of a control loop.
type call struct {
	conn       Conn // nil when no command is open
	command    Command
	piece      [1]Piece
	sent, over bool
	result     Completion
}

// adminQueue is a control loop's conversation with one controller. Its methods
// block, and keep the controller alive while they do. After any error but a
// [spec.Status], only close is left.
type adminQueue struct {
	*settings
	sys     system
	dialer  Dialer
	sleeper sleeper
	// initiator is who we are in this adminQueue. The settings have the machine's ID.
	initiator initiator
	// interrupted is asked after each sleep. An error ends the wait.
	interrupted func() error

	auth         dhchap.Config
	admin        Conn
	controllerID uint16
	caps         spec.Capabilities
	identity     spec.Controller
	calls        [callKinds]call
	completions  [adminQueueSize]Completion
	broken       error
	control      *controlQueue // once the controller is live, if it has one
	idle         Conn          // likewise
	partner      *adminQueue   // is kept alive along with this one

	keepAliveEvery time.Duration // 0 until the controller is ready
	keepAliveSent  instant
}

// start makes a command ready for pump to send.
func (aq *adminQueue) start(kind int, conn Conn, e spec.SQE, data []byte) {
	aq.calls[kind].start(kind, conn, e, data)
}

// start reuses the call, which has a slot of the queue to itself.
func (c *call) start(slot int, conn Conn, e spec.SQE, data []byte) {
	id := uint16(slot)
	if ids := newCommandIDs(conn.Limits()); ids.slot(c.id()) == slot {
		id = ids.next(c.id())
	}
	e.SetID(id)
	*c = call{conn: conn, command: Command{Entry: e}}
	if len(data) > 0 {
		direction := e.Opcode()
		if direction == spec.OpFabrics {
			direction = e.FabricsType()
		}
		c.piece[0].Data = data
		c.command.Transfer, c.command.ToTarget = Copy, direction&1 != 0
		c.command.Pieces, c.command.Length = c.piece[:], len(data)
	}
}

func (c *call) id() uint16 { return (*spec.SQE)(&c.command.Entry).ID() }

// send submits the command if it is waiting for that.
func (c *call) send() {
	if c.conn != nil && !c.sent {
		c.sent = c.conn.Submit(&c.command)
		c.conn.Flush()
	}
}

// finish returns the result of a call that is over.
func (c *call) finish() (uint64, error) {
	c.conn, c.over = nil, false
	cqe := spec.CQE(c.result.Entry)
	switch {
	case c.result.Err != nil:
		return 0, c.result.Err
	case cqe.Status().Code() != spec.StatusOK:
		return cqe.Result(), cqe.Status()
	}
	return cqe.Result(), nil
}

// do runs a command on the admin queue, and repeats it while the target's refusal is a
// temporary one. Old targets leave out Do Not Retry on lasting errors too.
func (aq *adminQueue) do(e spec.SQE, data []byte) (uint64, error) {
	start := aq.sys.Now()
	for delay := leastRecheck; ; delay = min(2*delay, mostRetryDelay) {
		result, err := aq.doOn(aq.admin, e, data)
		var status spec.Status
		if !errors.As(err, &status) {
			return result, err
		}
		var limit time.Duration
		if status.Temporary() {
			limit = adminTimeout
		} else if status == spec.StatusInternal {
			limit = mostRetryDelay
		}
		if i := status.RetryDelay(); i > 0 {
			delay = max(delay, aq.identity.RetryDelays[i-1])
		}
		if aq.sys.Now()+delay > start+limit {
			return result, err
		}
		if err := aq.pause(delay); err != nil {
			return 0, err
		}
	}
}

// doOn runs a command on a queue that is attached to the adminQueue's sleeper. Only where
// keep-alives would show a dead target is a slow one given its full time.
func (aq *adminQueue) doOn(conn Conn, e spec.SQE, data []byte) (uint64, error) {
	limit := 10 * time.Second
	if aq.keepAliveEvery != 0 && aq.lasting() {
		limit = adminTimeout
	}
	return aq.doWithin(max(2*aq.KeepAlive, limit), conn, e, data)
}

func (aq *adminQueue) doWithin(limit time.Duration, conn Conn, e spec.SQE, data []byte) (uint64, error) {
	aq.start(callPlain, conn, e, data)
	if err := aq.await(limit, func() bool { return aq.calls[callPlain].over }); err != nil {
		return 0, err
	}
	return aq.calls[callPlain].finish()
}

// pause waits, unless something goes wrong.
func (aq *adminQueue) pause(d time.Duration) error {
	end := aq.sys.Now() + d
	if err := aq.await(d, func() bool { return false }); aq.sys.Now() < end || aq.broken != nil {
		return err
	}
	return nil
}

// silence is the error of a wait that ran out.
type silence time.Duration

func (d silence) Error() string {
	return fmt.Sprintf("the target did not answer within %v; check the network and the target's log", time.Duration(d))
}

// await runs the queues until done says so.
func (aq *adminQueue) await(limit time.Duration, done func() bool) error {
	for deadline := after(aq.sys.Now(), limit); ; {
		// Read the clock first, so that an answer which came in time counts even
		// if this process was held up.
		now := aq.sys.Now()
		wake := min(deadline, aq.pump(now))
		switch {
		case done():
			return nil
		case aq.broken != nil:
			return aq.broken
		case now >= deadline:
			return silence(limit)
		}
		if err := aq.interrupted(); err != nil {
			return err
		}
		if aq.arm() {
			aq.sleeper.Sleep(wake - now)
		}
	}
}

// joining is the I/O queue that is being connected, if any.
func (aq *adminQueue) joining() Conn {
	if conn := aq.calls[callPlain].conn; conn != aq.admin {
		return conn
	}
	return nil
}

func (aq *adminQueue) arm() bool {
	return (aq.admin == nil || aq.admin.Arm()) && (aq.joining() == nil || aq.joining().Arm()) &&
		(aq.control == nil || aq.control.conn.Arm()) && (aq.idle == nil || aq.idle.Arm()) && (aq.partner == nil || aq.partner.arm())
}

// pump moves commands and completions, and returns when it is next due.
func (aq *adminQueue) pump(now instant) instant {
	if aq.broken != nil {
		return never
	}
	if aq.admin != nil {
		aq.poll(aq.admin, aq.calls[:])
	}
	if conn := aq.joining(); conn != nil {
		aq.poll(conn, aq.calls[:])
	}
	if aq.idle != nil {
		aq.poll(aq.idle, nil)
	}
	due := aq.keepAlive(now)
	if aq.partner != nil {
		due, aq.broken = min(due, aq.partner.pump(now)), cmp.Or(aq.broken, aq.partner.broken)
	}
	for i := 0; i < len(aq.calls) && aq.broken == nil; i++ {
		aq.calls[i].send()
	}
	if aq.control != nil {
		due = min(due, aq.control.pump(aq, now))
	}
	return due
}

// poll matches a queue's completions with the calls.
func (aq *adminQueue) poll(conn Conn, calls []call) {
	n, err := conn.Poll(aq.completions[:])
	for _, done := range aq.completions[:n] {
		id := (*spec.CQE)(&done.Entry).ID()
		i := slices.IndexFunc(calls, func(c call) bool { return c.conn == conn && c.id() == id && c.sent && !c.over })
		if i < 0 {
			err = unknownCommand(id)
			break
		}
		calls[i].over, calls[i].result = true, done
	}
	if aq.broken == nil {
		aq.broken = err
	}
}

func unknownCommand(id uint16) error {
	return fmt.Errorf("the target answered command %d, which is not outstanding; report this to its maker", id)
}

// lasting tells whether the controller is kept alive. To a discovery controller
// that asks for a persistent connection, which it is free to refuse.
func (aq *adminQueue) lasting() bool { return aq.Subsystem != spec.DiscoveryNQN || aq.persistent }

func (aq *adminQueue) keepAlive(now instant) instant {
	if aq.keepAliveEvery == 0 || aq.broken != nil || !aq.lasting() {
		return never
	}
	c := &aq.calls[callKeepAlive]
	if c.over {
		if _, err := c.finish(); err != nil {
			// Not wrapped: this status is not that of the command being awaited.
			aq.broken = fmt.Errorf("%w: %s", errKeepAliveRefused, err.Error())
			return never
		}
	}
	if c.conn == nil {
		if due := aq.keepAliveSent + aq.keepAliveEvery; now < due {
			return due
		}
		aq.start(callKeepAlive, aq.admin, spec.Admin(spec.AdminKeepAlive, 0), nil)
		aq.keepAliveSent = now
	}
	if now >= aq.keepAliveSent+aq.KeepAlive {
		aq.broken = fmt.Errorf("keep-alive: %w", silence(aq.KeepAlive))
	}
	return aq.keepAliveSent + aq.KeepAlive
}

// dial opens a queue's transport on another goroutine, since that can take longer
// than the controller may go without a keep-alive.
func (aq *adminQueue) dial(queue QueueSpec) (Conn, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var conn Conn
	var dialErr error
	var done atomic.Bool
	aq.sys.Go(func() {
		conn, dialErr = aq.dialer.Dial(ctx, queue)
		done.Store(true)
		aq.sleeper.Wake()
	})
	err := aq.await(dialTimeout, done.Load)
	if err != nil {
		for cancel(); !done.Load(); {
			aq.sleeper.Sleep(never)
		}
	}
	switch {
	case dialErr != nil && err != nil:
		return nil, err
	case dialErr != nil:
		return nil, dialErr
	case err == nil:
		err = conn.Attach(aq.sleeper)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// shutDown tells a healthy controller that we are leaving.
func (aq *adminQueue) shutDown() {
	if aq.broken != nil || aq.keepAliveEvery == 0 || aq.calls[callPlain].conn != nil {
		return
	}
	const patience = time.Second
	aq.interrupted = func() error { return nil }
	deadline := aq.sys.Now() + patience
	ask := func(e spec.SQE) (uint64, error) { return aq.doWithin(deadline-aq.sys.Now(), aq.admin, e, nil) }
	aq.keepAliveEvery = 0
	_, err := ask(spec.PropertySet(spec.PropCC, aq.configuration()|spec.CCShutdown))
	for err == nil && aq.sys.Now() < deadline {
		var status uint64
		if status, err = ask(spec.PropertyGet(spec.PropCSTS)); err != nil || status&spec.CSTSShutdown == spec.CSTSShutdownOK {
			return
		}
		err = aq.pause(10 * time.Millisecond)
	}
}

func (aq *adminQueue) close() {
	if aq.partner != nil {
		aq.partner.close()
		aq.partner = nil
	}
	if aq.admin != nil {
		aq.admin.Detach()
		_ = aq.admin.Close()
		aq.admin = nil
	}
}
