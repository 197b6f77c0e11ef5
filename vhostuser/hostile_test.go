package vhostuser

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
)

func TestBadRequestsGetAStatusAndFewLogLines(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	end := vm.Memory().Regions()[0]
	for range 30 {
		for _, addr := range []uint64{0, end.Addr + uint64(len(end.Data)) - 1, math.MaxUint64 - 100} {
			wild := frontend.Buffer{Addr: addr, Data: make([]byte, 512)}
			if err := vm.Queue(0).Await(post(t, vm, 0, read, 0, wild)); !errors.Is(err, frontend.StatusIOError) {
				t.Fatalf("a buffer at %#x: %v", addr, err)
			}
		}
	}
	roundTrip(t, vm)
	if n := b.logged("bad request"); n == 0 || n > 30 {
		t.Errorf("%d log lines for 90 bad requests", n)
	}
}

func TestACorruptRingHaltsAlone(t *testing.T) {
	for name, corrupt := range map[string]func(*frontend.Queue, *frontend.Request){
		"loop": func(q *frontend.Queue, _ *frontend.Request) {
			q.SetDesc(9, frontend.Desc{Flags: frontend.DescNext, Next: 9})
			q.Offer(9)
		},
		"no status": func(q *frontend.Queue, _ *frontend.Request) {
			q.SetDesc(9, frontend.Desc{Addr: frontend.GuestBase, Len: 16})
			q.Offer(9)
		},
		"wild head":    func(q *frontend.Queue, _ *frontend.Request) { q.Offer(128) },
		"posted twice": func(q *frontend.Queue, open *frontend.Request) { q.Offer(open.Head()) },
		"index jump":   func(q *frontend.Queue, _ *frontend.Request) { q.SetAvailIndex(130) },
	} {
		t.Run(name, func(t *testing.T) {
			b := serve(t, Options{Workers: 1})
			vm := b.dial(frontend.Options{Queues: 2})
			q := vm.Queue(1)
			b.disk.holdAll()
			open := post(t, vm, 1, read, 0)
			b.disk.waitOpen(1)
			corrupt(q, open)
			if q.Kick(); !q.WaitBroken(patience) || b.Stats().BrokenRings != 1 {
				t.Fatalf("the ring goes on: %+v", b.Stats())
			}
			b.disk.holdIf(nil)
			must(t, q.Await(open))
			roundTrip(t, vm)

			must(t, errors.Join(vm.Reset(), vm.Start(), q.Do(&frontend.Request{Type: frontend.TypeFlush})))
			if b.Stats().BrokenRings != 0 {
				t.Error("the reset did not mend the ring")
			}
		})
	}
}

func TestDescriptorsRewrittenInFlightChangeNothing(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{Without: frontend.FeatureIndirect})
	b.disk.locked(func() { b.disk.data[0] = 42 })
	b.disk.holdAll()
	buffer, decoy := alloc(t, vm, 512), alloc(t, vm, 512)
	r := post(t, vm, 0, read, 0, buffer)
	b.disk.waitOpen(1)
	for i := range uint16(3) {
		vm.Queue(0).SetDesc(i, decoy.Writable())
	}
	b.disk.holdIf(nil)
	if err := vm.Queue(0).Await(r); err != nil || buffer.Data[0] != 42 || decoy.Data[0] != 0 {
		t.Errorf("buffer %d, decoy %d: %v", buffer.Data[0], decoy.Data[0], err)
	}
}

func TestAGuestThatScribblesOnItsRings(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	vm := b.dial(frontend.Options{QueueSize: 8, MaxSegments: 2})
	rng, q, buffer := rand.New(rand.NewPCG(1, 0)), vm.Queue(0), alloc(t, vm, 512)
	desc, _, used := q.Areas()
	for range 60 {
		for range 8 {
			post(t, vm, 0, frontend.RequestType(rng.IntN(2)), 0, buffer)
		}
		for range 200 {
			area := []frontend.Buffer{desc, used}[rng.IntN(2)]
			area.Data[rng.IntN(len(area.Data))] ^= 1 << rng.IntN(8)
		}
		must(t, errors.Join(vm.Reset(), vm.Start()))
	}
	roundTrip(t, vm)
}

