package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/layer"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sector512"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/target"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// capabilities answers --print-capabilities, as QEMU's vhost-user.json lays down.
const capabilities = `{"type": "block", "features": ["read-only", "blk-file"]}`

// exampleVolume ends the URLs in the help.
const exampleVolume = "nqn.2026-01.com.example:vm1/uuid.6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60"

// closingTime is what a process may need after its stop timeout, to end its connections.
const closingTime = 5 * time.Second

type serveFlags struct {
	targets     []string
	file        string
	readOnly    bool
	serial      string
	blockSize   uint64
	stopTimeout time.Duration
	noSlots     bool

	socket  socketFlags
	fabric  fabricFlags
	workers workerFlags
	control controlFlags

	capabilities, version bool
}

func serveCommand() command {
	return command{
		name:     "serve",
		synopsis: "--socket-path PATH (--target URL... | --blk-file FILE)",
		summary:  "Serve one disk to one VM over vhost-user-blk",
		details: "A URL is nvme+rdma://HOST[:PORT]/SUBNQN/uuid.UUID, the same with nvme+tcp, or null:SIZE. " +
			"It may also end in /eui.HEX, in /NSID, or after SUBNQN if there is one namespace. " +
			"A TIME is in seconds unless it has a unit, as in 500ms.",
		examples: []string{
			program + " --socket-path vm1.sock --target nvme+rdma://192.0.2.1/" + exampleVolume,
			program + " --socket-path vm1.sock --blk-file disk.raw",
		},
		setup: func(fs *pflag.FlagSet) action {
			f := new(serveFlags)
			f.register(fs)
			return func(ctx context.Context, args []string) error { return f.run(ctx, fs, args) }
		},
	}
}

func (f *serveFlags) register(fs *pflag.FlagSet) {
	f.stopTimeout = vhostuser.DefaultStopTimeout
	manual.Group(fs, "Disk", func(fs *pflag.FlagSet) {
		fs.StringArrayVar(&f.targets, "target", nil, "`URL` of the disk; repeat it for more paths")
		fs.StringVar(&f.file, "blk-file", "", "serve a raw `FILE` or block device instead")
		fs.BoolVar(&f.readOnly, "read-only", false, "refuse writes")
		fs.StringVar(&f.serial, "serial", "", "serial number: `TEXT` of up to 20 bytes")
		fs.Var((*units.Size)(&f.blockSize), "logical-block-size", "show the guest blocks of this `SIZE`; 512 is emulated where needed")
		fs.Var(positiveTime{&f.stopTimeout}, "stop-timeout", "`TIME` that a stopping VM waits for storage that is down")
	})
	manual.Group(fs, "Socket", f.socket.register, func(fs *pflag.FlagSet) {
		fs.BoolVar(&f.noSlots, "no-memory-slots", false, "take guest memory as one table of 8 regions")
	})
	f.fabric.register(fs)
	manual.Group(fs, "Speed", f.workers.register)
	f.control.register(fs)
	manual.Group(fs, "Other", registerSettings, func(fs *pflag.FlagSet) {
		fs.BoolVar(&f.capabilities, "print-capabilities", false, "describe this vhost-user backend in JSON, and exit")
		fs.BoolVar(&f.version, "version", false, "print the version, and exit")
	})
}

func (f *serveFlags) run(ctx context.Context, fs *pflag.FlagSet, args []string) error {
	switch {
	case f.capabilities:
		fmt.Println(capabilities)
		return nil
	case f.version:
		fmt.Println(program, versionText())
		return nil
	}
	if err := noArguments(args); err != nil {
		return err
	}
	err := f.serve(ctx, fs)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

func (f *serveFlags) serve(ctx context.Context, fs *pflag.FlagSet) error {
	// A SIGHUP during the start waits here for the control socket to open.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	if _, err := interruptible(ctx, func() (any, error) { return nil, loadSettings(fs) }); err != nil {
		return err
	}
	urls, err := f.checkDisk()
	if err != nil {
		return err
	}
	// A log reader that goes away must not take the disk with it.
	signal.Ignore(syscall.SIGPIPE)
	log, logBuffer := f.control.log.logger()
	defer logBuffer.Close(logPatience)
	s := &sidecar{flags: f, logBuffer: logBuffer, settings: newReading(fs, urls), hangups: hangups}
	s.log = s.lastError.Watch(log)
	defer s.close()
	return s.run(ctx)
}

// sidecar is the serving process.
type sidecar struct {
	flags   *serveFlags
	log     *zap.Logger
	workers int
	name    string // the first URL, or the file

	logBuffer *logging.Buffer
	lastError logging.LastError
	settings  reading // at the start
	hangups   <-chan os.Signal

	socket endpoint
	fabric *fabric // nil for a local disk
	// disk is complete only once storage is reached, which may be after the control
	// socket has opened. server is set then.
	disk    layer.Device
	server  atomic.Pointer[vhostuser.Server]
	closers []io.Closer
}

func (s *sidecar) close() {
	for i := len(s.closers) - 1; i >= 0; i-- {
		_ = s.closers[i].Close()
	}
}

