package vhostuser

import (
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// halt is a set of reasons why no request is taken from a ring. Those that are
// open still complete.
type halt uint8

const (
	haltDisabled halt = 1 << iota
	haltBroken        // until the ring is stopped
	haltMemory        // until the next memory map
	haltUnmapped      // the ring's own memory is gone, and it has no open request
	haltHungUp        // for good
)

// ring is a running ring, as its worker sees it.
type ring struct {
	vq      *virtq.Ring
	halted  halt
	polled  bool
	touched bool
	owed    bool // an interrupt, whatever the guest asked for
	quiet   int  // sweeps since its last request
	open    int  // requests with the device

	// resubmit lists heads that were taken but are not with the device: left by the
	// last process, or canceled. The first replays of them are of the first kind.
	resubmit   []uint16
	replays    int
	unreplayed int // of the last process's requests, those that the device has not got

	index      int
	virgin     bool   // it has never had a request
	emptyKicks uint64 // while it was so
	ringEvents
	ringLog
}

func newRing(v *vring, vq *virtq.Ring, open []uint16) *ring {
	return &ring{
		vq: vq, resubmit: open, replays: len(open), unreplayed: len(open),
		index: v.index, virgin: vq.Base() == 0,
		ringEvents: ringEvents{noEvent, v.call, v.fault}, ringLog: v.ringLog,
	}
}

func (r *ring) setLog(log *guestmem.DirtyLog) {
	if !r.logged {
		log = nil
	}
	r.vq.SetLog(log, r.logAddr)
}

// startPolling has a ring polled in every pass.
func (set *ringSet) startPolling(r *ring) {
	r.quiet = 0
	if !r.polled {
		r.polled = true
		set.polled = append(set.polled, r)
	}
}

func (set *ringSet) haltAll(reason halt) {
	for _, r := range set.rings {
		r.halted |= reason
	}
}

// resume lifts reasons to halt. Kicks were ignored meanwhile, so it polls.
func (set *ringSet) resume(r *ring, reasons halt) {
	r.halted &^= reasons
	set.startPolling(r)
}

// touch has a ring's completions published at the end of the pass.
func (set *ringSet) touch(r *ring) {
	if !r.touched {
		r.touched = true
		set.touched = append(set.touched, r)
	}
}

// interrupt has the guest look at a ring at the end of the pass.
func (set *ringSet) interrupt(r *ring) {
	r.owed = true
	set.touch(r)
}

// breakRing halts a ring for good, and tells the front end.
func (set *ringSet) breakRing(r *ring, cause error) {
	if r.halted&haltBroken != 0 {
		return
	}
	r.halted |= haltBroken
	set.counters.broken.Add(1)
	set.log.Error("halted a ring until the guest resets the device", zap.Int("ring", r.index), zap.Error(cause))
	r.fault.signal()
}

// catch is deferred by the functions that touch shared memory on behalf of
// set.current. Each keeps its progress in the worker, so that it can be called again.
func (set *ringSet) catch() {
	if p := recover(); p != nil {
		if !guestmem.IsFault(p) {
			panic(p)
		}
		set.breakRing(set.current, guestmem.ErrFault)
	}
}
