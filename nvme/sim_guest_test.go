package nvme

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/sector512"
)

// vm is one QEMU process. A migration makes another.
type vm struct {
	name    string
	rings   [][]*operation // the open requests, as the inflight area has them
	resumed bool           // the area has been used
	areaRun uint64
	token   uint64
	budget  int // requests yet to be made

	migrated     bool // it has arrived from another
	paused, dead bool
	stopped      func() // called once its rings have stopped for a pause
	displaced    bool   // another has written since it did
	rivalled     bool   // another has run during its life
}

func (v *vm) idle() bool {
	return v.budget == 0 && !slices.ContainsFunc(v.rings, func(ops []*operation) bool { return len(ops) > 0 })
}

// life is one process of the simulated sidecar.
type life struct {
	*scenario
	socket   *socket
	process  *process
	host     *Host
	sleeper  sleeper
	workers  []sleeper
	running  int // workers
	replayed int // workers that have submitted their replays

	exiting bool
	exited  bool
}

// run does what the vhost-user server does with a disk.
func (l *life) run() {
	var dialers []Dialer
	for _, link := range l.socket.machine.links {
		dialers = append(dialers, simDialer{link, l.process})
	}
	h, err := open(context.Background(), l.process, dialers, l.optionsOf(l.socket))
	if err == nil {
		l.host, err = h, h.Ready(context.Background())
	}
	if err != nil {
		l.fail("open: %v", err)
		return
	}
	dev := disk.New(h)
	if l.emulate {
		dev = disk.New(h, sector512.New(h.Info().BlockSize))
	}
	for !l.exiting {
		if v := l.socket.vm; v == nil || v.paused {
			l.sleeper.Sleep(never)
		} else {
			l.adminQueue(dev, v)
		}
	}
	_ = h.Close()
	l.exited = true
}

// adminQueue serves a VM until it or this process ends.
func (l *life) adminQueue(dev *disk.Disk, v *vm) {
	l.process.vm = v
	lastRun, resumed := v.areaRun, v.resumed
	v.areaRun, v.resumed = dev.Run(), true
	// With no token, a VM that never got to write looks like one that an earlier build
	// has served. A key that the last writer left must then count as a rival's.
	v.rivalled = v.rivalled || resumed && v.token == 0 && l.model.writer != v
	l.process.preempt()
	dev.Attach(block.Client{
		Resumed: resumed, Migrated: v.migrated, Run: lastRun,
		Token: v.token, SetToken: func(t uint64) { v.token = t }, Gone: func() bool { return v.dead },
	})
	for !l.exiting && !v.dead {
		if v.paused {
			l.handOver(v)
			l.sleeper.Sleep(never)
			continue
		}
		l.serve(dev, v, lastRun)
		if lastRun = 0; l.exiting || v.dead {
			dev.Detach(!v.dead)
			dev.Stop()
			return
		}
		_ = dev.Settle(context.Background())
		dev.Stop()
	}
	dev.Detach(!v.dead)
}

// handOver is the reply to the last GET_VRING_BASE.
func (l *life) handOver(v *vm) {
	if then := v.stopped; then != nil {
		v.stopped = nil
		l.later(0, then)
	}
}

// serve runs the workers until the VM's rings stop.
func (l *life) serve(dev *disk.Disk, v *vm, lastRun uint64) {
	if err := dev.Start(); err != nil {
		l.fail("start: %v", err)
	}
	l.workers, l.replayed = nil, 0
	for ring := range v.rings {
		s, _ := l.process.NewSleeper()
		l.workers = append(l.workers, s)
		l.running++
		l.process.Go(func() {
			l.work(dev, v, ring, s)
			l.running--
			l.sleeper.Wake()
		})
	}
	for l.replayed < len(v.rings) {
		l.sleeper.Sleep(never)
	}
	if lastRun != 0 && !v.dead {
		dev.Recovered(lastRun)
	}
	for l.running > 0 {
		l.sleeper.Sleep(never)
	}
}

// wake follows every change of the VM, or of exiting.
func (l *life) wake() {
	for _, s := range append(l.workers, l.sleeper) {
		s.Wake()
	}
}

