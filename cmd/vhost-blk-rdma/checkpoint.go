package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

func checkpointCommand() *cobra.Command {
	return parentCommand(command{
		name:     "checkpoint",
		summary:  "List or remove the changed-block maps of a disk",
		details:  "backup begin --checkpoint makes them.",
		examples: []string{program + " checkpoint list vm1"},
	}, checkpointListCommand(), checkpointRemoveCommand())
}

func checkpointListCommand() command {
	return command{
		name:     "list",
		synopsis: "DISK",
		summary:  "List a disk's checkpoints, oldest first",
		examples: []string{program + " checkpoint list vm1"},
		setup: func(fs *pflag.FlagSet) action {
			asJSON := fs.Bool("json", false, "print JSON")
			return func(ctx context.Context, args []string) error {
				if len(args) != 1 {
					return usage.Errorf("name one disk, as in: %s checkpoint list vm1", program)
				}
				_, disk, err := jobDisk(ctx, args[0])
				if err != nil {
					return err
				} else if *asJSON {
					return printJSON(os.Stdout, disk.Checkpoints)
				}
				for _, line := range disk.DescribeCheckpoints() {
					fmt.Println(control.Printable(line))
				}
				return nil
			}
		},
	}
}

func checkpointRemoveCommand() command {
	return command{
		name:     "remove",
		synopsis: "DISK NAME...",
		summary:  "Remove checkpoints; the others stay complete",
		details:  "The name of a sidecar stands for all its disks. Removing a checkpoint that is not there is no error.",
		examples: []string{program + " checkpoint remove vm1 monday"},
		setup: func(*pflag.FlagSet) action {
			return func(ctx context.Context, args []string) error {
				if len(args) < 2 {
					return usage.Errorf("name the disk and the checkpoint, as in: %s checkpoint remove vm1 monday", program)
				}
				client, disks, err := jobDisks(ctx, args[:1])
				for _, disk := range disks {
					for _, name := range args[1:] {
						if err == nil {
							err = client.RemoveCheckpoint(ctx, disk.Name, strings.TrimSpace(name))
						}
					}
				}
				return err
			}
		},
	}
}
