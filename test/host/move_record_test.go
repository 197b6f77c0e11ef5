//go:build e2e

package host

import (
	"bytes"
	"os"
	"syscall"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func isMarkWrite(c *faketarget.Call) bool {
	return isFakeWrite(c) && bytes.HasPrefix(c.Data, []byte("vhost-blk-rdma mark"))
}

func TestANewVMFollowsTheRecordOnlyIfTheMarksAgree(t *testing.T) {
	first, second := newReservableStorage(t), newSecondStorage(t, nil)
	moveAndLeave := func(s *rig.Sidecar, to *fakeStorage) {
		d := faultrig.Attach(t, s)
		rig.Command(t, "move", d.Socket, "--target", to.url(), "--force")
		d.Must(d.VM.Close())
		d.Until("the VM to leave", func(s control.Status) bool { return !s.FrontEnd.Attached })
		d.Stop()
	}
	here := rig.StartSidecar(t, first.flags()...)
	wantServed := func(want *fakeStorage) {
		t.Helper()
		if here.Start(); here.Status().Text("target") != want.url() {
			t.Fatalf("the sidecar serves %s", here.Status().Text("target"))
		}
		here.Stop()
	}
	moveAndLeave(here, second)
	wantServed(second)

	elsewhere := rig.NewSidecar(t, second.flags()...)
	elsewhere.LockDir = rig.Dir(t)
	elsewhere.Start()
	moveAndLeave(elsewhere, first)
	mark := second.read(0)
	second.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(0, faultrig.Filled('t')) }) // another tenant's now
	here.WantRefusal(1, "no mark confirms that.*delete .*move")
	second.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(0, mark) })
	wantServed(first)
}

func TestTheRecordKnowsPathsThatWereReloaded(t *testing.T) {
	from, to := newFakeStorage(t, 2, nil), newSecondStorage(t, nil)
	d := faultrig.Attach(t, rig.StartSections(t, []string{from.url()}, "--fence-time", "300ms"))
	d.Must(os.WriteFile(d.Config, []byte("[disk d0]\ntarget = "+from.ports[1].URL()+"\n"), 0o600))
	d.Signal(syscall.SIGHUP)
	d.WaitLog("reload")
	rig.Command(t, "move", d.Socket, "--target", to.url(), "--no-wait")
	d.Until("the move", func(s control.Status) bool { return s.Jobs[0].State == control.JobDone })
	d.Restart()
	if d.Write(2, 'a'); to.read(2)[0] != 'a' {
		t.Error("the write is not on the new volume")
	}
}

func TestAnUpgradeWaitsForTheSwitchOver(t *testing.T) {
	from, to := newReservableStorage(t), newSecondStorage(t, nil)
	d := from.start("--fence-time", "300ms")
	held := from.Hold(isMarkWrite)
	rig.Command(t, "move", d.Socket, "--target", to.url(), "--no-wait")
	from.await(held)
	old := d.Process
	old.Signal(syscall.SIGTERM)
	rig.Eventually(t, "the socket to be free", func() bool { _, err := os.Stat(d.Socket); return err != nil })
	d.Launch()
	d.WaitLog("waiting for another process")
	held.Release()
	old.Wait()
	if d.Write(2, 'a'); to.read(2)[0] != 'a' {
		t.Error("the write is not on the new volume")
	}
}

func TestAReaderThatStartsLaterRefusesTheOldVolume(t *testing.T) {
	from := newFakeStorage(t, 1, nil)
	d, reader := from.start(), rig.StartSidecar(t, from.flags("--read-only")...)
	rig.Command(t, "move", d.Socket, "--target", newSecondStorage(t, nil).url())
	if vm, err := frontend.Dial(reader.Socket, frontend.Options{Timeout: rig.Patience}); err == nil {
		vm.Close()
		t.Fatal("the VM has started")
	}
	reader.WaitLog("moved away")
}
