package sidecar

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// fixed is a configuration that never changes.
type fixed Options

func (f fixed) Load() (Options, error) { return Options(f), nil }

func TestOneProcessAtATimeHasTheStateFile(t *testing.T) {
	dir := t.TempDir()
	socket := filepath.Join(dir, "s")
	state := socket + ".state"
	first, err := lockState(t.Context(), state, 0, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	if _, err := lockState(t.Context(), state, 0, zap.NewNop()); err == nil || !strings.Contains(err.Error(), "another process") {
		t.Errorf("a second lock: %v", err)
	}

	// The socket is free, as while the last process finishes its requests.
	u, _ := nvmeof.Parse("nvme+tcp://127.0.0.1:1/a")
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := Run(ctx, fixed{Workers: 1, Disks: []DiskSpec{{Socket: SocketSpec{Path: socket, FD: -1}, Targets: []nvmeof.URL{u}}}}, nil); !errors.Is(err, ctx.Err()) {
		t.Errorf("a sidecar that was stopped while it waited: %v", err)
	}
	if _, err := os.Stat(state); err == nil {
		t.Error("a second sidecar wrote the state file")
	}

	time.AfterFunc(20*time.Millisecond, func() { _ = first.Close() })
	second, err := lockState(t.Context(), state, time.Minute, zap.NewNop())
	if err == nil {
		err = second.Close()
	}
	if left, _ := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("after the first let go: %v, with %v left", err, left)
	}
}
