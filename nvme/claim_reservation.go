package nvme

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

var errNoReservations = errors.New("the namespace offers no reservations on this path, and --single-writer is require; turn them on at the target (resv_enable on Linux 6.13 or later), or use --single-writer auto")

// reservationState is what the claim loop remembers from one report to the next.
type reservationState struct {
	counter    uint8        // in our key
	registered registrantID // the last of ours that a report has shown
	// changeKey is set while our key is one that a rival may have judged idle, or that
	// a late Release may name. It is changed before it holds the reservation again.
	changeKey bool
	rivalKeys []key   // as we last answered them
	changedAt instant // when we last changed our key

	// A challenge lasts while no rival's key changes.
	challenged []key
	rounds     int

	removedWaiters int // by this process

	evicted   registrantID  // by a Preempt and Abort that succeeded
	sawOwner  bool          // another VM was running when we last could tell
	lastSeen  time.Duration // uptime of the last report
	notBefore instant       // of a claim on a target that has forgotten its reservations
}

// reservationController returns the best controller for reservation commands, but for
// one to avoid. It needs h.mu.
func (h *Host) reservationController(avoid *controller) (best *controller) {
	for _, p := range h.paths {
		switch c := p.controller; {
		case c != nil && c.initiator != h.initiator:
			return nil // its writes must be fenced before its key is preempted
		case c == nil || c == avoid || !c.reserves || !c.usable():
		case best == nil || c.reservationRank() < best.reservationRank():
			best = c
		}
	}
	return best
}

// reservationRank is lower for a better controller. One that has not shown our key may
// lead to a server with other reservations. It needs Host.mu.
func (c *controller) reservationRank() int {
	return rankBy(c.slow, !c.showedKey)*ranks + c.rank()
}

func (c *controller) reservations(run func(spec.SQE, []byte) error) reservationClient {
	return reservationClient{ns: c.ns, drains: c.drains, run: run}
}

// send runs a reservation command. It gives up on a slow one if there is another
// controller to try, so that one hung path does not leave a challenge unanswered.
func (k *claimLoop) send(c *controller, e spec.SQE, data []byte) error {
	h := k.host
	limit, patience := h.IOTimeout, h.sys.Now()+challengePeriod
	if isDrain(&e) {
		limit, patience = max(limit, drainLimit), never
	}
	h.mu.Lock()
	cmd := h.post(c, limit, e, data)
	h.mu.Unlock()
	err := errLost
	_ = h.waitOn(context.Background(), k.sleeper, func() instant {
		c.slow = !cmd.done && h.sys.Now() >= patience
		switch other := h.reservationController(c); {
		case cmd.done:
			err = cmd.err
			return 0
		case h.closing:
			return 0
		case other != nil && !other.slow:
			return patience
		}
		return never
	})
	return err
}

// reservationStep is one look at the reservation, through one controller.
type reservationStep struct {
	*claimLoop
	registrants
	controller *controller
	client     reservationClient
	now        instant

	key    key               // ours on the target; 0 if there is none
	holds  bool              // the reservation
	former []spec.Registrant // keys of predecessors, and of our own earlier host IDs
	rivals []spec.Registrant // keys of other VMs
}

// reserve is the target's half of a step.
func (k *claimLoop) reserve() (time.Duration, error) {
	h := k.host
	h.mu.Lock()
	c := h.reservationController(nil)
	h.mu.Unlock()
	if c == nil {
		return pollPeriod, nil
	}
	s := &reservationStep{claimLoop: k, controller: c}
	s.client = c.reservations(func(e spec.SQE, data []byte) error { return k.send(c, e, data) })
	report, err := s.client.report()
	if hasStatus(err, spec.StatusInvalidOpcode, spec.StatusInvalidField) {
		c.path.log.Warn("the target offers reservations, but refuses to report them", zap.Error(err))
		h.change(func() { c.reserves = false })
		return 0, nil
	} else if err != nil {
		return 0, fmt.Errorf("read its reservations: %w", err)
	}
	s.classify(report)
	if err := s.noteServer(); err != nil {
		return 0, err
	}
	s.noteDrains()
	s.holdBack()
	if err := s.checkClaim(); err != nil {
		return 0, err
	}
	return s.act()
}

