package vhostuser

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

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/account"
)

// maxSocketPath leaves room for the terminating zero, which QEMU needs.
const maxSocketPath = len(unix.RawSockaddrUnix{}.Path) - 1

// ListenOptions say who may connect to a socket. By default only its owner can.
type ListenOptions struct {
	Mode  os.FileMode // 0 means 0600, or 0660 with a Group
	Group string      // a name or a number
}

// Listen creates a Unix socket. It replaces a socket file on which nobody
// listens, but never a live one or a file of another kind. Closing the listener
// removes the file.
func Listen(path string, o ListenOptions) (*net.UnixListener, error) {
	switch {
	case path == "":
		return nil, errors.New("the socket path is empty: name a file, such as /run/disk.sock")
	case path[0] == '@':
		path = "./" + path // a file, as QEMU reads it, and not an abstract name open to all
	}
	if len(path) > maxSocketPath {
		return nil, fmt.Errorf("the socket path %s is too long: it has %d bytes, so choose one of at most %d", path, len(path), maxSocketPath)
	}
	mode, gid, err := o.resolve()
	if err != nil {
		return nil, err
	}
	defer lockDirectory(filepath.Dir(path))()
	if err := removeStale(path); err != nil {
		return nil, err
	}

	// The file is born with the socket's mode, so it is never more open than asked.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.Fchmod(int(fd), uint32(mode&0o700)) })
	}}
	l, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, explainListen(path, err)
	}
	if gid >= 0 {
		if err := unix.Lchown(path, -1, gid); err != nil {
			_ = l.Close()
			return nil, fmt.Errorf("cannot give the socket %s to group %s (%w): run as a member of that group", path, o.Group, err)
		}
	}
	if err := os.Chmod(path, mode); err != nil {
		_ = l.Close()
		return nil, fmt.Errorf("set the socket's mode: %w", err)
	}
	return l.(*net.UnixListener), nil
}

func (o ListenOptions) resolve() (mode os.FileMode, gid int, err error) {
	name := strings.TrimSpace(o.Group)
	mode, gid = 0o600, -1
	if name != "" {
		mode = 0o660
		var found bool
		if gid, found = account.GroupID(name); !found {
			return 0, 0, fmt.Errorf("there is no group %q for the socket: give the name or number of one that QEMU's user is in", name)
		}
	}
	if o.Mode != 0 {
		mode = o.Mode.Perm()
	}
	return mode, gid, nil
}

// lockDirectory keeps two processes that start together from both finding a
// socket stale, and one from removing the other's. Anybody who can read the
// directory can hold the lock, so it is not waited for long.
func lockDirectory(dir string) (unlock func()) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	for try := 0; try < 100 && errors.Is(unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK); try++ {
		time.Sleep(10 * time.Millisecond)
	}
	return func() {
		_ = unix.Flock(fd, unix.LOCK_UN)
		_ = unix.Close(fd)
	}
}

func removeStale(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return explainListen(path, err)
	}
	if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket: move it away, or choose another socket path", path)
	}
	conn, err := net.Dial("unix", path)
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return explainListen(path, err)
		}
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("the socket %s belongs to another user and may be in use: remove it if it is not, or choose another socket path", path)
	case err == nil:
		_ = conn.Close()
	}
	return explainListen(path, unix.EADDRINUSE)
}

func explainListen(path string, err error) error {
	dir := filepath.Dir(path)
	var errno unix.Errno
	errors.As(err, &errno)
	switch errno {
	case unix.EADDRINUSE:
		return fmt.Errorf("the socket %s is in use: stop the process that listens there, or choose another socket path", path)
	case unix.ENOENT, unix.ENOTDIR:
		return fmt.Errorf("cannot create the socket %s (%w): create the directory %s first", path, errno, dir)
	case unix.EACCES, unix.EPERM, unix.EROFS:
		return fmt.Errorf("cannot create the socket %s (%w): choose a directory that this user can write to", path, errno)
	}
	return fmt.Errorf("create the socket %s: %w", path, err)
}
