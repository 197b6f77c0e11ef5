package nvmedisk_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/statelock"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvmedisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

const size = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting until " + what)
		}
	}
}

// target is a volume with reservations behind two TCP ports, and this host's files for it.
type target struct {
	*faketarget.Server
	t       *testing.T
	ports   []*faketarget.Listener
	urls    []string
	state   string
	options nvmedisk.Options
}

func newTarget(t *testing.T) *target {
	subsystem, id := faketarget.New("nqn.2026-01.test:disk"), uuid.New()
	subsystem.AddNamespace(faketarget.Namespace{Size: size, UUID: id, Reservations: true})
	subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: size, UUID: uuid.New()})
	s := &target{
		Server: faketarget.Serve(t, subsystem, faketarget.Framing{}), t: t, state: filepath.Join(t.TempDir(), "disk.state"),
		options: nvmedisk.Options{NVMe: nvme.Options{LockDir: t.TempDir(), ReconnectDelay: 20 * time.Millisecond}},
	}
	for range 2 {
		port := s.Listen()
		s.ports, s.urls = append(s.ports, port), append(s.urls, port.URL()+"/uuid."+id.String())
	}
	return s
}

// ReadAt reads what would survive a power loss.
func (s *target) ReadAt(p []byte, offset int64) (int, error) {
	s.Do(func(sub *faketarget.Subsystem) { copy(p, sub.Namespace(1).ReadDurable(uint64(offset), len(p))) })
	return len(p), nil
}

func (s *target) reserved() (held bool) {
	s.Do(func(sub *faketarget.Subsystem) { _, held = sub.Namespace(1).Holder() })
	return held
}

func (s *target) open(state string) *nvmedisk.Disk {
	s.t.Helper()
	disk, err := nvmedisk.Open(s.t.Context(), s.urls, state, s.options)
	must(s.t, err)
	s.t.Cleanup(func() { must(s.t, disk.Close()) })
	return disk
}

// openBriefly returns the error of an Open that must not succeed at once.
func (s *target) openBriefly() error {
	ctx, cancel := context.WithTimeout(s.t.Context(), 100*time.Millisecond)
	defer cancel()
	disk, err := nvmedisk.Open(ctx, s.urls, s.state, s.options)
	if err == nil {
		must(s.t, disk.Close())
	}
	return err
}

func (s *target) stateIsLocked() bool {
	_, err := os.Stat(s.state + statelock.Suffix)
	return err == nil
}

func serve(t *testing.T, disk *nvmedisk.Disk) (vm *frontend.VM, stop func()) {
	socket := servetest.Socket(t)
	stop = servetest.ServeDevice(t, disk, socket)
	return servetest.Attach(t, socket), stop
}

func verify(t *testing.T, vm *frontend.VM, requests uint64, volume io.ReaderAt) {
	t.Helper()
	load, err := loadtest.NewVerifier(vm, loadtest.Load{Requests: requests, Length: size / 4, Depth: 4})
	must(t, err)
	_, err = load.Run(t.Context())
	must(t, err)
	must(t, vm.Flush())
	must(t, load.Check(volume))
}

func TestExampleServesOverTCP(t *testing.T) {
	s := newTarget(t)
	t.Chdir(filepath.Dir(s.state))
	t.Setenv("DISK_URLS", strings.Join(s.urls, " "))
	servetest.RunExample(t, Example, func(vm *frontend.VM) {
		verify(t, vm, 300, s)
		if lock := openVolumeLock(); os.Remove(lock) != nil || !s.reserved() {
			t.Errorf("the defaults took the lock %q; a reservation: %v", lock, s.reserved())
		}
	})
	if _, err := os.Stat(s.state); err != nil || s.stateIsLocked() {
		t.Errorf("the state file: %v; still locked: %v", err, s.stateIsLocked())
	}
}

// openVolumeLock finds the lock that this process has in the default folder, where it would stay.
func openVolumeLock() string {
	fds, _ := filepath.Glob("/proc/self/fd/*")
	for _, fd := range fds {
		if path, _ := os.Readlink(fd); strings.HasPrefix(path, nvme.DefaultLockDir+"/vhost-blk-rdma-") {
			return path
		}
	}
	return ""
}

