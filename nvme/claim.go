package nvme

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const (
	// pollPeriod is how often a VM that waits for the volume looks again.
	pollPeriod = 200 * time.Millisecond
	// handOverTime is how long such a VM lets a volume lie that has just become free.
	// Its owner may only be rebooting, or on its way to another host.
	handOverTime = 3 * time.Second
	// mostSteps are taken without a pause, in case a target's reports ignore our commands.
	mostSteps = 32
)

// errOutdated ends a step that was based on a state which has changed.
var errOutdated = errors.New("the VM's needs have changed")

// claimLoop takes and gives up the right to write: the host's lock, and the target's
// reservation. Each step looks at both afresh and sends at most one command that
// changes them, so a lost reply, a reconnect or a crash needs no handling of its own.
// docs/internals/reservations.md describes the protocol.
type claimLoop struct {
	host    *Host
	sleeper sleeper
	log     *zap.Logger

	// The host's state at the start of the step.
	ownership
	reserving bool
	unshared  bool
	shared    bool // the host ID is not this process's alone

	finished uint64 // the attachments of which nothing is left to clean up
	// ownerSeen is when another VM last had the volume, and rivalSeen when one last wanted it.
	ownerSeen, rivalSeen instant
	lock                 hostLock
	reservationState

	hasHeld bool // the volume, in this process
	// markRead was sent in this step, or was open at the end of the last, which lastRead has.
	markRead, lastRead *controlCommand
}

func (k *claimLoop) run() {
	h := k.host
	defer k.lock.close()
	for next, steps := never, 0; k.await(next); {
		k.markRead, k.lastRead = nil, k.markRead
		wait, err := k.step()
		switch {
		case errors.Is(err, errOutdated), errors.Is(err, errLost), hasStatus(err, spec.StatusReserved):
			wait = 0
		case err != nil:
			wait = pollPeriod
			k.explain(k.other, "cannot take the volume: "+err.Error())
		}
		if steps++; wait == 0 && steps > mostSteps {
			wait = challengePeriod
			k.explain(k.other, "cannot take the volume, because its reservation does not follow our commands; check the target's log")
		}
		if wait > 0 {
			steps = 0
			h.mu.Lock()
			h.own.answered = k.requested
			h.wakeWatchers()
			h.mu.Unlock()
		}
		next = after(h.sys.Now(), wait)
	}
}

// await waits for a time or for news, and copies the host's state. It returns false
// when the host closes.
func (k *claimLoop) await(next instant) (open bool) {
	h := k.host
	_ = h.waitOn(context.Background(), k.sleeper, func() instant {
		return min(next, when(h.closing || h.own.requested != k.requested || h.own.checks != k.checks))
	})
	h.mu.Lock()
	defer h.mu.Unlock()
	k.ownership, k.reserving, k.unshared, k.shared = h.own, h.reserving, h.unshared, h.hostIDMode == sharedID
	return !h.closing
}

// wanted tells whether the VM needs the volume now, and may have it.
func (k *claimLoop) wanted() bool {
	return k.running && k.claim.State != claimLost && k.claim.State != ""
}

// yields tells whether the volume's last owner may be about to take it up again.
func (k *claimLoop) yields() bool {
	return k.claim.State == claimWaiting && !k.claim.Migrated && k.ownerSeen != 0 && k.host.sys.Now() < k.ownerSeen+handOverTime
}

// step returns how long to wait before the next: 0 after it has changed something.
func (k *claimLoop) step() (wait time.Duration, err error) {
	h := k.host
	h.mu.Lock()
	exclusive, met := h.ns != nil && h.exclusive(), h.met
	h.mu.Unlock()
	switch {
	case k.attachments == k.finished:
		// Before a VM attaches, even a predecessor's key stays: its VM may have migrated.
		return never, nil
	case k.running && !k.attached:
		return never, nil // Stop follows, after its flush
	case !exclusive || !k.reserving:
		h.giveUpDrains(func(registrantID) bool { return true })
	}
	if !exclusive {
		return never, nil
	}
	if k.running {
		if ready, err := k.takeLock(); !ready || err != nil {
			return pollPeriod, err
		}
	}
	switch {
	case k.reserving:
		wait, err = k.reserve()
	case k.wanted() && !met && k.claim.State != claimOwned:
		wait = pollPeriod // the target may turn out to have reservations
	case k.wanted() && h.SingleWriter == SingleWriterRequire:
		wait, err = challengePeriod, k.wait("", errNoReservations.Error())
	case k.wanted():
		wait, err = k.hold(0, false)
	default:
		wait = never
	}
	if wait != 0 || err != nil {
		wait = min(wait, k.leaveLock())
	}
	if wait == never && err == nil && !k.attached {
		k.finished = k.attachments
	}
	return wait, err
}

