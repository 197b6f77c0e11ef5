package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

type doctorFlags struct {
	targets []string
	memory  uint64
	json    bool
	volume  volumeFlags
	host    hostFlags
	rdma    rdmaFlags
	vm      doctorVMFlags
}

func doctorCommand() command {
	return command{
		name:     "doctor",
		synopsis: "[URL...] [flags]",
		summary:  "Check this host, its RDMA devices, a target and a VM",
		details: "Run it as the user that the sidecar will run as. It never reads or writes a namespace. " +
			"It exits 1 if a check fails, and 0 if there are only warnings.",
		examples: []string{
			program + " doctor --memory 16G",
			program + " doctor --target nvme+rdma://192.0.2.1/" + exampleVolume,
			program + " doctor --domain vm1",
		},
		suggestFor: []string{"check"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(doctorFlags)
			fs.StringArrayVar(&f.targets, "target", nil, "check each step of reaching this `URL`")
			fs.Var((*units.Size)(&f.memory), "memory", "check the locked-memory limit for a VM of this `SIZE`")
			f.volume.registerSingleWriter(fs, "check for `MODE` auto, require or off")
			f.volume.registerLockDir(fs)
			fs.BoolVar(&f.json, "json", false, "print JSON")
			manual.Group(fs, "VM", f.vm.register)
			manual.Group(fs, "Connecting", f.host.register)
			manual.Group(fs, "RDMA", f.rdma.register)
			return f.run
		},
	}
}

func (f *doctorFlags) run(ctx context.Context, args []string) error {
	var urls []nvmeof.URL
	for _, text := range append(f.targets, args...) {
		u, err := nvmeof.Parse(text)
		if err != nil {
			return usage.Wrap(err)
		}
		if u.Transport != nvmeof.Null {
			urls = append(urls, u)
		}
	}
	vm, err := f.vm.checks()
	if err != nil {
		return err
	}
	log := zap.NewNop()
	identity, err := f.host.options(commandLogger())
	if err != nil {
		return err
	}
	f.volume.apply(&identity)
	rdma, err := f.rdma.options(log)
	if err != nil {
		return err
	}
	transports, client, err := f.host.transports(&f.rdma, log)
	if err != nil {
		return err
	}
	defer client.Close()

	checks := []doctor.Check{doctor.Host(f.memory), doctor.Devices(rdma), doctor.Targets(transports, urls, identity)}
	report := doctor.Run(ctx, append(checks, vm...))
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	if f.json {
		err = printJSON(os.Stdout, report)
	} else {
		_, err = fmt.Print(report)
	}
	if err == nil && !report.OK {
		return exitCode(1)
	}
	return err
}

func printJSON(w io.Writer, v any) error {
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(v)
}
