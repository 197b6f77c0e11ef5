package nvme

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// stragglerTime is how long Open waits for the other paths once one is up.
const stragglerTime = time.Second

// Host is one namespace, reached over one or more paths. It is a [block.Device],
// and implements that package's optional interfaces.
type Host struct {
	*settings
	sys      system
	boot     string
	run      uint64
	started  instant
	resized  chan struct{}
	snapshot atomic.Pointer[snapshot]
	tallies  []tally                   // by worker
	presence atomic.Pointer[flockFile] // open while a VM is connected

	storing sync.Mutex // orders writes of the state file; taken before mu
	stored  record     // the last that was written

	mu          sync.Mutex
	paths       []*path
	loops       int      // control loops that are running
	helpers     int      // the claim, fence and watch loops, while they are
	queues      []*queue // by worker; nil where closed
	watchers    []sleeper
	ns          *namespace // as first seen
	info        block.Info
	opened      bool // Open has stopped collecting errors
	inUse       bool // between Start and Stop
	closing     bool
	noPathSince instant
	failing     bool
	fullUntil   instant  // see full
	totals      Counters // those that no worker keeps

	volume      storedVolume
	discovery   DiscoveryRecord
	recordStale bool       // it has changed since it was stored
	recallable  storedDisk // from the record, until a controller or a VM has come
	met         bool       // a controller has had the disk's namespace
	recalled    bool       // the disk was defined from that

	own        ownership
	reserving  bool // the namespace has reservations, and we use them
	unshared   bool // its paths turned out not to share them
	initiator  initiator
	hostIDMode hostIDMode
	key        key // ours, in the last report

	cachedBefore  bool // a predecessor may have left writes in any path's cache
	handOverFlush bool // the target's cache may hold writes of ours or of a predecessor

	fences           fenceSet
	fenceTime        time.Duration // the longest of any controller so far
	inherited        bool          // there was a state file
	replays          []fence       // since the last Recovered
	owners           owner
	openOwners       map[owner]bool
	drainAt          instant        // when the host ID must change
	drained          []registrantID // lately
	doubled          registrantID   // registered twice, so its key does not tell servers apart
	unreachableSince instant        // no controller could reach the target's disk
}

var _ interface {
	block.Device
	block.MemoryUser
	block.Starter
	block.Resizer
	block.Fencer
	block.Exclusive
} = (*Host)(nil)

// Open connects to the namespace through each dialer. It succeeds if any path
// does, and keeps trying the others. It also succeeds with none if the state file says
// that a VM is using the disk. No other process may use the state file.
func Open(ctx context.Context, dialers []Dialer, opts Options) (*Host, error) {
	return open(ctx, newRealSystem(), dialers, opts)
}

func open(ctx context.Context, sys system, dialers []Dialer, opts Options) (*Host, error) {
	s, err := opts.resolve()
	if err != nil {
		return nil, err
	}
	if len(dialers) == 0 {
		return nil, errors.New("no path to the target was given")
	}
	h := &Host{
		settings: s, sys: sys, boot: sys.Boot(), run: rand.Uint64N(anyRun-1) + 1, started: sys.Now(),
		resized: make(chan struct{}, 1), tallies: make([]tally, s.Queues), noPathSince: never,
		openOwners: map[owner]bool{}, drainAt: never, unreachableSince: never,
	}
	if s.Discovery != nil {
		h.discovery = *s.Discovery
	}
	h.initiator = initiator{s.hostID, newRegistrantID(processID(h.run))}
	if s.fixedHostID {
		h.hostIDMode = sharedID
	}
	h.snapshot.Store(&snapshot{failAt: never})
	if s.mayReserve() {
		if err := explainLock(sys.CheckLockDir(s.LockDir)); err != nil {
			return nil, err
		}
	}
	if err := h.load(); err != nil {
		return nil, err
	}
	err = errors.Join(h.save(func() {}), h.startHelper(h.fenceLoop), h.startHelper(h.watchLoop),
		h.startHelper(func(s sleeper) { (&claimLoop{host: h, sleeper: s, log: h.Logger}).run() }))
	h.mu.Lock()
	for i := 0; err == nil && i < len(dialers); i++ {
		err = h.addPath(dialers[i])
	}
	h.mu.Unlock()
	if err == nil && !h.ConnectLater {
		err = h.firstAttempts(ctx)
	}
	if err != nil {
		_ = h.Close()
		return nil, err
	}
	return h, nil
}

