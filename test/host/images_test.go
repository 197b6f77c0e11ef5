//go:build e2e

package host

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// newImage has a hole, and ends inside a 4 KiB block.
func newImage(t *testing.T) (path string, contents []byte) {
	path = rig.Dir(t) + "/an image.qcow2"
	rig.Run(t, "qemu-img", "create", "-f", "qcow2", path, "8389120")
	rig.Run(t, "qemu-io", "-f", "qcow2", "-c", "write -P 1 0 1M", "-c", "write -P 2 8M 512", path)
	contents = make([]byte, jobDiskSize)
	copy(contents, rig.ReadImage(t, "qcow2", path))
	return path, contents
}

func TestAnImageIsImportedAndExported(t *testing.T) {
	image, want := newImage(t)
	storage := newSecondStorage(t, func(ns *faketarget.Namespace) { ns.BlockSize = 4096 })
	target := []string{"--target", storage.url(), "--lock-dir", rig.LockDir(t)}
	importImage := append([]string{"import", image}, target...)
	var written int
	storage.Intercept(func(c *faketarget.Call) bool {
		if isFakeWrite(c) {
			storage.Do(func(*faketarget.Subsystem) { written += len(c.Data) })
		}
		return false
	})
	if r := rig.Try(t, rig.Binary(t), importImage...); r.Code != 0 || !strings.Contains(r.Stderr, "importing: 100%") {
		t.Fatalf("%+v", r)
	}
	if !bytes.Equal(storage.image(), want) || written > 2<<20 {
		t.Fatalf("the volume is not the image, or its holes were written: %d bytes", written)
	}

	// Old data in a hole, in the image's last block and past its end.
	storage.Do(func(s *faketarget.Subsystem) {
		for _, offset := range []uint64{4 << 20, 8 << 20, 15 << 20} {
			s.Namespace(1).Write(offset, faultrig.Filled('o'))
		}
	})
	rig.Refused(t, 1, "holds data.*--force", importImage...)
	if rig.Command(t, append(importImage, "--force")...); !bytes.Equal(storage.image(), want) {
		t.Fatal("old data is left")
	}

	out := rig.Dir(t) + "/out.qcow2"
	rig.Command(t, append([]string{"export", out}, target...)...)
	rig.Run(t, "qemu-img", "compare", image, out)

	d := storage.start()
	rig.Refused(t, 1, "in use", append(importImage, "--force")...)
	rig.Refused(t, 1, "in use", append([]string{"export", out + "2"}, target...)...)
	rig.Refused(t, 1, "--force", "export", d.Socket, out)
	d.Write(1000, 'n')
	copy(want[1000*faultrig.Block:], faultrig.Filled('n'))
	if rig.Command(t, "export", d.Socket, out, "--force"); !bytes.Equal(rig.ReadImage(t, "qcow2", out), want) {
		t.Error("the export is not the disk")
	}
}

func TestAnImportThatFailsIsNotServed(t *testing.T) {
	image, want := newImage(t)
	storage := newReservableStorage(t)
	importImage := []string{"import", image, "--target", storage.url(), "--lock-dir", rig.LockDir(t)}
	storage.Intercept(func(c *faketarget.Call) bool {
		fails := isFakeWrite(c) && c.Data[0] == 2
		if fails {
			c.Fail(nvmespec.StatusCapacityExceeded | nvmespec.DoNotRetry)
		}
		return fails
	})
	rig.Refused(t, 1, "destination failed.*no sidecar will serve", importImage...)
	wantRefusedAsMoved(t, "has not finished", storage.flags()...)
	storage.Intercept(func(c *faketarget.Call) bool { // slower than a starting VM can wait
		if isFakeRead(c) {
			time.AfterFunc(1100*time.Millisecond, c.Finish)
		}
		return isFakeRead(c)
	})
	rig.NewSidecar(t, storage.flags("--read-only", "--log-level", "error")...).WantRefusal(1, "has not finished")
	storage.Intercept(nil)
	if rig.Command(t, importImage...); !bytes.Equal(storage.image(), want) {
		t.Error("the second import is wrong")
	}
}

func TestImportRefusesWhatItShouldNotRead(t *testing.T) {
	image, want := newImage(t)
	overlay, disk := rig.Dir(t)+"/overlay.qcow2", rig.File(t, jobDiskSize)
	rig.Run(t, "qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", image, overlay)
	rig.Refused(t, 1, "--allow-backing-file", "import", overlay, "--blk-file", disk)
	rig.Refused(t, 1, "grow the volume", "import", image, "--blk-file", rig.File(t, 8<<20))
	if r := rig.Try(t, "env", "PATH=/nowhere", rig.Binary(t), "import", image, "--blk-file", disk); r.Code != 1 || !strings.Contains(r.Stderr, "qemu-utils") {
		t.Errorf("without qemu-img: %+v", r)
	}
	rig.Command(t, "import", overlay, "--blk-file", disk, "--allow-backing-file")
	rig.Refused(t, 2, "the disk itself", "export", "--blk-file", disk, disk, "--force")
	rig.Refused(t, 2, "the disk itself", "import", disk, "--blk-file", disk, "--force")
	if got, _ := os.ReadFile(disk); !bytes.Equal(got, want) {
		t.Error("the file is not the image")
	}
}

func TestAJobLeavesTheVolumeOfAPausedOrReadingVM(t *testing.T) {
	image, _ := newImage(t)
	concurrently(t, map[string]func(*testing.T) []string{
		"file":            func(t *testing.T) []string { return []string{"--blk-file", rig.File(t, jobDiskSize)} },
		"no reservations": func(t *testing.T) []string { return []string{"--target", newFakeStorage(t, 1, nil).url()} },
	}, func(t *testing.T, storage func(*testing.T) []string) {
		flags := storage(t)
		place := append(flags, "--lock-dir", rig.LockDir(t))
		importImage, export := append([]string{"import", image, "--force"}, place...), append([]string{"export", rig.Dir(t) + "/out.raw"}, place...)
		d := faultrig.Start(t, flags...)
		d.Must(d.VM.Stop())
		d.Restart()
		d.Until("the VM", func(s control.Status) bool { return s.FrontEnd.Attached })
		rig.Refused(t, 1, "in use.*paused", importImage...)
		rig.Refused(t, 1, "in use.*paused", export...)
		d.Must(d.VM.Start())
		d.Write(1, 'a')
		d.Must(d.VM.Close())
		d.Stop()

		faultrig.Start(t, append(flags, "--read-only")...).Expect(1, 'a')
		rig.Refused(t, 1, "in use", importImage...)
		rig.Command(t, export...)
	})
}

func TestAWriteProtectedVolumeIsExported(t *testing.T) {
	storage, out := newSecondStorage(t, func(ns *faketarget.Namespace) { ns.ReadOnly = true }), rig.Dir(t)+"/out.raw"
	storage.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(0, faultrig.Filled('a')) })
	if rig.Command(t, "export", out, "--target", storage.url(), "--lock-dir", rig.LockDir(t)); !bytes.Equal(rig.ReadImage(t, "raw", out), storage.image()) {
		t.Error("the export is not the volume")
	}
}
