// Package loadtest loads a disk through package frontend, and checks every byte that it reads.
package loadtest

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

const pageSize, scratchSize = 4096, 256 << 10

// hangUpInterval is how often a load that waits looks at the connection.
const hangUpInterval = 100 * time.Millisecond

var le = binary.LittleEndian

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// ErrCorrupt means that the backend returned or left behind a wrong byte.
var ErrCorrupt = errors.New("data corruption")

// Load describes a verifying workload, which overwrites its range of the disk unless it has Contents.
type Load struct {
	Seed     uint64
	Requests uint64 // in each Run, beside the first filling; 0 until the context ends
	Depth    int    // open requests on each queue; 16 by default
	MaxSize  int    // of a request, in bytes; 64 KiB by default
	Shapes   Shape  // all by default
	// Offset and Length are the range of the disk; its first 4 MiB by default.
	Offset, Length uint64
	// Contents is what the disk holds from Offset on. It takes the place of Length,
	// and the load then only reads.
	Contents []byte
	// Unit divides every offset and length. It is the block size by default.
	Unit int
	// Arena holds the buffers. By default it is 3/4 of the free guest memory.
	Arena frontend.Buffer

	// NoDiscard leaves out discards and write-zeroes.
	NoDiscard bool
	// PunchEvery discards the memory of about one request in so many before it
	// is used again, as a balloon does.
	PunchEvery int
	// AllowErrors counts failed requests. By default one ends the run.
	AllowErrors bool
	// EndOnHangUp ends the run when the VM's connection closes. By default it waits
	// for a reconnect.
	EndOnHangUp bool
}

// Report is what a Run did.
type Report struct {
	Requests                                 uint64
	Reads, Writes, Flushes, Discards, Zeroes uint64
	Errors                                   uint64
	BytesRead, BytesWritten                  uint64
	BytesChecked                             uint64 // read, and known to the model
	OutOfOrder                               uint64 // completed after a later request of their queue
	Punches                                  uint64
	LongestPause                             time.Duration // between completions
}

// Verifier runs seeded random requests on all of a VM's queues, and compares
// every read with a model of the disk. Requests are neighbours at times, but a
// change never overlaps another open request.
type Verifier struct {
	vm     *frontend.VM
	load   Load
	rng    *rand.Rand
	model  model
	layout layout
	types  []frontend.RequestType // to draw from
	slots  []slot
	idle   []*slot
	flat   []byte // a request's data in one piece

	filled    int      // sectors that the first pass has written
	issued    uint64   // requests ever
	newest    []uint64 // for each queue, the latest-issued request that has completed
	completed atomic.Uint64
	epoch     time.Time
	report    Report
}

// slot is one request, and the guest memory that only it uses.
type slot struct {
	frontend.Request
	queue  *frontend.Queue
	window frontend.Buffer
	span   span
	serial uint64
	opened atomic.Int64 // when it was submitted, since the verifier's epoch; 0 while idle
}

// Verify runs a load once, and then reads its whole range back.
func Verify(ctx context.Context, vm *frontend.VM, load Load) (Report, error) {
	v, err := NewVerifier(vm, load)
	if err != nil {
		return Report{}, err
	}
	report, err := v.Run(ctx)
	if err == nil {
		err = v.Check(vm)
	}
	return report, err
}

