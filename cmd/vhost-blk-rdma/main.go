// Command vhost-blk-rdma serves a VM's disk over vhost-user-blk, from NVMe over
// Fabrics storage.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
)

const program = "vhost-blk-rdma"

// exitCode ends the program silently, for a command that has said what it had to.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// noArguments refuses positional arguments.
func noArguments(args []string) error {
	if len(args) > 0 {
		return usage.Errorf("unexpected argument %q; see %s --help", args[0], program)
	}
	return nil
}

func main() {
	// A panic or a fatal runtime error then ends in SIGABRT. Go's default is exit
	// code 2, which tells a service manager that a restart is of no use.
	debug.SetTraceback("crash")
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	// A second Ctrl-C ends the wait for storage. That counts as a crash, which is safe.
	context.AfterFunc(ctx, func() { signal.Reset(syscall.SIGINT) })
	err := run(ctx, os.Args[1:])
	stop()
	os.Exit(report(err))
}

func run(ctx context.Context, args []string) error {
	root := rootCommand()
	args = withDefaultCommand(args)
	if cmd, rest, err := root.Find(args); err == nil {
		if err := settings.CheckArguments(cmd.Flags(), rest); err != nil {
			return usage.Wrap(err)
		}
		ctx = context.WithValue(ctx, commandLineKey{}, rest)
	}
	root.SetArgs(args)
	return root.ExecuteContext(ctx)
}

type commandLineKey struct{}

// commandLine is what followed the name of the running command.
func commandLine(ctx context.Context) []string { return ctx.Value(commandLineKey{}).([]string) }

// withDefaultCommand puts serve before a line that starts with its flags.
func withDefaultCommand(args []string) []string {
	switch {
	case len(args) > 1 && strings.HasPrefix(args[0], cobra.ShellCompRequestCmd):
		return append(args[:1:1], withDefaultCommand(args[1:])...)
	case len(args) == 0, strings.HasPrefix(args[0], "-") && args[0] != "--help" && args[0] != "-h":
		return append([]string{"serve"}, args...)
	}
	return args
}

// report prints err as one line, and returns the exit code for it.
func report(err error) int {
	var code exitCode
	switch {
	case err == nil:
		return 0
	case errors.As(err, &code):
		return int(code)
	}
	// Standard error may be a full pipe, which must not keep a service from restarting.
	out := logging.NewBuffer(logging.Stderr(), logging.Plain)
	fmt.Fprintf(out, "%s: %s\n", program, strings.ReplaceAll(err.Error(), "\n", "; "))
	out.Close(logging.Patience)
	if usage.Is(err) {
		return 2
	}
	return 1
}
