package main

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

func TestWrongUsageIsRefusedBeforeAnythingConnects(t *testing.T) {
	const a, key = "nvme+tcp://127.0.0.1:1/a", "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	dir := t.TempDir()
	for want, args := range map[string][]string{
		"name a disk":            {},
		"--blk-file, not both":   {"--target", a, "--blk-file", "x"},
		"--fd, not both":         {"--target", "null:1G", "--fd", "0"},
		"only one --target":      {"--target", "null:1G", "--target", "null:1G"},
		"its own section":        {"--target", a, "--target", a + "b"},
		"power of two":           {"--target", a, "--logical-block-size", "1000"},
		"use 2 to 1024":          {"--target", a, "--queue-size", "4096"},
		"1 to 64":                {"--target", a, "--workers", "65"},
		"above zero":             {"--target", a, "--keep-alive-tmo", "0"},
		"use at most 1h":         {"--target", a, "--fence-time", "2h"},
		"such as 2,4-7":          {"--target", a, "--cpus", "3-1"},
		"at most 1024 CPUs":      {"--target", a, "--cpus", strings.Repeat("0-1023,", 15_000) + "0"},
		"not a regular file":     {"--config", "/dev/zero"},
		"octal":                  {"--target", a, "--socket-mode", "rw"},
		"writethrough":           {"--target", a, "--cache", "none"},
		"not the key itself":     {"--target", a, "--dhchap-secret-file", key},
		"unexpected argument":    {"--target", a, "disk.img"},
		"shorten it to 20":       {"--target", "null:1G", "--serial", strings.Repeat("s", 21)},
		"may not run on CPU 999": {"--target", "null:1G", "--cpus", "999"},
	} {
		err := run(t.Context(), append([]string{"--socket-path", filepath.Join(dir, "s")}, args...))
		if !usage.Is(err) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), key) {
			t.Errorf("%q: want a usage error with %q, got %v", args, want, err)
		}
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestAStopEndsTheWaitForAKeyFromAPipe(t *testing.T) {
	dir := t.TempDir()
	key := filepath.Join(dir, "key")
	if err := syscall.Mkfifo(key, 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	go func() {
		defer stop()
		// This returns once the sidecar has the other end.
		if writer, err := os.OpenFile(key, os.O_WRONLY, 0); err == nil {
			context.AfterFunc(t.Context(), func() { writer.Close() })
		}
	}()
	if err := run(ctx, []string{"--socket-path", filepath.Join(dir, "s"), "--target", "nvme+tcp://127.0.0.1:1/a", "--dhchap-secret-file", key}); err != nil {
		t.Error(err)
	}
}

func TestServeFlagsTakeWhatPeopleType(t *testing.T) {
	var f serveFlags
	fs := newFlagSet("serve")
	f.register(fs)
	if err := fs.Parse([]string{
		"--ctrl-loss-tmo", "-1", "--fast-io-fail-tmo", "0", "--reconnect-delay", "500ms", "--io-timeout", " 10 ",
		"--cpus", "1, 4-6,5", "--poll", "Never", "--socket-mode", "0660", "--cache", " WriteBack", "--logical-block-size", "4k",
	}); err != nil {
		t.Fatal(err)
	}
	if o := f.fabric.options; o.LossTimeout != 0 || o.FailTimeout != time.Nanosecond || o.ReconnectDelay != 500*time.Millisecond || o.IOTimeout != 10*time.Second {
		t.Errorf("times: %+v", o)
	}
	if !slices.Equal(f.workers.cpus, cpuList{1, 4, 5, 6}) || time.Duration(f.workers.poll) != vhostuser.PollNever ||
		f.socket.mode != 0o660 || f.fabric.cache != "writeback" || f.blockSize != 4096 {
		t.Errorf("got %+v", f)
	}
}
