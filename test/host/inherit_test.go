//go:build e2e

package host

import (
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// inherit starts a shell command with file as its descriptor 3, and the sidecar as $0.
func inherit(t *testing.T, file *os.File, script string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-c", script, rig.Binary(t)}, args...)...)
	cmd.ExtraFiles, cmd.Stderr = []*os.File{file}, t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	return cmd
}

func wantSerial(t *testing.T, want string, vm *frontend.VM, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	defer vm.Close()
	if got, err := vm.Serial(); got != want {
		t.Errorf("the serial number is %q, want %q (%v)", got, want, err)
	}
}

func TestAnInheritedSocketOutlivesItsSidecars(t *testing.T) {
	dir := rig.Dir(t)
	socket, notify := filepath.Join(dir, "disk.sock"), filepath.Join(dir, "notify")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	manager, err := net.ListenPacket("unixgram", notify)
	if err != nil {
		t.Fatal(err)
	}
	defer manager.Close()
	file, _ := listener.File()
	defer file.Close()
	t.Setenv("NOTIFY_SOCKET", notify)

	for serial, script := range map[string]string{
		"by flag":    `exec "$0" --fd 3 "$@"`,
		"by systemd": `LISTEN_FDS=1 LISTEN_PID=$$ exec "$0" "$@"`,
	} {
		cmd := inherit(t, file, script, "--target", "null:1G", "--serial", serial, "--socket-mode", "640")
		_ = manager.SetDeadline(time.Now().Add(rig.Patience))
		for message := make([]byte, 64); !strings.HasPrefix(string(message), "READY=1"); {
			if _, _, err := manager.ReadFrom(message); err != nil {
				t.Fatal(err)
			}
		}
		rig.Run(t, rig.Binary(t), "status", "--socket-path", socket)
		vm, err := frontend.Dial(socket, frontend.Options{})
		wantSerial(t, serial, vm, err)
		_ = cmd.Process.Signal(syscall.SIGTERM)
		if err := cmd.Wait(); err != nil {
			t.Errorf("%s: %v", serial, err)
		}
		if info, err := os.Stat(socket); err != nil || info.Mode().Perm() != 0o640 {
			t.Fatalf("%s: the socket is now %v (%v)", serial, info, err)
		}
	}
}

func TestAConnectedSocketServesOneVM(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	cmd := inherit(t, theirs, `exec "$0" --fd 3 --target null:1G --serial paired`)
	conn, _ := net.FileConn(ours)
	_, _ = ours.Close(), theirs.Close()
	vm, err := frontend.Attach(conn.(*net.UnixConn), frontend.Options{})
	wantSerial(t, "paired", vm, err)
	if err := cmd.Wait(); err != nil {
		t.Errorf("after its VM left: %v", err)
	}
	if r := rig.Try(t, rig.Binary(t), "--fd", "0", "--target", "null:1G"); r.Code != 1 || !strings.Contains(r.Stderr, "not a Unix stream socket") {
		t.Errorf("with no socket: %+v", r)
	}
}

func TestPrintCapabilitiesIgnoresOtherFlags(t *testing.T) {
	var got struct {
		Type     string
		Features []string
	}
	err := json.Unmarshal([]byte(rig.Run(t, rig.Binary(t), "--print-capabilities", "--blk-file", "missing")), &got)
	if err != nil || got.Type != "block" || !slices.Equal(got.Features, []string{"read-only", "blk-file"}) {
		t.Errorf("%+v (%v)", got, err)
	}
}
