package sidecar

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/account"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// SocketSpec says where a disk's VM connects.
type SocketSpec struct {
	Path  string
	FD    int // of an inherited socket, or -1
	Group string
	Mode  os.FileMode
	// PeerPIDFile, if set, names the only process that may connect.
	PeerPIDFile string

	inherited *os.File
}

// endpoint is a listening socket, or one that is connected already.
type endpoint struct {
	listener net.Listener
	conn     net.Conn
	path     string // empty if it has none
}

func (e endpoint) Close() error {
	if e.listener != nil {
		return e.listener.Close()
	}
	return e.conn.Close()
}

// inheritOnly settles where the VM of a sidecar's only disk connects. The path is empty for
// an inherited socket that has none of its own.
func (f SocketSpec) inheritOnly(activated []*os.File) (SocketSpec, error) {
	switch {
	case f.FD >= 0 && f.Path != "":
		return f, usage.Errorf("give --socket-path or --fd, not both")
	case f.FD >= 0:
		f.inherited = os.NewFile(uintptr(f.FD), "descriptor "+strconv.Itoa(f.FD))
	case len(activated) > 1:
		return f, usage.Errorf("systemd passed %d sockets, and one disk takes one; keep one ListenStream line", len(activated))
	case len(activated) == 1:
		f.inherited = activated[0]
	case f.Path == "":
		return f, usage.Errorf("say where the VM connects with --socket-path PATH; see %s --help", program)
	default:
		return f, nil
	}
	path, listening, err := inspectSocket(f.inherited)
	if err == nil && f.Path != "" && f.Path != path {
		err = usage.Errorf("systemd passed the socket %s, and --socket-path names %s; drop that setting", path, f.Path)
	}
	// The name of a connected socket is that of a listener, which may serve other disks too.
	if f.Path = path; !listening {
		f.Path = ""
	}
	return f, err
}

// inheritByPath takes the listening socket that has the disk's path, if systemd has passed one.
func (f *SocketSpec) inheritByPath(activated []*os.File) {
	for _, file := range activated {
		if path, listening, _ := inspectSocket(file); listening && samePath(f.Path, path) {
			f.inherited = file
		}
	}
}

func inspectSocket(file *os.File) (path string, listening bool, err error) {
	raw, err := file.SyscallConn()
	var name unix.Sockaddr
	var kind, accepts int
	if err == nil {
		_ = raw.Control(func(fd uintptr) {
			name, _ = unix.Getsockname(int(fd))
			kind, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TYPE)
			accepts, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		})
	}
	address, local := name.(*unix.SockaddrUnix)
	if !local || kind != unix.SOCK_STREAM {
		return "", false, fmt.Errorf("%s is not a Unix stream socket; pass one, or use --socket-path", file.Name())
	}
	if !strings.HasPrefix(address.Name, "@") {
		path = address.Name
	}
	return path, accepts != 0, nil
}

// open leaves an inherited listener open, for a disk that is added again. Its file stays when we exit.
func (f SocketSpec) open() (e endpoint, err error) {
	e.path = f.Path
	if f.inherited == nil {
		e.listener, err = vhostuser.Listen(f.Path, vhostuser.ListenOptions{Mode: f.Mode, Group: f.Group})
		return e, err
	}
	if _, listening, _ := inspectSocket(f.inherited); !listening {
		defer f.inherited.Close()
		e.conn, err = net.FileConn(f.inherited)
		return e, err
	}
	if err := f.permit(e.path); err != nil {
		return e, err
	}
	e.listener, err = net.FileListener(f.inherited)
	return e, err
}

// permit applies the group and mode to an inherited socket, if either was given.
func (f SocketSpec) permit(path string) error {
	if path == "" || f.Group == "" && f.Mode == 0 {
		return nil
	}
	if f.Group != "" {
		gid, found := account.GroupID(f.Group)
		if !found {
			return usage.Errorf("there is no group %q; correct --socket-group", f.Group)
		}
		if err := os.Chown(path, -1, gid); err != nil {
			return fmt.Errorf("--socket-group: %w; add this process's user to the group %s", err, f.Group)
		}
	}
	if err := os.Chmod(path, cmp.Or(f.Mode, 0o660)); err != nil {
		return fmt.Errorf("--socket-mode: %w; make this process's user the socket's owner", err)
	}
	return nil
}
