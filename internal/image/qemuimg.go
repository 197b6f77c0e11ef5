package image

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
)

const (
	maxOutput       = 1 << 20
	maxMessage      = 16 << 10
	maxMessageLines = 3
)

var errNotInstalled = errors.New("qemu-img is not installed; install qemu-utils on Debian or Ubuntu, or qemu-img on RHEL")

// exitError is a run of qemu-img that failed.
type exitError struct {
	status error
	stderr string
}

// Error gives the first distinct messages: each request in flight repeats the same one.
func (e *exitError) Error() string {
	var lines []string
	for line := range strings.Lines(e.stderr) {
		line = strings.TrimSpace(strings.TrimPrefix(line, "qemu-img: "))
		if line != "" && len(lines) < maxMessageLines && (len(lines) == 0 || line != lines[len(lines)-1]) {
			lines = append(lines, line)
		}
	}
	if len(lines) == 0 {
		return "qemu-img: " + e.status.Error()
	}
	return "qemu-img: " + strings.Join(lines, "; ")
}

// run runs qemu-img, and has read take its output on the caller's goroutine.
func run(ctx context.Context, read func(io.Reader), args ...string) error {
	cmd := exec.CommandContext(ctx, "qemu-img", args...)
	// In its own process group it misses a terminal's Ctrl-C, which then ends it through
	// ctx and is reported as that.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	stderr := &headWriter{limit: maxMessage}
	cmd.Stderr = stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	// The kernel sends Pdeathsig when the starting thread ends, so keep it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); errors.Is(err, exec.ErrNotFound) {
		return errNotInstalled
	} else if err != nil {
		return fmt.Errorf("starting qemu-img: %w", err)
	}
	read(stdout)
	_, _ = io.Copy(io.Discard, stdout)
	switch err := cmd.Wait(); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	default:
		return &exitError{err, string(stderr.head)}
	}
}

func output(ctx context.Context, args ...string) (stdout []byte, err error) {
	err = run(ctx, func(r io.Reader) { stdout, _ = io.ReadAll(io.LimitReader(r, maxOutput)) }, args...)
	return stdout, err
}

func convert(ctx context.Context, progress func(float64), args ...string) error {
	return run(ctx, func(r io.Reader) {
		if progress != nil {
			readProgress(r, progress)
		}
	}, append([]string{"convert", "-p"}, args...)...)
}

// readProgress follows what -p prints: "    (12.34/100%)\r", again and again.
func readProgress(r io.Reader, progress func(float64)) {
	for in := bufio.NewReader(r); ; {
		line, err := in.ReadSlice('\r')
		if err != nil {
			return
		}
		var percent float64
		if _, err := fmt.Sscanf(string(bytes.TrimSpace(line)), "(%f/100", &percent); err == nil {
			progress(min(max(percent/100, 0), 1))
		}
	}
}

// exportOptions names the default export on a Unix socket. In this syntax, unlike in a
// URI, only the comma is special.
func exportOptions(socket string) string {
	return "driver=raw,file.driver=nbd,file.server.type=unix,file.server.path=" + strings.ReplaceAll(socket, ",", ",,")
}

// headWriter keeps the start of what is written to it.
type headWriter struct {
	head  []byte
	limit int
}

func (w *headWriter) Write(p []byte) (int, error) {
	w.head = append(w.head, p[:min(len(p), w.limit-len(w.head))]...)
	return len(p), nil
}
