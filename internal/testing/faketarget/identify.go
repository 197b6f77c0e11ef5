package faketarget

import (
	"math/bits"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const maxNamespaces = 1024

func (q *Queue) identify(e *spec.SQE, data []byte) spec.Status {
	if len(data) != 4096 {
		return badLength
	}
	clear(data)
	s, cns, nsid := q.port.subsystem, e[40], e.NSID()
	ns := s.Namespace(nsid)
	switch {
	case cns == spec.IdentifyController:
		q.describeController(data)
	case q.controller.discovery:
		return badField
	case cns == spec.IdentifyControllerNVM:
		data[1], data[3] = s.WZSL, s.DMRL
		le.PutUint32(data[4:], s.DMRSL)
	case cns == spec.IdentifyActiveList:
		list := data[:0]
		for _, ns := range s.namespaces {
			if ns.ID > nsid {
				list = le.AppendUint32(list, ns.ID)
			}
		}
	case cns != spec.IdentifyNamespace && cns != spec.IdentifyDescriptors:
		return badField
	case nsid == 0, nsid > maxNamespaces, ns == nil && cns == spec.IdentifyDescriptors:
		return badNamespace
	case cns == spec.IdentifyDescriptors:
		ns.describeIdentifiers(data)
	case ns != nil: // an inactive namespace is all zeroes
		ns.describe(data)
	}
	return spec.StatusOK
}

func (q *Queue) describeController(d []byte) {
	s, c := q.port.subsystem, q.controller
	padded(d[4:24], "0001")
	padded(d[24:64], s.Model)
	padded(d[64:72], s.Firmware)
	copy(d[73:76], le.AppendUint32(nil, s.OUI))
	d[77] = s.MDTS
	le.PutUint16(d[78:], c.id)
	le.PutUint32(d[80:], version)
	le.PutUint32(d[92:], q.supportedEvents())
	d[96] = 1 | bit(s.TBKAS, 6) // CTRATT
	d[259] = s.AERL
	d[261] = 1 << 2 // log pages take an offset
	le.PutUint16(d[320:], uint16((s.KeepAliveStep+99)/100))
	le.PutUint16(d[386:], s.CQT)
	d[512], d[513] = 0x66, 0x44
	le.PutUint16(d[514:], s.maxCommands())
	le.PutUint32(d[536:], 1|1<<2|1<<20) // SGLs: plain, keyed, in the capsule
	if s.DwordAligned {
		d[536] ^= 3
	}
	if c.discovery {
		d[111] = 2
		copy(d[768:1024], DiscoveryNQN)
		return
	}
	d[76] = 3 | bit(s.ANA, 3) // CMIC: many ports, many controllers
	d[111] = 1
	for i, delay := range s.CRDT {
		le.PutUint16(d[128+2*i:], delay)
	}
	if s.ANA {
		d[342], d[343] = 10, 0x1f // seconds that a change may take; all states
		le.PutUint32(d[344:], 4096)
		le.PutUint32(d[348:], 4096) // a bound, as SPDK's is
	}
	le.PutUint32(d[516:], maxNamespaces)
	le.PutUint16(d[520:], s.ONCS|1<<5) // each namespace says whether it has reservations
	d[525] = bit(s.VWC, 0)
	le.PutUint32(d[540:], maxNamespaces)
	copy(d[768:1024], s.NQN)
	le.PutUint32(d[1792:], s.IOCCSZ)
	le.PutUint32(d[1796:], 1)
	d[1803] = s.MSDBD
}

func (ns *Namespace) describe(d []byte) {
	for _, offset := range []int{0, 8, 16} { // size, capacity, use
		le.PutUint64(d[offset:], ns.blocks())
	}
	d[30] = 1 // shared between controllers
	if ns.Reservations {
		d[31] = bit(ns.PTPL, 0) | 1<<1
	}
	if ns.subsystem.Deallocate == DeallocateOffered {
		d[33] = 1 | 1<<3 // DLFEAT: such blocks read as zeroes
	}
	if ns.subsystem.ANA {
		le.PutUint32(d[92:], anaGroup)
	}
	d[99] = bit(ns.ReadOnly, 0)
	copy(d[104:], ns.NGUID[:])
	copy(d[120:], ns.EUI64[:])
	le.PutUint16(d[128:], ns.MetadataBytes)
	d[130] = byte(bits.TrailingZeros32(ns.BlockSize))
}

func (ns *Namespace) describeIdentifiers(d []byte) {
	add := func(kind uint8, value []byte) {
		d[0], d[1] = kind, byte(len(value))
		d = d[4+copy(d[4:], value):]
	}
	if ns.UUID != [16]byte{} {
		add(3, ns.UUID[:])
	}
	if ns.NGUID != [16]byte{} {
		add(2, ns.NGUID[:])
	}
	if ns.EUI64 != [8]byte{} {
		add(1, ns.EUI64[:])
	}
	add(4, []byte{bit(ns.Zoned, 1)}) // the command set: 0 for blocks, 2 for zones
}

func bit(set bool, position int) byte {
	if set {
		return 1 << position
	}
	return 0
}
