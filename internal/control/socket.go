package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Suffix makes the control socket's path from the vhost-user socket's.
	Suffix = ".ctl"
	// APISuffix ends the path of a sidecar's own control socket.
	APISuffix = ".api"
	// NBDSuffix makes the path of a backup's socket from that of its first disk.
	NBDSuffix = ".nbd"
	// maxAddress is the longest path that fits a socket address.
	maxAddress = len(unix.RawSockaddrUnix{}.Path) - 1
	// ownDescriptors is how a long path is shortened.
	ownDescriptors = "/proc/self/fd/"
)

// Name is what a disk is called after its socket: the file name, without ".sock".
func Name(socket string) string {
	return strings.TrimSuffix(filepath.Base(socket), ".sock")
}

// IsSidecar tells a sidecar's own control socket from a disk's vhost-user socket.
func IsSidecar(socket string) bool {
	return strings.HasSuffix(socket, APISuffix) && !isSocket(socket+Suffix)
}

// controlPath is the control socket that belongs to either.
func controlPath(socket string) string {
	if IsSidecar(socket) {
		return socket
	}
	return socket + Suffix
}

// address names path in few enough bytes, by way of its open folder if need be:
// the suffix must not cost a socket of legal length its control socket.
func address(path string) (name string, release func(), err error) {
	if len(path) <= maxAddress {
		return path, func() {}, nil
	}
	dir, err := os.OpenFile(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return "", nil, err
	}
	name = fmt.Sprintf("%s%d/%s", ownDescriptors, dir.Fd(), filepath.Base(path))
	if len(name) > maxAddress {
		_ = dir.Close()
		return "", nil, errors.New("its file name is too long; choose one under 80 bytes")
	}
	return name, func() { _ = dir.Close() }, nil
}

func dial(ctx context.Context, path string) (net.Conn, error) {
	name, release, err := address(path)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialContext(ctx, "unix", name)
}

// Listen binds a socket that only its owner can use, whatever the vhost-user
// socket allows: a VM must not be able to lift its own limits. Call release
// after closing the listener, which removes the file.
func Listen(path string) (l net.Listener, release func(), err error) {
	if err := removeStale(path); err != nil {
		return nil, nil, err
	}
	name, release, err := address(path)
	if err != nil {
		return nil, nil, err
	}
	// The file takes the mode of the unbound socket, so it is never more open.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		var chmod error
		err := c.Control(func(fd uintptr) { chmod = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmod)
	}}
	if l, err = config.Listen(context.Background(), "unix", name); err != nil {
		release()
		return nil, nil, fmt.Errorf("%w; the sidecar must be able to create files in %s", cause(err), filepath.Dir(path))
	}
	return l, release, nil
}

func removeStale(path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return nil // binding will tell
	}
	if info.Mode().Type() != fs.ModeSocket {
		return errors.New("a file that is no socket is in the way; move it")
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	conn, err := dial(ctx, path)
	if errors.Is(err, unix.ECONNREFUSED) {
		return os.Remove(path)
	}
	if err != nil {
		return fmt.Errorf("cannot tell whether it is in use (%w); remove it if no sidecar runs", cause(err))
	}
	_ = conn.Close()
	return errors.New("another process is using it; stop that one, or choose another socket")
}

// cause strips the layers that repeat the address from a system call's error.
func cause(err error) error {
	if errno := unix.Errno(0); errors.As(err, &errno) {
		return errno
	}
	return err
}