func (s *reservationStep) classify(report spec.Reservations) {
	s.registrants, s.now = sortRegistrants(report, s.controller.hostID), s.host.sys.Now()
	isOurs := func(r spec.Registrant) bool {
		k := key(r.Key)
		return k.ours() && k.role() != roleGrant && s.claim.includes(k.id().process())
	}
	for _, r := range s.sidecars {
		if isOurs(r) {
			s.former = append(s.former, r)
		} else {
			s.rivals = append(s.rivals, r)
		}
	}
	// Under a shared host ID there is one key for the whole host.
	switch self := s.self; {
	case self == nil:
	case isOurs(*self):
		s.key, s.holds = key(self.Key), self.Holder
	case key(self.Key).ours():
		s.rivals = append(s.rivals, *self)
	default:
		s.stranger = self
	}
	s.host.mu.Lock()
	defer s.host.mu.Unlock()
	s.host.key = s.key
}

// noteDrains ends the fences whose writes have been drained, and starts the clock on
// those that cannot be any more.
func (s *reservationStep) noteDrains() {
	if s.evicted != 0 && !s.has(s.evicted) {
		s.host.noteDrained(s.evicted)
	}
	s.evicted = 0
	s.host.giveUpDrains(func(id registrantID) bool {
		preemptable := slices.ContainsFunc(s.former, func(r spec.Registrant) bool { return key(r.Key).id() == id && !s.leaves(r) })
		return !preemptable && id != s.controller.id
	})
}

// leaves tells whether a former key stays. A holder cannot remove keys, and a waiting one,
// such as a late Register leaves, is not worth a release.
func (s *reservationStep) leaves(former spec.Registrant) bool {
	return s.stranger != nil || s.holds && key(former.Key).role() == roleWaiting
}

// role is what our key should say.
func (s *reservationStep) role() role {
	switch {
	case s.claim.Key != 0 && (s.running || s.restarting), s.wanted() && s.holds:
		return roleRunning
	case s.claim.Key != 0:
		return rolePaused
	}
	return roleWaiting
}

// act sends the next command that is needed, if any is.
func (s *reservationStep) act() (time.Duration, error) {
	if !s.holds {
		if err := s.update(func(o *ownership) { o.held = false }); err != nil {
			return 0, err
		}
	}
	if s.claim.State == claimLost {
		s.explainLoss()
	}
	s.former = slices.DeleteFunc(s.former, s.leaves)
	switch {
	case s.stranger != nil && s.key != 0:
		// Under some types of reservation, a mere key lets its host write.
		return 0, s.client.unregister(s.key)
	case s.stranger != nil && s.wanted():
		other := describeRegistrant(*s.stranger)
		return challengePeriod, s.wait(other, "the volume is reserved by "+other+"; release it there, or evict it with 'vhost-blk-rdma volume take'")
	case !s.wanted() && len(s.former) == 0:
		return s.relinquish()
	case s.now < s.notBefore:
		return pollPeriod, s.wait(s.other, "the target has lost its reservations, as it does in a reboot; leaving time for the volume's owner to come back")
	case s.self == nil:
		if err := s.host.saveClaim(); err != nil {
			return 0, err
		}
		s.counter++ // so that a Register that ran late makes this one fail, and only one counts
		return 0, s.client.register(s.controller.id.key(roleWaiting, s.counter))
	case s.key != 0 && (s.key.id() != s.controller.id || s.key.role() != s.role()):
		return 0, s.replaceKey(s.key)
	case len(s.former) > 0 && s.key != 0:
		return 0, s.evict(s.former[0])
	case !s.wanted():
		return s.relinquish()
	}
	if victim, crowded := s.oldestWaiter(); crowded {
		s.removedWaiters++
		return 0, s.evict(victim)
	}
	return s.take()
}

