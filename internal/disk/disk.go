// Package disk is the block device that a VM is served: a stack of layers over storage.
//
//	meter → throttle → gate → [snapshot | mirror] → [checkpoints] → [512-byte sectors] → storage
//
// A layer sees only requests. The disk itself takes every other call to whoever it
// concerns. During a [Pause] the gate holds requests back, and all that lies below it can
// be replaced, storage included.
package disk

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Layer acts on the requests that pass it.
type Layer interface {
	// OpenQueue returns the layer's part of one worker's queue. The result passes
	// neither Close nor Drain on to below.
	OpenQueue(below block.Queue, w block.Waiter) block.Queue
}

// The optional interfaces of a layer.
type (
	// describer changes what the layers above it know of the disk.
	describer interface {
		Info(below block.Info) block.Info
	}
	// replayHider may keep storage from seeing a replay at once and in its true extent.
	replayHider interface{ HidReplay() bool }
)

// graph is what lies below the gate. It is replaced, and never changed.
type graph struct {
	layers   []Layer // top first
	storage  block.Device
	handover Handover
}

// Disk is a [block.Device] with all of that package's optional interfaces. Where its
// storage lacks one, it acts as a disk that has no need of it.
type Disk struct {
	fixed     []Layer // above the gate, top first
	graph     atomic.Pointer[graph]
	run       uint64
	hidReplay atomic.Bool // the gate has, or a layer that is gone

	resized  chan struct{}
	switched chan struct{} // tells the goroutine behind resized of new storage
	closed   chan struct{}
	resizing sync.Once

	// changing is a lock, held for the whole of a pause and of each call that changes the
	// fields below. It is taken before mu.
	changing        chan struct{}
	watcher         Watcher
	use             use
	present, writes bool // as announced
	regions         []*guestmem.Region
	standby         *Standby
	sealed          *Pause

	mu    sync.Mutex
	gates []*gate
}

var _ interface {
	block.MemoryUser
	block.Starter
	block.Resizer
	block.Fencer
	block.Exclusive
} = (*Disk)(nil)

// New stacks layers on storage, the first on top. They stay for the disk's life. The
// caller closes storage, after the disk.
func New(storage block.Device, fixed ...Layer) *Disk {
	d := &Disk{
		fixed: fixed, run: runOf(storage), changing: make(chan struct{}, 1), watcher: nobody{},
		resized: make(chan struct{}, 1), switched: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	d.graph.Store(&graph{storage: storage})
	return d
}

func (d *Disk) lock() (unlock func()) {
	d.changing <- struct{}{}
	return d.unlock
}

func (d *Disk) unlock() { <-d.changing }

// Storage is what the disk's data lies on now.
func (d *Disk) Storage() block.Device { return d.graph.Load().storage }

// Info implements [block.Device].
func (d *Disk) Info() block.Info {
	g := d.graph.Load()
	info := Describe(g.storage, slices.Concat(d.fixed, g.layers)...)
	if info.Identity == g.handover.To.Identity && g.handover != (Handover{}) {
		info.Identity = g.handover.From.Identity
	}
	return info
}

// Describe tells how storage looks through layers.
func Describe(storage block.Device, layers ...Layer) block.Info {
	info := storage.Info()
	for _, l := range slices.Backward(layers) {
		if l, ok := l.(describer); ok {
			info = l.Info(info)
		}
	}
	return info
}

// Close implements [block.Device].
func (d *Disk) Close() error {
	close(d.closed)
	return nil
}

// Resized implements [block.Resizer].
func (d *Disk) Resized() <-chan struct{} {
	d.resizing.Do(func() { go d.followSize() })
	return d.resized
}

func (d *Disk) followSize() {
	for {
		var resized <-chan struct{}
		if s, ok := d.Storage().(block.Resizer); ok {
			resized = s.Resized()
		}
		select {
		case <-resized:
		case <-d.switched:
		case <-d.closed:
			return
		}
		signal(d.resized)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func runOf(storage block.Device) uint64 {
	if s, ok := storage.(block.Fencer); ok {
		return s.Run()
	}
	return rand.Uint64() | 1<<63
}

// Run implements [block.Fencer]. It is that of the disk's first storage, or else random.
func (d *Disk) Run() uint64 { return d.run }

// Recovered lets storage narrow its fence to the replays that it has seen. If it has
// missed one, its fence over the whole disk must run its course.
func (d *Disk) Recovered(run uint64) {
	// In this order, since a pause sets the flag before it drops a layer.
	g := d.graph.Load()
	if s, ok := g.storage.(block.Fencer); ok && !hidReplay(d.fixed) && !hidReplay(g.layers) && !d.hidReplay.Load() {
		s.Recovered(g.handover.translate(block.Client{Run: run}).Run)
	}
}

func hidReplay(layers []Layer) bool {
	return slices.ContainsFunc(layers, func(l Layer) bool {
		hider, ok := l.(replayHider)
		return ok && hider.HidReplay()
	})
}

// Settle implements [block.Fencer].
func (d *Disk) Settle(ctx context.Context) error {
	unlock := d.lock()
	d.release()
	storage := d.Storage()
	unlock()
	if s, ok := storage.(block.Fencer); ok {
		return s.Settle(ctx)
	}
	return nil
}

// AddMemory implements [block.MemoryUser].
func (d *Disk) AddMemory(r *guestmem.Region) error {
	defer d.lock()()
	if err := addMemory(d.Storage(), r); err != nil {
		return err
	}
	if d.standby != nil {
		if err := addMemory(d.standby.storage, r); err != nil {
			removeMemory(d.Storage(), r)
			return err
		}
	}
	d.regions = append(d.regions, r)
	return nil
}

// RemoveMemory implements [block.MemoryUser].
func (d *Disk) RemoveMemory(r *guestmem.Region) {
	defer d.lock()()
	d.regions = slices.DeleteFunc(d.regions, func(other *guestmem.Region) bool { return other == r })
	if removeMemory(d.Storage(), r); d.standby != nil {
		removeMemory(d.standby.storage, r)
	}
}

// addMemory adds all the regions, or none.
func addMemory(storage block.Device, regions ...*guestmem.Region) error {
	user, ok := storage.(block.MemoryUser)
	for i := 0; ok && i < len(regions); i++ {
		if err := user.AddMemory(regions[i]); err != nil {
			removeMemory(storage, regions[:i]...)
			return err
		}
	}
	return nil
}

func removeMemory(storage block.Device, regions ...*guestmem.Region) {
	if user, ok := storage.(block.MemoryUser); ok {
		for _, r := range regions {
			user.RemoveMemory(r)
		}
	}
}
