package vhostuser

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

func serveWithPeerFile(t *testing.T) *backend {
	path := socketPath(t)
	return serveAt(t, path, newFakeDisk(t), Options{PeerFile: path + ".vm"})
}

func (b *backend) waitProblem(text string) (stats Stats) {
	b.t.Helper()
	eventually(b.t, "the problem: "+text, func() bool { stats = b.Stats(); return strings.Contains(stats.Problem, text) })
	if stats.ProblemSince.IsZero() || stats.ProblemSince.After(time.Now()) {
		b.t.Errorf("the problem began at %v", stats.ProblemSince)
	}
	return stats
}

func (b *backend) wantNoProblem() {
	b.t.Helper()
	if stats := b.Stats(); stats.Problem != "" || !stats.ProblemSince.IsZero() {
		b.t.Errorf("since %v: %s", stats.ProblemSince, stats.Problem)
	}
}

func TestAFailedStartIsReportedThroughEveryRetry(t *testing.T) {
	for name, without := range map[string]uint64{"refused": 0, "dropped": frontend.ProtocolReplyAck} {
		t.Run(name, func(t *testing.T) {
			const cause = "ring 0 could not start: no room"
			b := serveWithPeerFile(t)
			b.disk.locked(func() { b.disk.startErr = errors.New("no room") })
			vm := b.dial(frontend.Options{Stopped: true, WithoutProtocol: without})
			if vm.Start() == nil {
				t.Fatal("it started")
			}
			first := b.waitProblem(cause)
			_ = vm.Stop() // as QEMU 10 does, if it is still connected
			vm.Disconnect()
			b.waitState(StateWaiting)

			conn, err := frontend.DialConn(b.path)
			must(t, err)
			must(t, conn.Set(frontend.SetVringCall, frontend.Payload(uint64(ringNoFD))))
			_, err = conn.Call(frontend.GetFeatures, nil)
			must(t, err)
			if next := b.Stats(); next.Problem != cause || !next.ProblemSince.Equal(first.ProblemSince) {
				t.Errorf("in the next attempt: %+v", next)
			}
			must(t, conn.Close())

			b.disk.locked(func() { b.disk.startErr = nil })
			must(t, errors.Join(vm.Reconnect(), vm.Start()))
			b.wantNoProblem()
		})
	}
}

func TestOneRingThatCannotStartIsReportedBesideOneThatRuns(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.play(qemuRealize + "features add")
	p := frontend.Payload
	desc, _, _ := s.vm.Queue(0).Areas()
	odd := hostAddr(desc) + 1
	must(t, errors.Join(
		s.conn.Set(frontend.SetVringNum, p(uint32(3), uint32(8))),
		s.conn.Set(frontend.SetVringAddr, p(uint64(3), odd, odd, odd, uint64(0))),
		s.conn.Set(frontend.SetVringKick, p(uint64(3)), newEvent(t, 0))))
	s.play("enable3 num base addr kick enable post done features?")
	b.waitProblem("ring 3 could not start")
	s.get(frontend.GetVringBase, p(uint64(3)))
	b.wantNoProblem()
}

func TestARefusedSetUpIsReportedWithItsOwnCause(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	s.play(qemuRealize + "ack features")
	if err := s.conn.Set(frontend.AddMemReg, frontend.Payload(uint64(0), s.vm.Memory().Regions()[0].Describe())); !errors.Is(err, frontend.ErrRefused) {
		t.Fatal(err)
	}
	s.play("num base addr kick enable")
	b.waitProblem("ADD_MEM_REG failed")
	s.play("add post done")
	b.wantNoProblem()
}

func TestAVMThatDoesNotReconnectIsReported(t *testing.T) {
	t.Parallel()
	b := serveWithPeerFile(t)
	vm := b.dial(frontend.Options{})
	b = b.successor(nil).successor(nil) // one that never saw the VM passes the word on
	b.waitProblem("has not reconnected")

	silent, err := frontend.DialConn(b.path)
	must(t, err)
	b.waitProblem("pause and resume it")
	must(t, silent.Close())
	b.waitProblem("has not reconnected")

	must(t, vm.Reconnect())
	b.wantNoProblem()
	must(t, vm.Close())
	b.waitState(StateWaiting)
	b.wantNoProblem()
	if _, err := os.Lstat(b.options.PeerFile); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the file of a VM that has left: %v", err)
	}
}

func TestAnAbsenceEndsWithItsProcessOrItsFile(t *testing.T) {
	child := exec.Command("sleep", "60")
	must(t, child.Start())
	t.Cleanup(func() { _ = child.Process.Kill(); _ = child.Wait() })
	file := peerFile(t.TempDir() + "/vm")
	stands := func(change func(*process)) bool {
		a := absence{peerRecord: peerRecord{process: identify(child.Process.Pid)}, file: file}
		change(&a.process)
		must(t, file.store(a.peerRecord))
		if !a.stands() {
			return false
		}
		if file.remove(); a.stands() {
			t.Error("it outlasts its file")
		}
		return true
	}
	if !stands(func(*process) {}) {
		t.Error("a VM that lives is not expected")
	}
	if stands(func(p *process) { p.Started = "1" }) || stands(func(p *process) { p.Boot = "earlier" }) || stands(func(p *process) { p.PID = -1 }) {
		t.Error("another process is taken for the VM")
	}
	must(t, child.Process.Kill())
	eventually(t, "a VM that has exited to be given up", func() bool { return !stands(func(*process) {}) })
}

func TestABadPeerFileCostsNoService(t *testing.T) {
	for name, plant := range map[string]func(path, other string) error{
		"nonsense": func(path, _ string) error { return os.WriteFile(path, []byte(`{"pid":"`), 0o600) },
		"a FIFO":   func(path, _ string) error { return unix.Mkfifo(path, 0o600) },
		"a folder": func(path, _ string) error { return os.Mkdir(path, 0o700) },
		"links": func(path, other string) error {
			return errors.Join(os.Symlink(other, path), os.Symlink(other, path+".new"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			path := socketPath(t)
			must(t, plant(path+".vm", path+".other"))
			b := serveAt(t, path, newFakeDisk(t), Options{PeerFile: path + ".vm"})
			b.wantService()
			b.wantNoProblem()
			if _, err := os.Lstat(path + ".other"); err == nil {
				t.Error("a link was followed")
			}
		})
	}
}