// oldestWaiter picks a key to remove when the target may run out of room. Sidecars that
// died while they waited leave such keys; one that is alive registers again.
func (s *reservationStep) oldestWaiter() (victim spec.Registrant, crowded bool) {
	i := slices.IndexFunc(s.rivals, func(r spec.Registrant) bool { return !r.Holder && key(r.Key).role() == roleWaiting })
	if i < 0 || len(s.Registrants) <= mostRegistrants || s.key == 0 || s.holds || s.removedWaiters == mostRegistrants {
		return victim, false
	}
	return s.rivals[i], true
}

func (s *reservationStep) replaceKey(current key) error {
	if err := s.host.saveClaim(); err != nil && current.id() != s.controller.id {
		return err
	}
	s.counter = current.counter() + 1
	err := s.client.replace(current, s.controller.id.key(s.role(), s.counter))
	if err == nil {
		s.changeKey, s.changedAt = false, s.host.sys.Now()
	}
	return err
}

func (s *reservationStep) release() error {
	s.changeKey = true
	if err := s.update(func(o *ownership) { o.held = false }); err != nil {
		return err
	}
	return s.client.release(s.key)
}

// evict removes exactly this key, so it fails if the key's owner has answered.
func (s *reservationStep) evict(victim spec.Registrant) error {
	if s.holds {
		return s.release()
	}
	var drained registrantID
	if s.controller.drains {
		drained = key(victim.Key).id()
	}
	if victim.Holder && slices.Contains(s.rivals, victim) {
		s.log.Warn("taking the volume over", zap.String("from", describeRegistrant(victim)))
		if err := s.update(func(o *ownership) { o.claim.TookOver = true }); err != nil {
			return err
		}
		// Preempting it may drain what it sent under this key. What it sent under earlier
		// ones, it sent before it fell silent.
		if err := cmp.Or(s.host.fenceWholeDisk(s.now, 0, drained), s.host.fenceWholeDisk(s.now-challengeTime, 0, 0)); err != nil {
			return err
		}
	}
	if s.key == 0 {
		s.challenged = nil
		return s.replaceKey(key(victim.Key))
	}
	// If the reply is lost, the report may show us as the holder while the target is
	// still draining. The change of key waits for that.
	s.changeKey = true
	err := s.client.preempt(s.key, key(victim.Key))
	if err == nil {
		s.evicted = drained
	}
	return err
}

// take works towards the reservation, for a VM that runs.
func (s *reservationStep) take() (time.Duration, error) {
	// A VM that has never had the volume must first remove the keys of all that have.
	obstacles := slices.DeleteFunc(slices.Clone(s.rivals), func(r spec.Registrant) bool {
		return !r.Holder && (s.claim.Key != 0 || key(r.Key).role() == roleWaiting)
	})
	ownerRuns := slices.ContainsFunc(keysOf(obstacles), func(k key) bool { return k.role() == roleRunning })
	if ownerRuns {
		s.ownerSeen = s.now
	}
	switch {
	case !ownerRuns && !s.holds && s.yields():
		return pollPeriod, nil
	case s.key == 0:
		// Another process's key is under our host ID, and must make room first.
		return s.challenge([]spec.Registrant{*s.self})
	case len(obstacles) > 0 && s.holds:
		return 0, s.release()
	case len(obstacles) > 0:
		return s.challenge(obstacles)
	case s.changeKey:
		return 0, s.replaceKey(s.key)
	case !s.holds:
		s.challenged = nil
		// With a holder the report no longer looks reset, so claim.Reset must be cleared on disk first.
		if err := s.host.saveClaim(); err != nil {
			return 0, err
		}
		return 0, s.client.acquire(s.key)
	}
	starting := !s.held // the VM is frozen until this step ends
	wait, err := s.hold(s.controller.id, s.Persistent)
	if err != nil {
		return 0, err
	}
	if err := s.defend(); err != nil {
		return 0, err
	}
	switch other := s.uncompared(); {
	case other == nil:
		return wait, nil
	case starting && s.held:
		return pollPeriod, nil
	default:
		return pollPeriod, s.compare(other)
	}
}

