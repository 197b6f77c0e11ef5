package loadtest

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/backendtest"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dial(t testing.TB, socket string, o frontend.Options) *frontend.VM {
	t.Helper()
	vm, err := frontend.Dial(socket, o)
	check(t, err)
	t.Cleanup(func() { check(t, vm.Close()) })
	return vm
}

// quick is a small load that still has every kind of request.
var quick = Load{Requests: 400, Depth: 4, MaxSize: 16 << 10, Length: 128 << 10}

func small(regions int) frontend.MemoryOptions {
	return frontend.MemoryOptions{Size: 4 << 20, Regions: regions}
}

func TestVerifierPassesAGoodDisk(t *testing.T) {
	for name, o := range map[string]frontend.Options{
		"defaults":  {Memory: small(1)},
		"plain":     {Memory: small(8), Without: frontend.FeatureIndirect | frontend.FeatureEventIdx, WithoutProtocol: frontend.ProtocolReplyAck, QueueSize: 8},
		"many":      {Memory: small(100), Queues: 3, StartIndex: 65500},
		"one file":  {Memory: frontend.MemoryOptions{Size: 4 << 20, Regions: 4, OneFile: true}, MemSlots: true},
		"one piece": {Memory: small(1), MaxSegments: 1},
	} {
		t.Run(name, func(t *testing.T) {
			load := quick
			load.PunchEvery = 20
			r, err := Verify(t.Context(), dial(t, backendtest.Serve(t, backendtest.Execute).Socket, o), load)
			check(t, err)
			if r.Requests != load.Requests+8 || min(r.Reads, r.Flushes, r.Discards, r.Zeroes, r.Punches) == 0 || r.BytesChecked < r.BytesRead/2 {
				t.Errorf("got %+v", r)
			}
		})
	}
}