// update changes the host's state, unless the step is out of date.
func (k *claimLoop) update(change func(*ownership)) error {
	h := k.host
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.own.requested != k.requested {
		return errOutdated
	}
	held, checked := h.own.held, h.own.checked
	change(&h.own)
	if change(&k.ownership); held != h.own.held || checked != h.own.checked {
		h.publish()
	}
	h.giveToken()
	return nil
}

// store makes the record say what the claim does. It comes before any use of that.
func (k *claimLoop) store(c claim) error {
	if err := k.update(func(o *ownership) { o.claim = c }); err != nil {
		return err
	}
	return k.host.saveClaim()
}

// hold lets I/O flow, under a reservation key or none, and returns when to look again.
func (k *claimLoop) hold(id registrantID, persistent bool) (time.Duration, error) {
	if err := k.writeNote(true); err != nil {
		return 0, err
	}
	if k.claim.State == claimWaiting && !k.unknownClient && k.host.Fenced() {
		// Fences hold only writes, but a new VM must not read a block that may still change.
		return pollPeriod, k.wait("", "writes of the volume's last VM may still land; waiting until its fences have ended")
	}
	if unmarked, err := k.checkMark(); !unmarked {
		return pollPeriod, err
	}
	owned := k.claim.restart(claimOwned)
	owned.Key, owned.Persistent, owned.TookOver = id, persistent, k.claim.TookOver
	if err := k.store(owned); err != nil {
		return 0, err
	}
	if k.hasHeld = true; !k.held {
		level := zap.DebugLevel
		if k.problem != "" {
			level = zap.InfoLevel
		}
		k.log.Log(level, "this VM has the volume")
	}
	checks, now := k.checks, k.host.sys.Now()
	return challengePeriod, k.update(func(o *ownership) {
		if !o.held {
			o.other = ""
		}
		o.held, o.checked, o.confirmed, o.problem = true, checks, now, ""
	})
}

// wait holds I/O, and says why.
func (k *claimLoop) wait(other, problem string) error {
	if err := k.update(func(o *ownership) { o.held = false }); err != nil {
		return err
	}
	k.explain(other, problem)
	return nil
}

// explain shows a problem in the status, and logs it once if a VM is waiting.
func (k *claimLoop) explain(other, problem string) {
	if !k.running || k.held {
		return
	}
	if problem != k.problem {
		k.log.Warn("holding the VM's I/O: " + problem)
	}
	_ = k.update(func(o *ownership) { o.other, o.problem = other, problem })
}

// noteRival tells the operator that another VM wants the volume that ours has.
func (k *claimLoop) noteRival(other string) {
	switch now := k.host.sys.Now(); {
	case !k.held:
		return
	case other != "":
		if k.rivalSeen = now; other != k.other {
			k.log.Warn("another VM is waiting for this volume, and writes nothing meanwhile", zap.String("other", other))
		}
	case now < k.rivalSeen+2*challengePeriod:
		return // its period and ours drift, so one look may find nothing new
	}
	_ = k.update(func(o *ownership) { o.other = other })
}

// lose records that somebody else may have written. The VM's cache is out of date
// then, so only the operator can let it go on.
func (k *claimLoop) lose(taker string, grant key) error {
	if !k.running {
		k.log.Info("the volume has passed to another writer, as it does in a migration", zap.String("other", taker))
	}
	k.reportLoss()
	lost := k.claim.restart(claimLost)
	lost.Taker, lost.Grant = taker, grant
	if err := k.update(func(o *ownership) { o.held = false }); err != nil {
		return err
	}
	return k.store(lost)
}

func (k *claimLoop) reportLoss() {
	if k.client.Lost != nil {
		k.client.Lost()
	}
}

func (k *claimLoop) explainLoss() {
	cure := "stop the VM"
	if !k.unshared { // 'volume take' would reserve one of the servers
		cure += ", or if nothing else has written, run 'vhost-blk-rdma volume take' on this host"
	}
	k.explain(k.claim.Taker, fmt.Sprintf("the volume was taken by %s, so what this VM has cached may be out of date; %s", k.claim.Taker, cure))
}

// acceptGrant lets the VM start afresh, on the operator's word.
func (k *claimLoop) acceptGrant() error {
	k.log.Warn("'volume take' has given the volume to this host")
	k.reportLoss()
	return k.store(k.claim.restart(claimWaiting))
}
