package nvmespec

import "fmt"

// The reservation commands, which go on an I/O queue.
const (
	IOReservationRegister = 0x0d
	IOReservationReport   = 0x0e
	IOReservationAcquire  = 0x11
	IOReservationRelease  = 0x15
)

// ReservationType says whom a reservation keeps out. Zero is no reservation.
type ReservationType uint8

// WriteExclusive lets everybody read, and only the holder write.
const WriteExclusive ReservationType = 1

var reservationNames = []string{
	"", "Write Exclusive", "Exclusive Access",
	"Write Exclusive, Registrants Only", "Exclusive Access, Registrants Only",
	"Write Exclusive, All Registrants", "Exclusive Access, All Registrants",
}

func (t ReservationType) String() string {
	if int(t) < len(reservationNames) {
		return reservationNames[t]
	}
	return fmt.Sprintf("type %d", uint8(t))
}

// AllRegistrants tells whether every registrant is a holder.
func (t ReservationType) AllRegistrants() bool { return t == 5 || t == 6 }

// The actions of Reservation Register (RREGA).
const (
	RegisterKey   = 0
	UnregisterKey = 1
	ReplaceKey    = 2

	// PersistThroughPowerLoss may be added to any of them (CPTPL).
	PersistThroughPowerLoss = 3 << 30
)

// The actions of Reservation Acquire (RACQA).
const (
	Acquire         = 0
	Preempt         = 1
	PreemptAndAbort = 2
)

// ReservationRegister changes this host's key from current to next.
func ReservationRegister(nsid, action uint32, current, next uint64) (SQE, []byte) {
	return Admin(IOReservationRegister, nsid, action), le.AppendUint64(le.AppendUint64(nil, current), next)
}

// ReservationAcquire asks for a Write Exclusive reservation. victim is the key to preempt.
func ReservationAcquire(nsid, action uint32, current, victim uint64) (SQE, []byte) {
	return Admin(IOReservationAcquire, nsid, action|uint32(WriteExclusive)<<8), le.AppendUint64(le.AppendUint64(nil, current), victim)
}

// ReservationRelease gives up a Write Exclusive reservation, and keeps the key.
func ReservationRelease(nsid uint32, current uint64) (SQE, []byte) {
	return Admin(IOReservationRelease, nsid, uint32(WriteExclusive)<<8), le.AppendUint64(nil, current)
}

const (
	reportBytes      = 4096
	reportEntryBytes = 64 // also of the header
)

// ReservationReport returns the command, and the buffer for [ParseReservations].
func ReservationReport(nsid uint32) (SQE, []byte) {
	const extended = 1 // the form with 128-bit host IDs, which fabrics demand
	return Admin(IOReservationReport, nsid, reportBytes/4-1, extended), make([]byte, reportBytes)
}

// Reservations is a namespace's Reservation Status.
type Reservations struct {
	// Generation rises when a key is added or removed. A power loss resets it.
	Generation  uint32
	Type        ReservationType
	Persistent  bool // all this survives a power loss
	Registrants []Registrant
}

// Registrant is a host that has a key.
type Registrant struct {
	HostID [16]byte
	Key    uint64
	Holder bool
}

// ParseReservations decodes the extended Reservation Status. Arrays list a host
// once for each of its controllers; the result lists it once.
func ParseReservations(d []byte) (Reservations, error) {
	if len(d) < reportEntryBytes {
		return Reservations{}, ErrShort
	}
	r := Reservations{Generation: le.Uint32(d), Type: ReservationType(d[4]), Persistent: d[9]&1 != 0}
	count, room := int(le.Uint16(d[5:])), len(d)/reportEntryBytes-1
	if count > room {
		return Reservations{}, fmt.Errorf("the namespace has %d registrants, and the limit is %d; remove stale ones with nvme resv-release --rrela=1", count, room)
	}
	seen := map[[16]byte]int{}
	for i := range count {
		entry := d[(i+1)*reportEntryBytes:]
		next := Registrant{HostID: [16]byte(entry[16:]), Key: le.Uint64(entry[8:]), Holder: r.Type != 0 && entry[2]&1 != 0}
		if at, ok := seen[next.HostID]; ok {
			r.Registrants[at].Holder = r.Registrants[at].Holder || next.Holder
			continue
		}
		seen[next.HostID] = len(r.Registrants)
		r.Registrants = append(r.Registrants, next)
	}
	return r, nil
}