func TestMemoryTruncatedUnderUs(t *testing.T) {
	t.Run("data", func(t *testing.T) {
		vm := serve(t, Options{}).dial(frontend.Options{})
		dimm, err := vm.Plug(1 << 20)
		must(t, errors.Join(err, unix.Ftruncate(dimm.FD, 0)))
		if err := vm.Queue(0).Await(post(t, vm, 0, read, 0, dimm.Slice(0, 512))); !errors.Is(err, frontend.StatusIOError) {
			t.Error(err)
		}
		roundTrip(t, vm)
	})
	for name, flood := range map[string]bool{"idle ring": false, "busy ring": true} {
		t.Run(name, func(t *testing.T) {
			b := serve(t, Options{})
			vm := b.dial(frontend.Options{})
			b.disk.holdAll()
			if flood {
				for range 10 {
					post(t, vm, 0, read, 0)
				}
				b.disk.waitOpen(10)
			}
			must(t, unix.Ftruncate(vm.Memory().Regions()[0].FD, 0))
			vm.Queue(0).Notify()
			b.disk.holdIf(nil)
			if !vm.Queue(0).WaitBroken(patience) {
				t.Error("the ring goes on")
			}
			_, err := vm.Conn().Call(frontend.GetVringBase, frontend.Payload(uint64(0)))
			must(t, errors.Join(err, vm.Close()))
			b.wantService()
		})
	}
	t.Run("log and inflight area", func(t *testing.T) {
		for _, victim := range []int{0, 1} {
			b := serve(t, Options{})
			s := newScript(t, b)
			files := []int{memtest.File(t, 1<<20), memtest.File(t, 1<<20)}
			s.features |= featureLogAll
			s.inflight = frontend.Message{Payload: frontend.Payload(uint64(1<<20), uint64(0), uint16(1), uint16(128)), FDs: files[:1]}
			_, err := s.conn.Call(frontend.SetLogBase, frontend.Payload(uint64(1<<20), uint64(0)), files[1])
			must(t, err)
			s.play(qemuRealize + qemuStart + "features? post done features?")
			must(t, unix.Ftruncate(files[victim], 0))
			s.play("post")
			b.waitLog("halted a ring")
			s.play(qemuStop)
			must(t, s.conn.Close())
			b.wantService()
		}
	})
}

func TestAJammedCallDescriptorCannotHoldTheServer(t *testing.T) {
	t.Parallel()
	b := serve(t, Options{})
	s := newScript(t, b)
	_, err := unix.Write(s.call, frontend.Payload(uint64(math.MaxUint64-1)))
	must(t, err)
	s.play(qemuRealize + "inflight? " + qemuStart + "features?")
	must(t, s.conn.Close())
	b.wantService()
}

func TestABusyRingCannotStarveAnother(t *testing.T) {
	b := serve(t, Options{Workers: 1})
	vm := b.dial(frontend.Options{Queues: 2, QueueSize: 2 * maxOpen, MaxSegments: 1})
	buffer := alloc(t, vm, 512)
	b.disk.holdIf(func(r *block.Request) bool { return r.Offset == 0 })
	for range 2 * maxOpen {
		must(t, vm.Queue(1).Submit(&frontend.Request{Type: read, Buffers: []frontend.Buffer{buffer}}))
	}
	vm.Queue(1).Kick()
	eventually(t, "the worker to fill up", func() bool { return b.Stats().InFlight >= maxOpen })
	roundTrip(t, vm)
	if n := b.Stats().InFlight; n > maxOpen+fetchBatch {
		t.Errorf("%d requests are open", n)
	}
	b.disk.holdIf(nil)
	eventually(t, "the rest", func() bool { return vm.Queue(1).UsedIndex() == 2*maxOpen })

	// This disk never lets the worker sleep, so no kick is ever heard.
	polled := serveAt(t, socketPath(t), sleepless{newFakeDisk(t)}, Options{Workers: 1, Poll: PollNever})
	vm = polled.dial(frontend.Options{Queues: 2})
	for range 20 {
		must(t, errors.Join(vm.Flush(), vm.Queue(1).Do(&frontend.Request{Type: frontend.TypeFlush})))
	}
}

type sleepless struct{ *fakeDisk }

type sleeplessQueue struct{ block.Queue }

func (d sleepless) OpenQueue(w block.Waiter) (block.Queue, error) {
	q, err := d.fakeDisk.OpenQueue(w)
	return sleeplessQueue{q}, err
}

func (sleeplessQueue) Arm() time.Duration { return 0 }

