package nvme

import (
	"errors"
	"slices"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// Sidecars of all releases and settings must agree on these.
const (
	// challengePeriod is how often a holder reads the report, and a challenger changes its key.
	challengePeriod = 2 * time.Second
	// challengeRounds go unanswered before a holder counts as dead. They outlast its
	// failover from a silent path.
	challengeRounds = 8
	challengeTime   = challengeRounds * challengePeriod
)

// mostRegistrants is half of what SPDK has room for.
const mostRegistrants = 8

// drainLimit is the least that a Preempt and Abort gets, since it waits for the
// target's disk.
const drainLimit = 5 * time.Minute

// reservationClient sends the reservation commands for one namespace. Each names the
// key that it expects to find, so one that runs late changes nothing that has moved on.
type reservationClient struct {
	ns     namespace
	drains bool
	run    func(e spec.SQE, data []byte) error
}

func (r reservationClient) report() (spec.Reservations, error) {
	e, data := spec.ReservationReport(r.ns.id)
	if err := r.run(e, data); err != nil {
		return spec.Reservations{}, err
	}
	return spec.ParseReservations(data)
}

func (r reservationClient) register(k key) error {
	action := uint32(spec.RegisterKey)
	if r.ns.CanPersist {
		action |= spec.PersistThroughPowerLoss
	}
	return r.run(spec.ReservationRegister(r.ns.id, action, 0, uint64(k)))
}

func (r reservationClient) replace(current, next key) error {
	return r.run(spec.ReservationRegister(r.ns.id, spec.ReplaceKey, uint64(current), uint64(next)))
}

func (r reservationClient) unregister(current key) error {
	return r.run(spec.ReservationRegister(r.ns.id, spec.UnregisterKey, uint64(current), 0))
}

func (r reservationClient) acquire(current key) error {
	return r.run(spec.ReservationAcquire(r.ns.id, spec.Acquire, uint64(current), 0))
}

// preempt removes a key, and takes over its reservation if it has one. On Linux it
// does nothing while we are the holder.
func (r reservationClient) preempt(current, victim key) error {
	if r.drains {
		return r.run(spec.ReservationAcquire(r.ns.id, spec.PreemptAndAbort, uint64(current), uint64(victim)))
	}
	return r.run(spec.ReservationAcquire(r.ns.id, spec.Preempt, uint64(current), uint64(victim)))
}

func (r reservationClient) release(current key) error {
	return r.run(spec.ReservationRelease(r.ns.id, uint64(current)))
}

func isDrain(e *spec.SQE) bool {
	return e.Opcode() == spec.IOReservationAcquire && e.Dword(10)&7 == spec.PreemptAndAbort
}

func hasStatus(err error, codes ...spec.Status) bool {
	var status spec.Status
	return errors.As(err, &status) && slices.Contains(codes, status.Code())
}

// registrants is a report, as one host sees it.
type registrants struct {
	spec.Reservations
	// self has our host ID. Where that is shared, its key may be another process's.
	self *spec.Registrant
	// sidecars are the others with keys in our format. The holder comes last.
	sidecars []spec.Registrant
	// stranger is another program that holds the reservation.
	stranger *spec.Registrant
}

func sortRegistrants(report spec.Reservations, hostID [16]byte) registrants {
	r := registrants{Reservations: report}
	for _, holders := range []bool{false, true} {
		for _, each := range report.Registrants {
			ours := key(each.Key).ours()
			switch {
			case each.Holder != holders:
				continue
			case each.HostID == hostID:
				r.self = &each
			case ours:
				r.sidecars = append(r.sidecars, each)
			}
			if !ours && (each.Holder || report.Type.AllRegistrants()) {
				r.stranger = &each
			}
		}
	}
	return r
}

// holder returns nil if there is none.
func (r registrants) holder() *spec.Registrant {
	if i := slices.IndexFunc(r.Registrants, func(each spec.Registrant) bool { return each.Holder }); i >= 0 {
		return &r.Registrants[i]
	}
	return r.stranger
}

func (r registrants) has(id registrantID) bool {
	return slices.ContainsFunc(r.Registrants, func(each spec.Registrant) bool { return key(each.Key).id() == id })
}

// reset tells that the target has reset its reservations, and has lost no key since:
// each change so far added a key, or took one out of waiting.
func (r registrants) reset() bool {
	changes := len(r.Registrants)
	for _, k := range keysOf(r.Registrants) {
		if k.ours() && k.role() != roleWaiting {
			changes++
		}
	}
	return r.Type == 0 && int(r.Generation) == changes
}

func keysOf(all []spec.Registrant) (keys []key) {
	for _, each := range all {
		keys = append(keys, key(each.Key))
	}
	return keys
}

// mayBeRunning tells a key that must be challenged before it is removed.
func mayBeRunning(r spec.Registrant) bool { return r.Holder || key(r.Key).role() == roleRunning }
