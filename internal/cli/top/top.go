// Package top is the live terminal view of a host's disks.
package top

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// Options says what to watch, and how.
type Options struct {
	// Survey reads all disks. Its error is shown beside those that it returns.
	Survey   func(context.Context) ([]control.Status, error)
	Interval time.Duration
	Count    uint // print this many tables, and leave the screen alone
	Color    bool
	JSON     bool // print a line for each interval, in place of a table
}

const (
	// patience keeps one hung sidecar from freezing the view of the others.
	patience = 2 * time.Second
	// streamWidth has room for every column.
	streamWidth = 160

	// The alternate screen, with no cursor and no wrapping.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
)

// Run shows the view until the user quits or ctx ends. Without a terminal, or with
// a count, it prints one table after another.
func Run(ctx context.Context, in, out *os.File, o Options) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	readings := make(chan reading)
	go o.watch(ctx, readings)
	if o.JSON {
		return stream(ctx, readings, o.Count, func(m *model) error { return json.NewEncoder(out).Encode(m.samples()) })
	}
	width, _, noTerminal := term.GetSize(int(out.Fd()))
	if noTerminal != nil || width == 0 {
		width = streamWidth
	} else if o.Count == 0 && term.IsTerminal(int(in.Fd())) && os.Getenv("TERM") != "dumb" {
		return interact(ctx, in, out, readings, o.Color)
	}
	return stream(ctx, readings, o.Count, func(m *model) error {
		_, err := fmt.Fprint(out, strings.Join(m.frame(screen{width: width, color: o.Color}), "\n"), "\n\n")
		return err
	})
}

type reading struct {
	disks []control.Status
	err   error
}

func (o Options) watch(ctx context.Context, readings chan<- reading) {
	ticker := time.NewTicker(o.Interval)
	defer ticker.Stop()
	for {
		limited, cancel := context.WithTimeout(ctx, max(o.Interval, patience))
		disks, err := o.Survey(limited)
		cancel()
		if ctx.Err() != nil {
			return
		}
		select {
		case readings <- reading{disks, err}:
		case <-ctx.Done():
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}

func (m *model) take(r reading) {
	m.update(r.disks, time.Now())
	if m.notice = ""; r.err != nil {
		m.notice = r.err.Error()
	}
}

func stream(ctx context.Context, readings <-chan reading, count uint, show func(*model) error) error {
	var m model
	for n := uint(0); count == 0 || n <= count; n++ {
		select {
		case r := <-readings:
			m.take(r)
		case <-ctx.Done():
			return nil
		}
		if n == 0 {
			continue // rates take two readings
		}
		if err := show(&m); err != nil {
			return err
		}
	}
	return nil
}

func interact(ctx context.Context, in, out *os.File, readings <-chan reading, color bool) error {
	saved, err := term.MakeRaw(int(in.Fd()))
	if err != nil {
		return fmt.Errorf("set up the terminal: %w; use --count to print tables instead", err)
	}
	defer func() {
		fmt.Fprint(out, leaveScreen)
		_ = term.Restore(int(in.Fd()), saved)
	}()
	fmt.Fprint(out, enterScreen)
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, unix.SIGWINCH)
	defer signal.Stop(resized)
	keys := make(chan string)
	go readKeys(ctx, in, keys)

	var m model
	for {
		select {
		case r := <-readings:
			m.take(r)
		case <-resized:
		case typed, open := <-keys:
			if !open || m.press(typed) {
				return nil
			}
		case <-ctx.Done():
			return nil
		}
		width, height, err := term.GetSize(int(out.Fd()))
		if err != nil {
			return fmt.Errorf("the terminal is gone: %w", err)
		}
		// Erasing line by line does not flicker as erasing the screen does.
		fmt.Fprint(out, "\x1b[H\x1b[2K", strings.Join(m.frame(screen{width, max(height, 1), color}), "\r\n\x1b[2K"))
	}
}

func readKeys(ctx context.Context, in io.Reader, keys chan<- string) {
	defer close(keys)
	for buf := make([]byte, 64); ; {
		n, err := in.Read(buf)
		if err != nil {
			return
		}
		select {
		case keys <- string(buf[:n]):
		case <-ctx.Done():
			return
		}
	}
}

var arrows = strings.NewReplacer("\x1b[A", "k", "\x1bOA", "k", "\x1b[B", "j", "\x1bOB", "j", "\x1b[5~", "kkkkkkkkkk", "\x1b[6~", "jjjjjjjjjj")

// press acts on what was typed, and tells whether to quit.
func (m *model) press(typed string) (quit bool) {
	const controlC, controlD = 3, 4
	for _, key := range arrows.Replace(typed) {
		switch key {
		case 'q', 'Q', controlC, controlD:
			return true
		case 's':
			m.order, m.scroll = (m.order+1)%len(orders), 0
		case 'j':
			m.scroll++
		case 'k':
			m.scroll--
		}
	}
	return false
}
