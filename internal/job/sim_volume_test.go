package job

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
)

const (
	simSize   = 2<<20 + 3*4096 // the last chunk is a partial one
	sector    = 512
	fenceTime = 3 * time.Second
)

var errDead, errFault = errors.New("the process has died"), errors.New("injected fault")

// volume has a volatile cache. The world's lock guards it.
type volume struct {
	name       string
	data       []byte // as reads see it
	durable    []byte
	owner      *process
	fenceUntil time.Time // a dead process's write may land until then

	failing      bool // for jobs
	stalledUntil time.Time
}

func newVolume(name string, size int) *volume {
	return &volume{name: name, data: make([]byte, size), durable: make([]byte, size)}
}

func (v *volume) apply(r *block.Request, data []byte) {
	if r.Op == block.OpFlush {
		copy(v.durable, v.data)
	} else if copy(v.data[r.Offset:], data); r.Flags&block.Durable != 0 {
		copy(v.durable[r.Offset:], data)
	}
}

// device is one process's connection to a volume. It acts as an NVMe host does.
type device struct {
	*process
	volume       *volume
	acceptMarked bool
}

func (d *device) Info() block.Info {
	return block.Info{Identity: d.volume.name, Size: uint64(len(d.volume.data)), BlockSize: sector, MaxWriteZeroes: 1 << 20}
}

func (d *device) OpenQueue(w block.Waiter) (block.Queue, error) {
	return localdisk.NewQueue(w, func(*localdisk.Thread) localdisk.Executor {
		return func(r *block.Request) error { return d.execute(r, false) }
	}), nil
}

func (*device) Close() error { return nil }

func (d *device) Execute(r *block.Request) error { return d.execute(r, true) }

func (d *device) execute(r *block.Request, byJob bool) error {
	v, data := d.volume, make([]byte, r.Length)
	if r.Op == block.OpWrite {
		copy(data, r.Segments[0].Data)
	}
	marks := r.Op == block.OpWrite && v.markIn(data) == mark.Moved
	wasAlive := d.step(byJob && (r.Op == block.OpFlush || r.Offset == 0))
	d.mu.Lock()
	delay := d.upTo(2 * time.Millisecond)
	if byJob {
		delay += max(time.Until(v.stalledUntil), 0)
	}
	d.mu.Unlock()
	time.Sleep(delay / 2)
	defer time.Sleep(delay/2 + 1)
	defer d.step(byJob && r.Offset == 0)
	d.step(marks)

	d.mu.Lock()
	defer d.mu.Unlock()
	switch doubtful := d.dead || marks && d.oneIn(8); {
	case doubtful && wasAlive && (marks || !byJob) && r.Op.Modifies() && d.oneIn(2):
		// A guest's write is replayed behind a fence, so only a mark can be late to any effect.
		if request := *r; marks {
			d.count("late marks")
			v.fenceUntil = time.Now().Add(fenceTime)
			d.later(d.upTo(fenceTime-time.Second), func() { v.apply(&request, data) })
		} else if v.owner == d.process {
			v.apply(r, data)
		}
		return errFault
	case doubtful:
		return errDead
	case byJob && v.failing:
		return errFault
	case r.Op == block.OpRead:
		copy(r.Segments[0].Data, v.data[r.Offset:])
	case v.owner != d.process:
		if r.Op != block.OpFlush {
			d.t.Errorf("a write to %s, which the process does not hold", v.name)
		}
		return errFault
	default:
		v.apply(r, data)
	}
	return nil
}

func (d *device) Start() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.dead {
		return errDead
	}
	if err := mark.Check(d.volume.data, mark.Names{d.volume.name, d.volume.name}); err != nil && !d.acceptMarked {
		return err
	}
	d.volume.owner, d.acceptMarked = d.process, false
	return nil
}

func (d *device) Stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.volume.owner == d.process {
		d.volume.owner = nil
	}
}

func (d *device) Fenced() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return time.Now().Before(d.volume.fenceUntil)
}

func (d *device) Run() uint64                { return d.run }
func (*device) Recovered(uint64)             {}
func (*device) Settle(context.Context) error { return nil }

// journal is the record of moves.
type journal struct {
	disk int // which volume
	open *Switch
}

// mover keeps the journal as the sidecar does. A crash can come before or after each store.
type mover struct {
	*process
	to int
}

func (m mover) store(change func(*journal)) error {
	m.step(true)
	m.mu.Lock()
	alive, full := !m.dead, m.oneIn(12)
	if alive && !full {
		change(&m.journal)
	}
	m.mu.Unlock()
	if m.step(true); !alive || full {
		return errFault
	}
	return nil
}

func (m mover) Open(context.Context) (Destination, error) {
	return Destination{Storage: &device{m.process, m.volumes[m.to], true}, CheckFree: func(context.Context, bool) error { return nil }}, nil
}

func (m mover) Begin(s Switch) error {
	s.Replaced = slices.Clone(s.Replaced)
	return m.store(func(j *journal) { j.open = &s })
}

func (m mover) Abandon() error { return m.store(func(j *journal) { j.open = nil }) }
func (m mover) Commit() error  { return m.store(func(j *journal) { *j = journal{disk: m.to} }) }
func (m mover) Reopen()        { m.end() }
func (mover) Close()           {}

func (v *volume) markIn(data []byte) mark.Mark {
	found, _ := mark.Find(data, mark.Names{v.name, v.name})
	return found
}
