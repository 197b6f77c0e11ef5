package vhostuser

import (
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

const (
	cloudHypervisorConnect = "owner features? protocol? protocol ack queues? config60? "
	cloudHypervisorStart   = "features table num inflight? inflight addr base call kick enable "
)

func newCloudHypervisor(t *testing.T, b *backend) *script {
	s := newScript(t, b)
	s.protocol = protocolFeatures &^ protocolBackendReq
	s.play(cloudHypervisorConnect + cloudHypervisorStart + "post done")
	return s
}

// wantTransfer saves or loads a state through a socket pair, as cloud-hypervisor does.
func (s *script) wantTransfer(direction uint32, state string, result uint64) {
	s.t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must(s.t, err)
	ours := os.NewFile(uintptr(pair[0]), "state")
	must(s.t, ours.SetDeadline(time.Now().Add(patience)))
	reply, err := s.conn.Call(frontend.SetDeviceStateFD, frontend.Payload(direction, uint32(0)), pair[1])
	must(s.t, err)
	must(s.t, unix.Close(pair[1]))
	if got := wire.Uint64(reply.Payload); got != 0x100 {
		s.t.Fatalf("the transfer is answered with %#x", got)
	}
	if direction == transferLoad {
		_, err = ours.WriteString(state)
		must(s.t, err)
	} else if got, err := io.ReadAll(ours); err != nil || string(got) != state {
		s.t.Fatalf("saved %q: %v", got, err)
	}
	must(s.t, ours.Close())
	if got := wire.Uint64(s.get(frontend.CheckDeviceState, nil).Payload); got != result {
		s.t.Fatalf("the check is answered with %d, want %d", got, result)
	}
}

func TestDisablingARingWaitsForAllThatWasPosted(t *testing.T) {
	b := serve(t, Options{Poll: PollNever})
	s := newCloudHypervisor(t, b)
	b.disk.holdAll()
	s.play("post")
	b.disk.waitOpen(1)
	time.Sleep(aWhile) // a worker that is not asleep yet only makes the test easier
	for range fetchBatch / 2 {
		post(t, s.vm, 0, read, 0) // with no kick that reaches the backend
	}
	wait, wantBlocked := background(t, func() error { return s.conn.Set(frontend.SetVringEnable, frontend.Payload(uint64(0))) })
	b.waitState(StateStopping)
	wantBlocked()
	b.disk.holdIf(nil)
	wait()
	if q := s.vm.Queue(0); q.UsedIndex() != q.AvailIndex() {
		t.Errorf("paused with the available index at %d and the used one at %d", q.AvailIndex(), q.UsedIndex())
	}
}

func TestAPauseWithStorageDownFailsNoRequest(t *testing.T) {
	for _, restart := range []bool{false, true} {
		b := serve(t, Options{StopTimeout: soon})
		s := newCloudHypervisor(t, b)
		b.disk.holdAll()
		s.play("post disable")
		b.wantHistory("add", "add", "cancel 0")
		b.disk.holdIf(nil)
		s.play("idle")
		if !restart {
			s.play("enable done")
			continue
		}
		s.connect(b.successor(nil))
		s.base = uint32(s.vm.Queue(0).AvailIndex())
		s.play("owner features? protocol ack features table num inflight addr base call kick enable done")
	}
}

func TestCloudHypervisorMovesWithItsOpenRequests(t *testing.T) {
	b := serve(t, Options{StopTimeout: soon})
	s := newCloudHypervisor(t, b)
	if offered := wire.Uint64(s.get(frontend.GetProtocolFeatures, nil).Payload); offered&(1<<19) == 0 {
		t.Fatalf("without DEVICE_STATE in %#x, it would not ask for the ring's position", offered)
	}
	b.disk.holdAll()
	s.play("post post disable base? save")
	s.connect(serve(t, Options{}))
	s.play("owner features? protocol ack load " + cloudHypervisorStart + "done done")
}

func TestOnlyAnEmptyStateIsLoaded(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.wantTransfer(transferLoad, "another backend's", 1)
	b.waitLog("another kind of backend")
	s.play("load")

	reply, err := s.conn.Call(frontend.SetDeviceStateFD, frontend.Payload(uint32(transferSave), uint32(1)), s.kick)
	if must(t, err); wire.Uint64(reply.Payload) != 0x101 {
		t.Errorf("an unknown phase is answered with %v", reply.Payload)
	}
}

func TestDisablingARingTakesAllThatWasPosted(t *testing.T) {
	b := serve(t, Options{Poll: PollNever})
	s := newCloudHypervisor(t, b)
	b.disk.holdAll()
	s.play("post")
	b.disk.waitOpen(1)
	time.Sleep(aWhile)
	for range 100 {
		post(t, s.vm, 0, read, 0)
	}
	wait, wantBlocked := background(t, func() error { return s.conn.Set(frontend.SetVringEnable, frontend.Payload(uint64(0))) })
	b.waitState(StateStopping)
	wantBlocked()
	b.disk.holdIf(nil)
	wait()
	if q := s.vm.Queue(0); q.UsedIndex() != q.AvailIndex() {
		t.Errorf("paused with the available index at %d and the used one at %d", q.AvailIndex(), q.UsedIndex())
	}
}
