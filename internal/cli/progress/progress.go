// Package progress tells a person how far a long command has come.
package progress

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// Meter redraws one line on a terminal. Elsewhere it prints a line for each tenth of the
// way. It is safe for concurrent use.
type Meter struct {
	out      *os.File
	terminal bool

	mu    sync.Mutex
	step  string
	began time.Time
	shown int // per cent
}

// New returns a meter that has printed nothing.
func New(out *os.File) *Meter { return &Meter{out: out, terminal: term.IsTerminal(int(out.Fd()))} }

// Show says what fraction of a step is done, which covers so many bytes.
func (m *Meter) Show(step string, fraction float64, total uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	percent := int(100 * fraction)
	if step != m.step {
		m.endLine()
		m.step, m.began = step, time.Now()
	} else if !m.terminal && percent/10 <= m.shown/10 {
		return
	}
	m.shown = percent
	text := fmt.Sprintf("%s: %d%% of %s", step, percent, units.FormatSize(total))
	if took := time.Since(m.began); took >= time.Second {
		text += ", " + units.FormatRate(fraction*float64(total)/took.Seconds())
	}
	if m.terminal {
		fmt.Fprintf(m.out, "\r%s\x1b[K", text)
	} else {
		fmt.Fprintln(m.out, text)
	}
}

// End makes way for other output.
func (m *Meter) End() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.endLine()
}

func (m *Meter) endLine() {
	if m.terminal && m.step != "" {
		fmt.Fprintln(m.out)
	}
	m.step = ""
}
