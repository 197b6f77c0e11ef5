//go:build e2e

package host

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const jobDiskSize = 16 << 20

// eachStorage runs a test on a disk of each kind that a job treats in its own way.
func eachStorage(t *testing.T, run func(*testing.T, *faultrig.Disk)) {
	concurrently(t, map[string]func(*testing.T) *faultrig.Disk{
		"file":         func(t *testing.T) *faultrig.Disk { return faultrig.Start(t, "--blk-file", rig.File(t, jobDiskSize)) },
		"reservations": func(t *testing.T) *faultrig.Disk { return newReservableStorage(t).start("--fence-time", "300ms") },
		"512e": func(t *testing.T) *faultrig.Disk {
			storage := newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.Namespace(1).BlockSize = 4096 })
			return storage.start("--fence-time", "300ms", "--logical-block-size", "512")
		},
	}, func(t *testing.T, start func(*testing.T) *faultrig.Disk) { run(t, start(t)) })
}

func beginBackup(t *testing.T, d *faultrig.Disk, flags ...string) (uri string) {
	t.Helper()
	return strings.TrimSpace(rig.Command(t, append([]string{"backup", "begin", d.Socket, "--nbd", filepath.Dir(d.Socket) + "/the nbd"}, flags...)...))
}

func wantCheckpoints(t *testing.T, d *faultrig.Disk, want string) {
	t.Helper()
	d.Until("the checkpoints "+want, func(s control.Status) bool {
		var got []string
		for _, c := range s.Checkpoints {
			got = append(got, c.Name+":"+c.State)
		}
		return strings.Join(got, " ") == want
	})
}

func TestIncrementalBackupsRestoreTheirInstants(t *testing.T) {
	eachStorage(t, func(t *testing.T, d *faultrig.Disk) {
		// The second half is never written, so a map that marks all is caught.
		writes := faultrig.StartSequence(t, jobDiskSize/2, d)
		defer writes.Stop()
		var image []byte
		for i, between := range []func(){
			func() {}, func() {}, d.Restart,
			func() { d.Stop(); d.Start() },
			func() { // a backup that fails leaves the older checkpoint
				uri := beginBackup(t, d, "--checkpoint", "lost", "--since", "c3")
				writes.Advance(20)
				d.Restart()
				if rig.Try(t, "nbdcopy", uri, "null:").Code == 0 {
					t.Error("a backup outlived its sidecar")
				}
				rig.Refused(t, 1, "failed with a restart", "backup", "end", d.Socket)
			},
		} {
			writes.Advance(20)
			between()
			writes.Advance(20)
			flags := []string{"--checkpoint", fmt.Sprint("c", i)}
			if i > 0 {
				flags = append(flags, "--since", fmt.Sprint("c", i-1))
			}
			least := writes.Done()
			uri := beginBackup(t, d, flags...)
			most := writes.Done() + 1
			if writes.Advance(100); i == 0 {
				image = rig.ReadImage(t, "raw", uri)
			} else if changed := rig.ApplyChanges(t, image, uri, flags[3]); changed > jobDiskSize/2 {
				t.Errorf("%d bytes are dirty", changed)
			}
			rig.Command(t, "backup", "end", d.Socket)
			writes.WantInstant(least, most, image)
		}
		rig.Command(t, "checkpoint", "remove", d.Socket, "c1", "c3", "none")
		wantCheckpoints(t, d, "c0:valid c2:valid c4:valid")
		if _, err := os.Lstat(filepath.Dir(d.Socket) + "/the nbd"); err == nil {
			t.Error("the link is still there")
		}
	})
}

func TestDisksOfOneSidecarShareAnInstant(t *testing.T) {
	other := newFakeStorage(t, 1, func(s *faketarget.Subsystem) { s.Namespace(1).UUID[0] = 2 })
	s := rig.StartSections(t, []string{newReservableStorage(t).ports[0].URL(), other.ports[0].URL()})
	a, b := faultrig.Attach(t, s.Disk("d0")), faultrig.Attach(t, s.Disk("d1"))
	writes := faultrig.StartSequence(t, jobDiskSize, a, b)
	defer writes.Stop()
	writes.Advance(50)
	least := writes.Done()
	uris := strings.Fields(rig.Command(t, "backup", "begin", a.Socket, b.Socket, "--nbd", rig.Dir(t)+"/nbd"))
	most := writes.Done() + 1
	writes.Advance(50)
	rig.Refused(t, 1, "one job at a time", "backup", "begin", b.Socket)
	writes.WantInstant(least, most, rig.ReadImage(t, "raw", uris[0]), rig.ReadImage(t, "raw", uris[1]))
	rig.Command(t, "backup", "end", a.Socket, b.Socket)
	rig.Refused(t, 1, "no backup of d1 is running", "backup", "end", b.Socket)
}

