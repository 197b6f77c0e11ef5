package vhostuser

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
)

const (
	read  = frontend.TypeRead
	write = frontend.TypeWrite
)

func TestStopWaitsForRequestsAndThenForFences(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	fenced := make(chan struct{})
	b.disk.locked(func() { b.disk.fenced = fenced })
	b.disk.holdAll()
	r := post(t, vm, 0, write, 0)
	b.disk.waitOpen(1)

	wait, wantBlocked := background(t, vm.Stop)
	b.waitState(StateStopping)
	wantBlocked()
	b.disk.holdIf(nil)
	must(t, vm.Queue(0).Await(r))
	wantBlocked()
	close(fenced)
	wait()
	if base := vm.Queue(0).Base(); base != 1 || b.Stats().State != StateAttached {
		t.Errorf("base %d, %+v", base, b.Stats())
	}
}

func TestBoundedStopPutsEveryUnfinishedRequestBack(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	vm := b.dial(frontend.Options{QueueSize: 4096, MaxSegments: 1, StartIndex: 65534})
	q := vm.Queue(0)
	b.disk.holdIf(func(r *block.Request) bool { return r.Offset != 512 })
	overtaken, quick := post(t, vm, 0, write, 0), post(t, vm, 0, write, 512)
	open := []*frontend.Request{overtaken, post(t, vm, 0, write, 1024), post(t, vm, 0, read, 1536)}
	must(t, q.Await(quick))
	b.disk.waitOpen(3)

	must(t, errors.Join(vm.StartLogging(), vm.Stop()))
	if q.Base() != 65535 || q.UsedIndex() != 65535 || q.Open() != 3 {
		t.Fatalf("base %d, used index %d, %d open", q.Base(), q.UsedIndex(), q.Open())
	}
	if _, avail, _ := q.Areas(); !slices.Contains(vm.DirtyPages(), avail.Addr&^4095) {
		t.Error("the rewritten available ring is not logged")
	}
	// Another host goes by the base alone.
	destination := serve(t, Options{})
	must(t, vm.MoveTo(destination.path))
	for _, r := range open {
		must(t, q.Await(r))
	}
	if here, there := b.Stats().Ops[block.OpWrite], destination.Stats().Ops[block.OpWrite]; here.Requests != 1 || there.Requests != 2 {
		t.Errorf("writes on the source: %+v; on the destination: %+v", here, there)
	}
}

// Storage is so slow that each stop cancels requests that others have overtaken.
func TestStopsUnderLoadFailAndLoseNothing(t *testing.T) {
	b := serve(t, Options{StopTimeout: time.Millisecond, Workers: 2})
	vm := b.dial(frontend.Options{Queues: 2, QueueSize: 8, StartIndex: 65400})
	v, err := loadtest.NewVerifier(vm, loadtest.Load{Seed: 1, Depth: 8, Length: 256 << 10, MaxSize: 4096})
	must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	wait, _ := background(t, func() error { _, err := v.Run(ctx); stop(); return err })
	for range 30 {
		b.disk.holdIf(func(r *block.Request) bool { return r.Offset/512%3 == 0 })
		eventually(t, "only held requests", func() (stuck bool) {
			b.disk.locked(func() {
				open := b.disk.open()
				stuck = len(open) > 0 && !slices.ContainsFunc(open, b.disk.queues[0].ready)
			})
			return stuck || ctx.Err() != nil
		})
		must(t, vm.Stop())
		b.disk.holdIf(nil)
		before := v.Completed()
		must(t, vm.Start())
		eventually(t, "progress", func() bool { return v.Completed() > before || ctx.Err() != nil })
	}
	stop()
	wait()
	must(t, v.Check(vm))
}

func TestRingsThatStopTogetherShareOneTimeout(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	vm := b.dial(frontend.Options{Queues: 3})
	b.disk.holdAll()
	for i := range 3 {
		post(t, vm, i, read, 0)
	}
	b.disk.waitOpen(3)
	var deadlines []time.Time
	b.disk.holdIf(func(r *block.Request) bool {
		// The session is blocked in the stop while its worker runs this.
		if r.Err == nil && b.Stats().State == StateStopping {
			deadlines = append(deadlines, b.current.stopBy)
		}
		return true
	})
	must(t, vm.Stop())
	b.disk.holdIf(nil)
	if deadlines = slices.Compact(deadlines); len(deadlines) != 1 {
		t.Errorf("%d deadlines", len(deadlines))
	}
}

