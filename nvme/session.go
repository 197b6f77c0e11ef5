package nvme

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/dhchap"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// A session has at most one command of each kind outstanding. The kind is the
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

// session is a control loop's conversation with one controller. Its methods
// block, and keep the controller alive while they do. After any error but a
// [spec.Status], only close is left.
type session struct {
	*settings
	sys     system
	dialer  Dialer
	sleeper sleeper
	// initiator is who we are in this session. The settings have the machine's ID.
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
	partner      *session      // is kept alive along with this one

	keepAliveEvery time.Duration // 0 until the controller is ready
	keepAliveSent  instant
}

// start makes a command ready for pump to send.
func (s *session) start(kind int, conn Conn, e spec.SQE, data []byte) {
	s.calls[kind].start(kind, conn, e, data)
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
func (s *session) do(e spec.SQE, data []byte) (uint64, error) {
	start := s.sys.Now()
	for delay := leastRecheck; ; delay = min(2*delay, mostRetryDelay) {
		result, err := s.doOn(s.admin, e, data)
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
			delay = max(delay, s.identity.RetryDelays[i-1])
		}
		if s.sys.Now()+delay > start+limit {
			return result, err
		}
		if err := s.pause(delay); err != nil {
			return 0, err
		}
	}
}

// doOn runs a command on a queue that is attached to the session's sleeper. Only where
// keep-alives would show a dead target is a slow one given its full time.
func (s *session) doOn(conn Conn, e spec.SQE, data []byte) (uint64, error) {
	limit := 10 * time.Second
	if s.keepAliveEvery != 0 && s.lasting() {
		limit = adminTimeout
	}
	return s.doWithin(max(2*s.KeepAlive, limit), conn, e, data)
}

func (s *session) doWithin(limit time.Duration, conn Conn, e spec.SQE, data []byte) (uint64, error) {
	s.start(callPlain, conn, e, data)
	if err := s.await(limit, func() bool { return s.calls[callPlain].over }); err != nil {
		return 0, err
	}
	return s.calls[callPlain].finish()
}

