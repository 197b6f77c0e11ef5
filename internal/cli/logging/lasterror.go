package logging

import (
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// LastError remembers the last entry that is an error, or a warning about one, whatever
// the log's level.
type LastError struct{ last atomic.Pointer[remembered] }

type remembered struct {
	at   time.Time
	text string
}

// Watch returns a logger that also reports to e.
func (e *LastError) Watch(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return zapcore.NewTee(core, errorCore{LastError: e}) }))
}

// Get returns an empty text if there has been none.
func (e *LastError) Get() (at time.Time, text string) {
	if last := e.last.Load(); last != nil {
		return last.at, last.text
	}
	return at, ""
}

type errorCore struct {
	*LastError
	fields []zapcore.Field
}

func (errorCore) Enabled(level zapcore.Level) bool { return level >= zapcore.WarnLevel }
func (errorCore) Sync() error                      { return nil }

func (c errorCore) With(fields []zapcore.Field) zapcore.Core {
	return errorCore{c.LastError, slices.Concat(c.fields, fields)}
}

func (c errorCore) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(e.Level) {
		return checked.AddCore(e, c)
	}
	return checked
}

func (c errorCore) Write(e zapcore.Entry, fields []zapcore.Field) error {
	fields = slices.Concat(c.fields, fields)
	if e.Level >= zapcore.ErrorLevel || slices.ContainsFunc(fields, func(f zapcore.Field) bool { return f.Type == zapcore.ErrorType }) {
		c.last.Store(&remembered{e.Time, e.Message + formatFields(fields)})
	}
	return nil
}
