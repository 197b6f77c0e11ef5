package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/qualify"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

type qualifyFlags struct {
	targets          []string
	overwrite, force bool
	report           string
	json             bool
	duration         time.Duration
	fenceTime        time.Duration
	modes            modeList
	volume           volumeFlags
	host             hostFlags
	rdma             rdmaFlags
}

func qualifyCommand() command {
	return command{
		name:     "qualify",
		synopsis: "--target URL [--overwrite] [--report FILE]",
		summary:  "Verify and measure an RDMA adapter on a scratch volume",
		details: "It needs no VM. It checks data in every registration mode and protection that the device offers, " +
			"measures their speed, and recommends settings. It only reads, unless --overwrite is given, and refuses a volume that is in use. " +
			"It exits 1 if a check fails; a mode that the self-test rules out is no failure.",
		examples: []string{
			program + " qualify --target nvme+rdma://192.0.2.1/nqn.2026-01.com.example:scratch",
			program + " qualify --target nvme+rdma://192.0.2.1/nqn.2026-01.com.example:scratch --overwrite --report report.json",
		},
		suggestFor: []string{"test", "selftest"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(qualifyFlags)
			f.register(fs)
			return f.run
		},
	}
}

func (f *qualifyFlags) register(fs *pflag.FlagSet) {
	f.duration = qualify.DefaultDuration
	fs.StringArrayVar(&f.targets, "target", nil, "`URL` of the scratch volume")
	fs.BoolVar(&f.overwrite, "overwrite", false, "DESTROY the volume's data, to verify and measure writes too")
	fs.BoolVar(&f.force, "force", false, "overwrite even a volume that holds data and has no reservations to show who uses it")
	fs.StringVar(&f.report, "report", "", "also write the report to `FILE`, as JSON")
	fs.BoolVar(&f.json, "json", false, "print JSON")
	fs.Var(positiveTime{&f.duration}, "duration", "run each load for `TIME`")
	fs.Var(&f.modes, "reg-modes", "beside the default settings, verify only the modes in `LIST` (default all)")
	fs.Lookup("reg-modes").DefValue = ""
	fs.Var(positiveTime{&f.fenceTime}, "fence-time", "`TIME` in which a lost write may still land (default from the target)")
	f.volume.registerLockDir(fs)
	manual.Group(fs, "Connecting", f.host.register)
	manual.Group(fs, "RDMA device", f.rdma.registerDevice)
}

func (f *qualifyFlags) options(args []string) (o qualify.Options, err error) {
	o = qualify.Options{Overwrite: f.overwrite, Force: f.force, Duration: f.duration, Modes: f.modes, Version: versionText(), Progress: os.Stderr}
	targets := append(f.targets, args...)
	switch {
	case slices.ContainsFunc(append([]string{f.host.nqn, f.host.id}, targets...), qualify.HoldsKey):
		return o, usage.Errorf("a key does not belong in a URL or a host's name: put it in a file, and give that with --dhchap-secret-file")
	case len(targets) == 0:
		return o, usage.Errorf("name a scratch volume with --target URL; %s discover --by-id lists a target's", program)
	case len(targets) > 1:
		return o, usage.Errorf("qualify tests one path at a time: give one --target URL")
	case f.force && !f.overwrite:
		return o, usage.Errorf("--force has no effect without --overwrite")
	}
	if o.Target, err = nvmeof.Parse(targets[0]); err != nil {
		return o, usage.Wrap(err)
	} else if o.Target.Transport == nvmeof.Null {
		return o, usage.Errorf("a null disk uses no adapter; give an nvme+rdma URL")
	}
	if o.RDMA, err = f.rdma.options(nil); err != nil {
		return o, err
	}
	o.TCP = f.host.tcpOptions(&f.rdma)
	o.NVMe, err = f.host.options(commandLogger())
	o.NVMe.FenceTime = f.fenceTime
	f.volume.apply(&o.NVMe)
	return o, err
}

func (f *qualifyFlags) run(ctx context.Context, args []string) error {
	o, err := f.options(args)
	if err != nil {
		return err
	}
	if err := checkReportFile(f.report); err != nil {
		return usage.Errorf("--report %s: %v; name a file that this user can write", f.report, err)
	}
	report, failure := qualify.Run(ctx, o)
	if failure != nil {
		interrupted := errors.Is(failure, qualify.ErrInterrupted)
		if failure = errors.New(control.Printable(strings.ReplaceAll(failure.Error(), "\n", "; "))); interrupted {
			return failure
		}
	}
	var encoded bytes.Buffer
	if err := printJSON(&encoded, report); err != nil {
		return err
	}
	// The file comes first, since a closed pipe ends the process.
	if f.report != "" {
		failure = errors.Join(failure, os.WriteFile(f.report, encoded.Bytes(), 0o644))
	}
	switch {
	case f.json:
		_, err = encoded.WriteTo(os.Stdout)
	case len(report.Findings) > 0:
		_, err = fmt.Print("\n", report)
	}
	return errors.Join(failure, err)
}

// checkReportFile finds out before the run what would go wrong after it, and changes nothing.
func checkReportFile(path string) error {
	if path == "" {
		return nil
	}
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return unix.Access(filepath.Dir(path), unix.W_OK|unix.X_OK)
	case err != nil:
		return errors.Unwrap(err)
	case info.IsDir(), info.Mode().Type() == fs.ModeDevice:
		return errors.New("that is a folder or a disk")
	}
	return unix.Access(path, unix.W_OK)
}