func TestMalformedMessages(t *testing.T) {
	p, file, event := frontend.Payload, memtest.File(t, 8192), newEvent(t, 0)
	pipe, other, err := os.Pipe()
	must(t, err)
	defer pipe.Close()
	defer other.Close()
	region := func(guest, size, offset uint64) []byte { return p(guest, size, guest, offset) }
	b := serve(t, Options{})

	for name, m := range map[string]frontend.Message{
		"unknown":             {Type: 999, FDs: []int{file}},
		"short":               {Type: frontend.SetFeatures, Payload: p(uint32(0))},
		"packed rings":        {Type: frontend.SetFeatures, Payload: p(uint64(1 << 34))},
		"unoffered protocol":  {Type: frontend.SetProtocolFeatures, Payload: p(uint64(1 << 16))},
		"ring beyond":         {Type: frontend.SetVringNum, Payload: p(uint32(256), uint32(128))},
		"odd ring size":       {Type: frontend.SetVringNum, Payload: p(uint32(1), uint32(100))},
		"resize running ring": {Type: frontend.SetVringNum, Payload: p(uint32(0), uint32(64))},
		"rebase running ring": {Type: frontend.SetVringBase, Payload: p(uint64(0))},
		"move running ring":   {Type: frontend.SetVringAddr, Payload: make([]byte, 40)},
		"packed base":         {Type: frontend.SetVringBase, Payload: p(uint32(1), uint32(1<<16))},
		"enable 2":            {Type: frontend.SetVringEnable, Payload: p(uint32(0), uint32(2))},
		"kick without":        {Type: frontend.SetVringKick, Payload: p(uint64(0))},
		"polled kick":         {Type: frontend.SetVringKick, Payload: p(uint64(ringNoFD))},
		"two kicks":           {Type: frontend.SetVringKick, Payload: p(uint64(0)), FDs: []int{event, event}},
		"file as kick":        {Type: frontend.SetVringKick, Payload: p(uint64(0)), FDs: []int{file}},
		"pipe as call":        {Type: frontend.SetVringCall, Payload: p(uint64(0)), FDs: []int{int(other.Fd())}},
		"table without files": {Type: frontend.SetMemTable, Payload: p(uint64(1), region(0, 4096, 0))},
		"table cut short":     {Type: frontend.SetMemTable, Payload: p(uint64(2), region(0, 4096, 0)), FDs: []int{file, file}},
		"overlap":             {Type: frontend.SetMemTable, Payload: p(uint64(2), region(0, 8192, 0), region(4096, 4096, 0)), FDs: []int{file, file}},
		"beyond its file":     {Type: frontend.AddMemReg, Payload: p(uint64(0), region(0, 8192, 1)), FDs: []int{file}},
		"region that wraps":   {Type: frontend.AddMemReg, Payload: p(uint64(0), region(math.MaxUint64, 2, 0)), FDs: []int{file}},
		"empty region":        {Type: frontend.AddMemReg, Payload: p(uint64(0), region(0, 0, 0)), FDs: []int{file}},
		"event as memory":     {Type: frontend.AddMemReg, Payload: p(uint64(0), region(0, 4096, 0)), FDs: []int{event}},
		"no such region":      {Type: frontend.RemMemReg, Payload: p(uint64(0), region(0, 4096, 0))},
		"area while running":  {Type: frontend.SetInflightFD, Payload: p(uint64(8192), uint64(0), uint64(1|8<<16)), FDs: []int{file}},
	} {
		// Told of the failure, a front end can go on. Otherwise it must not.
		vm := b.dial(frontend.Options{QueueSize: 4})
		if err := vm.Conn().Set(m.Type, m.Payload, m.FDs...); !errors.Is(err, frontend.ErrRefused) {
			t.Errorf("%s: %v", name, err)
		}
		roundTrip(t, vm)
		if must(t, vm.Conn().Send(m)); !vm.Conn().WaitHangUp(patience) {
			t.Errorf("%s: passed in silence", name)
		}
		must(t, vm.Close())
	}

	for name, raw := range map[string][]byte{
		"HTTP":        []byte("GET / HTTP/1.1\r\n\r\n"),
		"version 2":   p(getFeatures, uint32(2), uint32(0)),
		"a reply":     p(getFeatures, uint32(5), uint32(0)),
		"oversized":   p(setMemTable, uint32(1), uint32(math.MaxUint32)),
		"huge area":   p(getInflightFD, uint32(1), uint32(24), uint64(0), uint64(0), uint64(math.MaxUint64)),
		"log without": p(setLogBase, uint32(1), uint32(16), uint64(4096), uint64(0)),
	} {
		conn, err := frontend.DialConn(b.path)
		must(t, err)
		if must(t, conn.SendRaw(raw)); !conn.WaitHangUp(patience) {
			t.Errorf("%s: passed in silence", name)
		}
		must(t, conn.Close())
	}
	b.wantService()
}

