package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/logging"
)

// logPatience is how long an exit waits for the log's reader.
const logPatience = 2 * time.Second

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

// logger writes to standard error, by way of a buffer that the caller closes.
func (f *logFlags) logger() (*zap.Logger, *logging.Buffer) {
	style := logging.JSON
	if f.format == "text" {
		style = logging.StyleFor(os.Stderr)
	}
	buffer := logging.NewBuffer(logging.Stderr(), style)
	return logging.New(buffer, style, f.level), buffer
}

// commandLogger is for a command that asks a target and ends. It shows each warning once,
// however many connections the command makes.
func commandLogger() *zap.Logger {
	once := zap.WrapCore(func(c zapcore.Core) zapcore.Core { return zapcore.NewSamplerWithOptions(c, time.Hour, 1, 0) })
	return logging.New(os.Stderr, logging.StyleFor(os.Stderr), zap.WarnLevel).WithOptions(once)
}

type levelFlag struct{ zap.AtomicLevel }

func (l levelFlag) Set(text string) error {
	level, err := parseLevel(text)
	if err == nil {
		l.SetLevel(level)
	}
	return err
}

func (levelFlag) Type() string { return "debug|info|warn|error" }

func parseLevel(text string) (zapcore.Level, error) {
	word := strings.ToLower(strings.TrimSpace(text))
	level, err := zapcore.ParseLevel(word)
	if err != nil || word == "" || level > zapcore.ErrorLevel {
		return 0, fmt.Errorf("%q is not a log level: use debug, info, warn or error", text)
	}
	return level, nil
}
