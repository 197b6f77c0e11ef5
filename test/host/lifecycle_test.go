//go:build e2e

package host

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const lifeDiskSize = 64 << 20

// life is a guest under a verifying load, with the sidecar that serves its file.
type life struct {
	*rig.Guest
	t       *testing.T
	sidecar *rig.Sidecar
	file    string
	options rig.GuestOptions
	seed    uint64
}

func onEachQEMU(t *testing.T, run func(*testing.T, rig.QEMU)) {
	for _, q := range []rig.QEMU{rig.QEMU7, rig.QEMU10} {
		t.Run(q.String(), func(t *testing.T) { run(t, q) })
	}
}

// newLife starts a sidecar on the file, and a guest on the sidecar.
func newLife(t *testing.T, file string, o rig.GuestOptions, flags ...string) *life {
	l := &life{t: t, file: file, sidecar: rig.StartSidecar(t, append([]string{"--blk-file", file}, flags...)...)}
	o.Disks = []string{l.sidecar.Socket}
	l.options, l.Guest = o, rig.StartGuest(t, o)
	return l
}

func (l *life) load() {
	l.seed++
	l.StartLoad(workload.Options{Seed: l.seed, Size: 4 << 20, Workers: 8, FreshPages: true})
	l.WaitProgress(50)
}

// verify ends the load, and compares the file with what the guest wrote.
func (l *life) verify() {
	l.t.Helper()
	l.WaitProgress(50)
	report := l.StopLoad()
	file, err := os.Open(l.file)
	if err != nil {
		l.t.Fatal(err)
	}
	defer file.Close()
	if err := report.Check(file); err != nil {
		l.t.Fatal(err)
	}
	if errors := l.Shell("dmesg | grep -i 'I/O error' || true"); errors != "" {
		l.t.Fatalf("the guest logged:\n%s", errors)
	}
}

// grow resizes the file, and returns a function that waits for the guest to see it.
func (l *life) grow(size int64) (wait func()) {
	if err := os.Truncate(l.file, size); err != nil {
		l.t.Fatal(err)
	}
	return func() {
		rig.Eventually(l.t, "the guest to see the new size", func() bool {
			return strings.TrimSpace(l.Shell("cat /sys/block/vda/size")) == fmt.Sprint(size/512)
		})
		l.WritePattern("vda", size-8192, 8192, 99)
		l.VerifyPattern("vda", size-8192, 8192, 99)
	}
}

func TestGuestOutlivesItsSidecar(t *testing.T) {
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		// The limit keeps requests open, so that a kill finds some.
		l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q, CPUs: 2}, "--iops", "60")
		l.load()

		kills, replays := rig.Count(2, 20), 0
		for range kills {
			time.Sleep(rand.N(200 * time.Millisecond))
			l.sidecar.Restart()
			l.WaitProgress(30)
			if strings.Contains(l.sidecar.Log(), "replaying") {
				replays++
			}
		}
		t.Logf("%d of %d kills left requests open", replays, kills)
		if rig.Soak() && replays == 0 {
			t.Error("no kill left a request open")
		}

		t.Log("upgrade")
		if code := l.sidecar.Stop(); code != 0 {
			t.Fatalf("exit code %d after SIGTERM", code)
		}
		l.sidecar.Start()
		l.WaitProgress(30)

		t.Log("resize, running and paused")
		l.grow(2 * lifeDiskSize)()
		l.Pause()
		seen := l.grow(3 * lifeDiskSize)
		l.Resume()
		seen()

		t.Log("restart while paused")
		l.Pause()
		l.restartAndWaitForQEMU()
		l.Resume()
		l.WaitProgress(30)

		t.Log("a restart after that")
		l.sidecar.Restart()
		if q == rig.QEMU7 {
			rig.Eventually(t, "QEMU to reconnect", func() bool {
				// Where the host's QEMU is newer, it just goes on.
				return strings.Contains(l.sidecar.Log(), "pause and resume it") || strings.Contains(l.sidecar.Log(), "front end attached")
			})
			l.Pause()
			l.Resume()
		}
		l.verify()

		t.Log("reboot under load")
		l.load()
		l.Reboot()
		l.load()
		l.verify()
	})
}

func (l *life) restartAndWaitForQEMU() {
	l.sidecar.Restart()
	rig.Eventually(l.t, "QEMU to reconnect", func() bool { return l.sidecar.Status().Value("front_end.attached") == true })
}

func TestRestartBeforeBootAndWithoutMemorySlots(t *testing.T) {
	rig.OnlyInSoak(t)
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		t.Run("before boot", func(t *testing.T) {
			l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q, Paused: true})
			l.restartAndWaitForQEMU()
			l.Resume()
			l.WaitReady()
			l.load()
			l.verify()
		})
		t.Run("paused, one table", func(t *testing.T) {
			l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q}, "--no-memory-slots")
			l.load()
			l.Pause()
			l.restartAndWaitForQEMU()
			l.restartAndWaitForQEMU()
			l.Resume()
			l.verify()
			if strings.Contains(l.sidecar.Log(), "reopened") {
				t.Error("QEMU did not send its table")
			}
		})
	})
}

func TestGuestWaitsOutTheWrongDisk(t *testing.T) {
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		if q != rig.QEMU7 && !rig.Soak() {
			t.Skip("part of the soak run")
		}
		l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q})
		l.load()
		wrong := rig.File(t, lifeDiskSize)
		l.sidecar.Args = []string{"--blk-file", wrong}
		l.sidecar.Restart()
		l.sidecar.WaitLog("refusing this VM")
		l.sidecar.Args = []string{"--blk-file", l.file}
		l.sidecar.Restart()
		l.verify()
		if data, err := os.ReadFile(wrong); err != nil || slices.Max(data) != 0 {
			t.Errorf("the wrong disk was written (%v)", err)
		}
	})
}

func TestUnsharedMemoryIsExplained(t *testing.T) {
	const cure = "share=on"
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		t.Run("no file", func(t *testing.T) {
			newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: q, Unshared: true, FromDisk: true}).sidecar.WaitLog(cure)
		})
		t.Run("a private mapping", func(t *testing.T) {
			s := rig.StartSidecar(t, "--blk-file", rig.File(t, lifeDiskSize))
			rig.Start(t, qemuProgram(t, q), "-nodefaults", "-display", "none", "-accel", "tcg", "-m", "64M", "-machine", "pc,memory-backend=ram",
				"-object", "memory-backend-file,id=ram,size=64M,share=off,mem-path="+filepath.Join(rig.Dir(t), "ram"),
				"-chardev", "socket,id=s,path="+s.Socket, "-device", "vhost-user-blk-pci,chardev=s")
			s.WaitLog(cure)
		})
	})
}
