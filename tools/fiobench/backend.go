package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

const sidecar = "vhost-blk-rdma"

// backend is what serves the disk: a sidecar of ours, or somebody's socket.
type backend struct {
	socket   string
	pid      int
	null     bool
	writable bool
	close    func()
}

func openBackend(ctx context.Context, o options) (*backend, error) {
	info, err := os.Stat(o.target)
	if err == nil && info.Mode().Type() == fs.ModeSocket {
		return joinBackend(o)
	}
	b := &backend{writable: o.destroy}
	args := []string{"--blk-file", o.target}
	if err != nil && strings.Contains(o.target, ":") {
		args[0] = "--target"
		b.null = strings.HasPrefix(strings.ToLower(strings.TrimSpace(o.target)), "null:")
		b.writable = b.writable || b.null
	}
	if !b.writable {
		args = append(args, "--read-only")
	}
	if err := b.start(ctx, append(args, o.sidecarFlags...)); err != nil {
		return nil, err
	}
	return b, nil
}

func joinBackend(o options) (*backend, error) {
	if len(o.sidecarFlags) > 0 {
		return nil, errors.New("the backend on that socket is running already: leave out the flags after --")
	}
	socket, err := filepath.Abs(o.target)
	if err != nil {
		return nil, err
	}
	conn, err := frontend.DialConn(socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	// Without this, fio would wait for ever behind a VM.
	conn.Timeout = 10 * time.Second
	if _, err := conn.Get(frontend.GetFeatures); err != nil {
		return nil, fmt.Errorf("%s: %w: check that no VM is attached", socket, err)
	}
	return &backend{socket: socket, pid: conn.PeerPID(), writable: o.destroy, close: func() {}}, nil
}

// start runs a sidecar, whose warnings and errors go to our own output.
func (b *backend) start(ctx context.Context, args []string) error {
	dir, err := os.MkdirTemp("", "vbr-fio")
	if err != nil {
		return err
	}
	b.socket = filepath.Join(dir, "disk.sock")
	cmd := exec.Command(sidecar, append([]string{"--socket-path", b.socket, "--log-level", "warn"}, args...)...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM, Setpgid: true}
	if err := cmd.Start(); err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	exited := make(chan struct{})
	go func() { _ = cmd.Wait(); close(exited) }()
	b.pid, b.close = cmd.Process.Pid, func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		<-exited
		_ = os.RemoveAll(dir)
	}
	for err == nil {
		select {
		case <-exited:
			err = errors.New("the sidecar did not start")
		case <-ctx.Done():
			err = errors.New("interrupted")
		case <-time.After(50 * time.Millisecond):
			if _, err := os.Stat(b.socket + ".ctl"); err == nil {
				return nil
			}
		}
	}
	b.close()
	return err
}

// refuses says why the group cannot run here, or nothing.
func (b *backend) refuses(g group) string {
	switch {
	case !b.writable && slices.ContainsFunc(g.jobs, job.writes):
		return "it writes, which needs --destroy-data"
	case b.null && slices.ContainsFunc(g.jobs, job.verifies):
		return "a null disk keeps nothing to verify"
	}
	return ""
}

// counters are the backend's totals. What it does not tell stays 0.
type counters struct {
	ZeroCopy uint64 `json:"bytes_zero_copy"`
	Copied   uint64 `json:"bytes_copied"`
	cpu      time.Duration
}

func (b *backend) counters() (c counters) {
	// Its exit code is the disk's health, or says that the backend is not ours.
	status, _ := exec.Command(sidecar, "status", "--socket-path", b.socket, "--json").Output()
	_ = json.Unmarshal(status, &c)
	c.cpu = bench.CPUTime(b.pid)
	return c
}
