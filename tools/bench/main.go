// The runner behind scripts/bench, which describes its command line. It measures
// the native parts itself, and runs a copy of itself in the lab for the others.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

type options struct {
	checkout, out, against, spdk, bare string
	parts, sidecarFlags                []string
	rows, backends                     *regexp.Regexp
	runs                               int
	duration                           time.Duration
	report, inLab                      bool
}

func main() {
	o, err := parse(os.Args[1:])
	if err != nil {
		say("%v; see scripts/bench --help", err)
		os.Exit(2)
	}
	if o.bare != "" {
		say("%v", serveBare(o.bare))
		os.Exit(1)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if o.inLab {
		err = measure(ctx, o, os.Stdout)
	} else {
		err = onHost(ctx, o)
	}
	if err != nil {
		say("%v", err)
		os.Exit(1)
	}
}

func say(format string, args ...any) { fmt.Fprintf(os.Stderr, "bench: "+format+"\n", args...) }

func parse(args []string) (o options, err error) {
	fs := pflag.NewFlagSet("bench", pflag.ContinueOnError)
	fs.SetOutput(io.Discard)
	rows, backends := fs.String("rows", "", ""), fs.String("backends", "", "")
	fs.StringVar(&o.checkout, "checkout", ".", "")
	fs.StringVar(&o.out, "out", "", "")
	fs.StringVar(&o.against, "against", "", "")
	fs.StringVar(&o.spdk, "spdk", os.Getenv("SPDK_DIR"), "")
	fs.StringVar(&o.bare, "bare-loop", "", "")
	fs.IntVar(&o.runs, "runs", 7, "")
	fs.Var((*units.Duration)(&o.duration), "duration", "")
	fs.BoolVar(&o.report, "report", false, "")
	fs.BoolVar(&o.inLab, "in-lab", false, "")
	if err := fs.Parse(args); err != nil {
		return o, err
	}
	if o.parts = fs.Args(); fs.ArgsLenAtDash() >= 0 {
		o.parts, o.sidecarFlags = o.parts[:fs.ArgsLenAtDash()], o.parts[fs.ArgsLenAtDash():]
	}
	for _, name := range o.parts {
		if !slices.ContainsFunc(parts, func(p part) bool { return p.name == name }) {
			return o, fmt.Errorf("there is no part %q", name)
		}
	}
	if o.runs < 1 {
		return o, fmt.Errorf("--runs takes 1 or more, not %d", o.runs)
	}
	if o.out == "" {
		o.out = filepath.Join(o.checkout, "dist/bench.jsonl")
	}
	if o.rows, err = regexp.Compile("(?i)" + *rows); err == nil {
		o.backends, err = regexp.Compile("(?i)" + *backends)
	}
	return o, err
}

// chosen lists the parts that were asked for, of those that run in the lab or not.
func (o options) chosen(inLab bool) []part {
	return slices.DeleteFunc(slices.Clone(parts), func(p part) bool {
		return p.inLab != inLab || len(o.parts) > 0 && !slices.Contains(o.parts, p.name)
	})
}

func onHost(ctx context.Context, o options) error {
	if !o.report {
		if err := measureAll(ctx, o); err != nil {
			return err
		}
	}
	raw, err := os.ReadFile(o.out)
	if err != nil {
		return fmt.Errorf("%w: run this without --report first", err)
	}
	var all samples
	for lines := json.NewDecoder(bytes.NewReader(raw)); lines.More(); {
		var s sample
		if err := lines.Decode(&s); err != nil {
			return fmt.Errorf("%s: %w", o.out, err)
		}
		all = append(all, s)
	}
	report(os.Stdout, all)
	return os.WriteFile(strings.TrimSuffix(o.out, filepath.Ext(o.out))+".svg", plot(all), 0o644)
}

func measureAll(ctx context.Context, o options) (err error) {
	if o.spdk != "" {
		if o.spdk, err = filepath.Abs(o.spdk); err == nil {
			_, err = os.Stat(spdkProgram(o.spdk))
		}
		if err != nil {
			return fmt.Errorf("%w: set SPDK_DIR to a tree in which SPDK has been built", err)
		}
	}
	if err := os.MkdirAll(filepath.Dir(o.out), 0o755); err != nil {
		return err
	}
	out, err := os.Create(o.out)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if err := measure(ctx, o, out); err != nil || len(o.chosen(true)) == 0 {
		return err
	}
	return measureInLab(ctx, o, out)
}

func measureInLab(ctx context.Context, o options, out io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	lab := []string{"--timeout", "0", "--copy", self, "--copy", filepath.Join(o.checkout, "bin", product)}
	inside := []string{"--in-lab", "--spdk", o.spdk}
	if o.spdk != "" {
		lab = append(lab, "--share", o.spdk)
	}
	if o.against != "" {
		against, err := filepath.Abs(o.against)
		if err != nil {
			return err
		}
		lab, inside = append(lab, "--share", filepath.Dir(against)), append(inside, "--against", against)
	}
	// These come after the user's own, and before the sidecar's.
	args := os.Args[1:]
	if len(o.sidecarFlags) > 0 || args[len(args)-1] == "--" {
		args = args[:len(args)-len(o.sidecarFlags)-1]
	}
	args = slices.Concat(lab, []string{"run", filepath.Base(self)}, args, inside, []string{"--"}, o.sidecarFlags)
	cmd := exec.CommandContext(ctx, filepath.Join(o.checkout, "scripts/lab"), args...)
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("in the lab: %w", err)
	}
	return nil
}

// output runs a command to its end.
func output(name string, args ...string) (string, error) {
	var complaint bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stderr = &complaint
	text, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, &complaint)
	}
	return strings.TrimSpace(string(text)), nil
}
