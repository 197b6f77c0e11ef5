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

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/settings"
)

const program = "vhost-blk-rdma"

// command is one subcommand.
type command struct {
	name     string
	synopsis string // what follows the name on the command line
	summary  string // one line, for the list of commands
	details  string // a paragraph for its own help; may be empty
	examples []string
	// setup declares the flags, and returns the action to run once they are
	// parsed. It has no other effect, so help and completions can call it.
	setup func(fs *pflag.FlagSet) action
}

// action runs a command on its positional arguments. The context ends at SIGINT
// or SIGTERM.
type action func(ctx context.Context, args []string) error

// commands lists the subcommands in the order of the help. The first is the default.
func commands() []command {
	return []command{
		serveCommand(),
		statusCommand(),
		configCommand(),
		attachCommand(),
		detachCommand(),
		topCommand(),
		setCommand(),
		doctorCommand(),
		discoverCommand(),
		volumeCommand(),
		benchCommand(),
		completionCommand(),
		helpCommand(),
	}
}

// usageError is a wrong command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitCode ends the program silently, for a command that has said what it had to.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// noArguments refuses positional arguments.
func noArguments(args []string) error {
	if len(args) > 0 {
		return usagef("unexpected argument %q; see %s --help", args[0], program)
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
	cmd, args, err := chooseCommand(args)
	if err != nil {
		return err
	}
	fs := newFlagSet(cmd.name)
	act := cmd.setup(fs)
	if err := settings.CheckArguments(fs, args); err != nil {
		return usageError{err}
	}
	switch err := fs.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		printHelp(os.Stdout, cmd, fs)
		return nil
	case err != nil:
		return flagError(cmd, fs, err)
	}
	return act(ctx, fs.Args())
}

func chooseCommand(args []string) (command, []string, error) {
	all := commands()
	if len(args) == 0 || strings.HasPrefix(args[0], "-") {
		return all[0], args, nil
	}
	for _, cmd := range all {
		if strings.EqualFold(cmd.name, args[0]) {
			return cmd, args[1:], nil
		}
	}
	return command{}, nil, unknownCommand(args[0])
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
	out.Close(logPatience)
	if errors.As(err, new(usageError)) {
		return 2
	}
	return 1
}
