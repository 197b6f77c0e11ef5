package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// exitDegraded is the exit code of status for a disk that serves with a path down.
const exitDegraded = exitCode(3)

func statusCommand() command {
	return command{
		name:     "status",
		synopsis: "[DISK...] [--json]",
		summary:  "Show one disk or all; the exit code is a health check",
		details: "DISK is a name, as status lists it, or the path of a socket. The name of a sidecar stands for all its disks. The exit code is 0 if all is well, " +
			"3 if a disk serves with a path down, and 1 if one cannot serve or its sidecar does not answer.",
		examples:   []string{program + " status", program + " status vm1 --json"},
		suggestFor: []string{"list", "ls", "show", "info", "stats", "health"},
		setup: func(fs *pflag.FlagSet) action {
			var disks diskFlags
			disks.register(fs)
			asJSON := fs.Bool("json", false, "print JSON: an object for one named disk, else an array")
			return func(ctx context.Context, args []string) error {
				return showStatus(ctx, os.Stdout, control.ThisHost(), disks.names(args), *asJSON)
			}
		},
	}
}

// diskFlags names running disks.
type diskFlags struct{ sockets []string }

func (f *diskFlags) register(fs *pflag.FlagSet) {
	fs.StringArrayVar(&f.sockets, "socket-path", nil, "name the disk by the `PATH` of its vhost-user socket")
}

// names joins the flags and the positional arguments.
func (f *diskFlags) names(args []string) []string { return append(f.sockets, args...) }

// resolveDisks finds the socket of each name.
func resolveDisks(host control.Host, names []string) ([]string, error) {
	sockets := make([]string, len(names))
	for i, name := range names {
		var err error
		if sockets[i], err = host.Resolve(name); err != nil {
			return nil, usage.Wrap(err)
		}
	}
	return sockets, nil
}

func showStatus(ctx context.Context, w io.Writer, host control.Host, names []string, asJSON bool) error {
	sockets, err := resolveDisks(host, names)
	if err != nil {
		return err
	}
	var unseen error
	if len(names) == 0 {
		sockets, unseen = host.Sockets()
	}
	disks := control.Survey(ctx, sockets)
	health := control.Healthy
	for i := range disks {
		disks[i].DropHistograms()
		health = max(health, disks[i].Health())
	}

	one := len(names) == 1 && (!control.IsSidecar(sockets[0]) || len(disks) == 1 && !disks[0].Answered())
	switch {
	case asJSON && one && !control.IsSidecar(sockets[0]):
		err = printJSON(w, disks[0])
	case asJSON:
		err = printJSON(w, disks)
	case one && disks[0].Answered():
		control.Describe(w, &disks[0])
	case len(disks) > 0 && !one:
		control.List(w, disks)
	case len(disks) == 0 && unseen == nil:
		fmt.Fprintln(w, noDisks())
	}

	switch {
	case err != nil || unseen != nil:
		return errors.Join(err, unseen)
	case one && !disks[0].Answered():
		return errors.New(control.Printable(disks[0].Problems[0]))
	case health == control.Down:
		return exitCode(1)
	case health == control.Degraded:
		return exitDegraded
	}
	return nil
}

func noDisks() string {
	if os.Geteuid() == 0 {
		return "No disk is being served."
	}
	return "No disk is being served by this user; root sees everyone's."
}
