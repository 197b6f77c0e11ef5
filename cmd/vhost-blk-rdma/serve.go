package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// capabilities answers --print-capabilities, as QEMU's vhost-user.json lays down.
const capabilities = `{"type": "block", "features": ["read-only", "blk-file"]}`

// exampleVolume ends the URLs in the help.
const exampleVolume = "nqn.2026-01.com.example:vm1/uuid.6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60"

type serveFlags struct {
	targets     []string
	file        string
	direct      bool
	readOnly    bool
	serial      string
	blockSize   uint64
	stopTimeout time.Duration
	noSlots     bool

	socket  socketFlags
	fabric  fabricFlags
	workers workerFlags
	control controlFlags

	name, socketDir       string
	capabilities, version bool
}

func serveCommand() command {
	return command{
		name:     "serve",
		synopsis: "--socket-path PATH (--target URL... | --blk-file FILE)",
		summary:  "Serve a VM's disks over vhost-user-blk",
		details: "The flags describe one disk. For several, give --config a file with a [disk NAME] section for each. " +
			"A URL is nvme+rdma://HOST[:PORT]/SUBNQN/uuid.UUID, the same with nvme+tcp, or null:SIZE[/LATENCY]. " +
			"It may also end in /eui.HEX, in /NSID, or after SUBNQN if there is one namespace. " +
			"A TIME is in seconds unless it has a unit, as in 500ms.",
		suggestFor: []string{"run", "start", "connect"},
		examples: []string{
			program + " --socket-path vm1.sock --target nvme+rdma://192.0.2.1/" + exampleVolume,
			program + " --socket-path vm1.sock --blk-file disk.raw",
			program + " --config vm1.conf",
		},
		setup: func(fs *pflag.FlagSet) action {
			f := new(serveFlags)
			f.register(fs)
			return f.run
		},
	}
}

func (f *serveFlags) register(fs *pflag.FlagSet) {
	f.stopTimeout = vhostuser.DefaultStopTimeout
	manual.Group(fs, "Disk", func(fs *pflag.FlagSet) {
		fs.StringArrayVar(&f.targets, "target", nil, "`URL` of the disk; repeat it for more paths")
		fs.StringVar(&f.file, "blk-file", "", "serve a raw `FILE` or block device instead")
		fs.BoolVar(&f.direct, "direct", false, "open that file with O_DIRECT, to bypass the host's page cache")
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
		fs.StringVar(&f.name, "name", "", "the sidecar's `NAME` (default that of its settings file, or of its only disk)")
		fs.StringVar(&f.socketDir, "socket-dir", "", "`DIR` for the sidecar's own socket, and for disks with no socket-path (default the first disk's)")
		fs.BoolVar(&f.capabilities, "print-capabilities", false, "describe this vhost-user backend in JSON, and exit")
		fs.BoolVar(&f.version, "version", false, "print the version, and exit")
	})
}

func (f *serveFlags) run(ctx context.Context, args []string) error {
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
	err := serve(ctx, configuration{commandLine(ctx)})
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

func serve(ctx context.Context, config configuration) error {
	// A SIGHUP during the start waits here for the control socket to open.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	// A log reader that goes away must not take the disk with it.
	signal.Ignore(syscall.SIGPIPE)
	return sidecar.Run(ctx, config, hangups)
}
