package logging

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// Patience is how long an exit waits for the log's reader.
const Patience = 2 * time.Second

// bufferSize is the most that waits for a reader: several thousand lines.
const bufferSize = 1 << 20

// Buffer stands between a logger and a reader that may be slow or gone. A
// goroutine of its own does the writing, so Write never waits for the reader.
// Lines that find no room, or cannot be written, are dropped and counted.
type Buffer struct {
	out     io.Writer
	notice  func(dropped uint64) []byte
	dropped atomic.Uint64
	done    chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	lines   []byte
	refused uint64 // lines that came after those, and found no room
	closed  bool
}

// NewBuffer writes to out. Where lines were dropped, it says so in the given style.
func NewBuffer(out io.Writer, style Style) *Buffer {
	b := &Buffer{out: out, notice: dropNotice(style), done: make(chan struct{})}
	b.changed.L = &b.mu
	go b.run()
	return b
}

// Write takes one whole line, and never fails.
func (b *Buffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	// A short line must not slip in behind a dropped one, or the notice would come
	// after lines that it should precede.
	if b.closed || b.refused > 0 || len(b.lines)+len(line) > bufferSize {
		b.refused++
		b.dropped.Add(1)
	} else {
		b.lines = append(b.lines, line...)
	}
	b.changed.Signal()
	return len(line), nil
}

// Dropped counts the lines that were lost.
func (b *Buffer) Dropped() uint64 { return b.dropped.Load() }

// Close gives the reader so long to take the lines that wait.
func (b *Buffer) Close(patience time.Duration) {
	b.mu.Lock()
	b.closed = true
	b.changed.Signal()
	b.mu.Unlock()
	select {
	case <-b.done:
	case <-time.After(patience):
	}
}

func (b *Buffer) run() {
	defer close(b.done)
	var (
		lines      []byte
		unreported uint64
	)
	report := func() {
		if unreported > 0 && b.write(b.notice(unreported)) {
			unreported = 0
		}
	}
	for closed := false; !closed; {
		var refused uint64
		lines, refused, closed = b.take(lines[:0])
		// One call for each line keeps it whole in a pipe that has other writers.
		for line := range bytes.Lines(lines) {
			if report(); !b.write(line) {
				unreported++
				b.dropped.Add(1)
			}
		}
		unreported += refused
		report()
	}
}

// take waits for work, and exchanges the waiting lines for an empty slice.
func (b *Buffer) take(empty []byte) (lines []byte, refused uint64, closed bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.lines) == 0 && b.refused == 0 && !b.closed {
		b.changed.Wait()
	}
	lines, refused = b.lines, b.refused
	b.lines, b.refused = empty, 0
	return lines, refused, b.closed
}

func (b *Buffer) write(line []byte) bool {
	_, err := b.out.Write(line)
	return err == nil
}
