package qemu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// backendLimit bounds each question to a sidecar. A server that is busy with
// another VM says nothing, and can be told from a slow one only by waiting.
var backendLimit = 5 * time.Second

// Backend is what answers on a disk's socket.
type Backend struct {
	Socket    string
	Busy      bool   // it serves a VM
	PeerPID   int    // that VM's process, if known
	BlockSize uint32 // 0 if unknown
}

// InUse describes a busy backend.
func (b Backend) InUse() string {
	if b.PeerPID != 0 {
		return fmt.Sprintf("%s is in use by process %d", b.Socket, b.PeerPID)
	}
	return b.Socket + " is in use by another VM, or its server is stuck"
}

// NoBackendError says that nothing listens on a socket.
type NoBackendError struct{ Socket string }

func (e *NoBackendError) Error() string {
	cure := "start vhost-blk-rdma --socket-path " + ShellQuote(e.Socket)
	if filepath.Dir(e.Socket) == ServiceDir {
		cure = "run systemctl start " + ShellQuote("vhost-blk-rdma@"+strings.TrimSuffix(filepath.Base(e.Socket), ".sock"))
	} else if inSidecarDir(e.Socket) {
		cure = "libvirt's hook starts it with its domain, so if that runs, see systemctl status " + ShellQuote("vhost-blk-rdma-vm@"+filepath.Base(filepath.Dir(e.Socket)))
	}
	return fmt.Sprintf("no sidecar listens on %s; %s", e.Socket, cure)
}

// AskBackend asks the sidecar's control socket. Where there is none, as with
// another vhost-user server, it begins a handshake on the socket itself.
func AskBackend(ctx context.Context, socket string) (Backend, error) {
	if b, err := askControl(ctx, socket); err == nil {
		return b, nil
	}
	limited, cancel := context.WithTimeout(ctx, backendLimit)
	defer cancel()
	b := Backend{Socket: socket}
	conn, err := new(net.Dialer).DialContext(limited, "unix", socket)
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(limited, func() { conn.Close() })()
		b.BlockSize, err = handshake(conn)
	}
	switch {
	case err == nil:
		return b, nil
	case ctx.Err() != nil:
		return b, fmt.Errorf("%s did not answer in time; see whether its sidecar has reached the storage", socket)
	case errors.Is(err, os.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return b, &NoBackendError{socket}
	case errors.Is(err, os.ErrPermission):
		return b, fmt.Errorf("you may not connect to %s; run this as root or as the socket's owner", socket)
	case limited.Err() != nil, errors.Is(err, io.EOF), errors.Is(err, syscall.EAGAIN),
		errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		b.Busy = true
		return b, nil
	}
	return b, fmt.Errorf("%s is not a vhost-user-blk socket: %w", socket, err)
}

func askControl(ctx context.Context, socket string) (Backend, error) {
	ctx, cancel := context.WithTimeout(ctx, backendLimit)
	defer cancel()
	status, err := control.NewClient(socket).Status(ctx)
	return Backend{socket, status.FrontEnd.Attached, status.FrontEnd.PID, status.Disk.BlockSize}, err
}

// awaitFree gives a sidecar a moment to notice that its VM has left, so that
// the disk can go straight to another.
func awaitFree(ctx context.Context, socket string) {
	ctx, cancel := context.WithTimeout(ctx, backendLimit)
	defer cancel()
	_ = poll(ctx, func() (bool, error) {
		b, err := askControl(ctx, socket)
		return !b.Busy, err
	})
}

// From the vhost-user and virtio specifications.
const (
	getFeatures         = 1
	getProtocolFeatures = 15
	setProtocolFeatures = 16
	getConfig           = 24

	headerSize   = 12
	flagsRequest = 0x1
	flagsReply   = 0x5

	featureBlockSize = 1 << 6
	featureProtocol  = 1 << 30
	protocolConfig   = 1 << 9

	configHeaderSize = 12
	blockSizeOffset  = 20
)

// handshake reads the disk's block size, and takes no ownership.
func handshake(conn io.ReadWriter) (uint32, error) {
	native := binary.NativeEndian
	reply, err := exchange(conn, getFeatures, nil, 8)
	if err != nil {
		return 0, err
	}
	features := native.Uint64(reply)
	if features&featureProtocol == 0 {
		return 0, errors.New("it has no protocol features")
	}
	if reply, err = exchange(conn, getProtocolFeatures, nil, 8); err != nil {
		return 0, err
	}
	if native.Uint64(reply)&protocolConfig == 0 {
		return 0, errors.New("it has no configuration space")
	}
	if features&featureBlockSize == 0 {
		return 512, nil
	}
	if _, err = exchange(conn, setProtocolFeatures, native.AppendUint64(nil, protocolConfig), 0); err != nil {
		return 0, err
	}
	config := make([]byte, configHeaderSize+blockSizeOffset+4)
	native.PutUint32(config[4:], blockSizeOffset+4)
	if reply, err = exchange(conn, getConfig, config, len(config)); err != nil {
		return 0, err
	}
	return binary.LittleEndian.Uint32(reply[configHeaderSize+blockSizeOffset:]), nil
}

// exchange sends a message, and reads a reply of replySize bytes unless that is 0.
func exchange(conn io.ReadWriter, request uint32, payload []byte, replySize int) ([]byte, error) {
	header := func(flags uint32, size int) []byte {
		native := binary.NativeEndian
		return native.AppendUint32(native.AppendUint32(native.AppendUint32(nil, request), flags), uint32(size))
	}
	if _, err := conn.Write(append(header(flagsRequest, len(payload)), payload...)); err != nil || replySize == 0 {
		return nil, err
	}
	reply := make([]byte, headerSize+replySize)
	if _, err := io.ReadFull(conn, reply[:headerSize]); err != nil {
		return nil, err
	}
	if string(reply[:headerSize]) != string(header(flagsReply, replySize)) {
		return nil, fmt.Errorf("it answered message %d with %q", request, reply[:headerSize])
	}
	_, err := io.ReadFull(conn, reply[headerSize:])
	return reply[headerSize:], err
}