func TestExitIsBoundedWhileAStopWaitsForFences(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	vm := b.dial(frontend.Options{})
	b.disk.locked(func() { b.disk.fenced = make(chan struct{}) })
	stopped := make(chan error)
	go func() { stopped <- vm.Stop() }()
	b.waitState(StateStopping)
	b.end()
	if err := <-stopped; !errors.Is(err, frontend.ErrDisconnected) {
		t.Errorf("a stop with fences left must get no answer: %v", err)
	}
}

func TestTheNextProcessReplaysExactlyWhatWasOpen(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon, Workers: 2})
	vm := b.dial(frontend.Options{Queues: 3, StartIndex: 65535})
	b.disk.holdIf(func(r *block.Request) bool { return r.Offset != 512 })
	open := []*frontend.Request{post(t, vm, 0, write, 2048), post(t, vm, 0, write, 512), post(t, vm, 0, read, 1024)}
	last := post(t, vm, 2, write, 4096)
	must(t, vm.Queue(0).Await(open[1]))
	b.disk.waitOpen(3)

	b = b.successor(nil)
	if vm.Queue(0).UsedIndex() != 0 {
		t.Fatal("the exit completed a request that had not finished")
	}
	open = append(open, post(t, vm, 0, read, 8192)) // while no process is there
	must(t, vm.Reconnect())
	for _, r := range open {
		must(t, vm.Queue(0).Await(r))
	}
	must(t, vm.Queue(2).Await(last))
	b.wantHistory("add", "replay 2048", "replay 1024", "replay 4096", "recovered 1")
	if n := b.Stats().Replayed; n != 3 {
		t.Errorf("%d replays were counted", n)
	}
}

func TestAnAreaDoesNotVouchForAProcessThatServedOthers(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	vm.Disconnect()
	b.wantService()
	b = b.successor(nil)
	must(t, vm.Reconnect())
	b.wantHistory("add")
}

func TestAnotherDiskRefusesTheVM(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{WithoutProtocol: frontend.ProtocolReplyAck}) // QEMU asks for no answer here
	b = b.successor(func(d *fakeDisk) { d.info.Identity = "other" })
	must(t, vm.Reconnect())
	for _, when := range []string{"at once", "after a reboot"} {
		post(t, vm, 0, write, 0)
		if s := b.Stats(); vm.Queue(0).Wait(aWhile) && vm.Queue(0).UsedIndex() != 0 || s.State != StateRefused || s.Rings != 0 ||
			!strings.Contains(s.Problem, `"fake", not "other"`) {
			t.Fatalf("%s: %+v", when, s)
		}
		must(t, errors.Join(vm.Reset(), vm.Start()))
	}
	r := post(t, vm, 0, write, 0)
	b.successor(func(d *fakeDisk) { d.info.Identity = "fake" })
	must(t, vm.Reconnect())
	must(t, vm.Queue(0).Await(r))
}

func TestADiskThatCannotStartIsTriedAgain(t *testing.T) {
	b := serve(t, Options{})
	b.disk.locked(func() { b.disk.startErr = errors.New("locked by another") })
	vm := b.dial(frontend.Options{Stopped: true})
	if err := vm.Start(); !errors.Is(err, frontend.ErrRefused) {
		t.Fatal(err)
	}
	b.disk.locked(func() { b.disk.startErr = nil })
	must(t, vm.Reconnect())
	roundTrip(t, vm)
}

func TestResize(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	for name, event := range map[string]func(){
		"running": func() { b.disk.grow() },
		"paused":  func() { must(t, vm.Stop()); b.disk.grow(); must(t, vm.Start()) },
		"restarted": func() {
			b = b.successor(func(d *fakeDisk) { d.grow(); <-d.resized })
			must(t, vm.Reconnect())
		},
	} {
		want := 2 * vm.Config().Size
		event()
		eventually(t, "the new size, "+name, func() bool { return vm.Config().Size == want })
		_, err := vm.ReadAt(make([]byte, 512), int64(want)-512)
		must(t, err)
	}
}

