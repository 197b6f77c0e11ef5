package main

import (
	"context"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/hook"
)

func hookCommand() command {
	return command{
		name:     "hook",
		synopsis: "-- DOMAIN OPERATION [ARG...]",
		summary:  "Start or stop a domain's sidecar; libvirt runs this",
		details: "The script in /etc/libvirt/hooks/qemu.d passes on libvirt's arguments, and the domain's XML on standard input. " +
			"The operation prepare starts the sidecar in the domain's metadata, start lets QEMU reach it, and release stops it. Any other does nothing.",
		examples: []string{program + " hook -- vm1 release"},
		setup: func(*pflag.FlagSet) action {
			return func(ctx context.Context, args []string) error {
				if len(args) < 2 || args[0] == "" {
					return usage.Errorf("name a domain and an operation, as in: %s hook -- vm1 release", program)
				}
				return hook.ThisHost().Run(ctx, args[0], args[1], func() (string, error) { return readDomain("-") })
			}
		},
	}
}
