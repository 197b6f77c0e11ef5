//go:build e2e

package host

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func (l *life) save() (image string) {
	image = filepath.Join(rig.Dir(l.t), "saved")
	l.setBandwidth(1 << 30)
	l.QMP("migrate", map[string]any{"uri": "exec:cat >" + image + ".part && mv " + image + ".part " + image})
	l.wantMigration("completed")
	rig.Eventually(l.t, "the saved guest", func() bool { _, err := os.Stat(image); return err == nil })
	return image
}

// restore returns a paused twin of l that has loaded an image.
func (l *life) restore(image string) *life {
	to := l.destination()
	to.QMP("migrate-incoming", map[string]any{"uri": "exec:cat " + image})
	to.waitArrival()
	return to
}

func (l *life) stopSidecar() {
	l.sidecar.Stop()
	rig.Eventually(l.t, "QEMU to notice", func() bool {
		return bytes.Contains(l.QMP("query-chardev", nil), []byte("disconnected:unix:"+l.sidecar.Socket))
	})
}

func TestSavingAVMThatReconnectedPausedIsWarnedOfAndAResumeMendsIt(t *testing.T) {
	const warning = "resume the VM once"
	l := newLife(t, rig.File(t, lifeDiskSize), rig.GuestOptions{QEMU: rig.QEMU10})
	l.load()
	l.stopSidecar()
	l.Shell(awaitOpenRequests(1))
	l.Pause()
	l.sidecar.Start()
	rig.Eventually(t, "a paused VM's requests to be served", func() bool { return l.sidecar.Status().Number("requests") > 0 })
	l.save()
	l.sidecar.WaitLog(warning)

	l.Resume()
	l.Pause()
	image := l.save()
	if n := strings.Count(l.sidecar.Log(), warning); n != 1 {
		t.Errorf("%d warnings", n)
	}
	l.Kill()
	l = l.restore(image)
	l.Resume()
	l.WaitReady()
	l.verify()
}
