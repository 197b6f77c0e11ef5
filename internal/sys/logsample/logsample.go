// Package logsample bounds what a peer can make a logger write. zap's own sampler takes
// 448 KiB for each logger, and a sidecar has several for each disk.
package logsample

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// First returns a logger that writes each message at most n times in a period.
func First(log *zap.Logger, n int, period time.Duration) *zap.Logger {
	counts := &counts{most: n, period: period, seen: map[string]int{}}
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return sampler{core, counts} }))
}

type sampler struct {
	zapcore.Core
	*counts
}

type counts struct {
	most   int
	period time.Duration

	mu    sync.Mutex
	until time.Time
	seen  map[string]int // by message, in this period
}

func (s sampler) With(fields []zapcore.Field) zapcore.Core {
	return sampler{s.Core.With(fields), s.counts}
}

func (s sampler) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !s.Enabled(e.Level) || !s.admit(e) {
		return checked
	}
	return s.Core.Check(e, checked)
}

func (c *counts) admit(e zapcore.Entry) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !e.Time.Before(c.until) {
		c.until = e.Time.Add(c.period)
		clear(c.seen)
	}
	c.seen[e.Message]++
	return c.seen[e.Message] <= c.most
}
