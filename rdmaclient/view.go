package rdmaclient

import (
	"math/bits"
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
	shift  uint     // a chunk has 1<<shift bytes
	chunks []*chunk // none if the view has bounced from the start

	// index is that of the mode in Client.modes. It only grows, and past the
	// end means Bounce: no request fails for want of a registration.
	index atomic.Int32

	// The rest is guarded by Client.mu.
	committed uint64
	dropped   bool
	discarded bool // the guest has replaced a pinned page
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

// chunkShift gives all guest memory about a quarter of our share of the device's MRs. That
// leaves room for files that are added later, which get larger chunks.
func (d *domain) chunkShift(f *file) uint {
	chunks := uint64(max(d.dev.share/4, 1))
	return uint(bits.Len64(max(min(d.client.guestBytes()/chunks, maxChunk), minChunk, f.pageSize) - 1))
}

func (v *view) chunkSize() uint64 { return 1 << (v.shift & 63) }

func (v *view) chunkAt(offset uint64) *chunk { return v.chunks[offset>>(v.shift&63)] }

func newView(d *domain, f *file, index int) *view {
	v := &view{domain: d, file: f, base: verbs.Address(f.mem), shift: d.chunkShift(f)}
	v.setMode(index)
	if v.mode() != Bounce {
		all := make([]chunk, (f.size-1)>>v.shift+1)
		v.chunks = make([]*chunk, len(all))
		for i := range all {
			all[i].view, all[i].offset = v, uint64(i)<<v.shift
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
	return v.chunks[r.Offset>>v.shift : (r.Offset+r.Size-1)>>v.shift+1]
}

// regionOf returns a region that holds part of ch, or nil.
func (v *view) regionOf(ch *chunk) *guestmem.Region {
	for _, r := range v.file.regions {
		if r.Offset < ch.offset+ch.size() && ch.offset < r.Offset+r.Size {
			return r
		}
	}
	return nil
}

// A region that is pinned in runs has about this many, so that threads can share the work.
const (
	runsPerRegion = 8
	minRun        = 128 * units.MiB
)

// runFrom returns the chunks that are to share first's key. Small pins are for memory that the
// guest may discard, since one replaced page costs the whole pin.
func (v *view) runFrom(first *chunk, ahead bool) []*chunk {
	start, end := first.index(), first.index()+1
	neverDiscarded, r := v.domain.client.opts.NeverDiscarded, v.regionOf(first)
	if mode := v.mode(); r != nil && (mode == Locked && !v.discarded || mode == Direct && neverDiscarded && ahead) {
		size := max(roundUp(r.Size/runsPerRegion, v.chunkSize()), minRun)
		if v.file.hugePages() && !neverDiscarded {
			size = min(size, maxChunk)
		}
		limit := min(first.offset+size, r.Offset+r.Size)
		for end < len(v.chunks) && v.chunks[end].offset < limit && !v.chunks[end].busy && v.chunks[end].reg.Load() == nil {
			end++
		}
	}
	return v.chunks[start:end]
}

// prepare registers what the mode registers ahead of use.
func (v *view) prepare(r *guestmem.Region) {
	switch v.mode() {
	case Cache, Bounce:
	case Locked:
		for _, ch := range v.covering(r) {
			v.domain.client.want(ch)
		}
	default:
		v.registerAhead(v.covering(r))
	}
}

// registerAhead gives chunks a key in the background, where that fills no hole.
func (v *view) registerAhead(chunks []*chunk) {
	for _, ch := range chunks {
		if c := v.domain.client; ch.reg.Load() == nil {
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
			named[ch.index()] = true
		}
	}
	for i, ch := range v.chunks {
		if reg := ch.reg.Load(); !named[i] && reg != nil {
			ch.set(nil)
			// The rest of a run needs a key of its own.
			reg.unpin()
			v.registerAhead(reg.chunks)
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

func (ch *chunk) unplugged() bool { return ch.view.regionOf(ch) == nil }

func (ch *chunk) index() int { return int(ch.offset >> ch.view.shift) }

func (ch *chunk) size() uint64 { return min(ch.view.chunkSize(), ch.view.file.size-ch.offset) }

func (ch *chunk) memory() []byte { return ch.view.file.mem[ch.offset:][:ch.size()] }

// set replaces the chunk's registration, and takes over one use of the new one.
// The caller holds Client.mu.
func (ch *chunk) set(reg *registration) {
	ch.missed.Store(0)
	if old := ch.reg.Swap(reg); old != nil {
		ch.view.domain.client.release(old)
	}
}
