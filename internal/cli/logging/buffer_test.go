package logging

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
)

func TestLinesThatAStalledReaderMissesAreCountedInPlace(t *testing.T) {
	reader, writer := io.Pipe()
	buffer := NewBuffer(writer, JSON)
	log := New(buffer, JSON, zap.InfoLevel)
	const total = 5000
	for i := range total {
		log.Info(strings.Repeat("x", 2000*(i%2)), zap.Int("number", i))
	}
	if buffer.Dropped() == 0 {
		t.Fatal("five megabytes wait for the reader")
	}
	go func() {
		buffer.Close(time.Minute)
		writer.Close()
	}()
	var next, reported uint64
	for lines := bufio.NewScanner(reader); lines.Scan(); {
		var entry struct{ Number, Dropped uint64 }
		if err := json.Unmarshal(lines.Bytes(), &entry); err != nil {
			t.Fatal(err)
		}
		if entry.Dropped == 0 && entry.Number != next {
			t.Fatalf("line %d stands where %d should", entry.Number, next)
		}
		next, reported = next+max(entry.Dropped, 1), reported+entry.Dropped
	}
	if next != total || reported != buffer.Dropped() {
		t.Errorf("%d of %d lines are accounted for; the log reports %d dropped, and the counter %d", next, total, reported, buffer.Dropped())
	}
}

// fullDisk fails until it is given a line that frees space.
type fullDisk struct{ strings.Builder }

func (d *fullDisk) Write(p []byte) (int, error) {
	if d.Len() == 0 && string(p) != "freed\n" {
		return 0, syscall.ENOSPC
	}
	return d.Builder.Write(p)
}

func TestLinesThatCannotBeWrittenAreCounted(t *testing.T) {
	disk := new(fullDisk)
	buffer := NewBuffer(disk, Journal)
	for _, line := range []string{"a", "b", "freed"} {
		fmt.Fprintln(buffer, line)
	}
	buffer.Close(time.Minute)
	if got := disk.String(); buffer.Dropped() != 2 || !strings.HasPrefix(got, "freed\n<4>") || !strings.HasSuffix(got, " dropped=2\n") {
		t.Errorf("%d dropped, and the log has %q", buffer.Dropped(), got)
	}
}

func TestCloseGivesUpOnAStalledReader(t *testing.T) {
	reader, writer := io.Pipe()
	defer reader.Close()
	buffer := NewBuffer(writer, Plain)
	fmt.Fprintln(buffer, "never read")
	buffer.Close(time.Millisecond)
}
