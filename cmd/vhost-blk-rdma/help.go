package main

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
)

// topic is a part of the manual that belongs to no command.
type topic struct {
	title, column string
	items         []item
}

type item struct{ term, text string }

var topics = []topic{
	{"Exit codes", "Code", []item{
		{"0", "Success. For status: every disk is healthy."},
		{"1", "A failure, with one line that names the cause. For status: a disk cannot serve, its VM waits for the volume, or its sidecar does not answer. For doctor and qualify: a check failed."},
		{"2", "Wrong usage: a bad flag, argument or setting. A crash never gives this code: it ends with SIGABRT."},
		{"3", "For status: every disk serves, but one has a path down. For backup begin: the checkpoint of --since is broken or missing, so take a full backup."},
	}},
	{"Environment", "Variable", []item{
		{settings.Prefix + "*", "Any flag of serve: " + settings.Variable("log-level") + " for --log-level. Spaces separate the values of a flag that can be repeated."},
		{"XDG_RUNTIME_DIR", "Its folder " + program + " is searched for the user's disks."},
		{"NO_COLOR", "Turns colour off in logs and in top."},
	}},
	{"Files", "Path", []item{
		{"/etc/" + program + "/NAME.conf", "Settings of the service " + program + "@NAME, as key = value lines. Each key is a flag of serve."},
		{control.SystemFolder + "/NAME.sock", "That service's vhost-user socket."},
		{"SOCKET" + control.Suffix, "The control socket, for status, top and set. Only its owner and root can use it."},
		{"SOCKET" + sidecar.StartingSuffix, "Under systemd, marks a disk whose start is under way or has failed. Other units do not wait for its next attempt."},
		{"DIR/NAME" + control.APISuffix, "The control socket of a sidecar whose settings file has sections. DIR is its --socket-dir."},
		{"DIR/NAME" + sidecar.ChangesSuffix, "The disks that were added and the settings that were changed at run time, kept until the host reboots."},
		{"DIR/NAME" + sidecar.PermanentSuffix, "The changes that were made permanent. With --state-dir, it lies there."},
		{"SOCKET.vm", "Names the attached VM, so that the next process notices if it does not reconnect."},
		{"SOCKET.state", "The disk's state file, kept for the next process. With --state-dir, a link to it."},
		{"SOCKET.move", "The record of the disk's moves. It lies beside the state file."},
		{"SOCKET.checkpoints", "A folder with the disk's changed-block maps."},
		{"SOCKET" + control.NBDSuffix, "The NBD socket, while a backup runs. Only its owner and root can use it."},
		{"/var/lib/" + program + "/NAME.state", "The service's state file."},
	}},
}

// addHelp gives root its help, its man page and its completions.
func addHelp(root *cobra.Command) {
	manual.SetHelp(root, "serve")
	help := command{
		name: "help", synopsis: "[COMMAND | --man]", summary: "Describe every flag of a command",
		examples: []string{program + " help serve", program + " help --man | man -l -"},
		setup: func(fs *pflag.FlagSet) action {
			man := fs.Bool("man", false, "print the man page")
			return func(_ context.Context, args []string) error {
				if *man {
					return manual.Man(root.OutOrStdout(), root, topicsAsMarkdown())
				}
				cmd, rest, _ := root.Find(args)
				if len(rest) > 0 && cmd.HasSubCommands() {
					return unknownCommand(cmd, rest[0])
				}
				return cmd.Help()
			}
		},
	}
	for _, cmd := range root.Commands() {
		help.words = append(help.words, cmd.Name())
	}
	root.AddCommand(completionCommand(root).cobra())
	root.SetHelpCommand(help.cobra())
	root.InitDefaultHelpCmd()
}

func topicsAsMarkdown() (text string) {
	for _, t := range topics {
		text += "\n# " + strings.ToUpper(t.title) + "\n"
		for _, item := range t.items {
			text += "\n`" + item.term + "`\n: " + item.text + "\n"
		}
	}
	return text
}

func completionCommand(root *cobra.Command) command {
	return command{
		name:     "completion",
		synopsis: "bash|zsh|fish",
		summary:  "Print completions for a shell",
		examples: []string{"source <(" + program + " completion bash)"},
		words:    []string{"bash", "zsh", "fish"},
		setup: func(*pflag.FlagSet) action {
			return func(_ context.Context, args []string) error {
				switch out := root.OutOrStdout(); strings.ToLower(strings.Join(args, " ")) {
				case "bash":
					return root.GenBashCompletionV2(out, true)
				case "zsh":
					return root.GenZshCompletion(out)
				case "fish":
					return root.GenFishCompletion(out, true)
				}
				return usage.Errorf("name one shell: bash, zsh or fish")
			}
		},
	}
}
