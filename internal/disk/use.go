package disk

import (
	"errors"
	"sync"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Watcher is told who may be writing the disk's volume. Its methods run with the disk
// locked, so they may call only Storage and Info.
type Watcher interface {
	// Attached comes before any request of a VM, or of a job that has borrowed the volume.
	Attached(block.Client)
	// Started follows the taking of the volume, and Stopped the disk's last write to it.
	Started()
	Stopped()
	// Releasing comes before the disk lets go of the volume.
	Releasing()
	// Detached says that the VM has gone, and not just to wait for the next process.
	Detached()
	// Lost says that somebody else may have written. It may overlap the other calls.
	Lost()
}

type nobody struct{}

func (nobody) Attached(block.Client) {}
func (nobody) Started()              {}
func (nobody) Stopped()              {}
func (nobody) Releasing()            {}
func (nobody) Detached()             {}
func (nobody) Lost()                 {}

// Watch names the watcher, before the disk is used.
func (d *Disk) Watch(w Watcher) { d.watcher = w }

// use is who has the disk.
type use struct {
	link     *link // nil if nobody does
	borrowed bool  // by a job, in the absence of a VM
	running  bool  // it has the volume, or is waiting for it, and is not letting go
}

// link stands between a storage and its client, so that a switch can hand the VM to
// other storage without a new attachment on either side.
type link struct {
	mu     sync.Mutex
	client block.Client
	token  uint64 // the last that storage gave, or else the one that the VM brought
}

// attach introduces c to storage.
func attach(storage block.Device, c block.Client) *link {
	l := &link{client: c, token: c.Token}
	if c.SetToken != nil {
		c.SetToken = l.setToken
	}
	c.Gone = func() bool { gone := l.get().Gone; return gone != nil && gone() }
	c.Lost = func() {
		if lost := l.get().Lost; lost != nil {
			lost()
		}
	}
	if s, ok := storage.(block.Exclusive); ok {
		s.Attach(c)
	}
	return l
}

func (l *link) get() block.Client {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.client
}

func (l *link) setToken(token uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.token = token; l.client.SetToken != nil {
		l.client.SetToken(token)
	}
}

func (l *link) lastToken() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.token
}

// redirect gives the link another client, which gets storage's token, and returns the old one.
func (l *link) redirect(c block.Client) (old block.Client) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if old, l.client = l.client, c; c.SetToken != nil {
		c.SetToken(l.token)
	}
	return old
}

// jobClient keeps no token, but storage must know it from every VM.
func jobClient(lost func()) block.Client { return block.Client{SetToken: func(uint64) {}, Lost: lost} }

// Take takes storage for a job, as for a new VM. Storage may go on waiting for its volume
// afterwards. lost is as in [block.Client].
func Take(storage block.Device, lost func()) (release func(), err error) {
	_, err = take(storage, lost)
	return func() { leave(storage) }, err
}

func take(storage block.Device, lost func()) (*link, error) {
	l := attach(storage, jobClient(lost))
	err := start(storage)
	if err != nil {
		detach(storage, false)
	}
	return l, err
}

func leave(storage block.Device) {
	detach(storage, false)
	stop(storage)
}

func start(storage block.Device) error {
	if s, ok := storage.(block.Starter); ok {
		return s.Start()
	}
	return nil
}

func stop(storage block.Device) {
	if s, ok := storage.(block.Starter); ok {
		s.Stop()
	}
}

func detach(storage block.Device, restarting bool) {
	if s, ok := storage.(block.Exclusive); ok {
		s.Detach(restarting)
	}
}

// Announce passes on to storage whether a VM is connected, and may write.
func (d *Disk) Announce(present, writes bool) {
	defer d.lock()()
	d.present, d.writes = present, writes
	d.announceTo(d.Storage())
}

func (d *Disk) announceTo(storage block.Device) {
	if s, ok := storage.(interface{ Announce(present, writes bool) }); ok {
		s.Announce(d.present, d.writes)
	}
}

// Attach implements [block.Exclusive]. A job that has borrowed the volume loses it.
func (d *Disk) Attach(c block.Client) {
	defer d.lock()()
	d.giveBack()
	for _, l := range d.fixed {
		if l, ok := l.(interface{ Attach(block.Client) }); ok {
			l.Attach(c)
		}
	}
	d.watcher.Attached(c)
	c.Lost = d.watcher.Lost
	g := d.graph.Load()
	d.use.link = attach(g.storage, g.handover.translate(c))
}

// Detach implements [block.Exclusive].
func (d *Disk) Detach(restarting bool) {
	defer d.lock()()
	if d.release(); !restarting {
		d.watcher.Detached()
	}
	d.use.link = nil
	detach(d.Storage(), restarting)
}

// Start implements [block.Starter].
func (d *Disk) Start() error {
	defer d.lock()()
	err := start(d.Storage())
	if d.use.running = err == nil; err == nil {
		d.watcher.Started()
	}
	return err
}

// Stop implements [block.Starter].
func (d *Disk) Stop() {
	defer d.lock()()
	d.release()
	d.watcher.Stopped()
	stop(d.Storage())
}

// release needs the lock.
func (d *Disk) release() {
	if d.use.running {
		d.use.running = false
		d.watcher.Releasing()
	}
}

// VM tells whether one has introduced itself and not left, and whether its rings run.
func (d *Disk) VM() (attached, running bool) {
	defer d.lock()()
	return d.use.link != nil && !d.use.borrowed, d.use.running
}

// Borrow takes the volume for a job while no VM has the disk, until GiveBack or a VM comes.
func (d *Disk) Borrow() error {
	defer d.lock()()
	if d.use.link != nil {
		return errors.New("a VM has just attached to the disk; try again")
	}
	l, err := take(d.Storage(), d.watcher.Lost)
	if err == nil {
		d.watcher.Attached(block.Client{})
		d.use = use{link: l, borrowed: true, running: true}
	}
	return err
}

// GiveBack ends a Borrow, unless a VM has.
func (d *Disk) GiveBack() {
	defer d.lock()()
	d.giveBack()
}

func (d *Disk) giveBack() {
	if d.use.borrowed {
		d.release()
		d.watcher.Detached()
		d.use = use{}
		leave(d.Storage())
	}
}
