package sidecar

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/coreos/go-systemd/v22/activation"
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

func (f SocketSpec) open() (endpoint, error) {
	activated := activation.Files(true)
	switch {
	case f.FD >= 0 && f.Path != "":
		return endpoint{}, usage.Errorf("give --socket-path or --fd, not both")
	case f.FD >= 0:
		return f.inherit(os.NewFile(uintptr(f.FD), "descriptor "+strconv.Itoa(f.FD)))
	case len(activated) > 1:
		return endpoint{}, usage.Errorf("systemd passed %d sockets, and one disk takes one; keep one ListenStream line", len(activated))
	case len(activated) == 1:
		return f.inherit(activated[0])
	case f.Path == "":
		return endpoint{}, usage.Errorf("say where the VM connects with --socket-path PATH; see %s --help", program)
	}
	listener, err := vhostuser.Listen(f.Path, vhostuser.ListenOptions{Mode: f.Mode, Group: f.Group})
	return endpoint{listener: listener, path: f.Path}, err
}

// inherit takes over a socket, whose file stays when we exit.
func (f SocketSpec) inherit(file *os.File) (e endpoint, err error) {
	fd := int(file.Fd())
	name, _ := unix.Getsockname(fd)
	address, local := name.(*unix.SockaddrUnix)
	if kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); !local || kind != unix.SOCK_STREAM {
		return e, fmt.Errorf("%s is not a Unix stream socket; pass one, or use --socket-path", file.Name())
	}
	defer file.Close()
	if !strings.HasPrefix(address.Name, "@") {
		e.path = address.Name
	}
	if f.Path != "" && f.Path != e.path {
		return e, usage.Errorf("systemd passed the socket %s, and --socket-path names %s; drop that setting", e.path, f.Path)
	}
	if listening, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listening == 0 {
		// Its name, if any, is that of a listener which may serve other disks too.
		e.path = ""
		e.conn, err = net.FileConn(file)
		return e, err
	}
	if err := f.permit(e.path); err != nil {
		return e, err
	}
	e.listener, err = net.FileListener(file)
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