func TestTheSameMemoryIsAddedOnce(t *testing.T) {
	for _, slots := range []bool{false, true} {
		b := serve(t, Options{})
		vm := b.dial(frontend.Options{MemSlots: slots, Memory: frontend.MemoryOptions{Regions: 2, OneFile: true}})
		must(t, errors.Join(vm.SendMemory(), vm.Stop(), vm.Start(), vm.Reset(), vm.Start()))
		roundTrip(t, vm)
		b.wantHistory("add", "add")
	}
}

func TestUnplugWaitsOnlyForRequestsInThatMemory(t *testing.T) {
	for _, slots := range []bool{false, true} {
		b := serve(t, Options{})
		vm := b.dial(frontend.Options{MemSlots: slots})
		dimm, err := vm.Plug(1 << 20)
		must(t, err)
		b.disk.holdAll()
		inside, outside := post(t, vm, 0, read, 0, dimm.Slice(0, 512)), post(t, vm, 0, read, 512)
		b.disk.waitOpen(2)

		wait, wantBlocked := background(t, func() error { return vm.Unplug(dimm) })
		wantBlocked()
		b.disk.holdIf(func(r *block.Request) bool { return r.Offset == 512 })
		wait()
		b.wantHistory("add", "add", "remove")
		b.disk.holdIf(nil)
		must(t, errors.Join(vm.Queue(0).Await(inside), vm.Queue(0).Await(outside)))
	}
}

// QEMU changes a region by removing and adding it, while the guest runs.
func TestRequestsSurviveARegionThatVanishesBriefly(t *testing.T) {
	for _, holdsRing := range []bool{false, true} {
		b := serve(t, Options{StopTimeout: soon})
		vm := b.dial(frontend.Options{MemSlots: true})
		region, err := vm.Plug(1 << 20)
		must(t, err)
		buffer := region.Slice(0, 512)
		if holdsRing {
			region = vm.Memory().Regions()[0]
		}
		b.disk.holdAll()
		before := post(t, vm, 0, read, 0, buffer)
		b.disk.waitOpen(1)

		must(t, vm.Conn().Set(frontend.RemMemReg, frontend.Payload(uint64(0), region.Describe())))
		b.disk.holdIf(nil)
		meanwhile := post(t, vm, 0, read, 512, buffer)
		time.Sleep(aWhile)
		must(t, vm.Conn().Set(frontend.AddMemReg, frontend.Payload(uint64(0), region.Describe()), region.FD))
		must(t, errors.Join(vm.Queue(0).Await(before), vm.Queue(0).Await(meanwhile)))
		b.wantHistory("add", "add", "cancel 0", "remove", "add")
	}
}

func TestRequestsIntoUnpluggedMemoryFail(t *testing.T) {
	for name, slots := range map[string]bool{"table": false, "slots": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			vm := serve(t, Options{}).dial(frontend.Options{MemSlots: slots})
			dimm, err := vm.Plug(1 << 20)
			must(t, errors.Join(err, vm.Unplug(dimm)))
			if err := vm.Queue(0).Await(post(t, vm, 0, read, 0, dimm.Slice(0, 512))); !errors.Is(err, frontend.StatusIOError) {
				t.Error(err)
			}
			roundTrip(t, vm)
		})
	}
}

