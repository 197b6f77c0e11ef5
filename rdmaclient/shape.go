package rdmaclient

import (
	"math/bits"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// shape is the sizes that are settled before connecting.
type shape struct {
	entries, descriptors, windows int
	signalEvery                   uint64
	verbs.QueueSize
}

// shapeFor is as much of spec as the device has room for.
func shapeFor(spec nvme.QueueSpec, info verbs.Info, protect Protection, listKeys bool) shape {
	s := shape{entries: spec.Size, descriptors: max(min(spec.Descriptors, spec.CapsuleBytes/descriptorBytes, maxDescriptors), 1)}
	s.SGEs, s.Inline = min(info.MaxSGEs, verbs.MaxSGEs), commandBytes
	mostWork := info.MaxWork
	if listKeys && info.MaxListWork > 0 && spec.ID != 0 && !spec.Control {
		// One list key is cheaper than a window for each of several descriptors.
		s.ListKeys, s.descriptors, mostWork = true, 1, info.MaxListWork
	}
	for ; ; s.entries /= 2 {
		switch {
		case !info.Windows || protect == ProtectRegion:
		case spec.ID == 0:
			s.windows = 4
		case s.descriptors == 1:
			s.windows = s.entries
		default:
			s.windows = max(4*s.entries, s.descriptors)
		}
		keys := s.windows
		if s.ListKeys {
			keys = s.entries
		}
		s.signalEvery = uint64(s.entries+1) / 2
		// Beside one send for each command, and a bind and a revocation for each
		// key, there is the run of finished work that nothing has reported yet.
		s.Sends, s.Receives = s.entries+2*keys+int(s.signalEvery)+s.descriptors+1, s.entries
		if s.entries < 4 || s.Sends <= mostWork && s.Sends+s.Receives <= info.MaxCompletions {
			return s
		}
	}
}

// ringBytes is what hardware locks for the send and completion queues, whose
// sizes it rounds up to powers of two. Software devices lock nothing for them.
func (s shape) ringBytes() uint64 {
	const completionBytes = 64
	workBytes := verbs.WorkBytes
	if s.ListKeys {
		workBytes = verbs.ListWorkBytes
	}
	return 1<<bits.Len(uint(s.Sends*workBytes-1)) + completionBytes<<bits.Len(uint(s.Sends+s.Receives))
}
