package nvme

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"slices"

	"github.com/google/uuid"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// VolumeStatus is who has a volume, and how a sidecar would protect it.
type VolumeStatus struct {
	Volume
	Protection string `json:"protection"`  // as in [WriterStatus]
	Durability string `json:"durability"`  // as in [Status]
	LateWrites string `json:"late_writes"` // as in [Status]
	// Persistent says that reservations survive the target's reboot.
	Persistent      bool         `json:"persistent"`
	Generation      uint32       `json:"generation"`
	ReservationType string       `json:"reservation_type"` // empty if there is no reservation
	Registrants     []Registrant `json:"registrants"`
	LockHolder      string       `json:"lock_holder"` // on this host, in words; empty if there is none
}

// Registrant is a host that has a reservation key.
type Registrant struct {
	Key    string `json:"key"`
	HostID string `json:"host_id"`
	Holder bool   `json:"holder"`
	Ours   bool   `json:"ours"` // a sidecar or TakeVolume made it
	// Role is what a key of ours says of its VM: waiting, running or paused; or grant.
	Role        string `json:"role"`
	Description string `json:"description"`
}

// InspectVolume changes nothing.
func InspectVolume(ctx context.Context, d Dialer, opts Options) (VolumeStatus, error) {
	return administer(ctx, newRealSystem(), d, opts, func(*volumeAdmin) error { return nil })
}

// TakeVolume evicts whoever has the volume, another program too, and keeps it for the
// host that [Options.HostNQN] names. The next sidecar there starts at once, and a VM
// there that had lost the volume goes on. Without reservations it cannot evict anybody.
func TakeVolume(ctx context.Context, d Dialer, opts Options) (VolumeStatus, error) {
	return administer(ctx, newRealSystem(), d, opts, (*volumeAdmin).take)
}

// ReleaseVolume removes what dead sidecars and TakeVolume have left. It refuses a volume
// that another program has reserved or a running VM has, and may take 16 s to find out.
func ReleaseVolume(ctx context.Context, d Dialer, opts Options) (VolumeStatus, error) {
	return administer(ctx, newRealSystem(), d, opts, (*volumeAdmin).release)
}

// volumeAdmin works on a volume for the operator, with no VM.
type volumeAdmin struct {
	*adminQueue
	controller *controller
	client     reservationClient
	lock       hostLock
}

func administer(ctx context.Context, sys system, d Dialer, opts Options, act func(*volumeAdmin) error) (status VolumeStatus, err error) {
	opts.SingleWriter, opts.ReadOnly = SingleWriterAuto, false
	settings, err := opts.resolve()
	if err != nil {
		return status, err
	}
	admitted := false
	work := func(s *adminQueue) (err error) {
		admitted = true
		a := &volumeAdmin{adminQueue: s}
		defer a.lock.close()
		if a.controller, err = s.newController(s.selector()); err != nil {
			return err
		}
		conn, err := s.connectOnlyQueue(a.controller)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer conn.Detach()
		a.client = a.controller.reservations(func(e spec.SQE, data []byte) error {
			limit := s.IOTimeout
			if isDrain(&e) {
				limit = max(limit, drainLimit)
			}
			_, err := s.doWithin(limit, conn, e, data)
			return err
		})
		if err = act(a); err == nil {
			status, err = a.status()
		}
		return err
	}
	id := newRegistrantID(processID(rand.Uint32()))
	if !settings.fixedHostID {
		err = withControllerAs(ctx, sys, d, settings, initiator{id.hostID(), id}, func(string) {}, work)
		if admitted || !errors.As(err, new(connectRefusal)) {
			return status, err
		}
	}
	err = withControllerAs(ctx, sys, d, settings, initiator{settings.hostID, id}, func(string) {}, work)
	return status, err
}

func (a *volumeAdmin) status() (VolumeStatus, error) {
	c := a.controller
	s := VolumeStatus{
		Volume: c.ns.volume(), Protection: ProtectionLock, Durability: c.durability(), Registrants: []Registrant{},
		LateWrites: lateWrites(c.reserves && (c.drains && a.initiator.hostID != a.hostID || showsControllers(c.identity))),
	}
	path := a.lockPath(c.ns)
	if _, err := a.sys.Load(path); !errors.Is(err, fs.ErrNotExist) {
		if locked, err := a.lock.take(a.sys, path); err != nil {
			return s, err
		} else if !locked {
			s.LockHolder = a.lock.read(writerNote).String()
		}
	}
	if !c.reserves {
		return s, nil
	}
	report, err := a.client.report()
	if err != nil {
		return s, fmt.Errorf("read the reservations: %w", err)
	}
	s.Protection, s.Persistent, s.Generation, s.ReservationType = ProtectionReservation, c.ns.CanPersist, report.Generation, report.Type.String()
	for _, r := range report.Registrants {
		k := key(r.Key)
		each := Registrant{Key: k.String(), HostID: uuid.UUID(r.HostID).String(), Holder: r.Holder, Ours: k.ours(), Description: describeRegistrant(r)}
		if k.ours() {
			each.Role = [...]string{"waiting", "running", "paused", "grant"}[k.role()]
		}
		s.Registrants = append(s.Registrants, each)
	}
	return s, nil
}