func TestABackupFailsAndTheGuestDoesNot(t *testing.T) {
	concurrently(t, map[string]struct {
		flags []string
		cause func(*faultrig.Disk)
	}{
		"scratch space":          {[]string{"--scratch-limit", "64k"}, func(d *faultrig.Disk) { d.Write(0, 'n'); d.Write(100, 'n') }},
		"no NBD client has read": {[]string{"--idle-timeout", "50ms"}, func(*faultrig.Disk) {}},
		"let go of the volume":   {nil, func(d *faultrig.Disk) { d.Must(d.VM.Stop()); d.Must(d.VM.Start()) }},
	}, func(t *testing.T, c struct {
		flags []string
		cause func(*faultrig.Disk)
	},
	) {
		d := newReservableStorage(t).start()
		d.Write(0, 'o')
		d.Write(100, 'o')
		beginBackup(t, d, "--checkpoint", "old")
		rig.Command(t, "backup", "end", d.Socket)
		uri := beginBackup(t, d, append(c.flags, "--checkpoint", "new", "--since", "old")...)
		c.cause(d)
		d.Until("the failure", func(s control.Status) bool { return s.Jobs[0].State == control.JobFailed })
		if rig.Try(t, "nbdcopy", uri, "null:").Code == 0 {
			t.Error("a failed backup can be read")
		}
		rig.Refused(t, 1, strings.ReplaceAll(filepath.Base(t.Name()), "_", " "), "backup", "end", d.Socket)
		d.Write(200, 'n')
		d.Expect(200, 'n')
		wantCheckpoints(t, d, "old:valid")
	})
}

func TestAMapThatMayLackAWriteIsBroken(t *testing.T) {
	concurrently(t, map[string]func(*testing.T, *faultrig.Disk, string) *faultrig.Disk{
		"shut down, migrated": func(t *testing.T, d *faultrig.Disk, _ string) *faultrig.Disk {
			d.Must(d.VM.Close())
			return faultrig.Attach(t, d.Sidecar)
		},
		"another VM process": func(t *testing.T, d *faultrig.Disk, _ string) *faultrig.Disk {
			d.Kill()
			_ = d.VM.Close()
			d.Start()
			return faultrig.Attach(t, d.Sidecar)
		},
		"a sidecar that did not keep": func(_ *testing.T, d *faultrig.Disk, _ string) *faultrig.Disk {
			// An older build does not see the folder.
			for _, names := range [][2]string{{".checkpoints", ".hidden"}, {".hidden", ".checkpoints"}} {
				d.Stop()
				d.Must(os.Rename(d.Socket+names[0], d.Socket+names[1]))
				d.Start()
				d.Write(1, 'x')
			}
			return d
		},
		"another writer": func(t *testing.T, d *faultrig.Disk, file string) *faultrig.Disk {
			d.Must(d.VM.Stop())
			rig.Run(t, "qemu-io", "-f", "raw", "-c", "write 1M 4k", file)
			d.Must(d.VM.Start())
			return d
		},
		"may have had": func(t *testing.T, d *faultrig.Disk, file string) *faultrig.Disk {
			d.Kill()
			time.Sleep(600 * time.Millisecond) // past the lease
			rig.Run(t, "qemu-io", "-f", "raw", "-c", "write 1M 4k", file)
			d.Start()
			return d
		},
		"writer may": func(_ *testing.T, d *faultrig.Disk, _ string) *faultrig.Disk {
			for _, args := range [][]string{append(slices.Clone(d.Args), "--single-writer", "off"), d.Args} {
				d.Stop()
				d.Args = args
				d.Start()
				d.Write(1, 'x')
			}
			return d
		},
		"damaged": func(_ *testing.T, d *faultrig.Disk, _ string) *faultrig.Disk {
			d.Kill()
			d.Must(os.Truncate(d.Socket+".checkpoints/old.map", 4100))
			d.Start()
			return d
		},
	}, func(t *testing.T, spoil func(*testing.T, *faultrig.Disk, string) *faultrig.Disk) {
		file := rig.File(t, jobDiskSize)
		d := faultrig.Start(t, "--blk-file", file)
		beginBackup(t, d, "--checkpoint", "old")
		rig.Command(t, "backup", "end", d.Socket)
		if text := rig.Command(t, "status", d.Socket); !strings.Contains(text, "trust this host's lock") {
			t.Errorf("status does not say what the map relies on:\n%s", text)
		}
		d = spoil(t, d, file)
		d.Write(2, 'y')
		rig.Refused(t, 3, strings.ReplaceAll(filepath.Base(t.Name()), "_", " ")+".*take a full backup", "backup", "begin", d.Socket, "--since", "old", "--checkpoint", "new")
		wantCheckpoints(t, d, "old:broken")
		beginBackup(t, d, "--checkpoint", "old")
		rig.Command(t, "backup", "end", d.Socket)
		wantCheckpoints(t, d, "old:valid")
	})
}

