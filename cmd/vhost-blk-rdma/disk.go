package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// pathFlags take a path, which the sidecar would read from its own working directory.
var pathFlags = []string{"blk-file", "socket-path", "peer-pidfile", "state-file", "state-dir", "lock-dir", "dhchap-secret-file", "dhchap-ctrl-secret-file"}

func diskCommand() *cobra.Command {
	return parentCommand(command{
		name:     "disk",
		summary:  "Add, remove, list or watch the disks of a running sidecar",
		details:  "SIDECAR is its name, the path of its control socket, or any of its disks.",
		examples: []string{program + " disk list vm1"},
	}, diskAddCommand(), diskRemoveCommand(), diskListCommand(), diskEventsCommand())
}

// sidecarClient takes the first argument for a sidecar, and wants so many more.
func sidecarClient(args []string, more int, example string) (*control.Client, error) {
	if len(args) != 1+more {
		return nil, usage.Errorf("name the sidecar%s, as in: %s disk %s", strings.Repeat(" and the disk", more), program, example)
	}
	sockets, err := resolveDisks(control.ThisHost(), args[:1])
	if err != nil {
		return nil, err
	}
	return control.NewClient(sockets[0]), nil
}

// typedValue keeps what was typed for a flag, since its value may print in another way.
type typedValue struct {
	pflag.Value
	name string
	into control.Settings
}

func (v typedValue) Set(text string) (err error) {
	if err := v.Value.Set(text); err != nil {
		return err
	}
	if slices.Contains(pathFlags, v.name) && text != "" && !strings.Contains(strings.ToUpper(text), "DHHC-1:") {
		text, err = filepath.Abs(text)
	}
	if _, repeatable := v.Value.(pflag.SliceValue); !repeatable {
		delete(v.into, v.name)
	}
	v.into[v.name] = append(v.into[v.name], text)
	return err
}

func diskAddCommand() command {
	const example = "add vm1 data --target nvme+rdma://192.0.2.1/" + exampleVolume
	return command{
		name:     "add",
		synopsis: "SIDECAR NAME (--target URL... | --blk-file FILE)",
		summary:  "Serve one more disk, and print its socket's path",
		details: "A setting that is not given takes the sidecar's default. The disk comes back after a crash or a restart, " +
			"but not after a reboot of the host unless it is permanent. Adding the same disk again is no error.",
		examples: []string{program + " disk " + example},
		setup: func(fs *pflag.FlagSet) action {
			disk := control.NewDisk{Settings: control.Settings{}}
			fs.BoolVar(&disk.Permanent, "permanent", false, "keep the disk across reboots")
			asJSON := fs.Bool("json", false, "print JSON")
			serve := newFlagSet("serve")
			new(serveFlags).register(serve)
			serve.VisitAll(func(f *pflag.Flag) {
				if !sidecarWide(f.Name) {
					if f.Value = (typedValue{f.Value, f.Name, disk.Settings}); f.DefValue == "[]" || f.DefValue == "false" {
						f.DefValue = ""
					}
					fs.AddFlag(f)
				}
			})
			return func(ctx context.Context, args []string) error {
				client, err := sidecarClient(args, 1, example)
				if err != nil {
					return err
				}
				info, err := client.Add(ctx, strings.TrimSpace(args[1]), disk)
				if err != nil {
					return callError(err)
				}
				if info.Status.DropHistograms(); *asJSON {
					return printJSON(os.Stdout, info)
				}
				_, err = fmt.Println(control.Printable(info.Socket))
				return err
			}
		},
	}
}

// callError counts settings that the sidecar refuses as wrong usage.
func callError(err error) error {
	if refusal, ok := errors.AsType[*control.Error](err); ok && refusal.Code == control.CodeInvalid {
		return usage.Wrap(err)
	}
	return err
}

func diskRemoveCommand() command {
	const example = "remove vm1 data"
	return command{
		name:     "remove",
		synopsis: "SIDECAR NAME",
		summary:  "Stop serving a disk; its data and its state file stay",
		details:  "A disk of the settings file comes back at a restart, unless the removal is permanent. Removing a disk that is not there is no error.",
		examples: []string{program + " disk " + example},
		setup: func(fs *pflag.FlagSet) action {
			var how control.Removal
			fs.BoolVar(&how.Force, "force", false, "even from under a VM, whose requests then hang")
			fs.BoolVar(&how.Permanent, "permanent", false, "keep it away until its section is edited")
			return func(ctx context.Context, args []string) error {
				client, err := sidecarClient(args, 1, example)
				if err != nil {
					return err
				}
				return callError(client.Remove(ctx, strings.TrimSpace(args[1]), how))
			}
		},
	}
}

func diskListCommand() command {
	const example = "list vm1"
	return command{
		name:     "list",
		synopsis: "SIDECAR",
		summary:  "List a sidecar's disks, and where each comes from",
		examples: []string{program + " disk " + example},
		setup: func(fs *pflag.FlagSet) action {
			asJSON := fs.Bool("json", false, "print JSON")
			return func(ctx context.Context, args []string) error {
				client, err := sidecarClient(args, 0, example)
				if err != nil {
					return err
				}
				disks, err := client.Disks(ctx)
				if err != nil {
					return err
				}
				if !*asJSON {
					control.ListOrigins(os.Stdout, disks)
					return nil
				}
				for i := range disks {
					disks[i].Status.DropHistograms()
				}
				return printJSON(os.Stdout, disks)
			}
		},
	}
}

func diskEventsCommand() command {
	const example = "events vm1"
	return command{
		name:     "events",
		synopsis: "SIDECAR",
		summary:  "Print each disk's state, and then every change, until interrupted",
		examples: []string{program + " disk " + example},
		setup: func(fs *pflag.FlagSet) action {
			asJSON := fs.Bool("json", false, "print a line of JSON for each event")
			return func(ctx context.Context, args []string) error {
				client, err := sidecarClient(args, 0, example)
				if err != nil {
					return err
				}
				err = client.Events(ctx, func(e control.Event) (err error) {
					if *asJSON {
						return json.NewEncoder(os.Stdout).Encode(e)
					}
					_, err = fmt.Println(e)
					return err
				})
				if ctx.Err() != nil {
					return nil
				}
				return err
			}
		},
	}
}
