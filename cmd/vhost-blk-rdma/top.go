package main

import (
	"context"
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/top"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

func topCommand() command {
	return command{
		name:     "top",
		synopsis: "[DISK...]",
		summary:  "Watch the load and latency of all disks, live",
		details:  "Keys: q quits, s changes the order, the arrows scroll. Into a pipe or a file it prints one table after another.",
		examples: []string{program + " top", program + " top vm1 --interval 10s --count 6 >minute.txt"},
		setup: func(fs *pflag.FlagSet) action {
			var disks diskFlags
			disks.register(fs)
			options := top.Options{Interval: time.Second}
			fs.Var((*units.Duration)(&options.Interval), "interval", "`TIME` between updates")
			fs.UintVarP(&options.Count, "count", "n", 0, "print `N` tables and stop")
			fs.BoolVar(&options.JSON, "json", false, "print a line of JSON for each interval, in place of a table")
			return func(ctx context.Context, args []string) error {
				if options.Interval < 100*time.Millisecond {
					return usage.Errorf("--interval must be at least 100ms")
				}
				host := control.ThisHost()
				named, err := resolveDisks(host, disks.names(args))
				if err != nil {
					return err
				}
				options.Color = logging.Colorful(os.Stdout)
				options.Survey = func(ctx context.Context) ([]control.Status, error) {
					if len(named) > 0 {
						return control.Survey(ctx, named), nil
					}
					sockets, unseen := host.Sockets()
					return control.Survey(ctx, sockets), unseen
				}
				return top.Run(ctx, os.Stdin, os.Stdout, options)
			}
		},
	}
}
