package nvme

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// mostTransferBytes caps a command where the target states no limit. Linux's TCP
// target has one all the same.
const mostTransferBytes = 1 << 20

// fenceMargin covers the timers' granularity and packets still on their way.
const fenceMargin = 500 * time.Millisecond

// controller is one connection to the subsystem, from Connect to its loss.
type controller struct {
	// These do not change once the controller is live.
	path *path
	initiator
	number        uint16 // its controller ID
	identity      spec.Controller
	ns            namespace
	transferBytes int
	zeroesBytes   uint64
	discardBytes  uint64
	fenceTime     time.Duration
	writeback     bool // it has a volatile cache, which writes may stay in
	trustFUA      bool
	drains        bool          // its Preempt and Abort does
	ioQueues      []*ioQueue    // by worker
	control       *controlQueue // nil if the target had no queue to spare
	idle          Conn          // the [watchedQueue], if the controller can be watched

	// unflushed is set while the target's cache may hold an acknowledged write.
	unflushed atomic.Bool
	cleaning  atomic.Int32 // flushes under way that have cleared it
	// hasCached stays set: a flush that another worker has sent may still be under way.
	hasCached atomic.Bool

	// The rest is guarded by Host.mu.
	ana           spec.ANAState
	size          uint64
	reserves      bool    // it takes reservation commands, and we may send them
	check         uint64  // see ownership.checks
	showedKey     bool    // a report through it has had a key of ours
	watch         *watch  // for the fences that it will leave, if it can be watched
	slow          bool    // it has left a reservation command unanswered
	flushing      bool    // its path is being removed, and its cache emptied
	unvalidated   bool    // the namespace or the ANA state must be read again before more I/O
	revalidations uint64  // counts the reasons for that
	eventOnly     bool    // the one reason is a namespace event, which may be another's
	unusableSince instant // never while it is usable
	absent        error   // why the namespace cannot be used
	since         instant // when it became absent
	lost          error   // set once; workers must let go of their I/O queues
	orphans       []fence // the writes that they left open
	unanswered    bool    // it was lost with commands outstanding
	stalled       bool    // because they took too long
	closed        bool    // the NIC is shut out and the fences are up
}

// newController reads what an admin queue's controller offers for a namespace.
func (aq *adminQueue) newController(want selector) (*controller, error) {
	c := &controller{
		initiator: aq.initiator, number: aq.controllerID, identity: aq.identity, unusableSince: never,
		writeback: aq.Writeback && aq.identity.VolatileCache, drains: drainsOnPreempt(aq.identity),
		trustFUA: aq.FUA == FUATrust || aq.FUA == FUAAuto && honoursFUA(aq.identity),
	}
	// Events come first, so that no change after the readings below is missed.
	if events := aq.identity.Events & (spec.EventNamespace | spec.EventANA); events != 0 {
		if _, err := aq.do(spec.Admin(spec.AdminSetFeatures, 0, spec.FeatureEvents, events), nil); err != nil {
			return nil, fmt.Errorf("enable events: %w", err)
		}
	}
	var err error
	if c.ns, err = aq.selectNamespace(want); err != nil {
		return nil, err
	}
	c.size, c.reserves = c.ns.Size, aq.mayReserve() && aq.identity.Reservations && c.ns.WriteExclusive && keepsReservations(aq.identity, c.ns)
	if c.ana, err = aq.readANA(c.ns.ANAGroup); err != nil {
		return nil, err
	}
	if err := aq.readLimits(c); err != nil {
		return nil, err
	}
	if c.fenceTime, err = aq.readFenceTime(); err != nil {
		return nil, err
	}
	if aq.identity.RetryDelays[0] != 0 {
		behavior := make([]byte, 512)
		behavior[0] = 1 // we honour retry delays
		_, err = aq.do(spec.Admin(spec.AdminSetFeatures, 0, spec.FeatureHostBehavior), behavior)
	}
	return c, optional(err)
}

func (aq *adminQueue) readANA(group uint32) (spec.ANAState, error) {
	if !aq.identity.ANA {
		return spec.ANAOptimized, nil
	}
	// Identify gives only an upper bound, and a target may refuse an offset past the log's
	// real end. So more is read only while the descriptors go on. The first read covers
	// all of Linux's log, since its target ignores the offset.
	const firstBytes, mostBytes = 8 << 10, 8 << 20
	var log []byte
	for length := min(firstBytes, aq.logPartBytes()); len(log) < mostBytes; length = aq.logPartBytes() {
		if len(log) < length {
			log = nil
		}
		part, err := aq.readLog(spec.LogANA, spec.ANAGroupsOnly, len(log), length)
		if err != nil {
			return 0, err
		}
		log = append(log, part...)
		if state, err := spec.ParseANA(log, group); !errors.Is(err, spec.ErrShort) {
			return state, err
		}
	}
	return 0, errors.New("the ANA log has no end; report this to the target's maker")
}

