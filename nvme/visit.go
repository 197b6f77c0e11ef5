package nvme

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmespec"
)

// visit connects one controller, runs f on it and leaves.
func visit(ctx context.Context, sys system, d Dialer, opts Options, progress func(string), f func(*session) error) error {
	settings, err := opts.settle()
	if err != nil {
		return err
	}
	return visitAs(ctx, sys, d, settings, initiator{hostID: settings.hostID}, progress, f)
}

func visitAs(ctx context.Context, sys system, d Dialer, settings *settings, as initiator, progress func(string), f func(*session) error) error {
	sleeper, err := sys.NewSleeper()
	if err != nil {
		return err
	}
	defer sleeper.Close()
	defer context.AfterFunc(ctx, sleeper.Wake)()
	s := &session{settings: settings, sys: sys, dialer: d, sleeper: sleeper, interrupted: ctx.Err, initiator: as}
	defer s.close()
	defer s.shutDown()
	if err := s.open(progress); err != nil {
		return err
	}
	return f(s)
}

// Probe goes through every step of reaching a namespace on one path, without
// reading or writing it. It calls progress with a line for each step that worked.
func Probe(ctx context.Context, d Dialer, opts Options, progress func(step string)) (info block.Info, err error) {
	err = visit(ctx, newRealSystem(), d, opts, progress, func(s *session) error {
		c, err := s.newController(s.selector())
		if err != nil {
			return err
		}
		progress(fmt.Sprintf("namespace %d has %d bytes in blocks of %d, and is %v on this path", c.ns.id, c.ns.Size, c.ns.BlockSize, c.ana))
		queues, err := s.requestQueues(s.Queues)
		if err != nil {
			return err
		}
		if err := s.addLane(c); err != nil {
			return err
		}
		progress(fmt.Sprintf("an I/O queue takes %d commands; a fence would last %v", len(c.lanes[0].commands), c.fenceTime))
		info = c.info(queues)
		return c.closeQueues()
	})
	return info, err
}

// DiscoveryEntry is one way to a subsystem, or to another discovery controller.
type DiscoveryEntry struct {
	Transport string // "rdma" or "tcp"
	Host      string
	Port      uint16
	Subsystem string
	Referral  bool // it leads to another discovery controller
}

// Discover reads the log of the discovery controller at an address, and leaves out
// the transports that this package lacks. It ignores [Options.Subsystem].
func Discover(ctx context.Context, d Dialer, opts Options) (entries []DiscoveryEntry, err error) {
	opts.Subsystem = spec.DiscoveryNQN
	err = visit(ctx, newRealSystem(), d, opts, func(string) {}, func(s *session) error {
		log, err := s.readDiscoveryLog()
		for _, e := range log {
			port, err := strconv.ParseUint(e.Service, 10, 16)
			if err == nil && e.Transport != "" && (e.Kind == spec.EntrySubsystem || e.Kind == spec.EntryReferral) {
				entries = append(entries, DiscoveryEntry{e.Transport, e.Address, uint16(port), e.Subsystem, e.Kind == spec.EntryReferral})
			}
		}
		return err
	})
	return entries, err
}

// readDiscoveryLog reads again if the log changed between its commands.
func (s *session) readDiscoveryLog() ([]spec.DiscoveryEntry, error) {
	const tries, record = 10, spec.DiscoveryRecordBytes
	var entries []spec.DiscoveryEntry
	var read uint64
	for try := range tries {
		data, err := s.readLog(spec.LogDiscovery, 0, 0, record)
		if err != nil {
			return nil, err
		}
		generation, count, err := spec.ParseDiscoveryHeader(data)
		if err != nil {
			return nil, err
		}
		if try > 0 && generation == read {
			return entries, nil
		}
		if data, err = s.readLog(spec.LogDiscovery, 0, record, count*record); err != nil {
			return nil, err
		}
		entries, read = spec.ParseDiscoveryEntries(data), generation
	}
	return nil, errors.New("the discovery log keeps changing; try again when the target is quiet")
}
