package rig

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// logGate can stop the goroutine that reads a process's output.
type logGate struct {
	closed  sync.Mutex
	waiting atomic.Bool
}

// pass waits while the gate is closed, and drops the zeroes that filled the pipe.
func (g *logGate) pass(p []byte) []byte {
	if !g.closed.TryLock() {
		g.waiting.Store(true)
		g.closed.Lock()
		g.waiting.Store(false)
	}
	defer g.closed.Unlock()
	return bytes.ReplaceAll(p, []byte{0}, nil)
}

// WithLogBlocked calls during while the process's standard error is a full pipe
// that nobody reads.
func (p *Process) WithLogBlocked(during func()) {
	p.t.Helper()
	p.log.gate.closed.Lock()
	defer p.log.gate.closed.Unlock()
	p.fillLog()
	during()
}

func (p *Process) fillLog() {
	p.t.Helper()
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/fd/2", p.PID()), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	must(p.t, err)
	defer unix.Close(fd)
	page := make([]byte, os.Getpagesize())
	p.await("its log to be full", func() bool {
		stopped := p.log.gate.waiting.Load()
		for range 32 {
			if _, err := unix.Write(fd, page); errors.Is(err, unix.EAGAIN) {
				return stopped
			}
		}
		return false
	})
}

// WaitBlockedOnLog waits until a thread polls for room in standard error.
func (p *Process) WaitBlockedOnLog() {
	p.t.Helper()
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", p.PID()))
	must(p.t, err)
	defer memory.Close()
	p.await("it to block on its log", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", p.PID()))
		return slices.ContainsFunc(threads, func(path string) bool {
			call, _ := os.ReadFile(path)
			var number, list int64
			if _, err := fmt.Sscanf(string(call), "%d 0x%x", &number, &list); err != nil || number != unix.SYS_PPOLL {
				return false
			}
			var first unix.PollFd
			err := binary.Read(io.NewSectionReader(memory, list, int64(binary.Size(first))), binary.NativeEndian, &first)
			return err == nil && first.Fd == int32(unix.Stderr) && first.Events == unix.POLLOUT
		})
	})
}