func TestEachURLIsAPathAndCloseEndsThemAll(t *testing.T) {
	s := newTarget(t)
	s.options.NVMe.Queues, s.options.HeaderDigest, s.options.DataDigest = 2, true, true
	disk := s.open(s.state)
	vm, stop := serve(t, disk)
	verify(t, vm, 100, s)
	s.ports[0].Down()
	eventually(t, "the path is down", func() bool { return disk.Status().State == nvme.StateDegraded })
	verify(t, vm, 100, s)

	must(t, vm.Close())
	stop()
	must(t, disk.Close())
	eventually(t, "no controller is left", func() (none bool) {
		s.Do(func(sub *faketarget.Subsystem) { none = sub.Controllers() == 0 })
		return none
	})
	if s.reserved() || s.stateIsLocked() {
		t.Errorf("after Close: reserved %v, state file locked %v", s.reserved(), s.stateIsLocked())
	}
	if err := disk.AddMemory(memtest.Region(t, 0, size)); err == nil {
		t.Error("the RDMA client is still open, or is not told of guest memory")
	}
}

func TestOneDiskAtATimeHasTheStateFile(t *testing.T) {
	s := newTarget(t)
	first := s.open(s.state)
	if err := s.openBriefly(); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a second Open: %v", err)
	}
	time.AfterFunc(20*time.Millisecond, func() { _ = first.Close() })
	s.open(s.state)
	must(t, first.Close())
	if !s.stateIsLocked() {
		t.Error("closing the first disk again removed the second's lock")
	}
}

func TestSecondVMWaitsForTheVolume(t *testing.T) {
	s := newTarget(t)
	first, _ := serve(t, s.open(s.state))
	_, err := first.WriteAt(bytes.Repeat([]byte{1}, 512), 0)
	must(t, err)

	rival := s.open(s.state + "2")
	second, _ := serve(t, rival)
	written := make(chan error, 1)
	go func() {
		_, err := second.WriteAt(bytes.Repeat([]byte{2}, 512), 0)
		written <- err
	}()
	eventually(t, "the second VM is told of the first", func() bool { return strings.Contains(rival.Status().Writer.Other, s.state) })
	sector := make([]byte, 512)
	if _, _ = s.ReadAt(sector, 0); sector[0] != 1 || len(written) > 0 {
		t.Error("the second VM wrote while the first had the volume")
	}
	must(t, first.Close())
	must(t, <-written)
}

func TestReadOnlyReachesTheGuest(t *testing.T) {
	s := newTarget(t)
	s.options.NVMe.ReadOnly = true
	vm, _ := serve(t, s.open(s.state))
	sector := make([]byte, 512)
	_, err := vm.ReadAt(sector, 0)
	must(t, err)
	if _, err := vm.WriteAt(sector, 0); err == nil || !vm.Config().ReadOnly || s.reserved() {
		t.Errorf("a write gave %v on %+v; reserved: %v", err, vm.Config(), s.reserved())
	}
}

func TestTargetThatIsDown(t *testing.T) {
	s := newTarget(t)
	s.urls = s.urls[:1]
	s.ports[0].Down()
	if _, err := nvmedisk.Open(t.Context(), s.urls, s.state, s.options); !errors.Is(err, nvme.ErrUnreachable) || s.stateIsLocked() {
		t.Errorf("got %v; state file locked: %v", err, s.stateIsLocked())
	}
	s.options.NVMe.ConnectLater = true
	if err := s.openBriefly(); !errors.Is(err, context.DeadlineExceeded) || s.stateIsLocked() {
		t.Errorf("with ConnectLater: %v; state file locked: %v", err, s.stateIsLocked())
	}
	time.AfterFunc(20*time.Millisecond, s.ports[0].Up)
	if got := s.open(s.state).Info().Size; got != size {
		t.Errorf("Open returned a disk of %d bytes", got)
	}
}

func TestBadArgumentsAreRefusedBeforeAnyFileIsMade(t *testing.T) {
	for want, spoil := range map[string]func(*target){
		"no URL":              func(s *target) { s.urls = nil },
		"unknown kind of URL": func(s *target) { s.urls[1] = "disk" },
		"not on a target":     func(s *target) { s.urls = []string{"null:1G"} },
		"names another disk":  func(s *target) { s.urls[1] = s.ports[1].URL() + "-other" },
		"no state file":       func(s *target) { s.state = "" },
		"folder writable":     func(s *target) { s.state += "/missing/state" },
		"leave them unset":    func(s *target) { s.options.NVMe.NamespaceID = 2 },
		"queue size":          func(s *target) { s.options.NVMe.QueueSize = 1 },
		"registration mode":   func(s *target) { s.options.RDMA.Modes = []rdmaclient.Mode{"fast"} },
	} {
		s := newTarget(t)
		dir := filepath.Dir(s.state)
		spoil(s)
		err := s.openBriefly()
		if left, _ := os.ReadDir(dir); err == nil || !strings.Contains(err.Error(), want) || len(left) > 0 {
			t.Errorf("got %v, want %q; files: %v", err, want, left)
		}
	}
}