// challenge changes our key once a period, and evicts rivals that never answer. It
// counts rounds and not time, so that our own pauses are not held against them.
func (s *reservationStep) challenge(obstacles []spec.Registrant) (time.Duration, error) {
	running := slices.DeleteFunc(slices.Clone(obstacles), func(r spec.Registrant) bool {
		return !mayBeRunning(r) || key(r.Key).grants(s.host.HostNQN)
	})
	for _, r := range running {
		k := key(r.Key)
		if slices.Contains(s.challenged, k) {
			continue
		}
		answered := func(old key) bool { return old.id() == k.id() && old.role() == roleRunning && k.role() == roleRunning }
		if s.claim.Migrated && r.Holder && slices.ContainsFunc(s.challenged, answered) {
			// The migration's source has stopped, so this is another VM.
			return 0, s.lose(describeRegistrant(r), 0)
		}
		s.challenged, s.rounds = keysOf(running), 0
	}
	due := s.now >= s.changedAt+challengePeriod
	if len(running) == 0 || due && s.rounds >= challengeRounds {
		return 0, s.evict(obstacles[0])
	}
	// The key's counter would make each answer look like a new problem.
	rival := running[len(running)-1]
	rival.Key &^= 0xff
	other := describeRegistrant(rival)
	err := s.wait(other, fmt.Sprintf("the volume is in use by %s; stop its VM, or give both --single-writer off if they share a cluster file system. "+
		"If it is dead, this VM takes over after %v", other, challengeTime))
	if err != nil || !due {
		return pollPeriod, err
	}
	if s.key == 0 {
		s.changedAt = s.now // it has our host ID, so it shows unasked that it is alive
	} else if err := s.replaceKey(s.key); err != nil {
		return 0, err
	}
	s.rounds++
	return pollPeriod, nil
}

// defend answers challengers by changing our key.
func (s *reservationStep) defend() error {
	keys, other := keysOf(s.rivals), s.localRival()
	i := slices.IndexFunc(s.rivals, func(r spec.Registrant) bool { return !slices.Contains(s.rivalKeys, key(r.Key)) })
	if i >= 0 {
		rival := s.rivals[i]
		rival.Key &^= 0xff
		other = describeRegistrant(rival)
	}
	if s.noteRival(other); i < 0 && (!s.shared || s.now < s.changedAt+challengePeriod/2) {
		return nil
	}
	err := s.replaceKey(s.key)
	if err == nil {
		s.rivalKeys = keys
	}
	return err
}

// relinquish gives up what a VM that does not run has no need of.
func (s *reservationStep) relinquish() (time.Duration, error) {
	s.changeKey, s.challenged = true, nil
	switch {
	case s.key != 0 && s.claim.Key != 0 && s.key.role() != s.role() && s.claimStands():
		return 0, s.replaceKey(s.key)
	case s.holds && s.host.Fenced():
		// Whoever wants the volume now has to preempt us, and so fences or drains too.
		return pollPeriod, nil
	case s.key != 0 && s.claim.State == claimLost && s.key.role() == roleWaiting && s.reset():
		// Unregistering would raise the generation, and the owner that is taking the volume
		// again would conclude that another VM had come and gone.
		return challengePeriod, nil
	case s.key != 0 && s.claim.Key == 0:
		return 0, s.client.unregister(s.key)
	case s.holds:
		return 0, s.release()
	case s.attached && (s.claim.Key != 0 || s.running):
		return challengePeriod, nil
	}
	return never, nil
}
