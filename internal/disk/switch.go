package disk

import (
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Handover lets a later process serve a VM whose storage was switched. The VM's inflight
// area still names the old storage and its run, and perhaps has its token. This is a stored format.
type Handover struct {
	From Party `json:"from"`
	To   Party `json:"to"`
}

// Party is one side of a [Handover].
type Party struct {
	Identity string `json:"identity"`
	Run      uint64 `json:"run,string"`
	Token    uint64 `json:"token,string"`
}

func (h Handover) translate(c block.Client) block.Client {
	if c.Run != 0 && c.Run == h.From.Run {
		if c.Run = h.To.Run; c.Token == h.From.Token {
			c.Token = h.To.Token
		}
	}
	return c
}

// Inherit takes up the last switch of an earlier process, before the disk is used.
func (d *Disk) Inherit(h Handover) {
	g := *d.graph.Load()
	g.handover = h
	d.graph.Store(&g)
}

// Standby is storage that the disk has taken beside its own, and may switch to.
type Standby struct {
	disk     *Disk
	storage  block.Device
	adapters []Layer
	link     *link
}

// Prepare takes storage as [Take] does, and shows it the guest's memory. Through the
// adapters it must look to a VM as the disk does. A disk has one standby at a time.
func (d *Disk) Prepare(storage block.Device, adapters []Layer, lost func()) (*Standby, error) {
	l, err := take(storage, lost)
	if err != nil {
		return nil, err
	}
	s := &Standby{disk: d, storage: storage, adapters: adapters, link: l}
	unlock := d.lock()
	if err = addMemory(storage, d.regions...); err == nil {
		d.standby = s
	}
	if unlock(); err != nil {
		leave(storage)
		return nil, err
	}
	return s, nil
}

// Handover describes a switch at this moment.
func (s *Standby) Handover() Handover {
	d := s.disk
	defer d.lock()()
	h := Handover{
		From: Party{Identity: d.Info().Identity, Run: d.run},
		To:   Party{Describe(s.storage, s.adapters...).Identity, runOf(s.storage), s.link.lastToken()},
	}
	if d.use.link != nil {
		h.From.Token = d.use.link.lastToken()
	}
	return h
}

// Switch exchanges the disk's storage with the standby's. The disk must be running.
func (p *Pause) Switch(s *Standby, h Handover) {
	p.Unplug()
	d := p.disk
	old := d.graph.Load()
	layers := slices.DeleteFunc(slices.Clone(old.layers), func(l Layer) bool { _, adapts := l.(describer); return adapts })
	d.graph.Store(&graph{layers: append(layers, s.adapters...), storage: s.storage, handover: h})
	d.announceTo(s.storage)
	s.link.redirect(d.use.link.redirect(block.Client{}))
	d.use.link, s.link, s.storage = s.link, d.use.link, old.storage
	signal(d.switched)
}

// Close lets go of the standby's storage, which after a switch is the disk's old one.
func (s *Standby) Close() {
	unlock := s.disk.lock()
	removeMemory(s.storage, s.disk.regions...)
	s.disk.standby = nil
	unlock()
	leave(s.storage)
}
