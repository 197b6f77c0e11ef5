package nvme

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const (
	// discoveryPoll is how often the log of a service without events is read.
	discoveryPoll = 10 * time.Second
	// discoveryRecheck is the same for a service with events, in case one is missed.
	discoveryRecheck = time.Minute
	// leastDiscoveryPause keeps a service that raises events without end from taking a core.
	leastDiscoveryPause = 250 * time.Millisecond
)

// DiscoveryEntry is one way to a subsystem, or to another discovery controller.
type DiscoveryEntry struct {
	Transport string // "rdma" or "tcp"
	Host      string
	Port      uint16
	Subsystem string
	Referral  bool // it leads to another discovery controller
	NeedsTLS  bool // which this package lacks
}

// Discover reads the log of the discovery controller at an address, and leaves out
// the transports that this package lacks. It ignores [Options.Subsystem].
func Discover(ctx context.Context, d Dialer, opts Options) ([]DiscoveryEntry, error) {
	return discover(ctx, newRealSystem(), d, opts)
}

func discover(ctx context.Context, sys system, d Dialer, opts Options) (entries []DiscoveryEntry, err error) {
	opts.Subsystem = spec.DiscoveryNQN
	err = withController(ctx, sys, d, opts, func(string) {}, func(s *adminQueue) error {
		entries, err = s.readDiscoveryLog()
		return err
	})
	return entries, err
}

// WatchDiscovery is [Discover] for as long as the service answers. It calls report with
// the log at the start, after each of the service's events, and now and then; the log
// need not have changed. It returns why it ended.
func WatchDiscovery(ctx context.Context, d Dialer, opts Options, report func([]DiscoveryEntry)) error {
	return watchDiscovery(ctx, newRealSystem(), d, opts, report)
}

func watchDiscovery(ctx context.Context, sys system, d Dialer, opts Options, report func([]DiscoveryEntry)) error {
	opts.Subsystem = spec.DiscoveryNQN
	settings, err := opts.resolve()
	if err != nil {
		return err
	}
	settings.persistent = true
	var reached, reported bool
	err = withControllerAs(ctx, sys, d, settings, initiator{hostID: settings.hostID}, func(string) { reached = true }, func(s *adminQueue) error {
		return s.followDiscoveryLog(func(entries []DiscoveryEntry) {
			reported = true
			report(entries)
		})
	})
	// No one status says that persistent connections are refused, and a service may just hang up.
	if ctx.Err() != nil || !reached || reported && !errors.Is(err, errKeepAliveRefused) {
		return err
	}
	return pollDiscovery(ctx, sys, d, opts, report)
}

// pollDiscovery connects anew for each reading.
func pollDiscovery(ctx context.Context, sys system, d Dialer, opts Options, report func([]DiscoveryEntry)) error {
	sleeper, err := sys.NewSleeper()
	if err != nil {
		return err
	}
	defer sleeper.Close()
	defer context.AfterFunc(ctx, sleeper.Wake)()
	for ctx.Err() == nil {
		entries, err := discover(ctx, sys, d, opts)
		if err != nil {
			return err
		}
		report(entries)
		for due := sys.Now() + discoveryPoll; sys.Now() < due && ctx.Err() == nil; {
			sleeper.Sleep(due - sys.Now())
		}
	}
	return ctx.Err()
}

// followDiscoveryLog reads the log again and again on a persistent connection.
func (aq *adminQueue) followDiscoveryLog(report func([]DiscoveryEntry)) error {
	// Events come first, so that no change after the first reading is missed.
	listening := aq.identity.Events&spec.EventDiscovery != 0
	if listening {
		_, err := aq.do(spec.Admin(spec.AdminSetFeatures, 0, spec.FeatureEvents, spec.EventDiscovery), nil)
		if optional(err) != nil {
			return fmt.Errorf("enable events: %w", err)
		}
		listening = err == nil
	}
	for event := &aq.calls[callEvent]; ; {
		entries, err := aq.readDiscoveryLog()
		if err != nil {
			return err
		}
		report(entries)
		if err := aq.pause(leastDiscoveryPause); err != nil {
			return err
		}
		wait := discoveryPoll
		if listening {
			if wait = discoveryRecheck; event.conn == nil {
				aq.start(callEvent, aq.admin, spec.Admin(spec.AdminAsyncEvent, 0), nil)
			}
		}
		if err := aq.await(wait, func() bool { return event.over }); err != nil && (aq.broken != nil || !errors.As(err, new(silence))) {
			return err
		}
		if event.over {
			_, err := event.finish()
			listening = err == nil
		}
	}
}

// readDiscoveryLog reads again if the log changed between its commands.
func (aq *adminQueue) readDiscoveryLog() ([]DiscoveryEntry, error) {
	const tries, record = 10, spec.DiscoveryRecordBytes
	var body []byte
	var read uint64
	var refusal error // a log that has shrunk may end before the part that was asked for
	for try := range tries {
		header, err := aq.readLog(spec.LogDiscovery, 0, 0, record)
		if err != nil {
			return nil, err
		}
		generation, count, err := spec.ParseDiscoveryHeader(header)
		if err != nil {
			return nil, err
		}
		if try > 0 && generation == read {
			return discoveryEntries(body), refusal
		}
		if body, refusal = aq.readLog(spec.LogDiscovery, 0, record, count*record); optional(refusal) != nil {
			return nil, refusal
		}
		read = generation
	}
	return nil, errors.New("the discovery log keeps changing; try again when the target is quiet")
}

func discoveryEntries(body []byte) (entries []DiscoveryEntry) {
	for _, e := range spec.ParseDiscoveryEntries(body) {
		port, err := strconv.ParseUint(e.Service, 10, 16)
		if err == nil && e.Transport != "" && (e.Kind == spec.EntrySubsystem || e.Kind == spec.EntryReferral) {
			entries = append(entries, DiscoveryEntry{e.Transport, e.Address, uint16(port), e.Subsystem, e.Kind == spec.EntryReferral, e.NeedsTLS})
		}
	}
	return entries
}
