package qualify

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// mostLogLines bounds a session's part of the report. The first lines hold the cause.
const mostLogLines = 20

// recorder keeps what a report needs of a session's log.
type recorder struct {
	mu       sync.Mutex
	warnings []string
	failure  string                     // the last error that was logged
	reasons  map[rdmaclient.Mode]string // why a mode was not used
}

func (r *recorder) logger() *zap.Logger { return logging.New(r, logging.JSON, zap.InfoLevel) }

// Write takes one entry.
func (r *recorder) Write(line []byte) (int, error) {
	var entry map[string]any
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.UseNumber()
	if err := decoder.Decode(&entry); err != nil {
		return 0, err
	}
	field := func(name string) string { text, _ := entry[name].(string); return text }
	r.mu.Lock()
	defer r.mu.Unlock()
	if mode, reason := field("mode"), cmp.Or(field("reason"), field("error")); mode != "" && reason != "" {
		if r.reasons == nil {
			r.reasons = map[rdmaclient.Mode]string{}
		}
		r.reasons[rdmaclient.Mode(mode)] = reason
	}
	if field("level") == zap.InfoLevel.String() {
		return len(line), nil
	}
	r.failure = cmp.Or(field("error"), r.failure)
	text := field("msg")
	for _, name := range slices.Sorted(maps.Keys(entry)) {
		if !slices.Contains([]string{"msg", "level", "time"}, name) {
			text += fmt.Sprintf(" %s=%q", name, fmt.Sprint(entry[name]))
		}
	}
	if len(r.warnings) < mostLogLines {
		r.warnings = append(r.warnings, text)
	}
	return len(line), nil
}

func (r *recorder) lines() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return append([]string{}, r.warnings...)
}

func (r *recorder) lastError() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return cmp.Or(r.failure, "no error was logged")
}

func (r *recorder) whyNot(mode rdmaclient.Mode) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return cmp.Or(r.reasons[mode], "the sidecar does not use it on this host")
}
