package main

import (
	"os"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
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
	once := zap.WrapCore(func(c zapcore.Core) zapcore.Core { return zapcore.NewSamplerWithOptions(c, time.Hour, 1, 0) })
	return logging.New(os.Stderr, logging.StyleFor(os.Stderr), zap.WarnLevel).WithOptions(once)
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
