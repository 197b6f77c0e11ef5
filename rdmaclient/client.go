// Package rdmaclient is the RDMA transport of NVMe over Fabrics, host side.
//
// A [Client] hands out dialers for package nvme, and is told of guest memory as
// a block.MemoryUser. Between the two it keeps this structure:
//
//	file          one memory file, mapped once, whatever regions name it
//	device        one open NIC, with its self-test's verdicts for each path MTU
//	domain        a device under one set of verdicts; its queues share keys
//	view          a file as a domain reaches it, in one mode, cut into chunks
//	registration  a key for one chunk or a run of them, or with on-demand paging for them all
//
// Workers read it through atomics, and take the client's lock only to ask for a
// chunk that has no key. Background goroutines do all that is slow. Whatever
// a worker may still be using is counted, and freed by the last to let go.
package rdmaclient

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/fifo"
)

// Client is the RDMA side of one VM's disks. It is safe for concurrent use.
type Client struct {
	opts  Options
	modes []Mode
	log   *zap.Logger
	env   environment

	opening sync.Mutex    // held while a device is opened; taken before mu
	clock   atomic.Uint64 // counts pins, as the time of a registration's last use
	full    atomic.Bool   // pinning one chunk now means unpinning another
	pinCost atomic.Int64  // of a MiB lately, as a time.Duration; 0 before the first pin

	mu       sync.Mutex
	changed  sync.Cond // a background job has ended
	closed   bool
	devices  map[verbs.DeviceID]*device
	testable map[string]bool // names of devices on which the self-test has run
	domains  []*domain
	regions  map[*guestmem.Region]*file
	repeats  map[*guestmem.Region]int // calls of AddMemory after the first
	files    []*file
	space    *space
	said     map[string]bool // log lines that are not repeated

	budget    uint64 // for pinned guest memory
	committed uint64 // of the budget, to views that pin everything
	pinned    uint64 // with pins being made or undone
	unpinning uint64 // being undone
	pooled    uint64 // in bounce pools, with those being made or undone
	rings     uint64 // locked by queue pairs and completion queues, at most
	counts    counts
	freeIDs   []uint32
	nextID    uint32

	chores         fifo.Queue[func()]
	urgent, later  fifo.Queue[*chunk]
	threads        int
	closing        int // queues whose keys are being freed
	sweeping       bool
	waiting        []*conn
	tidier, sweeps *time.Timer
}

type counts struct{ registrations, stale, evictions, failures uint64 }

// environment is what tests replace.
type environment struct {
	verbs    verbs.Provider
	limit    func() (bytes uint64, unlimited bool)
	detector func() (string, error)
	lookUp   func(ctx context.Context, host string) ([]netip.Addr, error)
	// linger is how long registrations outlast their regions, so that memory
	// which is taken away and sent again is not registered twice.
	linger time.Duration
	sweep  time.Duration // between looks for stale pins and unused devices
	idle   time.Duration // for which a device without queues keeps its registrations
	resend time.Duration // after which an unanswered connection request is made again
	retry  time.Duration // between attempts to stop a queue pair
}

// provider reads verbs.System at each call, since tests of other packages replace it.
var provider = func() verbs.Provider { return verbs.System() }

func thisMachine() environment {
	return environment{
		verbs: provider(), limit: LockedMemoryLimit, detector: guestmem.Detector, lookUp: lookUp,
		linger: 2 * time.Second, sweep: 5 * time.Second, idle: 5 * time.Minute,
		resend: 1500 * time.Millisecond, retry: time.Second,
	}
}

// New returns a client. It touches no device before the first dial.
func New(opts Options) (*Client, error) { return newClient(opts, thisMachine()) }

func newClient(opts Options, env environment) (*Client, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	c := &Client{
		opts: opts, modes: opts.order(), log: opts.Logger, env: env,
		devices: map[verbs.DeviceID]*device{}, regions: map[*guestmem.Region]*file{}, repeats: map[*guestmem.Region]int{},
		said: map[string]bool{}, testable: map[string]bool{},
	}
	c.changed.L = &c.mu
	c.budget = c.pinBudget()
	return c, nil
}

var errClosed = errors.New("the RDMA transport is closed")

// AddMemory makes a region ready for I/O. It waits for pinning only in the mode
// Locked, and fails if no mode suits the memory. Several disks may add one region,
// which stays until each has removed it.
func (c *Client) AddMemory(r *guestmem.Region) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errClosed
	}
	if c.regions[r] != nil {
		c.repeats[r]++
		return nil
	}
	f, err := c.fileOf(r)
	if err != nil {
		return err
	}
	c.regions[r] = f
	f.regions = append(f.regions, r)
	var locking []*chunk
	for _, d := range c.domains {
		v, err := d.attach(r, f)
		if err != nil {
			c.removeRegion(r)
			return err
		}
		if v.mode() == Locked {
			locking = append(locking, v.covering(r)...)
		}
	}
	for _, ch := range locking {
		for ch.wanted.Load() {
			c.changed.Wait()
		}
	}
	return nil
}

// RemoveMemory forgets a region at once, and its registrations shortly after.
func (c *Client) RemoveMemory(r *guestmem.Region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.repeats[r] > 0 {
		c.repeats[r]--
		return
	}
	delete(c.repeats, r)
	c.removeRegion(r)
}

func (c *Client) removeRegion(r *guestmem.Region) {
	f := c.regions[r]
	if f == nil {
		return
	}
	delete(c.regions, r)
	f.regions = slices.DeleteFunc(f.regions, func(other *guestmem.Region) bool { return other == r })
	for _, d := range c.domains {
		d.publish(r, nil)
	}
	c.tidyLater()
}

func (c *Client) tidyLater() {
	linger := c.env.linger
	if len(c.regions) == 0 {
		linger /= 10 // most likely the VM is gone, and the next may need its huge pages
	}
	if c.tidier == nil {
		c.tidier = time.AfterFunc(linger, c.tidy)
	} else {
		c.tidier.Reset(linger)
	}
}

// tidy releases what no region names any more.
func (c *Client) tidy() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropUnusedFiles()
	for _, d := range c.domains {
		for _, v := range d.views {
			v.trim()
		}
	}
}

// Close releases devices and memory, after the queues have been closed.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for r := range c.regions {
		c.removeRegion(r)
	}
	c.closed = true
	for _, timer := range []*time.Timer{c.tidier, c.sweeps} {
		if timer != nil {
			timer.Stop()
		}
	}
	for _, dev := range slices.Collect(maps.Values(c.devices)) {
		c.dropDevice(dev)
	}
	c.dropUnusedFiles()
	for c.threads > 0 || c.closing > 0 || c.sweeping {
		c.changed.Wait()
	}
	return nil
}

// sayOnce logs a line unless it has been logged before. The caller holds mu.
func (c *Client) sayOnce(log func(string, ...zap.Field), message string, fields ...zap.Field) {
	key := fmt.Sprint(message, fields)
	if c.said[key] {
		return
	}
	if len(c.said) > 1000 {
		clear(c.said)
	}
	c.said[key] = true
	log(message, fields...)
}