func TestATakenVolumeFailsTheBackupAndBreaksTheMap(t *testing.T) {
	storage := newReservableStorage(t)
	d := storage.start("--fence-time", "100ms")
	beginBackup(t, d, "--checkpoint", "old")
	rig.Command(t, "backup", "end", d.Socket)
	beginBackup(t, d, "--since", "old")
	rig.Command(t, "volume", "take", "--target", storage.ports[0].URL(), "--hostnqn", "nqn.2026-01.test:other", "--lock-dir", rig.Dir(t))
	rig.Refused(t, 1, "another writer", "backup", "end", d.Socket)
	wantCheckpoints(t, d, "old:broken")
}

func TestABackupNeedsTheVolume(t *testing.T) {
	storage := newReservableStorage(t)
	d := storage.start()
	d.Write(3, 'a')
	d.Must(d.VM.Stop())
	rig.Refused(t, 1, "paused", "backup", "begin", d.Socket)

	// Nor may a sidecar with no VM take it from one that is paused elsewhere.
	idle := rig.NewSidecar(t, storage.flags()...)
	idle.LockDir = rig.Dir(t)
	idle.Start()
	rig.Refused(t, 1, "in use", "backup", "begin", idle.Socket)
	d.Must(d.VM.Start())
	d.Expect(3, 'a')

	// With no VM the job holds the volume, until one comes.
	d.Must(d.VM.Close())
	d.Until("the VM to leave", func(s control.Status) bool { return !s.FrontEnd.Attached })
	if image := rig.ReadImage(t, "raw", beginBackup(t, d)); image[3*faultrig.Block] != 'a' {
		t.Error("the backup lacks the VM's write")
	}
	faultrig.Attach(t, d.Sidecar).Write(3, 'b')
	rig.Refused(t, 1, "has just started", "backup", "end", d.Socket)

	shared := rig.StartSidecar(t, "--blk-file", rig.File(t, 1<<20), "--single-writer", "off")
	rig.Refused(t, 2, "others may write", "backup", "begin", shared.Socket)
}

func TestALostCacheDoesNotChangeTheInstant(t *testing.T) {
	storage := newReservableStorage(t)
	d := storage.start("--cache", "writeback", "--fence-time", "200ms")
	d.Write(100, 'a')
	uri := beginBackup(t, d)
	storage.Restart()
	if rig.ReadImage(t, "raw", uri)[100*faultrig.Block] != 'a' {
		t.Error("the backup lacks a write from before its instant")
	}
}

func TestAFailedBackupCannotPassForTheNext(t *testing.T) {
	concurrently(t, map[string]func(*faultrig.Disk){
		"let go":  func(d *faultrig.Disk) { d.Must(d.VM.Stop()); d.Must(d.VM.Start()) },
		"restart": func(d *faultrig.Disk) { d.Restart(); d.Write(0, 'a') },
	}, func(t *testing.T, fail func(*faultrig.Disk)) {
		d := faultrig.Start(t, "--blk-file", rig.File(t, jobDiskSize))
		beginBackup(t, d)
		fail(d)
		d.Until("the failure", func(s control.Status) bool { return len(s.Jobs) == 0 || s.Jobs[0].State == control.JobFailed })
		rig.Refused(t, 1, "backup end' first", "backup", "begin", d.Socket)
		rig.Refused(t, 1, strings.ReplaceAll(filepath.Base(t.Name()), "_", " "), "backup", "end", d.Socket)
		beginBackup(t, d)
		rig.Command(t, "backup", "end", d.Socket)
	})
}

func TestAnInterruptedCommandLeavesNoBackup(t *testing.T) {
	storage := newReservableStorage(t)
	d := storage.start()
	running := func(s control.Status) bool { return len(s.Jobs) > 0 && s.Jobs[0].State == control.JobRunning }

	held := storage.holdFirst(isFakeWrite)
	write := d.Begin(0, frontend.TypeWrite, 1, 'a')
	storage.await(held)
	begin := rig.Start(t, rig.Binary(t), "backup", "begin", d.Socket)
	time.Sleep(time.Second) // for it to reach the instant, which waits for the write
	begin.Signal(syscall.SIGINT)
	begin.Wait()
	held.Release()
	d.Must(write.Wait())

	export := rig.Start(t, rig.Binary(t), "export", d.Socket, rig.Dir(t)+"/out.raw", "--rate", "1M")
	d.Until("the export", func(s control.Status) bool { return running(s) && strings.HasPrefix(s.Jobs[0].ID, "export") })
	export.Kill()
	rig.Refused(t, 1, "backup end --cancel", "backup", "begin", d.Socket)
	if rig.Command(t, "backup", "end", d.Socket, "--cancel"); running(d.Now()) {
		t.Error("the export's backup goes on")
	}
}

func TestAStoppingVMDoesNotWaitForABackup(t *testing.T) {
	storage := newReservableStorage(t)
	d := storage.start()
	beginBackup(t, d)
	held := storage.Hold(isFakeRead)
	write := d.Begin(0, frontend.TypeWrite, 1, 'a')
	storage.await(held)
	d.Must(d.VM.Stop())
	d.Must(write.Wait())
	storage.Intercept(nil)
	rig.Refused(t, 1, "was stopping", "backup", "end", d.Socket)
}
