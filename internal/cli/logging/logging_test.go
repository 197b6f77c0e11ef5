package logging

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
)

func logged(style Style, message string) string {
	var out strings.Builder
	log := New(&out, style, zap.InfoLevel).With(zap.String("path", "rdma"))
	log.Debug("not shown")
	log.Warn(message, zap.Error(errors.New("it broke\n<0>forged")), zap.Duration("after", 1500*time.Millisecond), zap.Ints("cpus", []int{1, 2}), zap.Error(nil))
	return out.String()
}

func TestText(t *testing.T) {
	rest := regexp.QuoteMeta(`path lost path=rdma error="it broke\n<0>forged" after=1.5s cpus=[1,2]`) + "\n$"
	for style, start := range map[Style]string{
		Plain:    `^\d{4}-\d\d-\d\dT\S+ WARN  `,
		Terminal: `^\d\d:\d\d:\d\d\.\d{3} \x1b\[33mWARN \x1b\[0m `,
		Journal:  `^<4>`,
	} {
		if got := logged(style, "path lost"); !regexp.MustCompile(start + rest).MatchString(got) {
			t.Errorf("style %d: %q", style, got)
		}
	}
	if got := logged(Plain, "a\nb\x1b[2J"); strings.Count(got, "\n") != 1 || strings.Contains(got, "\x1b") {
		t.Errorf("a message steers the terminal: %q", got)
	}
}

func TestJSON(t *testing.T) {
	var entry struct {
		Time             time.Time
		Level, Msg, Path string
		After            float64
	}
	err := json.Unmarshal([]byte(logged(JSON, "path lost")), &entry)
	if err != nil || entry.Time.IsZero() || entry.Level != "warn" || entry.Msg != "path lost" || entry.Path != "rdma" || entry.After != 1.5 {
		t.Errorf("got %+v, %v", entry, err)
	}
}

func TestJournalStyleOnlyForTheJournal(t *testing.T) {
	f, err := os.Create(t.TempDir() + "/log")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	info, _ := f.Stat()
	st := info.Sys().(*syscall.Stat_t)
	for inode, want := range map[uint64]Style{st.Ino: Journal, st.Ino + 1: Plain} {
		t.Setenv("JOURNAL_STREAM", fmt.Sprintf("%d:%d", st.Dev, inode))
		if got := StyleFor(f); got != want {
			t.Errorf("got style %d, want %d", got, want)
		}
	}
}