// pause waits, unless something goes wrong.
func (s *session) pause(d time.Duration) error {
	end := s.sys.Now() + d
	if err := s.await(d, func() bool { return false }); s.sys.Now() < end || s.broken != nil {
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
func (s *session) await(limit time.Duration, done func() bool) error {
	for deadline := after(s.sys.Now(), limit); ; {
		// Read the clock first, so that an answer which came in time counts even
		// if this process was held up.
		now := s.sys.Now()
		wake := min(deadline, s.pump(now))
		switch {
		case done():
			return nil
		case s.broken != nil:
			return s.broken
		case now >= deadline:
			return silence(limit)
		}
		if err := s.interrupted(); err != nil {
			return err
		}
		if s.arm() {
			s.sleeper.Sleep(wake - now)
		}
	}
}

// joining is the I/O queue that is being connected, if any.
func (s *session) joining() Conn {
	if conn := s.calls[callPlain].conn; conn != s.admin {
		return conn
	}
	return nil
}

func (s *session) arm() bool {
	return (s.admin == nil || s.admin.Arm()) && (s.joining() == nil || s.joining().Arm()) &&
		(s.control == nil || s.control.conn.Arm()) && (s.idle == nil || s.idle.Arm()) && (s.partner == nil || s.partner.arm())
}

// pump moves commands and completions, and returns when it is next due.
func (s *session) pump(now instant) instant {
	if s.broken != nil {
		return never
	}
	if s.admin != nil {
		s.poll(s.admin, s.calls[:])
	}
	if conn := s.joining(); conn != nil {
		s.poll(conn, s.calls[:])
	}
	if s.idle != nil {
		s.poll(s.idle, nil)
	}
	due := s.keepAlive(now)
	if s.partner != nil {
		due, s.broken = min(due, s.partner.pump(now)), cmp.Or(s.broken, s.partner.broken)
	}
	for i := 0; i < len(s.calls) && s.broken == nil; i++ {
		s.calls[i].send()
	}
	if s.control != nil {
		due = min(due, s.control.pump(s, now))
	}
	return due
}

// poll matches a queue's completions with the calls.
func (s *session) poll(conn Conn, calls []call) {
	n, err := conn.Poll(s.completions[:])
	for _, done := range s.completions[:n] {
		id := (*spec.CQE)(&done.Entry).ID()
		i := slices.IndexFunc(calls, func(c call) bool { return c.conn == conn && c.id() == id && c.sent && !c.over })
		if i < 0 {
			err = unknownCommand(id)
			break
		}
		calls[i].over, calls[i].result = true, done
	}
	if s.broken == nil {
		s.broken = err
	}
}

func unknownCommand(id uint16) error {
	return fmt.Errorf("the target answered command %d, which is not outstanding; report this to its maker", id)
}

// lasting tells whether the controller is kept alive. To a discovery controller
// that asks for a persistent connection, which it is free to refuse.
func (s *session) lasting() bool { return s.Subsystem != spec.DiscoveryNQN || s.persistent }

func (s *session) keepAlive(now instant) instant {
	if s.keepAliveEvery == 0 || s.broken != nil || !s.lasting() {
		return never
	}
	c := &s.calls[callKeepAlive]
	if c.over {
		if _, err := c.finish(); err != nil {
			// Not wrapped: this status is not that of the command being awaited.
			s.broken = fmt.Errorf("%w: %s", errKeepAliveRefused, err.Error())
			return never
		}
	}
	if c.conn == nil {
		if due := s.keepAliveSent + s.keepAliveEvery; now < due {
			return due
		}
		s.start(callKeepAlive, s.admin, spec.Admin(spec.AdminKeepAlive, 0), nil)
		s.keepAliveSent = now
	}
	if now >= s.keepAliveSent+s.KeepAlive {
		s.broken = fmt.Errorf("keep-alive: %w", silence(s.KeepAlive))
	}
	return s.keepAliveSent + s.KeepAlive
}

// dial opens a queue's transport on another goroutine, since that can take longer
// than the controller may go without a keep-alive.
func (s *session) dial(queue QueueSpec) (Conn, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var conn Conn
	var dialErr error
	var done atomic.Bool
	s.sys.Go(func() {
		conn, dialErr = s.dialer.Dial(ctx, queue)
		done.Store(true)
		s.sleeper.Wake()
	})
	err := s.await(dialTimeout, done.Load)
	if err != nil {
		for cancel(); !done.Load(); {
			s.sleeper.Sleep(never)
		}
	}
	switch {
	case dialErr != nil && err != nil:
		return nil, err
	case dialErr != nil:
		return nil, dialErr
	case err == nil:
		err = conn.Attach(s.sleeper)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// shutDown tells a healthy controller that we are leaving.
func (s *session) shutDown() {
	if s.broken != nil || s.keepAliveEvery == 0 || s.calls[callPlain].conn != nil {
		return
	}
	const patience = time.Second
	s.interrupted = func() error { return nil }
	deadline := s.sys.Now() + patience
	ask := func(e spec.SQE) (uint64, error) { return s.doWithin(deadline-s.sys.Now(), s.admin, e, nil) }
	s.keepAliveEvery = 0
	_, err := ask(spec.PropertySet(spec.PropCC, s.configuration()|spec.CCShutdown))
	for err == nil && s.sys.Now() < deadline {
		var status uint64
		if status, err = ask(spec.PropertyGet(spec.PropCSTS)); err != nil || status&spec.CSTSShutdown == spec.CSTSShutdownOK {
			return
		}
		err = s.pause(10 * time.Millisecond)
	}
}

func (s *session) close() {
	if s.partner != nil {
		s.partner.close()
		s.partner = nil
	}
	if s.admin != nil {
		s.admin.Detach()
		_ = s.admin.Close()
		s.admin = nil
	}
}
