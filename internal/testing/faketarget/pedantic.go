package faketarget

import (
	"slices"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// usedBits are the bits of command dwords 10 to 15 that may be set. The rest are
// reserved, or belong to something that the target does not offer.
type usedBits [6]uint32

const allBits = 1<<32 - 1

var (
	fabricsBits = map[uint8]usedBits{
		spec.FabricsConnect:     {allBits, 0x0007_ffff, allBits},
		spec.FabricsPropertyGet: {1, allBits},
		spec.FabricsPropertySet: {1, allBits, allBits, allBits},
	}
	adminBits = map[uint8]usedBits{
		spec.AdminGetLogPage:  {0xffff_81ff, 0xffff, allBits, allBits},
		spec.AdminIdentify:    {0xff},
		spec.AdminSetFeatures: {0xff, allBits},
		spec.AdminGetFeatures: {0xff},
		spec.AdminAsyncEvent:  {},
		spec.AdminKeepAlive:   {},
	}
	ioBits = map[uint8]usedBits{
		spec.IOFlush:               {},
		spec.IOWrite:               {allBits, allBits, 0xc000_ffff, 0xff},
		spec.IORead:                {allBits, allBits, 0xc000_ffff, 0xff},
		spec.IOWriteZeroes:         {allBits, allBits, 0xc200_ffff},
		spec.IODataset:             {0xff, 7},
		spec.IOReservationRegister: {0xc000_000f},
		spec.IOReservationReport:   {allBits, 1},
		spec.IOReservationAcquire:  {0xff0f},
		spec.IOReservationRelease:  {0xff0f},
	}
)

// setsReserved tells whether a command that the target knows has a field that must be zero, and is not.
func (q *Queue) setsReserved(e *spec.SQE, data []byte) bool {
	used, known := ioBits[e.Opcode()]
	switch {
	case e.Opcode() == spec.OpFabrics:
		if used, known = fabricsBits[e.FabricsType()]; known && (anySet(e[5:8]) || connectSetsReserved(e, data)) {
			return true
		}
	case q.id == 0:
		if used, known = adminBits[e.Opcode()]; known && !suitsNSID(e) {
			return true
		}
	}
	for i, bits := range used {
		if known && e.Dword(10+i)&^bits != 0 {
			return true
		}
	}
	return known && anySet(e[8:24])
}

func connectSetsReserved(e *spec.SQE, data []byte) bool {
	if e.FabricsType() != spec.FabricsConnect || len(data) != connectBytes {
		return false
	}
	keepAliveOnIOQueue := le.Uint16(e[connectQueueID:]) != 0 && e.Dword(12) != 0
	return keepAliveOnIOQueue || anySet(data[connectID+2:connectSubsystem]) || anySet(data[connectHost+256:])
}

// suitsNSID is false for an admin command that names a namespace, and is about none.
func suitsNSID(e *spec.SQE) bool {
	switch e.Opcode() {
	case spec.AdminIdentify:
		return e.NSID() == 0 || e[40] != spec.IdentifyController && e[40] != spec.IdentifyControllerNVM
	case spec.AdminGetLogPage, spec.AdminSetFeatures, spec.AdminGetFeatures:
		return e.NSID() == 0 || e.NSID() == allBits
	}
	return e.NSID() == 0
}

func anySet(field []byte) bool {
	return slices.ContainsFunc(field, func(b byte) bool { return b != 0 })
}

// overfull counts a command that has arrived, unless the queue has MAXCMD already.
func (q *Queue) overfull(e *spec.SQE) bool {
	s := q.port.subsystem
	if !s.Pedantic || q.id == 0 {
		return false
	}
	if len(q.outstanding) >= int(s.maxCommands()) {
		return true
	}
	q.outstanding = append(q.outstanding, e.ID())
	return false
}

// retire is the reverse of overfull.
func (q *Queue) retire(e *spec.SQE) {
	q.outstanding = slices.DeleteFunc(q.outstanding, func(id uint16) bool { return id == e.ID() })
}
