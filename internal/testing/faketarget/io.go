package faketarget

import (
	"slices"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

func (q *Queue) io(e *spec.SQE, data []byte) (status spec.Status, completed bool) {
	ns := q.port.subsystem.Namespace(e.NSID())
	if ns == nil {
		return badNamespace, true
	}
	defer q.Forget(e)
	switch status = q.pathStatus(); {
	case status != spec.StatusOK:
	case isReservationCommand(e.Opcode()):
		return ns.reserve(q, e, data)
	case changesData(e.Opcode()) && !slices.Contains(ns.resv.running, admitted{q, e.ID()}):
		status = ns.resv.allows(q)
	}
	if status != spec.StatusOK {
		return status, true
	}
	return ns.execute(e, data), true
}

func (ns *Namespace) execute(e *spec.SQE, data []byte) spec.Status {
	s, op := ns.subsystem, e.Opcode()
	if ns.ReadOnly && op != spec.IORead && op != spec.IOFlush {
		return spec.StatusWriteProtected | spec.DoNotRetry
	}
	switch {
	case op == spec.IORead || op == spec.IOWrite:
		return ns.transfer(e, data)
	case op == spec.IODataset && s.ONCS&SupportsDiscard != 0:
		return ns.discard(e, data)
	case len(data) != 0:
		return badLength
	case op == spec.IOWriteZeroes && s.ONCS&SupportsWriteZeroes != 0:
		return ns.writeZeroes(e)
	case op == spec.IOFlush:
		ns.flush()
		return spec.StatusOK
	}
	return badOpcode
}

func (q *Queue) pathStatus() spec.Status {
	if q.Dead() {
		return spec.StatusOK
	}
	switch q.port.state {
	case Inaccessible:
		return spec.StatusANAInaccessible
	case Lost:
		return spec.StatusANALost
	case Changing:
		return spec.StatusANAChanging
	}
	return spec.StatusOK
}

// extent decodes a read, write or zeroing.
func extent(e *spec.SQE) (lba, count uint64, fua bool) {
	return le.Uint64(e[40:]), uint64(le.Uint16(e[48:])) + 1, e[51]&0x40 != 0
}

// exceeds compares bytes with a limit in the form of MDTS.
func exceeds(bytes uint64, limit uint8) bool { return limit != 0 && bytes > 4096<<limit }

func (ns *Namespace) transfer(e *spec.SQE, data []byte) spec.Status {
	lba, count, fua := extent(e)
	switch bytes := count * uint64(ns.BlockSize); {
	case exceeds(bytes, ns.subsystem.MDTS):
		return badField
	case bytes != uint64(len(data)):
		return badLength
	case !ns.holds(lba, count):
		return badRange
	case e.Opcode() == spec.IORead:
		ns.load(lba, data, ns.cache)
	default:
		ns.store(lba, data, fua && !ns.subsystem.IgnoresFUA)
	}
	return spec.StatusOK
}

func (ns *Namespace) writeZeroes(e *spec.SQE) spec.Status {
	lba, count, fua := extent(e)
	if exceeds(count*uint64(ns.BlockSize), ns.subsystem.WZSL) || e[51]&2 != 0 && ns.subsystem.Deallocate == DeallocateRefused {
		return badField
	}
	if !ns.holds(lba, count) {
		return badRange
	}
	ns.zero(lba, count, fua)
	return spec.StatusOK
}

// discard refuses what real targets silently skip, so that tests notice.
func (ns *Namespace) discard(e *spec.SQE, data []byte) spec.Status {
	const deallocate, rangeBytes = 4, 16
	s, ranges := ns.subsystem, int(e[40])+1
	if len(data) != ranges*rangeBytes {
		return badLength
	}
	if e.Dword(11) != deallocate || s.DMRL != 0 && ranges > int(s.DMRL) {
		return badField
	}
	for r := range slices.Chunk(data, rangeBytes) {
		count, lba := le.Uint32(r[4:]), le.Uint64(r[8:])
		if s.DMRSL != 0 && count > s.DMRSL {
			return badField
		}
		if !ns.holds(lba, uint64(count)) {
			return badRange
		}
		ns.zero(lba, uint64(count), false)
	}
	return spec.StatusOK
}