// FuzzMessages sends any messages, with descriptors of the right and wrong kinds.
// Each is a type, flags, a choice of descriptors, a size and the payload.
func FuzzMessages(f *testing.F) {
	p := frontend.Payload
	word := func(r request, fd byte, fields ...any) []byte {
		return p(byte(r), byte(flagNeedReply), fd, byte(len(p(fields...))), p(fields...))
	}
	const memory, area, event, size = 1, 2, 3, 1 << 16
	ram := p(uint64(0), uint64(size), uint64(0), uint64(0))
	f.Add(p(
		word(setFeatures, 0, uint64(transportFeatures)), word(getInflightFD, 0, uint64(0), uint64(0), uint64(1|8<<16)),
		word(setInflightFD, area, uint64(size), uint64(0), uint64(1|8<<16)), word(setMemTable, memory, uint64(1), ram),
		word(setVringNum, 0, uint32(0), uint32(8)), word(setVringBase, 0, uint64(0)),
		word(setVringAddr, 0, uint32(0), uint32(1), uint64(0), uint64(0x200), uint64(0x100), uint64(0x200)),
		word(setVringCall, event, uint64(0)), word(setVringErr, event, uint64(0)), word(setVringKick, event, uint64(0)),
		word(setLogBase, area, uint64(64), uint64(size-64)), word(setVringEnable, 0, uint32(0), uint32(1)),
		word(remMemReg, 0, uint64(0), ram), word(addMemReg, memory, uint64(0), ram),
		word(getConfig, 0, uint32(0), uint32(57), uint32(0)), word(getVringBase, 0, uint64(0)),
	), p(frontend.Desc{Addr: 0x400, Len: 16, Flags: 1, Next: 1}, frontend.Desc{Addr: 0x1000, Len: 513, Flags: 2}, make([]byte, 0xe0), uint32(1<<16)))

	disk := newFakeDisk(f)
	server, err := NewServer(disk, Options{Poll: PollNever})
	must(f, err)
	// Every input gets the same files, wiped, so that the kernel need not make their pages anew.
	ramFile, areaFile := memtest.Region(f, 0, size), memtest.Region(f, 0, size)
	fds := [][]int{nil, {ramFile.FD()}, {areaFile.FD()}, {newEvent(f, unix.EFD_NONBLOCK)}, {ramFile.FD(), areaFile.FD()}}
	f.Fuzz(func(t *testing.T, script, guest []byte) {
		disk.t = t
		clear(areaFile.Bytes())
		clear(ramFile.Bytes()[copy(ramFile.Bytes(), guest):])
		_, _ = unix.Read(fds[event][0], make([]byte, 8))
		ours, theirs := socketPair(t)
		defer theirs.Close()
		ended := make(chan struct{})
		go func() { _ = server.ServeConn(context.Background(), ours); close(ended) }()
		go func() { _, _ = io.Copy(io.Discard, theirs) }()

		// Descriptors arrive with the first byte of a write, so only they need a new one.
		conn := frontend.NewConn(theirs)
		for err := error(nil); len(script) >= 4 && err == nil; {
			var batch []byte
			rights := fds[int(script[2])%len(fds)]
			for len(script) >= 4 && (batch == nil || int(script[2])%len(fds) == 0) {
				h, payload := script[:4], script[4:min(len(script), 4+int(script[3]))]
				script = script[4+len(payload):]
				for _, field := range []uint32{uint32(h[0]), uint32(h[1]) | frontend.FlagVersion, uint32(len(payload))} {
					batch = binary.NativeEndian.AppendUint32(batch, field)
				}
				batch = append(batch, payload...)
			}
			err = conn.SendRaw(batch, rights...)
		}
		_ = theirs.CloseWrite()
		<-ended
		if disk.history(); disk.started || len(disk.queues)+len(disk.regions) > 0 {
			t.Fatalf("left behind: started %v, %d queues, %d regions", disk.started, len(disk.queues), len(disk.regions))
		}
	})
}
