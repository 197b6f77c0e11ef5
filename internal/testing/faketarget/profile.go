package faketarget

import spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"

// Profile is a kind of target, with its default settings over RDMA.
type Profile struct {
	Name string
	Limits
	Personality
	ReusesIDs bool // see [Subsystem]
}

// The profiles. Those of real targets follow their source.
var (
	NvmetProfile = Profile{Name: "nvmet", Personality: Linux, ReusesIDs: true, Limits: Limits{
		MDTS: 8, MSDBD: 1, IOCCSZ: 260, MQES: 127, IOQueues: 128, AERL: 3,
		ONCS: SupportsDiscard | SupportsWriteZeroes,
		VWC:  true, TBKAS: true, ANA: true, KeepAliveStep: 1000,
	}}
	// OldSPDKProfile is release 24.01.
	OldSPDKProfile = Profile{Name: "old-spdk", Personality: OldSPDK, Limits: Limits{
		MDTS: 5, MSDBD: 16, IOCCSZ: 260, MQES: 127, IOQueues: 127, AERL: 3,
		ONCS: SupportsDiscard | SupportsWriteZeroes, DMRL: 1,
		VWC: true, ANA: true, KeepAliveStep: 10_000,
	}}
	// SPDKProfile is release 26.05.
	SPDKProfile = Profile{Name: "spdk", Personality: SPDK, Limits: Limits{
		MDTS: 5, MSDBD: 16, IOCCSZ: 260, MQES: 127, IOQueues: 127, AERL: 3,
		ONCS: SupportsDiscard | SupportsWriteZeroes, WZSL: 12, DMRL: 1, DMRSL: 1 << 21,
		VWC: true, ANA: true, KeepAliveStep: 10_000,
	}}
	// StrictProfile has low limits, and refuses what the specification lets it refuse.
	StrictProfile = Profile{Name: "strict", Personality: Strict, ReusesIDs: true, Limits: Limits{
		MDTS: 2, MSDBD: 1, IOCCSZ: 4, MQES: 127, MAXCMD: 32, IOQueues: 16,
		ONCS: SupportsDiscard | SupportsWriteZeroes, WZSL: 4, DMRL: 1, DMRSL: 1 << 12,
		VWC: true, ANA: true, CQT: 1000, KeepAliveStep: 100,
	}}

	Profiles = []Profile{NvmetProfile, OldSPDKProfile, SPDKProfile, StrictProfile}
)

// New returns a subsystem of this kind, without ports or namespaces.
func (p Profile) New(nqn string) *Subsystem {
	return &Subsystem{NQN: nqn, Limits: p.Limits, Personality: p.Personality, ReusesIDs: p.ReusesIDs}
}

// Habits are the ways in which targets differ without saying so. The zero value
// is a tolerant target.
type Habits struct {
	LogEnd            LogEnd
	IgnoresANAOffset  bool // every read of that log starts at its header
	IgnoresGroupsOnly bool // the ANA log always lists namespaces
	// WholeChangedList refuses to return part of the list of changed namespaces.
	WholeChangedList bool
	Deallocate       Deallocate
	// OmitsDoNotRetry sets that bit only for I/O to a namespace that is not there.
	OmitsDoNotRetry bool
	// RefusesUnknownEvents refuses to enable an event that it does not offer.
	RefusesUnknownEvents bool
	// FixesQueueCount refuses Set Features for queues while an I/O queue exists.
	FixesQueueCount bool
	// GrantsOnRequest has no I/O queues but those that Set Features has asked for.
	GrantsOnRequest bool
	// Pedantic refuses reserved fields that are set, features that it has no use for,
	// and commands beyond MAXCMD.
	Pedantic bool
}

// LogEnd is what a target does about a read that goes past the end of a log page.
type LogEnd uint8

// The behaviours.
const (
	LogPadded  LogEnd = iota // zeroes follow the page, at any offset
	LogBounded               // zeroes follow it, but a read must start inside it
	LogJunk                  // a read must start inside it, and undefined bytes follow
)

// Deallocate is what a target does about that bit of Write Zeroes.
type Deallocate uint8

// The behaviours.
const (
	DeallocateIgnored Deallocate = iota
	DeallocateOffered            // in each namespace's DLFEAT
	DeallocateRefused
)

var (
	linuxHabits   = Habits{IgnoresANAOffset: true, WholeChangedList: true, RefusesUnknownEvents: true}
	oldSPDKHabits = Habits{IgnoresGroupsOnly: true, OmitsDoNotRetry: true, FixesQueueCount: true}
	spdkHabits    = Habits{LogEnd: LogBounded, Deallocate: DeallocateRefused, OmitsDoNotRetry: true, FixesQueueCount: true}
	strictHabits  = Habits{
		LogEnd: LogJunk, Deallocate: DeallocateOffered, RefusesUnknownEvents: true,
		FixesQueueCount: true, GrantsOnRequest: true, Pedantic: true,
	}
)

// reported is a status as this queue's target words it.
func (q *Queue) reported(status spec.Status) spec.Status {
	if q.port.subsystem.OmitsDoNotRetry && (q.id == 0 || status != badNamespace) {
		return status &^ spec.DoNotRetry
	}
	return status
}

// readPage fills data with a log page from an offset on.
func (end LogEnd) readPage(data, page []byte, offset uint64) spec.Status {
	if end != LogPadded && offset >= uint64(len(page)) {
		return badField
	}
	rest := data[copy(data, page[min(offset, uint64(len(page))):]):]
	clear(rest)
	if end == LogJunk {
		for i := range rest {
			rest[i] = 0xa5
		}
	}
	return spec.StatusOK
}
