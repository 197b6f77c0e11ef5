// Package logging writes logs for people, for the systemd journal, or as JSON.
package logging

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// Style is the form of a log line.
type Style int

// The styles.
const (
	Plain    Style = iota // date, time, level, message, key=value...
	Terminal              // the same without the date, and in colour
	Journal               // a priority and the message; the journal adds the time
	JSON
)

// StyleFor picks the text style that suits f.
func StyleFor(f *os.File) Style {
	var st unix.Stat_t
	if unix.Fstat(int(f.Fd()), &st) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", st.Dev, st.Ino) {
		return Journal
	}
	if Colorful(f) {
		return Terminal
	}
	return Plain
}

// Colorful tells whether f is a terminal whose user has not turned colour off.
func Colorful(f *os.File) bool {
	return term.IsTerminal(int(f.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
}

// New returns a logger that writes each entry to w as one line.
func New(w io.Writer, style Style, level zapcore.LevelEnabler) *zap.Logger {
	out := zapcore.Lock(zapcore.AddSync(w))
	if style != JSON {
		return zap.New(&textCore{LevelEnabler: level, out: out, style: style})
	}
	config := zap.NewProductionEncoderConfig()
	config.TimeKey, config.EncodeTime = "time", zapcore.RFC3339NanoTimeEncoder
	return zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(config), out, level))
}

// dropNotice words the line that stands for those that were lost. It is written
// whatever the log level.
func dropNotice(style Style) func(dropped uint64) []byte {
	return func(dropped uint64) []byte {
		var line bytes.Buffer
		New(&line, style, zap.WarnLevel).Warn("log lines were lost; check the program or file that takes standard error", zap.Uint64("dropped", dropped))
		return line.Bytes()
	}
}

type textCore struct {
	zapcore.LevelEnabler
	out    io.Writer
	style  Style
	fields []zapcore.Field
}

func (c *textCore) With(fields []zapcore.Field) zapcore.Core {
	child := *c
	child.fields = slices.Concat(c.fields, fields)
	return &child
}

func (c *textCore) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(e.Level) {
		return checked.AddCore(e, c)
	}
	return checked
}

func (c *textCore) Sync() error { return nil }

func (c *textCore) Write(e zapcore.Entry, fields []zapcore.Field) error {
	var line strings.Builder
	rank := min(max(e.Level, zapcore.DebugLevel), zapcore.ErrorLevel) - zapcore.DebugLevel
	switch c.style {
	case Journal:
		fmt.Fprintf(&line, "<%d>", [...]int{7, 6, 4, 3}[rank])
	case Terminal:
		fmt.Fprintf(&line, "%s \x1b[%dm%-5s\x1b[0m ", e.Time.Format("15:04:05.000"), [...]int{2, 32, 33, 31}[rank], e.Level.CapitalString())
	default:
		fmt.Fprintf(&line, "%s %-5s ", e.Time.Format("2006-01-02T15:04:05.000Z07:00"), e.Level.CapitalString())
	}
	// Messages may carry a guest's or a target's text, which must not forge a line.
	if strings.ContainsFunc(e.Message, unprintable) {
		e.Message = strconv.Quote(e.Message)
	}
	_, err := io.WriteString(c.out, line.String()+e.Message+formatFields(slices.Concat(c.fields, fields))+"\n")
	return err
}

func formatFields(fields []zapcore.Field) string {
	var line strings.Builder
	for _, f := range fields {
		values := zapcore.NewMapObjectEncoder()
		f.AddTo(values)
		if v, ok := values.Fields[f.Key]; ok {
			fmt.Fprintf(&line, " %s=%s", f.Key, format(v))
		}
	}
	return line.String()
}

func unprintable(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }

func format(v any) string {
	text := fmt.Sprint(v)
	switch v := v.(type) {
	case time.Duration:
		return strings.ReplaceAll(units.FormatDuration(v), " ", "")
	case []any, map[string]any:
		if encoded, err := json.Marshal(v); err == nil {
			return string(encoded)
		}
	}
	if text == "" || strings.ContainsAny(text, ` "`) || strings.ContainsFunc(text, unprintable) {
		return strconv.Quote(text)
	}
	return text
}

// ParseLevel reads the name of a level that an operator may choose.
func ParseLevel(text string) (zapcore.Level, error) {
	word := strings.ToLower(strings.TrimSpace(text))
	level, err := zapcore.ParseLevel(word)
	if err != nil || word == "" || level > zapcore.ErrorLevel {
		return 0, fmt.Errorf("%q is not a log level: use debug, info, warn or error", text)
	}
	return level, nil
}