func (aq *adminQueue) readLimits(c *controller) error {
	var limits spec.CommandLimits
	data, err := aq.identify(spec.IdentifyControllerNVM, 0)
	if err == nil {
		limits, err = spec.ParseCommandLimits(data, aq.caps)
	}
	if optional(err) != nil {
		return fmt.Errorf("read the command limits: %w", err)
	}
	blockBytes := int(c.ns.BlockSize)
	mostInCommand := spec.MaxBlocks * blockBytes
	c.transferBytes = min(cmp.Or(aq.identity.TransferBytes, mostTransferBytes), mostTransferBytes)
	c.zeroesBytes = uint64(min(cmp.Or(limits.WriteZeroesBytes, aq.identity.TransferBytes, mostInCommand), mostInCommand))
	c.discardBytes = uint64(cmp.Or(limits.DiscardBlocks, math.MaxUint32)) * uint64(blockBytes)
	if c.transferBytes < blockBytes || c.zeroesBytes < uint64(blockBytes) {
		return fmt.Errorf("the target moves less than one block of %d bytes in a command; raise its transfer limit", blockBytes)
	}
	return nil
}

// readFenceTime returns how long the controller may go on executing commands after
// it last heard from us: it notices our silence within two keep-alive timeouts, or
// three where any traffic resets its timer, and then needs its quiesce time.
func (aq *adminQueue) readFenceTime() (time.Duration, error) {
	result, err := aq.do(spec.Admin(spec.AdminGetFeatures, 0, spec.FeatureKeepAlive), nil)
	if optional(err) != nil {
		return 0, fmt.Errorf("read the keep-alive timeout: %w", err)
	}
	// Where the target does not say, it has rounded up to its timer's granularity.
	step := max(aq.identity.KeepAliveStep, time.Millisecond)
	granted := (aq.KeepAlive + step - 1) / step * step
	if ms := uint32(result); err == nil && ms != 0 {
		granted = time.Duration(ms) * time.Millisecond
		aq.keepAliveEvery = max(min(aq.KeepAlive, granted)/2, 50*time.Millisecond)
	}
	// A target that claims less than we asked for does not shorten the fence.
	wait := 2 * max(granted, aq.KeepAlive)
	if aq.identity.TrafficKeepsAlive {
		wait += wait / 2
	}
	wait = cmp.Or(aq.FenceTime, wait+aq.identity.QuiesceTime+fenceMargin)
	if wait > maxFenceTime {
		return 0, fmt.Errorf("the target's keep-alive timeout of %v would hold writes for over %v after a fault; lower it, or set --fence-time", granted, maxFenceTime)
	}
	return wait, nil
}

// requestQueues returns how many of the I/O queues that we want are granted.
func (aq *adminQueue) requestQueues(want int) (int, error) {
	result, err := aq.do(spec.Admin(spec.AdminSetFeatures, 0, spec.FeatureQueues, uint32(want-1)*0x10001), nil)
	if err != nil {
		return 0, fmt.Errorf("ask for %d I/O queues: %w", want, err)
	}
	return min(want, int(uint16(result))+1, int(uint16(result>>16))+1), nil
}

// connectQueues shares out the I/O queues that the target grants. Safety comes before
// speed, so a second worker gets its own only if one is left.
func (aq *adminQueue) connectQueues(h *Host, c *controller, workers int) error {
	own := 1
	if c.reserves && showsControllers(c.identity) {
		own++
	}
	granted, err := aq.requestQueues(workers + own)
	if err != nil {
		return err
	}
	c.writeback = c.writeback && granted > 1
	own = min(own, granted-1)
	if err = h.checkHostID(c); err == nil && own == 2 {
		err = aq.addWatchedQueue(c)
	}
	for err == nil && len(c.ioQueues) < granted-own {
		err = aq.addIOQueue(c)
	}
	if err == nil && own > 0 {
		err = aq.addControlQueue(h, c)
	} else if err == nil {
		err = aq.addPartner(h, c)
	}
	return err
}

