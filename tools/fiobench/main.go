// Command runner is the part of scripts/fio-bench that runs the jobs and writes
// the reports. It expects vhost-blk-rdma on PATH.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/pflag"
)

type options struct {
	target       string
	sidecarFlags []string
	destroy      bool
	runtime      int
	fio          []string // the command that runs it
	lab          string   // scripts/lab, to run fio in a guest
	work         string
	note         string
}

func main() {
	var o options
	pflag.StringVar(&o.target, "target", "", "a URL, a file, a block device or a backend's socket")
	pflag.StringArrayVar(&o.sidecarFlags, "sidecar-flag", nil, "an argument for the sidecar")
	pflag.BoolVar(&o.destroy, "destroy-data", false, "run the jobs that write")
	pflag.IntVar(&o.runtime, "runtime", 0, "seconds in place of the jobs' own")
	pflag.StringArrayVar(&o.fio, "fio", nil, "a word of the command that runs fio")
	pflag.StringVar(&o.lab, "guest", "", "the script that boots a guest to run fio in")
	pflag.StringVar(&o.work, "work", ".", "the folder for results.json, results.html and scratch files")
	pflag.StringVar(&o.note, "note", "", "a remark for the reports")
	pflag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, o, pflag.Args())
	stop()
	if err != nil {
		say("%v", err)
		os.Exit(1)
	}
}

func say(format string, args ...any) { fmt.Fprintf(os.Stderr, "fio-bench: "+format+"\n", args...) }

func run(ctx context.Context, o options, files []string) error {
	var groups []group
	for _, file := range files {
		more, err := readJobs(file)
		if err != nil {
			return err
		}
		groups = append(groups, more...)
	}
	b, err := openBackend(ctx, o)
	if err != nil {
		return err
	}
	defer b.close()

	r := report{Version: 1, Target: o.target, SidecarFlags: o.sidecarFlags, Guest: o.lab != "", Note: o.note, Started: time.Now().UTC()}
	r.describeHost()
	for _, g := range groups {
		if why := b.refuses(g); why != "" {
			if line := g.file + ": " + why; !slices.Contains(r.Skipped, line) {
				r.Skipped = append(r.Skipped, line)
			}
			continue
		}
		row := measure(ctx, o, b, g)
		if ctx.Err() != nil {
			err = errors.New("interrupted")
			break
		}
		if r.Rows = append(r.Rows, row); len(r.Rows) == 1 {
			printCells(headings)
		}
		printCells(row.Cells())
		if row.Error != "" {
			say("%s", row.Error)
			err = errors.New("a job failed")
		}
	}
	for _, line := range r.Skipped {
		say("skipped %s", line)
	}
	if len(r.Rows) == 0 {
		return cmp.Or(err, errors.New("no job was run"))
	}
	if o.note != "" {
		fmt.Println(o.note)
	}
	return errors.Join(err, r.save(o.work))
}