// NewVerifier prepares a load. It does no I/O.
func NewVerifier(vm *frontend.VM, load Load) (*Verifier, error) {
	config := vm.Config()
	load.Depth = cmp.Or(load.Depth, 16)
	load.Unit = cmp.Or(load.Unit, int(config.BlockSize))
	load.Shapes = cmp.Or(load.Shapes&allShapes, allShapes)
	load.MaxSize = cmp.Or(load.MaxSize, 64<<10)
	if config.MaxSegmentSize != 0 {
		load.MaxSize = min(load.MaxSize, int(config.MaxSegmentSize))
	}
	if load.Contents != nil {
		load.Length = uint64(len(load.Contents))
	}
	load.Length = cmp.Or(load.Length, min(4<<20, config.Size-min(load.Offset, config.Size)))
	unit := uint64(load.Unit)
	if unit%uint64(config.BlockSize) != 0 || load.MaxSize < load.Unit || load.Length == 0 ||
		load.Offset%unit != 0 || load.Length%unit != 0 || load.Offset+load.Length > config.Size {
		return nil, fmt.Errorf("%d bytes at %d, in requests of %d to %d bytes, do not suit a disk of %d bytes in blocks of %d",
			load.Length, load.Offset, load.Unit, load.MaxSize, config.Size, config.BlockSize)
	}
	sectors := load.Length / frontend.SectorSize
	v := &Verifier{
		vm: vm, load: load, rng: rand.New(rand.NewPCG(load.Seed, golden)),
		flat: make([]byte, load.MaxSize), newest: make([]uint64, len(vm.Queues())), epoch: time.Now(),
		model: model{
			seed: load.Seed, first: load.Offset / frontend.SectorSize, latest: given,
			versions: make([]version, sectors), users: make([]int32, sectors),
		},
	}
	if v.chooseTypes(config); load.Contents != nil {
		v.model.contents, v.filled, v.types = load.Contents, int(sectors), onlyReads
		v.model.set(span{0, int(sectors)}, given)
	}
	v.chooseLayout(config)
	if err := v.makeSlots(); err != nil {
		return nil, err
	}
	return v, nil
}

var onlyReads = []frontend.RequestType{frontend.TypeRead}

func (v *Verifier) chooseTypes(config frontend.Config) {
	for range 14 {
		v.types = append(v.types, frontend.TypeRead, frontend.TypeWrite)
	}
	if v.vm.Features()&frontend.FeatureFlush != 0 {
		v.types = append(v.types, frontend.TypeFlush)
	}
	if !v.load.NoDiscard && config.MaxDiscard >= uint64(v.load.MaxSize) {
		v.types = append(v.types, frontend.TypeDiscard)
	}
	if !v.load.NoDiscard && config.MaxWriteZeroes >= uint64(v.load.MaxSize) {
		v.types = append(v.types, frontend.TypeWriteZeroes)
	}
}

func (v *Verifier) chooseLayout(config frontend.Config) {
	o := v.vm.Options()
	v.layout = layout{rng: v.rng, maxSegments: min(cmp.Or(config.MaxSegments, o.MaxSegments), o.MaxSegments, o.QueueSize-2)}
	for shape := Aligned; shape <= Fragmented; shape <<= 1 {
		if v.load.Shapes&shape != 0 {
			v.layout.shapes = append(v.layout.shapes, shape)
		}
	}
	for _, r := range v.vm.Memory().Regions()[1:] {
		v.layout.borders = append(v.layout.borders, r.Addr)
	}
}

func (v *Verifier) makeSlots() (err error) {
	memory, arena, align := v.vm.Memory(), v.load.Arena, pageSize
	if v.load.PunchEvery > 0 {
		align = memory.PageSize()
	}
	if arena.Data == nil {
		if arena, err = memory.AllocSpan(memory.Free()/4*3, align); err != nil {
			return err
		}
	}
	v.slots = make([]slot, v.load.Depth*len(v.vm.Queues()))
	each := len(arena.Data) / len(v.slots) / align * align
	if need := roundUp(windowSize(v.load.MaxSize), align); each < need {
		return fmt.Errorf("%d open requests need %d bytes of guest memory each, and have %d: give the VM more memory", len(v.slots), need, each)
	}
	for i := range v.slots {
		v.slots[i] = slot{Request: frontend.Request{Tag: i}, queue: v.vm.Queues()[i%len(v.vm.Queues())], window: arena.Slice(i*each, each)}
		v.idle = append(v.idle, &v.slots[i])
	}
	return nil
}

// Completed counts the requests of all runs. Any goroutine may call it.
func (v *Verifier) Completed() uint64 { return v.completed.Load() }

// Oldest returns when the oldest open request was submitted, or the zero time if
// none is open. Any goroutine may call it.
func (v *Verifier) Oldest() (submitted time.Time) {
	for i := range v.slots {
		opened := time.Duration(v.slots[i].opened.Load())
		if at := v.epoch.Add(opened); opened != 0 && (submitted.IsZero() || at.Before(submitted)) {
			submitted = at
		}
	}
	return submitted
}

