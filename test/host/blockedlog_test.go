//go:build e2e

package host

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// wrap has a sidecar start by way of a shell command, in which "$@" stands for it.
func wrap(t *testing.T, s *rig.Sidecar, command string) {
	t.Helper()
	script := filepath.Join(rig.Dir(t), "sidecar")
	// The rig and status run the same program, and need no wrapping.
	text := fmt.Sprintf("#!/bin/sh\n[ \"$1\" = --socket-path ] || exec '%s' \"$@\"\nset -- '%[1]s' \"$@\"\nexec %s\n", s.Binary, command)
	if err := os.WriteFile(script, []byte(text), 0o755); err != nil {
		t.Fatal(err)
	}
	s.Binary = script
}

// logToFullPipe gives a sidecar a log with no room, and returns its only reader.
func logToFullPipe(t *testing.T, s *rig.Sidecar) *os.File {
	t.Helper()
	path := filepath.Join(rig.Dir(t), "log")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	for err == nil {
		_, err = unix.Write(fd, []byte("\n"))
	}
	pipe := os.NewFile(uintptr(fd), path)
	t.Cleanup(func() { pipe.Close() })
	wrap(t, s, `"$@" 2>'`+path+`'`)
	return pipe
}

func TestAFullLogStopsNothing(t *testing.T) {
	storage := newFakeStorage(t, 2, nil)
	sidecar := rig.NewSidecar(t, storage.flags("--fence-time", "100ms")...)
	pipe := logToFullPipe(t, sidecar)
	sidecar.Start()
	disk := faultrig.Attach(t, sidecar)
	load := disk.StartLoad(loadtest.Load{Seed: 1})
	for _, port := range storage.ports {
		disk.UntilLive(2)
		port.Down()
		disk.UntilLive(1)
		load.Advance(100)
		port.Up()
	}
	load.Finish(storage)

	client := control.NewClient(disk.Socket)
	for n, dropped := 1, uint64(0); dropped == 0; n++ {
		change := control.Change{Limits: map[string]string{}}
		for _, name := range []string{"iops", "read-iops", "write-iops"} {
			change.Limits[name] = fmt.Sprintf("%d,burst=999999999999,for=1h", 1_000_000_000+n)
		}
		status, err := client.Apply(t.Context(), change)
		disk.Must(err)
		if dropped = status.LogLinesDropped; n > 50_000 {
			t.Fatal("no line counts as dropped")
		}
	}
	awaitLines(t, pipe, " dropped=")
}

func TestAFullLogDelaysNoExit(t *testing.T) {
	serving := rig.NewSidecar(t, "--target", "null:1G")
	logToFullPipe(t, serving)
	serving.Start()
	if code := serving.Stop(); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
	for want, args := range map[int][]string{1: {"--blk-file", "/nowhere/disk"}, 2: {"--no-such-flag"}} {
		failing := rig.NewSidecar(t, args...)
		logToFullPipe(t, failing)
		failing.Launch()
		if code := failing.Wait(); code != want {
			t.Errorf("%q: exit code %d, want %d", args, code, want)
		}
	}
}

func TestAClosedLogEndsNothing(t *testing.T) {
	sidecar := rig.NewSidecar(t, "--target", "null:1G")
	pipe := logToFullPipe(t, sidecar)
	sidecar.Start()
	pipe.Close()
	disk := faultrig.Attach(t, sidecar)
	disk.Until("lines to count as dropped", func(s control.Status) bool { return s.LogLinesDropped > 0 })
	disk.Write(0, 1)
	if code := disk.Stop(); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
}

// awaitLines reads a log until each text has come, in that order.
func awaitLines(t *testing.T, pipe *os.File, texts ...string) {
	t.Helper()
	if err := pipe.SetReadDeadline(time.Now().Add(rig.Patience)); err != nil {
		t.Fatal(err)
	}
	for lines := bufio.NewScanner(pipe); len(texts) > 0; {
		if !lines.Scan() {
			t.Fatalf("the log lacks %q: %v", texts, lines.Err())
		}
		if strings.Contains(lines.Text(), texts[0]) {
			texts = texts[1:]
		}
	}
}

func TestAnExitWaitsForALateLogReader(t *testing.T) {
	stopped := rig.NewSidecar(t, "--target", "null:1G")
	pipe := logToFullPipe(t, stopped)
	stopped.Start()
	stopped.Signal(syscall.SIGTERM)
	rig.Eventually(t, "the control socket to close", func() bool { return !rig.Listening(stopped.Socket + control.Suffix) })
	awaitLines(t, pipe, " ready ")

	failed := rig.NewSidecar(t, "--blk-file", rig.File(t, 1<<20+1), "--socket-group", "no-such-group")
	pipe = logToFullPipe(t, failed)
	failed.Launch()
	awaitLines(t, pipe, "partial block", "there is no group")
}