// addPartner connects a second controller for the control queue, because c's only I/O
// queue is the workers'. Reservations go by the host ID, which the two share.
func (aq *adminQueue) addPartner(h *Host, c *controller) error {
	partner := &adminQueue{settings: aq.settings, sys: aq.sys, dialer: aq.dialer, sleeper: aq.sleeper, interrupted: aq.interrupted, initiator: aq.initiator}
	partner.partner = aq // which must be kept alive meanwhile
	var conn Conn
	err := partner.open(func(string) {})
	if err == nil {
		conn, err = partner.connectOnlyQueue(&controller{number: partner.controllerID, identity: partner.identity})
	}
	if partner.partner = nil; err == nil {
		aq.partner, c.control = partner, newControlQueue(h, conn)
		return nil
	}
	partner.close()
	h.mu.Lock()
	defer h.mu.Unlock()
	if errors.As(err, new(connectRefusal)) && h.own.claim.Key == 0 {
		c.reserves = false
		return nil
	}
	return fmt.Errorf("the target grants one I/O queue, and no second controller for the sidecar's own commands; raise its limit on queues: %w", err)
}

// connectQueue returns an I/O queue that is attached to the admin queue's sleeper.
func (aq *adminQueue) connectQueue(c *controller, queue QueueSpec) (Conn, error) {
	queue.ControllerID, queue.Size = c.number, min(queue.Size, aq.caps.QueueEntries(), cmp.Or(c.identity.Commands, maxQueueSize))
	queue.CapsuleBytes, queue.Descriptors, queue.DwordAligned = c.identity.CapsuleBytes, keyedDescriptors(c.identity), c.identity.DwordAligned
	if queue.Size < 2 {
		return nil, fmt.Errorf("the target's I/O queues have %d entry; raise its queue size", queue.Size)
	}
	conn, err := aq.dial(queue)
	if err != nil {
		return nil, fmt.Errorf("I/O queue %d: %w", queue.ID, err)
	}
	if size := conn.Limits().Size; size < 2 {
		err = fmt.Errorf("the target grants %d entries; raise its queue size", size)
	} else {
		err = aq.connect(conn, queue.ID)
	}
	if err != nil {
		aq.broken = err
		conn.Detach()
		_ = conn.Close()
		return nil, fmt.Errorf("I/O queue %d: %w", queue.ID, err)
	}
	return conn, nil
}

// connectOnlyQueue is for a controller that serves no worker.
func (aq *adminQueue) connectOnlyQueue(c *controller) (Conn, error) {
	if _, err := aq.requestQueues(1); err != nil {
		return nil, err
	}
	return aq.connectQueue(c, QueueSpec{ID: 1, Size: controlCommands + 1, Control: true})
}

// addIOQueue connects the next worker's I/O queue.
func (aq *adminQueue) addIOQueue(c *controller) error {
	conn, err := aq.connectQueue(c, QueueSpec{ID: c.nextQueueID(), Size: aq.QueueSize})
	if err == nil {
		conn.Detach()
		c.ioQueues = append(c.ioQueues, newIOQueue(c, conn, 0, conn.Limits().Size-1))
	}
	return err
}

func (c *controller) nextQueueID() uint16 { return uint16(len(c.ioQueues) + len(c.ownQueues()) + 1) }

// ownQueues are the I/O queues that the control loop runs.
func (c *controller) ownQueues() (conns []Conn) {
	if c.idle != nil {
		conns = append(conns, c.idle)
	}
	if c.control != nil {
		conns = append(conns, c.control.conn)
	}
	return conns
}

// addWatchedQueue comes before any other I/O queue.
func (aq *adminQueue) addWatchedQueue(c *controller) (err error) {
	c.idle, err = aq.connectQueue(c, QueueSpec{ID: watchedQueue, Size: controlCommands + 1, Control: true})
	c.watch = newWatch([]controllerRef{c.ref()})
	return err
}

func (aq *adminQueue) addControlQueue(h *Host, c *controller) error {
	conn, err := aq.connectQueue(c, QueueSpec{ID: c.nextQueueID(), Size: controlCommands + 1, Control: true})
	if err == nil {
		c.control = newControlQueue(h, conn)
	}
	return err
}

func (c *controller) closeQueues() (err error) {
	for _, l := range c.ioQueues {
		err = errors.Join(err, l.conn.Close())
	}
	for _, conn := range c.ownQueues() {
		conn.Detach()
		err = errors.Join(err, conn.Close())
	}
	return err
}

// info describes the disk as this controller sees it.
func (c *controller) info(queues int) block.Info {
	info := block.Info{
		Identity: c.ns.identity, Size: c.ns.Size, ReadOnly: c.ns.ReadOnly, MaxQueues: queues, SplitsRanges: true,
		BlockSize: c.ns.BlockSize, PhysicalBlockSize: c.ns.PhysicalBlockSize, OptimalIOSize: c.ns.OptimalIOSize,
	}
	if c.identity.Discard {
		info.MaxDiscard, info.DiscardAlignment = c.discardBytes, c.ns.DiscardAlignment
	}
	if c.identity.WriteZeroes {
		info.MaxWriteZeroes = c.zeroesBytes
	}
	return info
}
