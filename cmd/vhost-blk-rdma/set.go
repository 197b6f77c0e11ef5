package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

func setCommand() command {
	return command{
		name:     "set",
		synopsis: "DISK FLAG...",
		summary:  "Change the limits, log level or paths of a running disk",
		details: "A change survives a crash. Unless it is permanent, it ends when the sidecar restarts, or reloads an edit of the same setting. " +
			"--log-level and --reload hold for the whole sidecar, so they take its name too.",
		examples: []string{
			program + " set vm1 --write-iops 2k,burst=10k,for=30s --bandwidth off",
			program + " set vm1 --add-path nvme+tcp://192.0.2.2/" + exampleVolume,
		},
		setup: func(fs *pflag.FlagSet) action {
			var (
				disks  diskFlags
				limits limitFlags
				change control.Change
			)
			disks.register(fs)
			limits.register(fs)
			level := levelFlag{zap.NewAtomicLevel()}
			fs.VarPF(level, "log-level", "", "least `LEVEL` to log: debug, info, warn or error").DefValue = ""
			fs.StringArrayVar(&change.AddPaths, "add-path", nil, "connect to the same namespace by this `URL` too")
			fs.StringArrayVar(&change.RemovePaths, "remove-path", nil, "drop a path, named by its `URL` or its address")
			fs.BoolVar(&change.Reload, "reload", false, "apply the edits of the settings file and check the keys, as SIGHUP does")
			fs.BoolVar(&change.Permanent, "permanent", false, "keep the disk as it then is, across restarts and reboots")
			asJSON := fs.Bool("json", false, "print the status that follows, as JSON")
			return func(ctx context.Context, args []string) error {
				change.Limits = map[string]string{}
				for kind := range throttle.Kinds {
					if fs.Changed(kind.String()) {
						change.Limits[kind.String()] = kind.Format(limits.limits[kind])
					}
				}
				if fs.Changed("log-level") {
					change.LogLevel = level.String()
				}
				return sendChange(ctx, disks.names(args), change, *asJSON)
			}
		},
	}
}

func sendChange(ctx context.Context, names []string, change control.Change, asJSON bool) error {
	paths := len(change.AddPaths)+len(change.RemovePaths) > 0
	if len(names) != 1 || len(change.Limits) == 0 && change.LogLevel == "" && !paths && !change.Reload && !change.Permanent {
		return usage.Errorf("name one disk and what to change, such as: %s set vm1 --iops 500", program)
	}
	sockets, err := resolveDisks(control.ThisHost(), names)
	if err != nil {
		return err
	}
	if control.IsSidecar(sockets[0]) {
		if paths || len(change.Limits) > 0 {
			return usage.Errorf("%[1]s is a sidecar, and limits and paths belong to a disk; name one as %[1]s/DISK", names[0])
		}
		return changeSidecar(ctx, control.NewClient(sockets[0]), change, asJSON)
	}
	status, err := control.NewClient(sockets[0]).Apply(ctx, change)
	if err != nil {
		return err
	}
	if status.DropHistograms(); asJSON {
		return printJSON(os.Stdout, status)
	}
	if len(change.Limits) > 0 {
		fmt.Println("limits:", cmp.Or(strings.Join(status.DescribeLimits(), "; "), "none"))
	}
	if change.LogLevel != "" {
		fmt.Println("log level:", status.LogLevel)
	}
	if change.Reload && len(status.RestartNeeded) > 0 {
		fmt.Println("these take effect only at a restart:", control.Printable(strings.Join(status.RestartNeeded, ", ")))
	}
	if paths {
		for _, line := range status.DescribePaths() {
			fmt.Println("path", control.Printable(line))
		}
	}
	return nil
}

func changeSidecar(ctx context.Context, client *control.Client, change control.Change, asJSON bool) error {
	info, err := client.ChangeSidecar(ctx, control.SidecarChange{LogLevel: change.LogLevel, Reload: change.Reload, Permanent: change.Permanent})
	switch {
	case err != nil:
		return err
	case asJSON:
		return printJSON(os.Stdout, info)
	case change.LogLevel != "":
		fmt.Println("log level:", info.LogLevel)
	}
	if !change.Reload {
		return nil
	}
	disks, err := client.Disks(ctx)
	for _, d := range disks {
		if needed := d.Status.RestartNeeded; len(needed) > 0 {
			fmt.Println(control.Printable(d.Name + ": these take effect only at a restart: " + strings.Join(needed, ", ")))
		}
	}
	return err
}
