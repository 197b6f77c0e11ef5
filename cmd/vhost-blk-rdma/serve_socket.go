package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/account"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// socketFlags say where the VM connects.
type socketFlags struct {
	path  string
	fd    int
	group string
	mode  fileMode
}

func (f *socketFlags) register(fs *pflag.FlagSet) {
	fs.StringVar(&f.path, "socket-path", "", "listen for the VM on the socket `PATH`")
	fs.IntVar(&f.fd, "fd", -1, "use the inherited socket `FD` instead, listening or connected")
	fs.StringVar(&f.group, "socket-group", "", "let `GROUP` connect too")
	fs.Var(&f.mode, "socket-mode", "the socket's `MODE` in octal (default 600, or 660 with a group)")
}

// fileMode is a flag for permission bits.
type fileMode os.FileMode

func (m *fileMode) Set(text string) error {
	bits, err := strconv.ParseUint(strings.TrimPrefix(strings.TrimSpace(text), "0o"), 8, 32)
	if err != nil || bits > 0o777 || bits&0o600 != 0o600 {
		return errors.New("use three octal digits that let the owner read and write, such as 660")
	}
	*m = fileMode(bits)
	return nil
}

func (m fileMode) String() string { return strconv.FormatUint(uint64(m), 8) }

func (fileMode) Type() string { return "mode" }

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

func (f *socketFlags) open() (endpoint, error) {
	f.group = strings.TrimSpace(f.group)
	activated := activation.Files(true)
	switch {
	case f.fd >= 0 && f.path != "":
		return endpoint{}, usagef("give --socket-path or --fd, not both")
	case f.fd >= 0:
		return f.inherit(os.NewFile(uintptr(f.fd), "descriptor "+strconv.Itoa(f.fd)))
	case len(activated) > 1:
		return endpoint{}, usagef("systemd passed %d sockets, and one disk takes one; keep one ListenStream line", len(activated))
	case len(activated) == 1:
		return f.inherit(activated[0])
	case f.path == "":
		return endpoint{}, usagef("say where the VM connects with --socket-path PATH; see %s --help", program)
	}
	listener, err := vhostuser.Listen(f.path, vhostuser.ListenOptions{Mode: os.FileMode(f.mode), Group: f.group})
	return endpoint{listener: listener, path: f.path}, err
}

// inherit takes over a socket, whose file stays when we exit.
func (f *socketFlags) inherit(file *os.File) (e endpoint, err error) {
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
	if f.path != "" && f.path != e.path {
		return e, usagef("systemd passed the socket %s, and --socket-path names %s; drop that setting", e.path, f.path)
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
func (f *socketFlags) permit(path string) error {
	if path == "" || f.group == "" && f.mode == 0 {
		return nil
	}
	if f.group != "" {
		gid, found := account.GroupID(f.group)
		if !found {
			return usagef("there is no group %q; correct --socket-group", f.group)
		}
		if err := os.Chown(path, -1, gid); err != nil {
			return fmt.Errorf("--socket-group: %w; add this process's user to the group %s", err, f.group)
		}
	}
	if err := os.Chmod(path, os.FileMode(cmp.Or(f.mode, 0o660))); err != nil {
		return fmt.Errorf("--socket-mode: %w; make this process's user the socket's owner", err)
	}
	return nil
}
