package main

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
)

// socketFlags say where the VM connects.
type socketFlags struct {
	path  string
	fd    int
	group string
	mode  fileMode
	peer  string
}

func (f *socketFlags) register(fs *pflag.FlagSet) {
	fs.StringVar(&f.path, "socket-path", "", "listen for the VM on the socket `PATH`")
	fs.IntVar(&f.fd, "fd", -1, "use the inherited socket `FD` instead, listening or connected")
	fs.StringVar(&f.group, "socket-group", "", "let `GROUP` connect too")
	fs.Var(&f.mode, "socket-mode", "the socket's `MODE` in octal (default 600, or 660 with a group)")
	fs.StringVar(&f.peer, "peer-pidfile", "", "let only the process whose ID is in `FILE` connect")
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

func (f *socketFlags) spec() sidecar.SocketSpec {
	return sidecar.SocketSpec{Path: f.path, FD: f.fd, Group: strings.TrimSpace(f.group), Mode: os.FileMode(f.mode), PeerPIDFile: f.peer}
}
