package vhostuser

import (
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// never is a stop timeout that no test outlasts.
const never = time.Hour

func TestAHangUpCancelsRequestsAtOnceAndLeavesThemMarked(t *testing.T) {
	b := serve(t, Options{StopTimeout: never, Poll: PollAlways}) // so that the session notices first
	vm := b.dial(frontend.Options{})
	b.disk.holdAll()
	r := post(t, vm, 0, write, 512)
	b.disk.waitOpen(1)
	vm.Disconnect()
	b.waitState(StateWaiting)
	b.wantHistory("add", "cancel 512", "remove")
	if b.disk.drains != 0 {
		t.Error("delayed requests were hurried to storage")
	}

	b.disk.holdIf(nil)
	must(t, errors.Join(vm.Reconnect(), vm.Queue(0).Await(r)))
	b.wantHistory("add", "replay 512")
}

func TestAHangUpEndsEveryWaitForRequests(t *testing.T) {
	for name, begin := range map[string]func(*backend, *frontend.VM, *frontend.Region){
		"stop":   func(_ *backend, vm *frontend.VM, _ *frontend.Region) { _ = vm.Stop() },
		"unplug": func(_ *backend, vm *frontend.VM, dimm *frontend.Region) { _ = vm.Unplug(dimm) },
		"exit":   func(b *backend, _ *frontend.VM, _ *frontend.Region) { b.end() },
	} {
		t.Run(name, func(t *testing.T) {
			// Workers that never sleep hear of the hang-up only from the session. Without
			// acknowledgements, it has messages unread.
			b := serve(t, Options{StopTimeout: never, Workers: 2, Poll: PollAlways})
			vm := b.dial(frontend.Options{Queues: 2, WithoutProtocol: frontend.ProtocolReplyAck})
			dimm, err := vm.Plug(1 << 20)
			must(t, err)
			_, err = vm.Conn().Get(frontend.GetFeatures) // the plug has arrived
			must(t, err)
			b.disk.holdIf(func(r *block.Request) bool { return r.Offset != 1024 })
			post(t, vm, 0, write, 0, dimm.Slice(0, 512))
			post(t, vm, 1, write, 512)
			must(t, vm.Queue(0).Await(post(t, vm, 0, write, 1024)))
			b.disk.waitOpen(2)

			conn := vm.Conn()
			wait, _ := background(t, func() error { begin(b, vm, dimm); return nil })
			b.waitState(StateStopping)
			must(t, conn.Close())
			b.waitState(StateWaiting)
			wait()
			if a, b := vm.Queue(0).UsedIndex(), vm.Queue(1).UsedIndex(); a != 1 || b != 0 {
				t.Errorf("canceled requests were completed: used indices %d and %d", a, b)
			}
		})
	}
}

func TestAHangUpEndsTheWaitForFences(t *testing.T) {
	b := serve(t, Options{StopTimeout: never})
	s := newScript(t, b)
	s.play(qemuRealize + "inflight? " + qemuStart + "disable features?")
	b.disk.locked(func() { b.disk.fenced, b.disk.calls = make(chan struct{}), nil })
	must(t, s.conn.Send(frontend.Message{Type: frontend.GetVringBase, Payload: frontend.Payload(uint64(0))}))
	eventually(t, "the wait to begin", func() (begun bool) {
		b.disk.locked(func() { begun = len(b.disk.calls) > 0 })
		return begun
	})
	must(t, s.conn.Close())
	b.waitLog("front end left")
	b.waitState(StateWaiting)
	b.wantCalls("settle", "stop", "detach restarting=false")
}

func TestAWorkerThatWakesAfterAHangUpFetchesNothing(t *testing.T) {
	b := serve(t, Options{StopTimeout: never, Poll: PollNever})
	s := newScript(t, b)
	s.play(qemuRealize + "inflight? " + qemuStart + "post done")
	b.disk.holdAll()
	s.play("post")
	b.disk.waitOpen(1)
	defer b.disk.stall("AddMemory", func() { s.play("plug") })()

	wake := b.disk.stall("Arm", b.disk.holdAll)
	s.play("post")
	must(t, s.conn.Close())
	wake()
	b.disk.waitOpen(0)
	b.wantHistory("add", "add", "cancel 0")
}

func TestMessagesThatOutliveTheirSenderStartNoRing(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.play(qemuRealize + "inflight? post")
	proceed := b.disk.stall("AddMemory", func() { s.play(qemuStart) })
	must(t, s.conn.Close())
	proceed()
	b.waitState(StateWaiting)
	b.wantCalls()
}

func TestAVMThatHangsUpWhileTheDiskStartsGetsNoIO(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.play(qemuRealize + "inflight? post")
	b.disk.holdAll()
	proceed := b.disk.stall("Start", func() { s.play(qemuStart) })
	must(t, s.conn.Close())
	proceed()
	b.waitState(StateWaiting)
	b.wantHistory("add", "add", "remove", "remove") // and nothing to cancel
}