func (l *life) work(dev block.Device, v *vm, ring int, s sleeper) {
	q, err := dev.OpenQueue(s)
	if err != nil {
		l.fail("open a queue: %v", err)
		return
	}
	open := map[*block.Request]*operation{}
	submit := func(ops []*operation, flags block.Flags) {
		var reqs []*block.Request
		for _, op := range ops {
			req := op.Request
			req.Flags |= flags
			reqs, open[&req] = append(reqs, &req), op
			l.trace("submit", v.name, ring, op.start, op.Op, op.Offset/sectorBytes, op.Length/sectorBytes, flags)
		}
		q.Submit(reqs)
	}
	submit(v.rings[ring], block.Replay)
	l.replayed++
	l.sleeper.Wake()

	var done [4]*block.Request
	stopping := func() bool { return l.exiting || v.paused || v.dead }
	for next, canceledAt := l.now, never; canceledAt == never || len(open) > 0; {
		if stopping() && canceledAt == never {
			canceledAt = l.now
			q.Cancel(func(*block.Request) bool { return true })
		} else if !stopping() && l.now >= next {
			submit(l.fetch(v, ring), 0)
			next = l.now + l.upTo(time.Second)
		}
		n := q.Poll(done[:])
		for _, req := range done[:n] {
			if open[req] == nil {
				l.fail("a request completed twice")
				return
			}
			l.complete(v, ring, open[req], req.Err, canceledAt != never)
			delete(open, req)
		}
		if l.now-max(canceledAt, l.process.frozenUntil) > cancelTime+200*time.Millisecond {
			l.fail("canceled requests were still open after %v", l.now-canceledAt)
		}
		if l.process.preempt(); n == 0 && (!stopping() || len(open) > 0 && canceledAt != never) {
			wait := q.Arm()
			if !stopping() && v.budget > 0 {
				wait = min(wait, next-l.now)
			}
			s.Sleep(wait)
		}
	}
	if err := q.Close(); err != nil {
		l.fail("close a queue: %v", err)
	}
}

// fetch makes up a batch of requests, which may overlap anything.
func (l *life) fetch(v *vm, ring int) (ops []*operation) {
	unit := uint64(l.model.ns.BlockSize)
	if l.emulate && !l.oneIn(3) {
		unit = sectorBytes
	}
	for n := l.IntN(5); n > 0 && v.budget > 0; n-- {
		v.budget--
		op := new(operation)
		op.Op = []block.Op{
			block.OpWrite, block.OpWrite, block.OpWrite, block.OpWrite, block.OpRead, block.OpRead,
			block.OpFlush, block.OpDiscard, block.OpWriteZeroes,
		}[l.IntN(9)]
		if units := l.model.ns.Size / unit; op.Op != block.OpFlush {
			first := l.Uint64N(units)
			op.Offset, op.Length = first*unit, (1+l.Uint64N(min(units-first, 4)))*unit
		}
		if op.Op == block.OpRead || op.Op == block.OpWrite {
			op.buffer = make([]byte, op.Length)
			for rest := op.buffer; len(rest) > 0; {
				n := min(len(rest), 256<<l.IntN(7))
				op.Segments, rest = append(op.Segments, block.Segment{Data: rest[:n], Offset: l.Uint64N(1 << 40)}), rest[n:]
			}
		}
		l.model.begin(op)
		ops, v.rings[ring] = append(ops, op), append(v.rings[ring], op)
	}
	return ops
}

func (l *life) complete(v *vm, ring int, op *operation, err error, wasCanceled bool) {
	l.trace("complete", op.start, err)
	if slices.ContainsFunc(l.links, func(link *link) bool { return link.reaches(op.buffer) }) {
		l.fail("request %d ended while the target could reach its memory", op.start)
	}
	switch canceled := errors.Is(err, block.ErrCanceled); {
	case v.dead:
		return
	case canceled && !wasCanceled, err != nil && !canceled && !l.mayFail:
		l.fail("request %d failed: %v", op.start, err)
	case canceled && l.exiting:
		return // it stays marked for the next process
	}
	l.model.finish(op, err == nil)
	v.rings[ring] = slices.DeleteFunc(v.rings[ring], func(other *operation) bool { return other == op })
}
