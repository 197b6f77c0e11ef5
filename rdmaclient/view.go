package rdmaclient

import (
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// view is a file as one domain reaches it.
type view struct {
	domain *domain
	file   *file
	base   uint64   // the file's address for the NIC
	chunks []*chunk // none if the view has bounced from the start

	// index is that of the mode in Client.modes. It only grows, and past the
	// end means Bounce: no request fails for want of a registration.
	index atomic.Int32

	// The rest is guarded by Client.mu.
	committed uint64
	dropped   bool
	sweep     sweepState
}

// chunk is the unit of registration.
type chunk struct {
	reg     atomic.Pointer[registration] // changed under Client.mu
	wanted  atomic.Bool                  // somebody asked, and no answer is in yet
	refused atomic.Bool                  // the answer was no: copy once rather than wait
	missed  atomic.Uint64                // bytes copied since it last had a key

	view    *view
	offset  uint64 // in the file
	busy    bool   // being registered; guarded by Client.mu
	spoiled int    // pins in a row that were stale at once; belongs to whoever set busy
}

func newView(d *domain, f *file, index int) *view {
	v := &view{domain: d, file: f, base: verbs.Address(f.mem)}
	v.setMode(index)
	if v.mode() != Bounce {
		all := make([]chunk, (f.size-1)>>f.shift+1)
		v.chunks = make([]*chunk, len(all))
		for i := range all {
			all[i].view, all[i].offset = v, uint64(i)<<f.shift
			v.chunks[i] = &all[i]
		}
	}
	return v
}

func (v *view) mode() Mode {
	if modes, i := v.domain.client.modes, int(v.index.Load()); i < len(modes) {
		return modes[i]
	}
	return Bounce
}

func (v *view) setMode(index int) {
	c, d := v.domain.client, v.domain
	v.index.Store(int32(index))
	fields := []zap.Field{
		zap.String("device", d.dev.id.Name), zap.String("size", units.FormatSize(v.file.size)), zap.String("reg_mode", string(v.mode())),
	}
	switch v.mode() {
	case Direct, Locked:
		v.committed = v.file.size
		c.committed += v.committed
	case ODP, ImplicitODP:
		if d.profile.verdict(v.mode()).Result == WholePages {
			fields = append(fields, zap.Bool("whole_pages_only", true))
		}
		if err := setPlacement(v.file.mem, c.opts.ODPPlacement, d.dev.info.NUMANode); err != nil {
			c.sayOnce(c.log.Warn, "--odp-numa has no effect: allow mbind", zap.String("reason", err.Error()))
		}
	}
	c.sayOnce(c.log.Info, "guest memory added", fields...)
}

func (v *view) uncommit() {
	v.domain.client.committed -= v.committed
	v.committed = 0
}

// fallBack moves on from a mode in which a registration failed. Chunks that have
// a key keep it.
func (v *view) fallBack(from Mode, cause error) {
	c := v.domain.client
	if v.mode() != from || v.dropped {
		return
	}
	c.counts.failures++
	c.log.Warn("registration failed, so the next mode takes over", zap.String("device", v.domain.dev.id.Name),
		zap.String("mode", string(from)), zap.Error(cause))
	v.uncommit()
	index, err := v.domain.choose(int(v.index.Load())+1, v.file)
	if err != nil {
		index = len(c.modes)
	}
	v.setMode(index)
	for _, r := range v.file.regions {
		v.prepare(r)
	}
}

// covering returns the chunks that hold any part of r.
func (v *view) covering(r *guestmem.Region) []*chunk {
	if v.chunks == nil {
		return nil
	}
	return v.chunks[r.Offset>>v.file.shift : (r.Offset+r.Size-1)>>v.file.shift+1]
}

// prepare registers what the mode registers ahead of use.
func (v *view) prepare(r *guestmem.Region) {
	c, mode := v.domain.client, v.mode()
	if mode == Cache || mode == Bounce {
		return
	}
	for _, ch := range v.covering(r) {
		switch {
		case ch.reg.Load() != nil:
		case mode == Locked:
			c.want(ch)
		default:
			c.later.Push(ch)
			c.spawn()
		}
	}
}

// trim lets go of the chunks that lie in no region.
func (v *view) trim() {
	named := make([]bool, len(v.chunks))
	for _, r := range v.file.regions {
		for _, ch := range v.covering(r) {
			named[ch.offset>>v.file.shift] = true
		}
	}
	for i, ch := range v.chunks {
		if !named[i] {
			ch.set(nil)
		}
	}
}

func (v *view) drop() {
	v.dropped = true
	v.index.Store(int32(len(v.domain.client.modes)))
	v.uncommit()
	for _, ch := range v.chunks {
		ch.set(nil)
	}
}

func (ch *chunk) size() uint64 { return min(ch.view.file.chunkSize(), ch.view.file.size-ch.offset) }

func (ch *chunk) memory() []byte { return ch.view.file.mem[ch.offset:][:ch.size()] }

// set replaces the chunk's registration, and takes over one use of the new one.
// The caller holds Client.mu.
func (ch *chunk) set(reg *registration) {
	ch.missed.Store(0)
	if old := ch.reg.Swap(reg); old != nil {
		ch.view.domain.client.release(old)
	}
}
