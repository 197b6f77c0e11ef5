package main

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/suggest"
)

// everydayFlags are those that the program's --help describes. It only names the
// rest of serve's, so as to fit two screens.
var everydayFlags = []string{"socket-path", "target", "blk-file", "read-only", "config"}

func newFlagSet(name string) *pflag.FlagSet {
	fs := pflag.NewFlagSet(name, pflag.ContinueOnError)
	fs.SetOutput(io.Discard)
	fs.SortFlags = false
	return fs
}

func describeProgram() manual.Program {
	p := manual.Program{
		Name:         program,
		Summary:      "Serve a VM's disk over vhost-user-blk, from NVMe over Fabrics storage",
		SocketFolder: control.SystemFolder,
		ExitCodes: []manual.Item{
			{Term: "0", Text: "Success. For status: every disk is healthy."},
			{Term: "1", Text: "A failure, with one line that names the cause. For status: a disk cannot serve, its VM waits for the volume, or its sidecar does not answer. For doctor: a check failed."},
			{Term: "2", Text: "Wrong usage: a bad flag, argument or setting. A crash never gives this code: it ends with SIGABRT."},
			{Term: "3", Text: "For status only: every disk serves, but one has a path down."},
		},
		Environment: []manual.Item{
			{Term: settings.Prefix + "*", Text: "Any flag of serve: " + settings.Variable("log-level") + " for --log-level. Spaces separate the values of a flag that can be repeated."},
			{Term: "XDG_RUNTIME_DIR", Text: "Its folder " + program + " is searched for the user's disks."},
			{Term: "NO_COLOR", Text: "Turns colour off in logs and in top."},
		},
		Files: []manual.Item{
			{Term: "/etc/" + program + "/NAME.conf", Text: "Settings of the service " + program + "@NAME, as key = value lines. Each key is a flag of serve."},
			{Term: control.SystemFolder + "/NAME.sock", Text: "That service's vhost-user socket."},
			{Term: "SOCKET" + control.Suffix, Text: "The control socket, for status, top and set. Only its owner and root can use it."},
			{Term: "SOCKET" + startingSuffix, Text: "Under systemd, marks a disk whose start is under way or has failed. Other units do not wait for its next attempt."},
			{Term: "SOCKET.vm", Text: "Names the attached VM, so that the next process notices if it does not reconnect."},
			{Term: "SOCKET.state", Text: "The disk's state file, kept for the next process. With --state-dir, a link to it."},
			{Term: "/var/lib/" + program + "/NAME.state", Text: "The service's state file."},
		},
	}
	for _, cmd := range commands() {
		fs := newFlagSet(cmd.name)
		cmd.setup(fs)
		p.Commands = append(p.Commands, describeCommand(cmd, fs))
	}
	return p
}

func describeCommand(cmd command, fs *pflag.FlagSet) manual.Command {
	c := manual.Command{Name: cmd.name, Synopsis: cmd.synopsis, Summary: cmd.summary, Details: cmd.details, Examples: cmd.examples, Topics: manual.Topics(fs)}
	// A synopsis that starts like "qemu|libvirt" gives the words to complete.
	first, _, _ := strings.Cut(cmd.synopsis, " ")
	if first = strings.Trim(first, "()"); strings.Contains(first, "|") && first == strings.ToLower(first) {
		c.Words = strings.Split(first, "|")
	} else if cmd.name == "help" {
		c.Words = commandNames()
	}
	return c
}

func commandNames() (names []string) {
	for _, cmd := range commands() {
		names = append(names, cmd.name)
	}
	return names
}

func printHelp(w io.Writer, cmd command, fs *pflag.FlagSet) {
	describeProgram().Help(w, describeCommand(cmd, fs), func(flag string) bool {
		return cmd.name == commands()[0].name && !slices.Contains(everydayFlags, flag)
	})
}

func helpCommand() command {
	return command{
		name:     "help",
		synopsis: "[COMMAND | --man]",
		summary:  "Describe every flag of a command",
		examples: []string{program + " help serve", program + " help --man | man -l -"},
		setup: func(fs *pflag.FlagSet) action {
			man := fs.Bool("man", false, "print the man page")
			return func(ctx context.Context, args []string) error {
				p := describeProgram()
				if *man {
					p.Man(os.Stdout)
					return nil
				}
				if len(args) == 0 {
					return run(ctx, []string{"--help"})
				}
				i := slices.Index(commandNames(), strings.ToLower(args[0]))
				if i < 0 {
					return unknownCommand(args[0])
				}
				p.Help(os.Stdout, p.Commands[i], func(string) bool { return false })
				return nil
			}
		},
	}
}

func completionCommand() command {
	return command{
		name:     "completion",
		synopsis: "bash|zsh|fish",
		summary:  "Print completions for a shell",
		examples: []string{"source <(" + program + " completion bash)"},
		setup: func(*pflag.FlagSet) action {
			return func(_ context.Context, args []string) error {
				p := describeProgram()
				write := map[string]func(io.Writer){"bash": p.Bash, "zsh": p.Zsh, "fish": p.Fish}[strings.ToLower(strings.Join(args, " "))]
				if write == nil {
					return usagef("name one shell: bash, zsh or fish")
				}
				write(os.Stdout)
				return nil
			}
		},
	}
}

// flagError words a failure to parse the command line.
func flagError(cmd command, fs *pflag.FlagSet, err error) error {
	var (
		unknown *pflag.NotExistError
		invalid *pflag.InvalidValueError
		missing *pflag.ValueRequiredError
	)
	see := "see " + program + " help " + cmd.name
	switch {
	case errors.As(err, &unknown):
		typed, name := "--"+unknown.GetSpecifiedName(), unknown.GetSpecifiedName()
		if letters := unknown.GetSpecifiedShortnames(); letters != "" {
			name, _, _ = strings.Cut(letters, "=") // perhaps a long flag with one dash
			typed = "-" + name
		}
		if hint := settings.URLHint(name); hint != "" && fs.Lookup("target") != nil {
			return usagef("unknown flag %q; %s", typed, hint)
		}
		if nearest, near := suggest.Nearest(name, append(settings.Names(fs), "help")); near {
			return usagef("unknown flag %q; did you mean --%s?", typed, nearest)
		}
		if slices.Contains(commandNames(), name) {
			return usagef("unknown flag %q; did you mean the command \"%s %s\"?", typed, program, name)
		}
		return usagef("unknown flag %q; %s", typed, see)
	case errors.As(err, &invalid):
		return usagef("--%s: %v", invalid.GetFlag().Name, settings.Reason(err))
	case errors.As(err, &missing):
		placeholder, _ := pflag.UnquoteUsage(missing.GetFlag())
		return usagef("--%s needs a value (%s); %s", missing.GetFlag().Name, placeholder, see)
	}
	return usagef("%v; %s", err, see)
}

// synonyms are what other tools call our commands.
var synonyms = map[string]string{
	"list": "status", "ls": "status", "show": "status", "info": "status", "stats": "status", "health": "status",
	"run": "serve", "start": "serve", "connect": "serve", "check": "doctor", "version": "--version",
	"take": "volume take", "release": "volume release",
}

func unknownCommand(name string) error {
	nearest, near := suggest.Nearest(name, commandNames())
	if meant, ok := synonyms[strings.ToLower(name)]; ok {
		nearest, near = meant, true
	}
	switch {
	case strings.Contains(name, "://"), strings.HasPrefix(name, "null:"):
		return usagef("a target needs its flag: write --target %s", name)
	case near:
		return usagef("unknown command %q; did you mean %s?", name, nearest)
	}
	return usagef("unknown command %q; see %s --help", name, program)
}