// Whatever changes in guest memory while the log is on must be in the log.
func TestEveryWrittenPageIsLogged(t *testing.T) {
	for name, finish := range map[string]func(*backend, *frontend.VM){
		"success":     func(b *backend, _ *frontend.VM) { b.disk.holdIf(nil) },
		"failure":     func(b *backend, _ *frontend.VM) { b.disk.holdIf(scribble(errors.New("failed"), false)) },
		"handed back": func(b *backend, vm *frontend.VM) { b.disk.holdIf(scribble(nil, true)); must(t, vm.Stop()) },
	} {
		b := serve(t, Options{Serial: "serial", StopTimeout: soon})
		b.disk.locked(func() { _, _ = rand.NewChaCha8([32]byte{}).Read(b.disk.data[:1<<16]) })
		vm := b.dial(frontend.Options{Queues: 2, QueueSize: 1024, MaxSegments: 2})
		ram, written := vm.Memory().Regions()[0], alloc(t, vm, 4096)
		b.disk.holdAll()
		post(t, vm, 0, read, 0, alloc(t, vm, 16384).Slice(4000, 8192), alloc(t, vm, 512))
		post(t, vm, 0, write, 1<<20, written)
		b.disk.waitOpen(2)
		must(t, vm.StartLogging())
		if !b.Stats().Migrating {
			t.Error("Stats shows no migration")
		}
		must(t, vm.Queue(1).Submit(&frontend.Request{Type: frontend.TypeGetID, Buffers: []frontend.Buffer{alloc(t, vm, 20)}}))
		before := slices.Clone(ram.Data)
		vm.Queue(1).Kick()
		finish(b, vm)
		b.disk.waitOpen(0)
		must(t, vm.Stop())

		dirty := vm.DirtyPages()
		_, ours, _ := vm.Queue(1).Areas()
		changed := 0
		for at := 0; at < len(before); at += 4096 {
			page := ram.Addr + uint64(at)
			if page != ours.Addr&^4095 && !slices.Equal(before[at:at+4096], ram.Data[at:at+4096]) {
				if changed++; !slices.Contains(dirty, page) {
					t.Errorf("%s: page %#x changed and is not in %#x", name, page, dirty)
				}
			}
		}
		if changed < 4 || slices.Contains(dirty, written.Addr) {
			t.Errorf("%s: %d pages changed, and %#x are logged", name, changed, dirty)
		}
	}
}

func TestARestartDuringAMigrationDirtiesEverything(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	pages := len(vm.Memory().Regions()[0].Data) / 4096
	must(t, errors.Join(vm.StartLogging(), vm.Stop(), vm.Start()))
	if n := len(vm.DirtyPages()); n > 2 {
		t.Errorf("a pause dirtied %d pages", n)
	}
	b.successor(nil)
	must(t, vm.Reconnect())
	if n := len(vm.DirtyPages()); n != pages {
		t.Errorf("a restart dirtied %d of %d pages", n, pages)
	}
}

// scribble writes to a read's buffers without finishing it, as a NIC may.
func scribble(result error, hold bool) func(*block.Request) bool {
	return func(r *block.Request) bool {
		for _, s := range r.Segments {
			if r.Op == block.OpRead {
				copy(s.Data, slices.Repeat([]byte{1}, len(s.Data)))
			}
		}
		r.Err = result
		return hold
	}
}

func TestRandomLifeUnderLoad(t *testing.T) {
	for seed := range uint64(4) {
		rng := rand.New(rand.NewPCG(seed, 0))
		b := serve(t, Options{Workers: 2})
		vm := b.dial(frontend.Options{Queues: 3, QueueSize: 32, MemSlots: seed%2 == 0, StartIndex: 65000})
		v, err := loadtest.NewVerifier(vm, loadtest.Load{Seed: seed, Depth: 6, Length: 256 << 10, MaxSize: 4096})
		must(t, err)
		ctx, stop := context.WithCancel(t.Context())
		wait, _ := background(t, func() error { _, err := v.Run(ctx); stop(); return err })
		for range 25 {
			switch rng.IntN(6) {
			case 0:
				must(t, errors.Join(vm.Stop(), vm.Start()))
			case 1:
				must(t, vm.Reconnect())
			case 2:
				b = b.successor(nil)
				must(t, vm.Reconnect())
			case 3:
				dimm, err := vm.Plug(4096)
				must(t, errors.Join(err, vm.Unplug(dimm)))
			case 4:
				must(t, errors.Join(vm.StartLogging(), vm.StopLogging()))
			case 5:
				must(t, vm.Stop())
				b = b.successor(nil)
				must(t, errors.Join(vm.Reconnect(), vm.Start()))
			}
			before := v.Completed()
			eventually(t, "progress", func() bool { return v.Completed() > before || ctx.Err() != nil })
		}
		stop()
		wait()
		must(t, v.Check(vm))
	}
}
