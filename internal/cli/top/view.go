package top

import (
	"fmt"
	"strings"
	"time"

	"github.com/mattn/go-runewidth"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// Parameters of the terminal's "select graphic rendition".
const (
	bold, faint, reverse = "1", "2", "7"
	red, green, yellow   = "31", "32", "33"
)

// screen is where a frame is drawn.
type screen struct {
	width  int
	height int // 0 for a stream, which has no end and takes no keys
	color  bool
}

func (s screen) paint(style, text string) string {
	if !s.color {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

func (s screen) line(style, text string) string {
	return s.paint(style, runewidth.Truncate(control.Printable(text), s.width, "…"))
}

// paragraph wraps text, since the cause of a problem comes at its end.
func (s screen) paragraph(style, text string) (lines []string) {
	line := ""
	for word := range strings.FieldsSeq(text) {
		if line != "" && runewidth.StringWidth(line+word) > s.width {
			lines, line = append(lines, s.line(style, line[:len(line)-1])), "  "
		}
		line += word + " "
	}
	return append(lines, s.line(style, strings.TrimSuffix(line, " ")))
}

func healthStyle(r *row) string {
	return [...]string{control.Healthy: green, control.Degraded: yellow, control.Down: red}[r.Health()]
}

// frame draws the model, and brings its scroll position into range.
func (m *model) frame(s screen) []string {
	rows, notes := m.sorted(), m.notes(s)
	shown := layout(s.width, rows)
	keys := "q quit   s order: " + orders[m.order].name
	if s.height > 0 {
		const fixed = 3 // summary, titles, keys
		notes = notes[:min(len(notes), max(s.height-fixed-len(rows), s.height/4))]
		room := max(s.height-fixed-len(notes), 1)
		m.scroll = max(min(m.scroll, len(rows)-room), 0)
		if len(rows) > room {
			keys += fmt.Sprintf("   ↑↓ disks %d-%d of %d", m.scroll+1, m.scroll+room, len(rows))
			rows = rows[m.scroll : m.scroll+room]
		}
	}

	var titles []string
	for _, c := range shown {
		titles = append(titles, c.fit(c.title))
	}
	lines := []string{s.line(bold, m.summary()), s.line(reverse, strings.Join(titles, " "))}
	for _, r := range rows {
		var cells []string
		for _, c := range shown {
			cell := c.fit(c.cell(r))
			if c.title == stateTitle {
				cell = s.paint(healthStyle(r), cell)
			}
			cells = append(cells, cell)
		}
		lines = append(lines, strings.Join(cells, " "))
	}
	lines = append(lines, notes...)
	if s.height == 0 {
		return lines
	}
	lines = append(lines, make([]string, s.height)...)[:s.height-1]
	return append(lines, s.line(faint, keys))
}

func (m *model) summary() string {
	var iops, bytes float64
	unwell := 0
	for _, r := range m.rows {
		iops, bytes = iops+r.iops, bytes+r.read.bytes+r.write.bytes
		if r.Health() != control.Healthy {
			unwell++
		}
	}
	disks := control.Count(len(m.rows), "disk", "disks")
	if unwell > 0 {
		disks += fmt.Sprintf(", %d unhealthy", unwell)
	}
	return fmt.Sprintf("%s   %s   %s IOPS   %s", m.at.Format("15:04:05"), disks, units.FormatCount(iops), units.FormatRate(bytes))
}

// recentError is for how long an error is shown.
const recentError = 10 * time.Minute

// notes says below the table why a disk is down or slow.
func (m *model) notes(s screen) []string {
	var problems, waits []string
	if m.notice != "" {
		problems = append(problems, s.line(yellow, m.notice))
	} else if len(m.rows) == 0 {
		problems = append(problems, s.line(faint, "No disk is being served."))
	}
	for _, r := range m.rows {
		for _, problem := range r.Problems {
			problems = append(problems, s.paragraph(healthStyle(r), r.label+": "+problem)...)
		}
		if r.LastError.Message != "" && m.at.Sub(r.LastError.Time()) < recentError {
			waits = append(waits, s.line(faint, r.label+": last error "+r.LastError.Describe(m.at)))
		}
		if job, _ := r.LastJob(""); job.State == control.JobRunning {
			waits = append(waits, s.paragraph(faint, r.label+": "+job.String())...)
		}
		if len(r.Fences) > 0 {
			waits = append(waits, s.line(faint, r.label+": overlapping writes wait behind "+control.Count(len(r.Fences), "fence", "fences")))
		}
		if r.ThrottledNow > 0 {
			waits = append(waits, s.line(faint, r.label+": at its limit: "+strings.Join(r.DescribeLimits(), "; ")))
		}
	}
	if len(problems)+len(waits) == 0 {
		return nil
	}
	return append(append([]string{""}, problems...), waits...)
}