func TestVerifierCatchesEachFault(t *testing.T) {
	last := func(r *block.Request) []byte { return r.Segments[len(r.Segments)-1].Data }
	for name, c := range map[string]struct {
		op    block.Op
		fault backendtest.Handler
	}{
		"lost write":  {block.OpWrite, func([]byte, *block.Request) error { return nil }},
		"lost zeroes": {block.OpWriteZeroes, func([]byte, *block.Request) error { return nil }},
		"empty read":  {block.OpRead, func([]byte, *block.Request) error { return nil }},
		"misplaced write": {block.OpWrite, func(disk []byte, r *block.Request) error {
			return backendtest.Execute(disk[frontend.SectorSize:], r)
		}},
		"wide discard": {block.OpDiscard, func(disk []byte, r *block.Request) error {
			clear(disk[r.Offset:][:r.Length+frontend.SectorSize])
			return nil
		}},
		"one wrong bit": {block.OpRead, func(disk []byte, r *block.Request) error {
			defer func() { last(r)[len(last(r))-1] ^= 1 }()
			return backendtest.Execute(disk, r)
		}},
		"changed source": {block.OpWrite, func(disk []byte, r *block.Request) error {
			defer func() { last(r)[0] ^= 1 }()
			return backendtest.Execute(disk, r)
		}},
		"overrun": {block.OpRead, func(disk []byte, r *block.Request) error {
			last(r)[:len(last(r))+1][len(last(r))] = 0
			return backendtest.Execute(disk, r)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			backend := backendtest.Serve(t, func(disk []byte, r *block.Request) error {
				if r.Op == c.op {
					return c.fault(disk, r)
				}
				return backendtest.Execute(disk, r)
			})
			if _, err := Verify(t.Context(), dial(t, backend.Socket, frontend.Options{Memory: small(1)}), quick); !errors.Is(err, ErrCorrupt) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestVerifierCountsErrorsOnlyWhenAsked(t *testing.T) {
	var failed atomic.Uint64
	backend := backendtest.Serve(t, func(disk []byte, r *block.Request) error {
		if r.Length == 3*frontend.SectorSize {
			failed.Add(1)
			return errors.New("injected")
		}
		return backendtest.Execute(disk, r)
	})
	vm, load := dial(t, backend.Socket, frontend.Options{}), quick
	load.AllowErrors = true
	if r, err := Verify(t.Context(), vm, load); err != nil || r.Errors == 0 || r.Errors != failed.Load() {
		t.Errorf("%d of %d errors were counted, with %v", r.Errors, failed.Load(), err)
	}
	if _, err := Verify(t.Context(), vm, quick); !errors.Is(err, frontend.StatusIOError) {
		t.Errorf("got %v", err)
	}
}

func TestBuffersTakeEveryShape(t *testing.T) {
	var crossing, neighbours, apart, unaligned atomic.Bool
	backend := backendtest.Serve(t, func(disk []byte, r *block.Request) error {
		for i, s := range r.Segments {
			unaligned.CompareAndSwap(false, s.Offset%2 != 0)
			if i > 0 {
				before := r.Segments[i-1]
				end := before.Offset + uint64(len(before.Data))
				crossing.CompareAndSwap(false, end == before.Region.Size && s.Offset == 0)
				neighbours.CompareAndSwap(false, s.Region == before.Region && s.Offset == end)
				apart.CompareAndSwap(false, s.Region == before.Region && s.Offset < before.Offset)
			}
		}
		return backendtest.Execute(disk, r)
	})
	_, err := Verify(t.Context(), dial(t, backend.Socket, frontend.Options{Memory: small(4)}), quick)
	check(t, err)
	if !crossing.Load() || !neighbours.Load() || !apart.Load() || !unaligned.Load() {
		t.Errorf("across regions %v, neighbours %v, backwards %v, at odd bytes %v", crossing.Load(), neighbours.Load(), apart.Load(), unaligned.Load())
	}
}

func TestLoadSurvivesTheLifeOfTheVM(t *testing.T) {
	backend := backendtest.Serve(t, backendtest.Execute)
	vm := dial(t, backend.Socket, frontend.Options{Memory: small(2), Queues: 2, Reconnect: true})
	load := quick
	load.Requests = 0
	v, err := NewVerifier(vm, load)
	check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var report Report
	var runErr error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		report, runErr = v.Run(ctx)
		cancel()
	}()
	defer func() { cancel(); <-ended }()

	const pause = 30 * time.Millisecond
	var region *frontend.Region
	for _, step := range []func() error{
		func() (err error) { region, err = vm.Plug(1 << 20); return err },
		func() error { err := vm.Stop(); time.Sleep(pause); return errors.Join(err, vm.Start()) },
		func() error { backend.Stop(); backend.Start(); return nil },
		vm.StartLogging, vm.StopLogging,
		func() error { return vm.Unplug(region) },
		vm.Reconnect,
	} {
		check(t, step())
		for goal := v.Completed() + 50; v.Completed() < goal && ctx.Err() == nil; {
			time.Sleep(time.Millisecond)
		}
	}
	cancel()
	<-ended
	check(t, errors.Join(runErr, v.Check(vm)))
	if report.LongestPause == 0 || vm.Reconnects() < 2 {
		t.Errorf("%d reconnects, and a longest pause of %v", vm.Reconnects(), report.LongestPause)
	}
}

func TestLostRequestsAreCaught(t *testing.T) {
	vm := dial(t, backendtest.Serve(t, backendtest.Execute).Socket, frontend.Options{Timeout: time.Second})
	check(t, vm.Stop())
	if _, err := Verify(t.Context(), vm, quick); !errors.Is(err, frontend.ErrTimeout) || !strings.Contains(err.Error(), "4 open") {
		t.Errorf("lost requests: %v", err)
	}
}

func TestLoadWithContentsOnlyReads(t *testing.T) {
	var changes atomic.Uint64
	backend := backendtest.Serve(t, func(disk []byte, r *block.Request) error {
		if r.Op != block.OpRead {
			changes.Add(1)
		}
		return backendtest.Execute(disk, r)
	})
	vm, load := dial(t, backend.Socket, frontend.Options{}), quick
	v, err := NewVerifier(vm, load)
	check(t, err)
	_, err = v.Run(t.Context())
	check(t, err)
	changes.Store(0)
	r, err := v.Reread(t.Context())
	check(t, err)

	load.Offset, load.Contents = 4096, make([]byte, 64<<10)
	load.Arena, err = vm.Memory().Alloc(1<<20, pageSize)
	check(t, err)
	_, err = vm.ReadAt(load.Contents, 4096)
	check(t, err)
	again, err := Verify(t.Context(), vm, load)
	if err != nil || changes.Load() > 0 || r.BytesChecked == 0 || again.BytesChecked != again.BytesRead {
		t.Errorf("%v, after %d changes: %+v, then %+v", err, changes.Load(), r, again)
	}
	load.Contents[5000] ^= 1
	if _, err := Verify(t.Context(), vm, load); !errors.Is(err, ErrCorrupt) || !strings.Contains(err.Error(), "sector 17 differs from byte 392") {
		t.Errorf("got %v", err)
	}
}

func TestLoadCanEndOnHangUp(t *testing.T) {
	load := quick
	load.EndOnHangUp = true
	for want, stop := range map[error]func(*frontend.VM){
		frontend.ErrDisconnected: (*frontend.VM).Disconnect,
		frontend.ErrTimeout:      func(*frontend.VM) {},
	} {
		vm := dial(t, backendtest.Serve(t, backendtest.Execute).Socket, frontend.Options{Timeout: time.Second})
		check(t, vm.Stop())
		stop(vm)
		if _, err := Verify(t.Context(), vm, load); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}
