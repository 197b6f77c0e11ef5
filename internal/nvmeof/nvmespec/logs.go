package nvmespec

import (
	"fmt"
	"math"
	"slices"
)

// ListsOnlyOthers tells whether a Changed Namespace List shows that the change was not to
// the given namespace. One that is empty, or has overflowed, shows nothing.
func ListsOnlyOthers(d []byte, nsid uint32) bool {
	ids := ParseNamespaceList(d)
	return len(ids) > 0 && len(ids) < ChangedNamespacesBytes/4 && !slices.Contains(ids, nsid) && !slices.Contains(ids, math.MaxUint32)
}

// ANAState is how well a controller reaches a namespace.
type ANAState uint8

// The asymmetric access states.
const (
	ANAOptimized    ANAState = 1
	ANANonOptimized ANAState = 2
	ANAInaccessible ANAState = 3
	ANALost         ANAState = 4
	ANAChanging     ANAState = 15
)

var anaNames = map[ANAState]string{
	ANAOptimized: "optimized", ANANonOptimized: "non-optimized",
	ANAInaccessible: "inaccessible", ANALost: "persistent-loss", ANAChanging: "change",
}

func (s ANAState) String() string { return anaNames[s] }

// Accessible tells whether I/O works in this state.
func (s ANAState) Accessible() bool { return s == ANAOptimized || s == ANANonOptimized }

// ANAGroupsOnly asks for the ANA log without its lists of namespaces.
const ANAGroupsOnly = 1

const anaHeaderBytes, anaGroupBytes = 16, 32

// ParseANA finds a group's state in the ANA log. A group that is not listed is
// inaccessible.
func ParseANA(d []byte, group uint32) (ANAState, error) {
	if len(d) < anaHeaderBytes {
		return 0, ErrShort
	}
	groups := le.Uint16(d[8:])
	d = d[anaHeaderBytes:]
	for range groups {
		if len(d) < anaGroupBytes {
			return 0, ErrShort
		}
		if le.Uint32(d) == group {
			state := ANAState(d[16] & 0xf)
			if state.String() == "" {
				return 0, fmt.Errorf("ANA group %d has the unknown state %d", group, state)
			}
			return state, nil
		}
		d = d[min(anaGroupBytes+4*uint64(le.Uint32(d[4:])), uint64(len(d))):]
	}
	return ANAInaccessible, nil
}

// DiscoveryRecordBytes is the size of the discovery log's header, and of each entry.
const DiscoveryRecordBytes = 1024

// MaxDiscoveryEntries bounds the log that we read.
const MaxDiscoveryEntries = 4096

// The kinds of discovery entry.
const (
	EntryReferral  = 1
	EntrySubsystem = 2
)

// DiscoveryEntry is one way to one subsystem.
type DiscoveryEntry struct {
	Kind      uint8
	Transport string // "rdma", "tcp", or "" for one that we lack
	Address   string
	Service   string
	Subsystem string
	NeedsTLS  bool
}

// ParseDiscoveryHeader returns the log's generation and its number of entries.
func ParseDiscoveryHeader(d []byte) (generation uint64, entries int, err error) {
	if len(d) < DiscoveryRecordBytes {
		return 0, 0, ErrShort
	}
	if format := le.Uint16(d[16:]); format != 0 {
		return 0, 0, fmt.Errorf("the discovery log has the unknown format %d", format)
	}
	count := le.Uint64(d[8:])
	if count > MaxDiscoveryEntries {
		return 0, 0, fmt.Errorf("the discovery log claims %d entries, and the limit is %d", count, MaxDiscoveryEntries)
	}
	return le.Uint64(d), int(count), nil
}

// ParseDiscoveryEntries decodes what follows the header.
func ParseDiscoveryEntries(d []byte) (entries []DiscoveryEntry) {
	const rdma, tcp, secureChannelRequired = 1, 3, 1
	for ; len(d) >= DiscoveryRecordBytes; d = d[DiscoveryRecordBytes:] {
		entries = append(entries, DiscoveryEntry{
			Kind: d[2], Transport: map[byte]string{rdma: "rdma", tcp: "tcp"}[d[0]], NeedsTLS: d[0] == tcp && d[3]&3 == secureChannelRequired,
			Service: text(d[32:64]), Subsystem: text(d[256:512]), Address: text(d[512:768]),
		})
	}
	return entries
}
