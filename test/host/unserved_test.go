//go:build e2e

package host

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func wantMetrics(t *testing.T, s *rig.Sidecar, values map[string]string) {
	t.Helper()
	conn, err := net.Dial("unix", s.Socket+control.Suffix)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	client := http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}}
	reply, err := client.Get("http://sidecar/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	for name, value := range values {
		if line := "vhost_blk_rdma_" + name + `{disk="` + control.Name(s.Socket) + `"} ` + value + "\n"; !strings.Contains(string(text), line) {
			t.Errorf("the metrics lack %q", line)
		}
	}
}

// The firmware is the driver here.
func TestARingThatCannotStartIsNotHealthy(t *testing.T) {
	t.Parallel()
	onEachQEMU(t, func(t *testing.T, q rig.QEMU) {
		state := rig.Dir(t) + "/state"
		s := rig.StartSidecar(t, newFakeStorage(t, 1, nil).flags("--state-file", state)...)
		g := rig.StartGuest(t, rig.GuestOptions{QEMU: q, Disks: []string{s.Socket}, FromDisk: true, Paused: true})
		if err := os.MkdirAll(state+".new/in-the-way", 0o700); err != nil {
			t.Fatal(err)
		}
		g.Resume()
		rig.Eventually(t, "the failure", func() bool { return s.Status().Value("healthy") == false })
		rig.Eventually(t, "QEMU to try again", func() bool {
			wantDown(t, s, "could not start: write the state file")
			return s.Status().Number("front_end.connections") > 1
		})
		wantMetrics(t, s, map[string]string{"healthy": "0", "refused": "1"})

		if err := os.RemoveAll(state + ".new"); err != nil {
			t.Fatal(err)
		}
		rig.Eventually(t, "the firmware to read the disk", func() bool { return s.Status().Number("requests") > 0 })
		wantMetrics(t, s, map[string]string{"healthy": "1", "refused": "0", "refused_seconds": "0"})
	})
}

// libvirt 9.0 plugs a disk in like this.
func TestAHotPluggedDiskThatDoesNotReconnectIsNotHealthy(t *testing.T) {
	t.Parallel()
	s := rig.StartSidecar(t, "--blk-file", rig.File(t, lifeDiskSize))
	g := rig.StartGuest(t, rig.GuestOptions{FromDisk: true})
	g.QMP("human-monitor-command", map[string]any{"command-line": "chardev-add socket,id=s,path=" + s.Socket})
	g.QMP("device_add", map[string]any{"driver": "vhost-user-blk-pci", "chardev": "s"})
	s.Restart()
	rig.Eventually(t, "the VM to be missed", func() bool { return s.Status().Value("healthy") == false })
	wantDown(t, s, "has not reconnected")
	wantMetrics(t, s, map[string]string{"healthy": "0", "refused": "1"})
	var status control.Status
	if s.DecodeStatus(&status); status.FrontEnd.ProblemSeconds <= 0 {
		t.Errorf("%+v", status.FrontEnd)
	}
	g.Kill()
	rig.Run(t, s.Binary, "status", s.Socket)
}