// changeNote rewrites what the host's lock says of the last writer.
func (a *volumeAdmin) changeNote(change func(*lockNote)) error {
	if err := explainLock(a.sys.CheckLockDir(a.LockDir)); err != nil {
		return err
	}
	locked, err := a.lock.take(a.sys, a.lockPath(a.controller.ns))
	if err != nil {
		return err
	}
	note := a.lock.read(writerNote)
	if !locked {
		return fmt.Errorf("the volume is in use by %v, and has no reservations to evict that with; stop its VM", note)
	}
	change(&note)
	return a.lock.write(writerNote, note)
}

// repeat reads the report and acts on it, until there is nothing left to do.
func (a *volumeAdmin) repeat(act func(registrants) (done bool, err error)) error {
	for range 8 * mostSteps {
		report, err := a.client.report()
		if err != nil {
			return fmt.Errorf("read the reservations: %w", err)
		}
		switch done, err := act(sortRegistrants(report, a.initiator.hostID)); {
		case hasStatus(err, spec.StatusInterrupted):
			return fmt.Errorf("the target has not finished the last holder's writes (%w); mend its disk, and run this again", err)
		case done || err != nil && !hasStatus(err, spec.StatusReserved):
			return err
		}
	}
	return errors.New("the reservations keep changing; stop the hosts that are using the volume")
}

func (a *volumeAdmin) take() error {
	if !a.controller.reserves {
		return a.changeNote(func(n *lockNote) { n.Granted = true })
	}
	grant := (newRegistrantID(grantee(a.HostNQN)) + registrantID(rand.N(64))).key(roleGrant, uint8(rand.N(256)))
	return a.repeat(func(r registrants) (bool, error) {
		victims := slices.DeleteFunc(r.sidecars, func(each spec.Registrant) bool { return !each.Holder && key(each.Key).role() == roleWaiting })
		switch {
		case r.self == nil:
			return false, a.client.register(grant)
		case key(r.self.Key) != grant:
			return false, a.client.replace(key(r.self.Key), grant)
		case r.Type.AllRegistrants():
			return false, a.client.preempt(grant, 0)
		case r.self.Holder && r.Type != spec.WriteExclusive:
			return false, a.client.unregister(grant)
		case r.self.Holder && len(victims) > 0:
			return false, a.client.release(grant)
		case len(victims) > 0:
			return false, a.client.preempt(grant, key(victims[0].Key))
		case r.stranger != nil:
			return false, a.client.preempt(grant, key(r.stranger.Key))
		case !r.self.Holder:
			return false, a.client.acquire(grant)
		}
		return true, nil
	})
}

func (a *volumeAdmin) release() error {
	if !a.controller.reserves {
		return a.changeNote(func(n *lockNote) { n.Released, n.Granted = true, false })
	}
	var found []key // the keys to remove; whatever comes later is alive
	var mine key
	rounds := 0
	err := a.repeat(func(r registrants) (bool, error) {
		suspects := r.sidecars
		if r.self != nil && key(r.self.Key) != mine {
			suspects = append(slices.Clone(suspects), *r.self)
		}
		if found == nil {
			found = keysOf(suspects)
		}
		if r.stranger != nil || r.self != nil && !key(r.self.Key).ours() {
			return true, fmt.Errorf("the volume is reserved by %s; release it there, or evict it with 'vhost-blk-rdma volume take'", describeRegistrant(*cmp.Or(r.stranger, r.self)))
		}
		for _, each := range suspects {
			if mayBeRunning(each) && !slices.Contains(found, key(each.Key)) {
				return true, fmt.Errorf("the volume is in use by %s; stop its VM, or evict it with 'vhost-blk-rdma volume take'", describeRegistrant(each))
			}
		}
		suspects = slices.DeleteFunc(suspects, func(each spec.Registrant) bool { return !slices.Contains(found, key(each.Key)) })
		switch {
		case len(suspects) == 0:
			return true, nil
		case r.self == nil:
			mine = a.initiator.id.key(roleWaiting, 0)
			return false, a.client.register(mine)
		case rounds < challengeRounds && slices.ContainsFunc(suspects, func(each spec.Registrant) bool { return mayBeRunning(each) && key(each.Key).role() != roleGrant }):
			rounds++
			return false, a.challengeOnce(&mine, uint8(rounds))
		case suspects[0].HostID == a.initiator.hostID:
			return false, a.client.unregister(key(r.self.Key))
		}
		return false, a.client.preempt(key(r.self.Key), key(suspects[0].Key))
	})
	if mine != 0 {
		a.interrupted = func() error { return nil }
		if gone := a.client.unregister(mine); err == nil && !hasStatus(gone, spec.StatusReserved) {
			err = gone
		}
	}
	return err
}

// challengeOnce changes our key, if we have one of our own, and leaves time for an answer.
func (a *volumeAdmin) challengeOnce(mine *key, round uint8) error {
	if *mine != 0 {
		next := mine.id().key(roleWaiting, round)
		if err := a.client.replace(*mine, next); err != nil {
			return err
		}
		*mine = next
	}
	return a.pause(challengePeriod)
}
