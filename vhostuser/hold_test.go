package vhostuser

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// heldVM has reconnected with logging on. Its first ring has a write that is older
// than a completed one, a newer one, and one that no process has seen.
func heldVM(t *testing.T) (*backend, *frontend.VM, []*frontend.Request) {
	t.Helper()
	b := serve(t, Options{StopTimeout: soon})
	vm := b.dial(frontend.Options{Queues: 2, QueueSize: 4096, MaxSegments: 1, StartIndex: 65534})
	b.disk.holdIf(func(r *block.Request) bool { return r.Offset != 512 })
	open := []*frontend.Request{post(t, vm, 0, write, 0)}
	must(t, vm.Queue(0).Await(post(t, vm, 0, write, 512)))
	open = append(open, post(t, vm, 0, write, 1024))
	b.disk.waitOpen(2)
	must(t, vm.StartLogging())

	b = b.successor(nil)
	open = append(open, post(t, vm, 0, write, 1536))
	must(t, vm.Reconnect())
	b.wantHeld()
	return b, vm, open
}

func (b *backend) wantHeld() {
	b.t.Helper()
	time.Sleep(aWhile)
	if s := b.Stats(); s.State != StateHeld || !strings.Contains(s.Problem, "migrated away") {
		b.t.Fatalf("the rings are not held: %+v", s)
	}
	b.wantCalls()
}

func TestRingsAreHeldUntilTheVMIsKnownToBeHere(t *testing.T) {
	for name, prove := range map[string]func(*frontend.VM){
		"a request on any ring": func(vm *frontend.VM) { post(t, vm, 1, read, 0) },
		"logging ends":          func(vm *frontend.VM) { must(t, vm.StopLogging()) },
	} {
		t.Run(name, func(t *testing.T) {
			b, vm, open := heldVM(t)
			prove(vm)
			b.waitState(StateRunning)
			for _, r := range open {
				must(t, vm.Queue(0).Await(r))
			}
			b.wantCalls("attach resumed=true run=1", "start")
			b.wantHistory("add", "replay 0", "replay 1024", "recovered 1")
			if problem := b.Stats().Problem; problem != "" {
				t.Error(problem)
			}
		})
	}
}

func TestAKickLeavesRingsHeld(t *testing.T) {
	b, vm, _ := heldVM(t)
	vm.Queue(0).Notify()
	b.wantHeld()
	vm.Disconnect()
	b.waitState(StateWaiting)
	b.wantCalls()
}

func TestABriefGapInLoggingLeavesRingsHeld(t *testing.T) {
	t.Parallel()
	b, vm, _ := heldVM(t)
	must(t, errors.Join(vm.StopLogging(), vm.StartLogging()))
	time.Sleep(logGap)
	b.wantHeld()
}

func TestAProcessThatOnlyHeldRingsLeavesTheAreaAsItWas(t *testing.T) {
	b, vm, _ := heldVM(t)
	next := b.successor(nil)
	b.wantCalls()
	must(t, vm.Reconnect())
	post(t, vm, 1, read, 0)
	next.waitState(StateRunning)
	next.wantCalls("attach resumed=true run=1", "start")
	next.wantHistory("add", "replay 0", "replay 1024", "recovered 1")
}

func TestStoppingHeldRingsPutsEveryRequestBackAndWaitsForFences(t *testing.T) {
	b, vm, open := heldVM(t)
	vm.DirtyPages()
	fenced := make(chan struct{})
	b.disk.locked(func() { b.disk.fenced = fenced })
	wait, wantBlocked := background(t, vm.Stop)
	b.waitState(StateStopping)
	wantBlocked()
	close(fenced)
	wait()
	b.wantCalls("attach resumed=true run=1", "settle")
	b.wantHistory("add")

	_, avail, _ := vm.Queue(0).Areas()
	if dirty := vm.DirtyPages(); !slices.Contains(dirty, avail.Addr&^4095) {
		t.Errorf("the available ring at %#x was rewritten, and is not in %#x", avail.Addr, dirty)
	}
	destination := serve(t, Options{})
	must(t, vm.MoveTo(destination.path))
	for _, r := range open {
		must(t, vm.Queue(0).Await(r))
	}
	if n := destination.Stats().Ops[block.OpWrite].Requests; n != 3 {
		t.Errorf("the destination served %d writes", n)
	}
}

func TestAStopDoesNotEndTheHold(t *testing.T) {
	b, vm, open := heldVM(t)
	must(t, errors.Join(vm.Stop(), vm.Start()))
	b.wantCalls("attach resumed=true run=1", "settle")
	b.wantHeld()
	post(t, vm, 1, read, 0)
	for _, r := range open {
		must(t, vm.Queue(0).Await(r))
	}
}

func TestAHeldRingGetsTheInterruptThatItMayHaveMissed(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.features |= featureLogAll
	s.play(qemuRealize + "inflight? " + qemuStart + "interrupt features?")
	b.wantHeld()
}

func TestHeldRingsAreNotStoppedForAVMThatHasHungUp(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.features |= featureLogAll
	s.play(qemuRealize + "inflight? " + qemuStart + "features?")
	proceed := b.disk.stall("Info", func() { s.play("features disown") })
	must(t, s.conn.Close())
	proceed()
	b.waitState(StateWaiting)
	b.wantCalls()
}

func TestAConnectionThatStartsWithLoggingDirtiesEverything(t *testing.T) {
	for name, words := range map[string]string{
		"log first": "log enable features?",
		"log last":  "enable log",
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, serve(t, Options{}))
			s.features |= featureLogAll
			s.play(qemuRealize + "inflight? features inflight add num base addr kick " + words)
			var first [1]byte
			_, err := unix.Pread(s.log, first[:], int64(s.vm.Memory().Regions()[0].Addr/4096/8))
			if must(t, err); first[0] != 0xff {
				t.Errorf("the log starts with %#x", first[0])
			}
		})
	}
}