// Check compares the model with a disk: the VM, or the backing store read by
// other means. No Run may be under way.
func (v *Verifier) Check(disk io.ReaderAt) error { return v.model.check(disk) }

// Run loads the disk until the count is reached or ctx ends, and waits for the
// open requests. The first Run begins by filling the range. It fails on a wrong
// byte, a request that completes twice or not within the VM's time limit, and a
// failed request. After a success it may be called again.
func (v *Verifier) Run(ctx context.Context) (Report, error) {
	v.report = Report{}
	waiter, err := frontend.NewWaiter(v.vm.Queues()...)
	if err != nil {
		return v.report, err
	}
	defer waiter.Close()
	if err := v.run(ctx, waiter); err != nil {
		return v.report, fmt.Errorf("seed %d, after %d requests: %w", v.load.Seed, v.Completed(), err)
	}
	return v.report, nil
}

// Reread is Run with nothing but reads, once a Run has filled the range.
func (v *Verifier) Reread(ctx context.Context) (Report, error) {
	defer func(types []frontend.RequestType) { v.types = types }(v.types)
	v.types = onlyReads
	return v.Run(ctx)
}

func (v *Verifier) run(ctx context.Context, waiter *frontend.Waiter) error {
	left := cmp.Or(v.load.Requests, 1<<63)
	for progress := time.Now(); ; {
		if ctx.Err() == nil {
			if err := v.issue(&left); err != nil {
				return err
			}
		}
		if len(v.idle) == len(v.slots) && (left == 0 || ctx.Err() != nil) {
			_, err := v.reap() // nothing is open, so any completion is one too many
			return err
		}
		if err := v.await(waiter, time.Since(progress)); err != nil {
			return err
		}
		n, err := v.reap()
		if err != nil {
			return err
		}
		if n > 0 {
			v.report.LongestPause = max(v.report.LongestPause, time.Since(progress))
			progress = time.Now()
		}
	}
}

// await sleeps until an interrupt, if any request is open.
func (v *Verifier) await(waiter *frontend.Waiter, silence time.Duration) error {
	if len(v.idle) == len(v.slots) {
		return nil
	}
	for began := time.Now(); v.load.EndOnHangUp; {
		switch {
		case waiter.Wait(hangUpInterval):
			return nil
		case !v.vm.Connected():
			return frontend.ErrDisconnected
		case silence+time.Since(began) > v.vm.Options().Timeout:
			return waiter.Await(v.vm, v.vm.Options().Timeout) // which says what is open
		}
	}
	return waiter.Await(v.vm, silence)
}

// issue gives each idle slot one chance at a request.
func (v *Verifier) issue(left *uint64) error {
	idle := v.idle
	v.idle = v.idle[:0]
	for _, s := range idle {
		filling := v.filled < len(v.model.versions)
		if *left == 0 || !v.draw(s, filling) {
			v.idle = append(v.idle, s)
			continue
		}
		if err := v.submit(s); err != nil {
			return err
		}
		if filling {
			v.filled += s.span.count
		} else {
			*left--
		}
	}
	for _, q := range v.vm.Queues() {
		q.Kick()
	}
	return nil
}

// draw makes up a request, and tells whether it can be sent now.
func (v *Verifier) draw(s *slot, filling bool) bool {
	unit, total := v.load.Unit/frontend.SectorSize, len(v.model.versions)
	most := min(v.load.MaxSize/v.load.Unit, total/unit)
	if filling {
		s.Type, s.span = frontend.TypeWrite, span{v.filled, min(most*unit, total-v.filled)}
	} else {
		// Small requests are the more likely, as in life.
		count := unit * (1 + v.rng.IntN(max(most>>v.rng.IntN(5), 1)))
		s.Type, s.span = v.types[v.rng.IntN(len(v.types))], span{unit * v.rng.IntN((total-count)/unit+1), count}
	}
	s.Offset, s.Length, s.Buffers = v.load.Offset+uint64(s.span.start)*frontend.SectorSize, 0, s.Buffers[:0]
	s.Unmap = s.Type == frontend.TypeWriteZeroes && v.rng.IntN(2) == 0
	switch s.Type {
	case frontend.TypeFlush:
		s.Offset, s.span = 0, span{}
	case frontend.TypeRead, frontend.TypeWrite:
		s.Buffers = v.layout.place(s.Buffers, s.window, s.span.count*frontend.SectorSize)
	default:
		s.Length = uint64(s.span.count) * frontend.SectorSize
	}
	return s.queue.HasRoom(len(s.Buffers)) && v.model.claim(s.span, s.Type != frontend.TypeRead)
}