func (s *sidecar) run(ctx context.Context) (err error) {
	f := s.flags
	if s.workers, err = f.workers.workers(); err != nil {
		return err
	}
	if err := s.chooseDisk(ctx); err != nil {
		return err
	}
	if s.socket, err = f.socket.open(); err != nil {
		return err
	}
	s.closers = append(s.closers, s.socket)
	start := beginServiceStart(s.socket.path)
	defer start.end(ctx)
	if s.fabric != nil {
		if err := s.fabric.connect(ctx, s.socket.path, f.stopTimeout+closingTime); err != nil {
			return err
		}
		s.disk.Device = s.fabric.host
	}

	steering := f.control.wrap(&s.disk, s.log, s.logBuffer)
	reloader := &reloader{steering: steering, applied: s.settings}
	steering.reload = reloader.reload
	if steering.describe = s.describe; s.fabric != nil {
		steering.planPaths = s.fabric.planPaths
		if o := &s.fabric.options; o.HostSecret != "" && o.ReadSecrets != nil {
			reloader.keys = &f.fabric.host
		}
	}
	// The control socket appears when the disk can serve, unless that may take long.
	early := s.fabric != nil && s.fabric.options.ConnectLater
	if !early {
		if err := s.makeServer(ctx, steering.device); err != nil {
			return err
		}
	}
	stop, err := steering.start(s.socket.path, s.hangups)
	if err != nil {
		return err
	}
	defer stop()
	if early {
		if err := s.makeServer(ctx, steering.device); err != nil {
			return err
		}
	}
	start.succeeded()
	return s.serve(ctx)
}

// checkDisk checks the flags that name the disk, and returns its URLs.
func (f *serveFlags) checkDisk() (urls []target.URL, err error) {
	for _, text := range f.targets {
		u, err := target.Parse(text)
		if err != nil {
			return nil, usageError{err}
		}
		urls = append(urls, u)
	}
	switch size := f.blockSize; {
	case size != 0 && (size < 512 || size > 64*units.KiB || size&(size-1) != 0):
		return nil, usagef("--logical-block-size takes a power of two from 512 to 64K, usually 512 or 4096, not %d", size)
	case len(urls) == 0 && f.file == "":
		return nil, usagef("name a disk with --target URL or --blk-file FILE; see %s --help", program)
	case len(urls) > 0 && f.file != "":
		return nil, usagef("give --target or --blk-file, not both")
	case f.fabric.volume.singleWriter == "require" && (f.file != "" || urls[0].Transport == target.Null):
		return nil, usagef("--single-writer require needs a target's reservations, which a file or a null disk lacks; drop it, and a file is still locked")
	}
	return urls, nil
}

// onFabric tells paths to a target from a null disk, and from no URL at all.
func onFabric(urls []target.URL) bool {
	return len(urls) > 1 || len(urls) == 1 && urls[0].Transport != target.Null
}

// chooseDisk opens a local disk, or prepares one on a fabric.
func (s *sidecar) chooseDisk(ctx context.Context) (err error) {
	f, urls := s.flags, s.settings.urls
	switch {
	case f.file != "":
		s.name, _ = filepath.Abs(f.file)
		var threads int
		if threads, err = fileThreads(s.workers, s.log); err != nil {
			return err
		}
		s.disk.Device, err = localdisk.OpenFile(f.file, localdisk.Options{
			ReadOnly: f.readOnly, Shared: f.fabric.volume.singleWriter == "off", BlockSize: uint32(f.blockSize), Threads: threads, Logger: s.log,
		})
	case !onFabric(urls):
		s.name = urls[0].String()
		s.disk.Device, err = localdisk.OpenNull(urls[0].NullSize)
	default:
		s.name = urls[0].String()
		// A key may come from a pipe.
		s.fabric, err = interruptible(ctx, func() (*fabric, error) { return f.fabric.prepare(urls, s.workers, f.readOnly, s.log) })
		if err == nil {
			s.closers = append(s.closers, s.fabric)
		}
		return err
	}
	if err == nil {
		s.closers = append(s.closers, s.disk.Device)
	}
	return err
}

// makeServer waits for storage. served is the disk with its limits and meters.
func (s *sidecar) makeServer(ctx context.Context, served block.Device) error {
	f, cpus := s.flags, []int(s.flags.workers.cpus)
	if s.fabric != nil {
		if err := s.fabric.host.Ready(ctx); err != nil {
			return err
		}
		if len(cpus) == 0 {
			cpus = s.fabric.rdma.CPUs()
		}
	}
	switch own := uint64(s.disk.Info().BlockSize); {
	case f.blockSize == 512 && own > 512:
		s.disk.Device = sector512.Wrap(s.disk.Device)
	case f.blockSize != 0 && f.blockSize != own:
		return fmt.Errorf("the disk has blocks of %d bytes, and only 512 can be emulated; drop --logical-block-size %d", own, f.blockSize)
	}
	server, err := vhostuser.NewServer(served, vhostuser.Options{
		Logger: s.log, Serial: f.serial, ReadOnly: f.readOnly, StopTimeout: f.stopTimeout, NoMemorySlots: f.noSlots,
		Workers: s.workers, CPUs: cpus, Poll: time.Duration(f.workers.poll), PeerFile: peerFile(s.socket.path),
	})
	if err != nil {
		return usageError{err}
	}
	s.server.Store(server)
	return nil
}

func (s *sidecar) serve(ctx context.Context) error {
	info, server := s.disk.Info(), s.server.Load()
	s.log.Info("ready", zap.String("socket", s.socket.path), zap.String("disk", s.name),
		zap.String("size", units.FormatSize(info.Size)), zap.Uint32("block_size", info.BlockSize), zap.Int("pid", os.Getpid()))
	defer context.AfterFunc(ctx, func() { notify(daemon.SdNotifyStopping) })()
	if s.socket.listener != nil {
		return server.Serve(ctx, s.socket.listener)
	}
	return server.ServeConn(ctx, s.socket.conn)
}
