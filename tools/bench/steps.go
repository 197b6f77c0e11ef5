package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
)

// countInstructions single-steps a sidecar's worker through one burst, which
// needs no performance counters, and so works in a VM. It counts from the first
// completions, to leave the wake-up out. The other threads are held, or the Go
// runtime would keep preempting so slow a goroutine.
func countInstructions(pid int, burst *bench.Burst) (perRequest float64, err error) {
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	worker, err := findWorker(pid, burst)
	if err != nil {
		return 0, err
	}
	for tid := range threadsOf(pid) {
		if err := unix.PtraceSeize(tid); err != nil {
			return 0, fmt.Errorf("counting instructions needs ptrace: %w", err)
		}
		defer unix.PtraceDetach(tid) //nolint:errcheck // it fails only for a thread that is gone
		if err := stopAfter(tid, unix.PtraceInterrupt); err != nil {
			return 0, err
		}
	}
	// A worker that waited for a held thread would never end its step.
	defer time.AfterFunc(patience+time.Second, func() { _ = unix.Tgkill(pid, worker, unix.SIGURG) }).Stop()
	var steps, counted int
	_, err = burst.Run(func() error {
		if open := burst.Open(); open < burst.Requests() {
			steps, counted = steps+1, max(counted, open)
		}
		return stopAfter(worker, unix.PtraceSingleStep)
	})
	return float64(steps) / float64(max(counted, 1)), err
}

func stopAfter(tid int, request func(int) error) error {
	err := request(tid)
	if err != nil {
		return err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Wait4(tid, nil, unix.WALL, nil)
	}
	return err
}

type thread struct {
	ran   time.Duration
	epoll int // the set in which it sleeps, or 0
}

func threadsOf(pid int) map[int]thread {
	threads := map[int]thread{}
	tasks, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, task := range tasks {
		read := func(name string) string {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/%s", pid, task.Name(), name))
			return string(text)
		}
		var t thread
		var call, first int
		_, _ = fmt.Sscan(read("schedstat"), &t.ran)
		_, _ = fmt.Sscan(read("syscall"), &call, &first)
		if kind, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", pid, first)); kind == "anon_inode:[eventpoll]" {
			t.epoll = first
		}
		tid, _ := strconv.Atoi(task.Name())
		threads[tid] = t
	}
	return threads
}

// findWorker returns the thread that sleeps in the epoll set which a burst wakes.
func findWorker(pid int, burst *bench.Burst) (int, error) {
	const untilAsleep = 200 * time.Millisecond
	time.Sleep(untilAsleep)
	before := threadsOf(pid)
	if _, err := burst.Run(spin); err != nil {
		return 0, err
	}
	time.Sleep(untilAsleep)
	after := threadsOf(pid)
	var busiest thread
	for tid, t := range before {
		if t.ran = after[tid].ran - t.ran; t.epoll != 0 && t.ran > busiest.ran {
			busiest = t
		}
	}
	for tid, t := range after {
		if t.epoll != 0 && t.epoll == busiest.epoll {
			return tid, nil
		}
	}
	return 0, errors.New("cannot find the worker's thread: counting instructions needs ptrace, and a worker that sleeps when idle")
}