// startHelper runs a loop that ends when the host closes.
func (h *Host) startHelper(loop func(sleeper)) error {
	s, err := h.sys.NewSleeper()
	if err != nil {
		return err
	}
	h.change(func() { h.helpers++ })
	h.sys.Go(func() {
		defer h.change(func() { h.helpers-- })
		defer s.Close()
		loop(s)
	})
	return nil
}

// firstAttempts waits for each path to connect or fail once.
func (h *Host) firstAttempts(ctx context.Context) error {
	enough := never
	err := h.waitFor(ctx, func() instant {
		recall := h.recall()
		if !slices.ContainsFunc(h.paths, func(p *path) bool { return !p.tried }) {
			return 0
		}
		if slices.ContainsFunc(h.paths, func(p *path) bool { return p.connects > 0 }) {
			enough = min(enough, h.sys.Now()+stragglerTime)
		}
		return min(enough, recall)
	})
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	// Of two paths that lead to different disks, neither is known to be right.
	if !h.recalled && slices.ContainsFunc(h.paths, func(p *path) bool { return errors.Is(p.problem, errOtherNamespace) }) {
		return h.problems()
	} else if !h.recalled && !slices.ContainsFunc(h.paths, func(p *path) bool { return p.connects > 0 }) {
		return unreachable{h.problems()}
	}
	for _, p := range h.paths {
		if p.problem != nil {
			p.log.Warn("cannot connect; retrying", zap.Error(p.problem))
		}
	}
	h.opened = true
	return nil
}

// problems needs h.mu.
func (h *Host) problems() error {
	var all []error
	for _, p := range h.paths {
		if p.problem != nil {
			all = append(all, fmt.Errorf("%v: %w", p, p.problem))
		}
	}
	return errors.Join(all...)
}

// Ready waits until the disk is known, from a path or from the state file. Only after
// [Options.ConnectLater] is there anything to wait for, and until then only Status,
// Close and the methods that change paths may be called. It refuses a marked volume.
func (h *Host) Ready(ctx context.Context) error {
	var problems error
	err := h.waitFor(ctx, func() instant {
		if slices.ContainsFunc(h.paths, func(p *path) bool { return p.connects > 0 }) {
			return 0
		}
		recall := h.recall()
		if h.loops == 0 && !h.recalled {
			problems = h.problems()
			return 0
		}
		return recall
	})
	if err = errors.Join(err, problems); err != nil || h.AcceptMarked {
		return err
	}
	return h.checkMark(ctx)
}

// waitFor sleeps until the time that due returns. It asks again, under h.mu, after
// every change.
func (h *Host) waitFor(ctx context.Context, due func() instant) error {
	s, err := h.sys.NewSleeper()
	if err != nil {
		return err
	}
	defer s.Close()
	return h.waitOn(ctx, s, due)
}

// waitOn is waitFor for a caller that has a sleeper.
func (h *Host) waitOn(ctx context.Context, s sleeper, due func() instant) error {
	defer context.AfterFunc(ctx, s.Wake)()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.watchers = append(h.watchers, s)
	defer func() { h.watchers = slices.DeleteFunc(h.watchers, func(other sleeper) bool { return other == s }) }()
	for {
		wait := due() - h.sys.Now()
		if wait <= 0 {
			return nil
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
		func() {
			h.mu.Unlock()
			defer h.mu.Lock()
			s.Sleep(wait)
		}()
	}
}

// Info implements [block.Device].
func (h *Host) Info() block.Info {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.info
}

// Resized implements [block.Resizer].
func (h *Host) Resized() <-chan struct{} { return h.resized }

// AddMemory implements [block.MemoryUser].
func (h *Host) AddMemory(r *guestmem.Region) error {
	if h.Memory == nil {
		return nil
	}
	return h.Memory.AddMemory(r)
}

// RemoveMemory implements [block.MemoryUser].
func (h *Host) RemoveMemory(r *guestmem.Region) {
	if h.Memory != nil {
		h.Memory.RemoveMemory(r)
	}
}

// Close gives up the volume, unless the VM waits for the next process, and shuts the
// controllers down. Fences that still stand stay in the record.
func (h *Host) Close() error {
	h.leave()
	h.change(func() {
		h.closing = true
		for _, p := range h.paths {
			p.sleeper.Wake()
		}
	})
	return h.waitFor(context.Background(), func() instant { return when(h.loops+h.helpers == 0) })
}
