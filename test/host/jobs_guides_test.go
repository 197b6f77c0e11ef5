//go:build e2e

package host

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// guideHost is a terminal with a volume in $url.
type guideHost struct {
	*rig.Terminal
	t       *testing.T
	storage *fakeStorage
}

func newGuideHost(t *testing.T) guideHost {
	h := guideHost{rig.NewTerminal(t), t, newReservableStorage(t)}
	// Other tests' volumes have the same identifier, and so the same lock.
	h.Provide("vhost-blk-rdma", `case "$*" in move*) ;; *--target*) set -- "$@" --lock-dir .;; esac; exec `+rig.Binary(t)+` "$@"`)
	h.Type("url=" + h.storage.url())
	return h
}

func (h guideHost) startVM() *faultrig.Disk {
	h.Type("vhost-blk-rdma --socket-path vm1.sock --target $url &")
	return faultrig.Attach(h.t, h.Sidecar("vm1.sock"))
}

func (h guideHost) shutDown(d *faultrig.Disk) {
	d.Must(d.VM.Close())
	d.Until("the VM to leave", func(s control.Status) bool { return !s.FrontEnd.Attached })
}

func (h guideHost) wantVolume(want []byte) {
	h.t.Helper()
	if !bytes.Equal(h.storage.image(), want) {
		h.t.Fatal("the volume has other data")
	}
}

func TestImagesGuide(t *testing.T) {
	h := newGuideHost(t)
	image, want := newImage(t)
	if err := os.Rename(image, h.Dir+"/debian.qcow2"); err != nil {
		t.Fatal(err)
	}
	page := h.Read("docs/images.md")
	page.Skip("url=")
	page.RunTo("import")
	d := h.startVM()
	page.RunTo("export vm1.sock")
	d.Write(1, 'n')
	h.shutDown(d)
	page.RunTo("vm1.raw")
	page.RunTo("--force")
	h.wantVolume(want)
}

func TestBackupGuide(t *testing.T) {
	h := newGuideHost(t)
	d, page := h.startVM(), h.Read("docs/backup.md")
	d.Write(1, 'a')
	d.Write(100, 'b')
	d.Write(4000, 'c')
	page.RunTo("monday.qcow2")
	d.Write(2, 'd')
	d.Must(d.VM.WriteZeroes(100*faultrig.Block, 1<<20, true))
	want := h.storage.image()
	page.RunTo("tuesday.qcow2")
	if out := page.RunTo("checkpoint list"); !strings.HasPrefix(out, "tuesday: valid, 0 B changed") {
		t.Errorf("the list is:\n%s", out)
	}
	if info, err := os.Stat(h.Dir + "/tuesday.qcow2"); err != nil || info.Size() > 1<<20 {
		t.Errorf("the incremental backup has more than the changes: %v", err)
	}
	d.Write(3, 'e')
	h.shutDown(d)
	page.RunTo("import")
	h.wantVolume(want)
}

func TestMoveGuide(t *testing.T) {
	h, second := newGuideHost(t), newSecondStorage(t, nil)
	d, page := h.startVM(), h.Read("docs/move.md")
	page.Skip("new=")
	h.Type("new=" + second.url())
	d.Write(0, 'a')
	if out := page.RunTo("--rate"); !strings.Contains(out, "give it --target "+second.url()) {
		t.Errorf("move printed:\n%s", out)
	}
	d.Write(0, 'b')
	page.RunTo("--force")
	d.Expect(0, 'b')
	page.RunTo("first-sector")
	sector, _ := os.ReadFile(h.Dir + "/first-sector")
	second.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(0, sector) })
	second.start().Expect(0, 'b')
}

func TestSnapshotsGuide(t *testing.T) {
	h, snapshot := newGuideHost(t), newSecondStorage(t, nil)
	snapshot.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(8192, faultrig.Filled('s')) })
	h.storage.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Write(0, faultrig.Filled('n')) })
	h.Type("snapshot=" + snapshot.url())
	h.Read("docs/snapshots.md").RunTo("import")
	h.wantVolume(snapshot.image())
}
