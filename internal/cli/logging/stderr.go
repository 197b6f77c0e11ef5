package logging

import (
	"errors"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Stderr returns a writer that waits for standard error, and makes the descriptor
// itself non-blocking where no other process would notice. The Go runtime writes a
// crash report straight to it, with every goroutine stopped: on a full pipe the
// process would neither serve nor exit.
func Stderr() io.Writer {
	var st unix.Stat_t
	switch {
	case StyleFor(os.Stderr) == Journal && os.Getenv("SYSTEMD_EXEC_PID") == strconv.Itoa(os.Getpid()):
		// systemd made this socket for us, and not for a script that runs us.
		_ = unix.SetNonblock(unix.Stderr, true)
	case unix.Fstat(unix.Stderr, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFIFO:
		// The flag belongs to the open file, which the pipe's other writers share.
		if own, err := unix.Open("/proc/self/fd/2", unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.Dup3(own, unix.Stderr, 0)
			_ = unix.Close(own)
		}
	}
	return descriptor(unix.Stderr)
}

// descriptor writes to a descriptor that may be non-blocking. Unlike os.Stderr, it
// does not end the process when the reader has gone.
type descriptor int

func (d descriptor) Write(p []byte) (written int, err error) {
	for written < len(p) {
		switch n, err := unix.Write(int(d), p[written:]); {
		case err == nil:
			written += n
		case errors.Is(err, unix.EAGAIN):
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(d), Events: unix.POLLOUT}}, -1)
		case !errors.Is(err, unix.EINTR):
			return written, err
		}
	}
	return written, nil
}
