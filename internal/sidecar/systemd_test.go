package sidecar

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestSystemdWaitsBrieflyForStorageAndNotAfterAFailedStart(t *testing.T) {
	dir := t.TempDir()
	socket, address := filepath.Join(dir, "vm.sock"), filepath.Join(dir, "notify")
	t.Setenv("NOTIFY_SOCKET", address)
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: address})
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	file, err := systemd.File()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()

	synctest.Test(t, func(t *testing.T) {
		wantReady := func(when string, want bool) {
			t.Helper()
			synctest.Wait()
			ready, message := false, make([]byte, 256)
			for {
				n, _, err := unix.Recvfrom(int(file.Fd()), message, unix.MSG_DONTWAIT)
				if err != nil {
					break
				}
				ready = ready || strings.Contains(string(message[:n]), "READY=1")
			}
			if ready != want {
				t.Errorf("%s: ready is %t", when, ready)
			}
		}
		start := beginServiceStart(socket)
		wantReady("at the first start", false)
		time.Sleep(startPatience)
		wantReady("when storage is late", true)
		start.end(t.Context())

		start = beginServiceStart(socket)
		wantReady("after a failed start", true)
		start.succeeded()
		wantReady("when storage is reached", true)
		start.end(t.Context())

		start = beginServiceStart(socket)
		wantReady("after a start that succeeded", false)
		stopped, stop := context.WithCancel(t.Context())
		stop()
		start.end(stopped)
		if _, err := os.Stat(socket + StartingSuffix); err == nil {
			t.Error("a start that was stopped counts as failed")
		}
	})
}
