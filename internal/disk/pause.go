package disk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
)

// ErrSealed follows [Pause.Seal].
var ErrSealed = errors.New("the disk must be opened again")

// Pause is a time in which no request is below the gate, and no VM starts, stops or leaves.
// The guest waits, so its holder must soon call Resume or Seal.
type Pause struct {
	disk    *Disk
	gates   []*gate
	drained chan struct{} // gets a value from each of them
	ended   atomic.Bool
	before  *graph
}

// Pause holds new requests back, and waits until the open ones have ended or ctx has.
func (d *Disk) Pause(ctx context.Context) (*Pause, error) {
	select {
	case d.changing <- struct{}{}:
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for the VM to start or stop: %w", context.Cause(ctx))
	}
	if d.sealed != nil {
		d.unlock()
		return nil, ErrSealed
	}
	p := d.closeGates()
	for range p.gates {
		select {
		case <-p.drained:
		case <-ctx.Done():
			p.end()
			return nil, fmt.Errorf("wait for the disk's open requests: %w", context.Cause(ctx))
		}
	}
	return p, nil
}

func (d *Disk) closeGates() *Pause {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := &Pause{disk: d, gates: slices.Clone(d.gates), drained: make(chan struct{}, len(d.gates)), before: d.graph.Load()}
	for _, g := range p.gates {
		if g.pause.Store(p); g.closing {
			g.reportDrained(p)
		}
		g.waiter.Wake()
	}
	return p
}

// Running tells whether a VM's rings run, or a job has borrowed the volume.
func (p *Pause) Running() bool { return p.disk.use.running }

// Replace takes a layer out and puts another on top of the rest. Either may be nil. While a
// VM uses the disk, they must not change how it looks.
func (p *Pause) Replace(old, fresh Layer) {
	g := *p.disk.graph.Load()
	if hidReplay(g.layers) {
		p.disk.hidReplay.Store(true)
	}
	if g.layers = slices.DeleteFunc(slices.Clone(g.layers), func(l Layer) bool { return l == old }); fresh != nil {
		g.layers = slices.Insert(g.layers, 0, fresh)
	}
	p.disk.graph.Store(&g)
}

// Replace is [Pause.Replace] in a pause of its own.
func (d *Disk) Replace(ctx context.Context, old, fresh Layer) error {
	p, err := d.Pause(ctx)
	if err != nil {
		return err
	}
	p.Replace(old, fresh)
	return p.Resume()
}

// Unplug closes the workers' queues on storage, so that the holder can open one.
func (p *Pause) Unplug() {
	for _, g := range p.gates {
		_ = g.unplug()
	}
}

// Resume lets requests go on. It can fail only after Unplug, and then seals the disk.
func (p *Pause) Resume() error {
	to := p.disk.graph.Load()
	for _, g := range p.gates {
		if g.below == nil || to != p.before {
			if err := g.plug(to); err != nil {
				p.Seal()
				return fmt.Errorf("%w: %w", ErrSealed, err)
			}
		}
	}
	p.end()
	return nil
}

func (p *Pause) end() {
	p.ended.Store(true)
	for _, g := range p.gates {
		g.waiter.Wake()
	}
	p.disk.unlock()
}

// Seal holds requests back for good, until they are canceled. It is for a disk that does
// not know where its data is. The VM can still stop and leave.
func (p *Pause) Seal() {
	p.Unplug()
	p.disk.sealed = p
	p.disk.unlock()
}