func (v *Verifier) submit(s *slot) error {
	if v.load.PunchEvery > 0 && v.rng.IntN(v.load.PunchEvery) == 0 {
		v.report.Punches++
		if err := v.vm.Memory().Punch(s.window); err != nil {
			return err
		}
	}
	data := v.flat[:s.span.count*frontend.SectorSize]
	switch s.Type {
	case frontend.TypeWrite:
		v.model.latest++
		v.model.set(s.span, v.model.latest)
		v.model.fill(data, s.span)
	case frontend.TypeWriteZeroes:
		v.model.set(s.span, zeroes)
	case frontend.TypeDiscard:
		v.model.set(s.span, unknown)
	default:
		poison(data)
	}
	for _, b := range s.Buffers {
		data = data[copy(b.Data, data):]
	}
	for guard := range guards(s.window, s.Buffers) {
		poison(guard.Data)
	}
	v.issued++
	s.serial = v.issued
	s.opened.Store(max(int64(time.Since(v.epoch)), 1))
	return s.queue.Submit(&s.Request)
}

func (v *Verifier) reap() (total int, err error) {
	var done [64]*frontend.Request
	for _, q := range v.vm.Queues() {
		n, err := q.Poll(done[:])
		if err != nil {
			return total, err
		}
		for _, r := range done[:n] {
			s := &v.slots[r.Tag]
			s.opened.Store(0)
			if err := v.inspect(s); err != nil {
				return total, fmt.Errorf("%v in %d buffers: %w", r, len(r.Buffers), err)
			}
			v.tally(s)
			v.model.release(s.span, s.Type != frontend.TypeRead)
			v.idle = append(v.idle, s)
		}
		total += n
	}
	return total, nil
}

// inspect checks the status and the memory of a completed request.
func (v *Verifier) inspect(s *slot) error {
	for guard := range guards(s.window, s.Buffers) {
		if !isPoison(guard.Data) {
			return fmt.Errorf("%w: the memory at %#x, beside a buffer, has changed", ErrCorrupt, guard.Addr)
		}
	}
	data := v.flat[:0]
	for _, b := range s.Buffers {
		data = append(data, b.Data...)
	}
	if s.Status != frontend.StatusOK {
		v.report.Errors++
		if !v.load.AllowErrors || s.Status != frontend.StatusIOError {
			return s.Status
		}
		if s.Type != frontend.TypeRead {
			v.model.set(s.span, unknown)
		}
		return nil
	}
	if len(data) == 0 {
		return nil
	}
	// A write's buffers are compared too: the backend must leave them alone.
	known, err := v.model.compare(data, s.span)
	if s.Type == frontend.TypeRead {
		v.report.BytesChecked += known
	}
	return err
}

func (v *Verifier) tally(s *slot) {
	r, size := &v.report, uint64(s.span.count)*frontend.SectorSize
	r.Requests++
	switch s.Type {
	case frontend.TypeRead:
		r.Reads, r.BytesRead = r.Reads+1, r.BytesRead+size
	case frontend.TypeWrite:
		r.Writes, r.BytesWritten = r.Writes+1, r.BytesWritten+size
	case frontend.TypeFlush:
		r.Flushes++
	case frontend.TypeDiscard:
		r.Discards++
	default:
		r.Zeroes++
	}
	if newest := &v.newest[s.queue.Index()]; s.serial < *newest {
		r.OutOfOrder++
	} else {
		*newest = s.serial
	}
	v.completed.Add(1)
}
