package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
)

func benchCommand() command {
	return command{
		name:     "bench",
		synopsis: "--socket-path PATH [flags]",
		summary:  "Measure any vhost-user-blk backend, without a VM",
		details: "Takes the VM's place on the socket, so no VM may be attached. It only reads, unless --write is given. " +
			"It exits 1 if a request failed.",
		examples: []string{
			program + " bench --socket-path /tmp/disk.sock",
			program + " bench --socket-path /tmp/disk.sock --depth 1 --duration 3 --json",
			program + " bench --socket-path /tmp/disk.sock --block-size 128K --pattern sequential --scatter",
		},
		setup: func(fs *pflag.FlagSet) action {
			var f benchFlags
			f.register(fs)
			return f.run
		},
	}
}

type benchFlags struct {
	socket, pattern string
	json            bool
	options         bench.Options
}

func (f *benchFlags) register(fs *pflag.FlagSet) {
	o := &f.options
	o.BlockSize, o.Duration, o.Timeout = 4*units.KiB, 5*time.Second, 30*time.Second
	fs.StringVar(&f.socket, "socket-path", "", "the backend's vhost-user socket at `PATH`")
	fs.IntVar(&o.Depth, "depth", 32, "keep `N` requests open on each queue")
	fs.IntVar(&o.Queues, "queues", 1, "use `N` virtqueues")
	fs.IntVar(&o.Threads, "threads", 1, "share the queues among `N` threads")
	fs.Var((*units.Size)(&o.BlockSize), "block-size", "`SIZE` of each request")
	choiceVar(fs, &f.pattern, "pattern", "`ORDER` of the offsets", "random", "sequential")
	fs.IntVar(&o.WritePercent, "write", 0, "DESTROY the disk's data: write, or mix in `PERCENT` writes as in --write=30")
	fs.Lookup("write").NoOptDefVal = "100"
	fs.BoolVar(&o.Scatter, "scatter", false, "lay each buffer out in separate pages, like a guest's page cache")
	fs.Uint64Var(&o.Rate, "rate", 0, "send `N` requests a second, instead of as many as complete")
	fs.BoolVar(&o.Poll, "poll", false, "spin for completions instead of sleeping until an interrupt")
	fs.BoolVar(&o.HugePages, "huge-pages", false, "put guest memory on 2 MiB pages")
	fs.Var((*units.Size)(&o.Memory), "memory", "`SIZE` of guest memory, over which the buffers are spread (default 64MiB, or what they need)")
	fs.IntVar(&o.Regions, "regions", 1, "divide guest memory into `N` regions")
	fs.Var((*units.Duration)(&o.Warmup), "warmup", "run for `TIME` before measuring")
	fs.Var((*units.Duration)(&o.Duration), "duration", "measure for `TIME`")
	fs.Var((*units.Duration)(&o.Timeout), "timeout", "give up when the backend is silent for `TIME`")
	fs.BoolVar(&f.json, "json", false, "print JSON")
}

func (f *benchFlags) run(ctx context.Context, args []string) error {
	if len(args) > 0 && f.options.WritePercent == 100 {
		return usage.Errorf("unexpected argument %q; a share of writes is written like --write=30", args[0])
	}
	if err := noArguments(args); err != nil {
		return err
	}
	if f.socket == "" {
		return usage.Errorf("name the backend's socket with --socket-path")
	}
	f.options.Sequential = f.pattern == "sequential"
	if err := f.options.Validate(); err != nil {
		return usage.Wrap(err)
	}
	result, err := bench.Run(ctx, f.socket, f.options)
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted before the backend answered")
	case err != nil:
		return err
	case f.json:
		err = json.NewEncoder(os.Stdout).Encode(result)
	default:
		_, err = fmt.Print(result)
	}
	if err == nil && result.Errors > 0 {
		return fmt.Errorf("%d of %d requests failed: see the backend's log", result.Errors, result.Requests)
	}
	return err
}
