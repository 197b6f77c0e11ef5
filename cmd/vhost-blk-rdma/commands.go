package main

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// command describes one subcommand.
type command struct {
	name       string
	synopsis   string // what follows the name on the command line
	summary    string // one line, for the list of commands
	details    string // a paragraph for its own help; may be empty
	examples   []string
	suggestFor []string // what other tools call it
	words      []string // what its first argument may be
	// setup declares the flags, and returns the action to run once they are
	// parsed. It has no other effect, so help and completions can call it.
	setup func(fs *pflag.FlagSet) action
}

// action runs a command on its positional arguments. The context ends at SIGINT
// or SIGTERM.
type action func(ctx context.Context, args []string) error

func init() { cobra.EnableCaseInsensitive, cobra.EnableCommandSorting = true, false }

// rootCommand lists the subcommands in the order of the help.
func rootCommand() *cobra.Command {
	root := parentCommand(command{name: program, summary: "Serve a VM's disks over vhost-user-blk, from NVMe over Fabrics storage"},
		serveCommand(),
		statusCommand(),
		configCommand(),
		attachCommand(),
		detachCommand(),
		hookCommand(),
		topCommand(),
		setCommand(),
		doctorCommand(),
		discoverCommand(),
		volumeCommand(),
		importCommand(),
		exportCommand(),
		moveCommand(),
		benchCommand(),
		qualifyCommand(),
	)
	root.AddCommand(backupCommand(), checkpointCommand(), diskCommand())
	root.SilenceErrors, root.SilenceUsage, root.DisableAutoGenTag = true, true, true
	root.SetFlagErrorFunc(flagError)
	addHelp(root)
	return root
}

// parentCommand is a command that only has others under it.
func parentCommand(c command, children ...command) *cobra.Command {
	c.synopsis = "COMMAND"
	parent := c.cobra()
	parent.SuggestionsMinimumDistance = 2
	parent.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return usage.Errorf("say what to do; see %s --help", cmd.CommandPath())
		}
		return unknownCommand(cmd, args[0])
	}
	for _, child := range children {
		parent.AddCommand(child.cobra())
	}
	return parent
}

func (c command) cobra() *cobra.Command {
	cmd := &cobra.Command{
		Use: c.name + " " + c.synopsis, Short: c.summary, Long: strings.TrimSpace(c.summary + ". " + c.details),
		Example: strings.TrimPrefix(strings.Join(append([]string{""}, c.examples...), "\n  "), "\n"), SuggestFor: c.suggestFor,
		Args: cobra.ArbitraryArgs, DisableFlagsInUseLine: true, ValidArgsFunction: c.complete,
	}
	fs := cmd.Flags()
	if fs.SortFlags = false; c.setup != nil {
		act := c.setup(fs)
		cmd.RunE = func(cmd *cobra.Command, args []string) error { return act(cmd.Context(), args) }
	}
	fs.VisitAll(func(f *pflag.Flag) {
		if words := strings.Split(f.Value.Type(), "|"); len(words) > 1 {
			_ = cmd.RegisterFlagCompletionFunc(f.Name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
		}
	})
	return cmd
}

// complete offers a command's words, and then the names of running disks.
func (c command) complete(_ *cobra.Command, args []string, _ string) (words []string, _ cobra.ShellCompDirective) {
	switch {
	case len(args) == 0 && c.words != nil:
		return c.words, cobra.ShellCompDirectiveNoFileComp
	case !strings.Contains(c.synopsis, "DISK") && !strings.Contains(c.synopsis, "SIDECAR"):
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	sockets, _ := control.ThisHost().Sockets()
	for _, socket := range sockets {
		words = append(words, strings.TrimSuffix(control.Name(socket), control.APISuffix))
	}
	return words, cobra.ShellCompDirectiveDefault
}

func newFlagSet(name string) *pflag.FlagSet {
	fs := pflag.NewFlagSet(name, pflag.ContinueOnError)
	fs.SetOutput(io.Discard)
	fs.SortFlags = false
	return fs
}

// flagError words a failure to parse the command line.
func flagError(cmd *cobra.Command, err error) error {
	var (
		unknown *pflag.NotExistError
		invalid *pflag.InvalidValueError
		missing *pflag.ValueRequiredError
	)
	fs, see := cmd.Flags(), "see "+program+" help"+strings.TrimPrefix(cmd.CommandPath(), program)
	if cmd.HasSubCommands() && fs.NArg() > 0 {
		return unknownCommand(cmd, fs.Arg(0))
	}
	switch {
	case errors.As(err, &unknown):
		typed, name := "--"+unknown.GetSpecifiedName(), unknown.GetSpecifiedName()
		if letters := unknown.GetSpecifiedShortnames(); letters != "" {
			name, _, _ = strings.Cut(letters, "=") // perhaps a long flag with one dash
			typed = "-" + name
		}
		if hint := settings.URLHint(name); hint != "" && fs.Lookup("target") != nil {
			return usage.Errorf("unknown flag %q; %s", typed, hint)
		}
		if nearest, near := settings.Nearest(name, settings.Names(fs)); near {
			return usage.Errorf("unknown flag %q; did you mean --%s?", typed, nearest)
		}
		if other, _, _ := cmd.Root().Find([]string{name}); other != cmd.Root() {
			return usage.Errorf("unknown flag %q; did you mean the command \"%s %s\"?", typed, program, name)
		}
		return usage.Errorf("unknown flag %q; %s", typed, see)
	case errors.As(err, &invalid):
		return usage.Errorf("--%s: %v", invalid.GetFlag().Name, settings.Reason(err))
	case errors.As(err, &missing):
		placeholder, _ := pflag.UnquoteUsage(missing.GetFlag())
		return usage.Errorf("--%s needs a value (%s); %s", missing.GetFlag().Name, placeholder, see)
	}
	return usage.Errorf("%v; %s", err, see)
}

func unknownCommand(parent *cobra.Command, name string) error {
	switch meant := parent.SuggestionsFor(name); {
	case strings.Contains(name, "://"), strings.HasPrefix(name, "null:"):
		return usage.Errorf("a target needs its flag: write --target %s", name)
	case strings.EqualFold(name, "version"):
		return usage.Errorf("unknown command %q; did you mean --version?", name)
	case len(meant) > 0:
		return usage.Errorf("unknown command %q; did you mean %s?", name, meant[0])
	}
	return usage.Errorf("unknown command %q; see %s --help", name, parent.CommandPath())
}
