package main

import (
	"io"
	"os/exec"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
)

// allCommands lists those under parent, at any depth.
func allCommands(parent *cobra.Command) (all []*cobra.Command) {
	for _, cmd := range parent.Commands() {
		all = append(append(all, cmd), allCommands(cmd)...)
	}
	return all
}

// output runs a command that prints through cobra.
func output(t *testing.T, args ...string) string {
	t.Helper()
	var out strings.Builder
	root := rootCommand()
	root.SetOut(&out)
	root.SetErr(io.Discard)
	if root.SetArgs(withDefaultCommand(args)); root.Execute() != nil {
		t.Fatalf("%q failed", args)
	}
	return out.String()
}

func TestHelpFitsTwoScreens(t *testing.T) {
	for _, cmd := range append(allCommands(rootCommand()), rootCommand()) {
		out := output(t, append(strings.Fields(cmd.CommandPath())[1:], "--help")...)
		text, _, hasExamples := strings.Cut(out, "\nExamples:\n")
		// These describe a disk's every setting.
		long := cmd.Flags().Lookup("hostnqn") != nil
		if n := strings.Count(out, "\n"); n > 72 && !long || !hasExamples {
			t.Errorf("%s: %d lines; examples: %t", cmd.Name(), n, hasExamples)
		}
		for line := range strings.Lines(text) {
			if utf8.RuneCountInString(line) > 81 {
				t.Errorf("%s: too wide: %s", cmd.Name(), line)
			}
		}
	}
}

func TestHelpExamplesUseFlagsThatExist(t *testing.T) {
	for _, cmd := range allCommands(rootCommand()) {
		for example := range strings.Lines(cmd.Example) {
			_, own, _ := strings.Cut(example, program+" ")
			own, _, _ = strings.Cut(strings.ReplaceAll(own, ")", "|"), "|")
			chosen, args, err := rootCommand().Find(withDefaultCommand(strings.Fields(own)))
			if err == nil {
				err = chosen.ParseFlags(args)
			}
			if err != nil || !strings.HasPrefix(chosen.CommandPath(), cmd.CommandPath()) {
				t.Errorf("%s: %v", example, err)
			}
		}
	}
}

func TestMistakesGetSuggestions(t *testing.T) {
	for line, want := range map[string]string{
		"stauts":               `unknown command "stauts"; did you mean status?`,
		"list":                 "did you mean status?",
		"banana":               "see vhost-blk-rdma --help",
		"null:1G":              "write --target null:1G",
		"help tpo":             "did you mean top?",
		"--soket-path=/x":      `unknown flag "--soket-path"; did you mean --socket-path?`,
		"-target x":            `unknown flag "-target"; did you mean --target?`,
		"--readonly":           "did you mean --read-only?",
		"--status":             `did you mean the command "vhost-blk-rdma status"?`,
		"status --jsno":        "did you mean --json?",
		"--metrics":            "--metrics needs a value ([HOST:]PORT)",
		"--iops fast":          `--iops: "fast" is not a number of requests`,
		"--log-level loud":     `--log-level: "loud" is not a log level`,
		"--log-format xml":     "use one of text, json",
		"top --count -1":       `--count: "-1" is not a whole number`,
		"top --interval 0":     "at least 100ms",
		"set vm1":              "name one disk and what to change",
		"completion powershel": "bash, zsh or fish",
	} {
		err := run(t.Context(), strings.Fields(line))
		if !usage.Is(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
}

func TestCompletions(t *testing.T) {
	for typed, want := range map[string]string{
		"sta":                   "status",
		"--blk":                 "--blk-file",
		"--read-only --log-for": "--log-format",
		"--log-format=":         "text json",
		"set vm1 --log-level=":  "debug info warn error",
		"status --js":           "--json",
		"completion z":          "bash zsh fish", // the shell picks among them
	} {
		out, _, _ := strings.Cut(output(t, append([]string{cobra.ShellCompNoDescRequestCmd}, strings.Fields(typed)...)...), ":")
		if got := strings.Join(strings.Fields(out), " "); got != want {
			t.Errorf("%s: got %q, want %q", typed, got, want)
		}
	}
	if out, err := exec.Command("bash", "-c", output(t, "completion", "bash")+"\ncomplete -p "+program).CombinedOutput(); err != nil {
		t.Errorf("bash: %v: %s", err, out)
	}
}

func TestManPageHasEveryFlag(t *testing.T) {
	page := strings.ReplaceAll(output(t, "help", "--man"), `\-`, "-")
	for _, cmd := range allCommands(rootCommand()) {
		for _, name := range settings.Names(cmd.Flags()) {
			if !strings.Contains(page, "--"+name) {
				t.Errorf("%s --%s is missing", cmd.Name(), name)
			}
		}
	}
	if !strings.HasPrefix(page, ".nh\n.TH VHOST-BLK-RDMA 1") || !strings.Contains(page, ".SH EXIT CODES") {
		t.Errorf("this is no man page: %.200s", page)
	}
}
