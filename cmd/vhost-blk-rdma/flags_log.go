package main

import (
	"os"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/logsample"
)

// logFlags chooses what is logged, and in what form.
type logFlags struct {
	level  zap.AtomicLevel
	format string
}

func (f *logFlags) register(fs *pflag.FlagSet) {
	f.level = zap.NewAtomicLevel()
	fs.Var(levelFlag{f.level}, "log-level", "least `LEVEL` to log: debug, info, warn or error")
	choiceVar(fs, &f.format, "log-format", "`FORMAT` of the log: text or json", "text", "json")
}

func (f *logFlags) style() logging.Style {
	if f.format == "text" {
		return logging.StyleFor(os.Stderr)
	}
	return logging.JSON
}

// commandLogger is for a command that asks a target and ends. It shows each warning once,
// however many connections the command makes.
func commandLogger() *zap.Logger {
	return logsample.First(logging.New(os.Stderr, logging.StyleFor(os.Stderr), zap.WarnLevel), 1, time.Hour)
}

type levelFlag struct{ zap.AtomicLevel }

func (l levelFlag) Set(text string) error {
	level, err := logging.ParseLevel(text)
	if err == nil {
		l.SetLevel(level)
	}
	return err
}

func (levelFlag) Type() string { return "debug|info|warn|error" }
