package nvme

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"
)

// takeLock is the host's half of a step for a VM that runs. It tells whether the step
// may go on.
func (k *claimLoop) takeLock() (ready bool, err error) {
	h, l := k.host, &k.lock
	locked, err := l.take(h.sys, h.lockPath())
	if err != nil {
		return false, err
	}
	last := l.read(writerNote)
	foreign := last.Process != 0 && !k.claim.includes(last.Process)
	// A migration's source may be slow to let go, but only a VM that runs answers.
	answered := l.readFor == k.attachments && last.Process == l.lastRead.Process && last.Answers != l.lastRead.Answers
	l.lastRead, l.readFor = last, k.attachments
	switch state := k.claim.State; {
	case last.Granted:
		if locked && !k.reserving && state != claimWaiting {
			err = k.acceptGrant()
		}
	case foreign && (state == claimOwned || state == claimResumed && last.Running && !locked || k.claim.Migrated && answered):
		err = k.lose(last.String(), 0)
	}
	switch {
	case err != nil:
		return false, err
	case k.claim.State == claimLost:
		k.explainLoss()
		if !k.reserving {
			k.leaveLock()
		}
		return k.reserving, nil
	case !locked && !last.Running:
		return false, k.wait(k.other, cmp.Or(k.problem, "another process on this host is taking the volume"))
	case !locked:
		k.ownerSeen, k.sawOwner = h.sys.Now(), k.sawOwner || foreign && !k.claim.Migrated
		_ = l.write(waiterNote, k.note(false))
		return false, k.wait(last.String(), fmt.Sprintf("the volume is in use by %v; stop its VM, or give both --single-writer off if they share a cluster file system", last))
	case foreign && last.Running && (last.LockOnly || !k.reserving):
		return k.succeed(last)
	case !k.reserving && !l.used && k.yields():
		l.release()
		return false, nil
	}
	if l.abandoned = (lockNote{}); k.held && !k.reserving {
		k.noteRival(k.localRival())
	}
	return true, nil
}

// succeed takes over from a process that ended while its VM ran. That VM's next
// sidecar gets a challenge's time to come back. With reservations, the target decides.
func (k *claimLoop) succeed(last lockNote) (ready bool, err error) {
	l, now := &k.lock, k.host.sys.Now()
	if l.abandoned != last {
		l.abandoned, l.abandonedAt = last, now
	}
	if !last.Granted && !last.Released && now < l.abandonedAt+challengeTime {
		l.release()
		return false, k.wait(last.String(), fmt.Sprintf("%v ended while its VM was running; waiting %v in case it is restarted", last, challengeTime))
	}
	k.log.Warn("taking the volume over", zap.Stringer("from", last))
	err = k.host.fenceWholeDisk(l.abandonedAt, time.Duration(min(last.FenceTime, maxFenceTime.Milliseconds()))*time.Millisecond, 0)
	if err == nil {
		err = k.writeNote(true)
	}
	return err == nil, err
}

// localRival answers the process on this host that is waiting for the lock, if any is,
// and describes it.
func (k *claimLoop) localRival() string {
	waiter := k.lock.read(waiterNote)
	// A waiter writes its note again at each look.
	if _ = k.lock.write(waiterNote, lockNote{}); waiter.Process == 0 || k.claim.includes(waiter.Process) {
		return ""
	}
	k.lock.answers++
	_ = k.writeNote(true)
	return waiter.String()
}

func (k *claimLoop) note(running bool) lockNote {
	h := k.host
	h.mu.Lock()
	defer h.mu.Unlock()
	return lockNote{
		Process: processID(h.run), PID: os.Getpid(), Name: h.Name, Running: running, LockOnly: !k.reserving,
		Answers: k.lock.answers, FenceTime: milliseconds(h.fenceTime),
	}
}

// writeNote tells the next holder of the lock who wrote last.
func (k *claimLoop) writeNote(running bool) error {
	k.lock.used = true
	if note := k.note(running); k.lock.read(writerNote) != note {
		return k.lock.write(writerNote, note)
	}
	return nil
}

// leaveLock releases the lock unless it is needed, and returns when to ask again.
func (k *claimLoop) leaveLock() time.Duration {
	h, l := k.host, &k.lock
	h.mu.Lock()
	settled := h.settledAt() <= h.sys.Now()
	h.mu.Unlock()
	switch {
	case !l.held, k.held, l.used && (k.wanted() || k.restarting):
		return never
	case l.used && !settled:
		return pollPeriod
	case l.used && !k.reserving && h.Fenced():
		// The target is out of reach. The note stays, so that the next VM fences too.
	case l.used:
		if err := k.writeNote(false); err != nil {
			k.log.Warn("the next VM on this volume will take this one for crashed", zap.Error(err))
		}
	}
	// A VM that only waits for the target keeps the lock no longer than a step, or the
	// restarted sidecar of the rightful VM could not defend its reservation.
	l.release()
	return never
}
