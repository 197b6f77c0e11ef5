package vhostuser

import (
	"errors"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

func TestAVMIsAttachedOnceFromItsFirstStartUntilItLeaves(t *testing.T) {
	b := serve(t, Options{ReadOnly: true})
	vm := b.dial(frontend.Options{Stopped: true})
	b.wantCalls()
	must(t, errors.Join(vm.Start(), vm.Stop(), vm.Start()))
	b.wantCalls("attach resumed=false run=0", "start", "settle", "stop", "start")

	var client block.Client
	if b.disk.locked(func() { client = *b.disk.client }); !client.ReadOnly || client.Gone() {
		t.Errorf("read-only %v, gone %v", client.ReadOnly, client.Gone())
	}
	if vm.Disconnect(); !client.Gone() {
		t.Error("the hang-up does not show")
	}
	b.waitState(StateWaiting)
	b.wantCalls("detach restarting=false", "stop")
}

func TestAVMThatNeverStartsIsNeverAttached(t *testing.T) {
	b := serve(t, Options{})
	b.dial(frontend.Options{Stopped: true})
	b.end()
	b.wantCalls()
}

func TestARestartHandsTheVMToTheNextProcess(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	next := b.successor(nil)
	b.wantCalls("attach resumed=false run=0", "start", "detach restarting=true", "stop")
	must(t, vm.Reconnect())
	next.wantCalls("attach resumed=true run=1", "start")
}

func TestTheFirstInflightAreaDescribesTheVM(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.protocol = protocolFeatures
	s.play(qemuRealize + "inflight? " + qemuStart + qemuStop)
	b = b.successor(nil)
	s.connect(b)
	s.play(qemuRealize + "features inflight features?")
	s.play("inflight? " + qemuStart + "features?") // the guest has reset the device
	b.wantCalls("attach resumed=true run=1", "start")
}

func TestAVMThatLeavesDuringTheExitDoesNotWaitForARestart(t *testing.T) {
	b := serve(t, Options{})
	vm := b.dial(frontend.Options{})
	b.disk.holdAll()
	post(t, vm, 0, write, 0)
	b.disk.waitOpen(1)
	wait, _ := background(t, func() error { b.end(); return nil })
	b.waitState(StateStopping)
	vm.Disconnect()
	b.disk.holdIf(nil)
	wait()
	b.wantCalls("attach resumed=false run=0", "start", "detach restarting=false", "stop")
}

func TestTheTokenOutlivesAResetAndARestart(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.protocol = protocolFeatures
	s.play(qemuRealize + "inflight? " + qemuStart + "features?")
	b.disk.locked(func() { b.disk.client.SetToken(7) })
	s.play(qemuStop + "inflight? " + qemuStart + "features?") // the guest has reset the device
	b = b.successor(nil)
	s.connect(b)
	s.play(qemuRealize + qemuStart + "features?")
	b.disk.locked(func() {
		if b.disk.client == nil || b.disk.client.Token != 7 {
			t.Errorf("the VM is %+v", b.disk.client)
		}
	})
}

func TestAVMWhoseRingsHaveMovedHasMigrated(t *testing.T) {
	for _, index := range []uint16{0, 5} {
		b := serve(t, Options{})
		roundTrip(t, b.dial(frontend.Options{StartIndex: index}))
		b.disk.locked(func() {
			if b.disk.client.Migrated != (index != 0) {
				t.Errorf("from index %d: %+v", index, b.disk.client)
			}
		})
	}
}
