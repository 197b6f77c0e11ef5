//go:build e2e

package host

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// buildCrashing writes a sidecar to dir that panics at SIGUSR1, and has a fatal
// runtime error at SIGUSR2.
func buildCrashing(t *testing.T, dir string) string {
	t.Helper()
	const pkg = "/cmd/vhost-blk-rdma"
	overlay, program := filepath.Join(t.TempDir(), "overlay.json"), filepath.Join(dir, "crashing")
	text, _ := json.Marshal(map[string]map[string]string{
		"Replace": {rig.Checkout() + pkg + "/crash_on_signal.go": rig.Checkout() + "/test/host/testdata/crash_on_signal.go"},
	})
	if err := os.WriteFile(overlay, text, 0o600); err != nil {
		t.Fatal(err)
	}
	rig.Run(t, "go", "build", "-C", rig.Checkout(), "-overlay", overlay, "-o", program, "."+pkg)
	return program
}

func TestACrashEndsWithASignalAndNotExitCode2(t *testing.T) {
	program := buildCrashing(t, rig.Dir(t))
	for signal, report := range map[syscall.Signal]string{
		syscall.SIGUSR1: "panic: ", syscall.SIGUSR2: "fatal error: ", syscall.SIGQUIT: "SIGQUIT", syscall.SIGSEGV: "SIGSEGV",
	} {
		for _, fullLog := range []bool{false, true} {
			s := rig.NewSidecar(t, "--target", "null:1G")
			s.Binary = program
			if wrap(t, s, `prlimit --core=0 "$@"`); fullLog {
				logToFullPipe(t, s)
			}
			s.Start()
			s.Signal(signal)
			if code := s.Wait(); code != -1 || !fullLog && !strings.Contains(s.Log(), report) {
				t.Errorf("%v, with a full log %t: exit code %d; want a signal, and %q in the log", signal, fullLog, code, report)
			}
		}
	}
}
