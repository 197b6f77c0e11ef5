package top

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mattn/go-runewidth"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

type column struct {
	title string
	width int
	left  bool // aligned so
	// from and below bound the terminal widths at which it is shown; 0 for none.
	from, below int
	cell        func(*row) string
}

const (
	diskTitle  = "DISK"
	stateTitle = "STATE"
	trendTitle = "P99 TREND"
	split      = 120 // the width from which reads and writes have their own columns
)

var columns = []column{
	{title: diskTitle, width: 8, left: true, cell: func(r *row) string { return r.label }},
	{title: stateTitle, width: 10, left: true, cell: func(r *row) string { return r.State }},
	{title: "VM", width: 9, left: true, from: 132, cell: answered(func(r *row) string { return r.FrontEnd.Word() })},
	{title: "IOPS", width: 5, below: split, cell: measured(func(r *row) string { return units.FormatCount(r.iops) })},
	{title: "R-IOPS", width: 6, from: split, cell: measured(func(r *row) string { return units.FormatCount(r.read.requests) })},
	{title: "W-IOPS", width: 6, from: split, cell: measured(func(r *row) string { return units.FormatCount(r.write.requests) })},
	{title: "B/S", width: 5, below: split, cell: measured(func(r *row) string { return size(r.read.bytes + r.write.bytes) })},
	{title: "R-B/S", width: 5, from: split, cell: measured(func(r *row) string { return size(r.read.bytes) })},
	{title: "W-B/S", width: 5, from: split, cell: measured(func(r *row) string { return size(r.write.bytes) })},
	{title: "P50", width: 6, from: 50, cell: func(r *row) string { return latency(r.p50) }},
	{title: "P99", width: 6, cell: func(r *row) string { return latency(r.p99) }},
	{title: "P99.9", width: 6, from: 100, cell: func(r *row) string { return latency(r.p999) }},
	{title: trendTitle, width: 9, left: true, from: 72},
	{title: "QD", width: 4, from: 56, cell: measured(depth)},
	{title: "ZCOPY", width: 5, from: 62, cell: func(r *row) string { return control.Share(r.zeroCopy, r.zeroCopy+r.copied) }},
	{title: "PIN", width: 5, from: 80, cell: answered(func(r *row) string { return size(float64(r.PinnedBytes)) })},
	{title: "PATHS", width: 5, from: 72, cell: func(r *row) string { return r.PathCount() }},
	{title: "ERRORS", width: 6, from: 100, cell: answered(func(r *row) string { return units.FormatCount(float64(r.Errors)) })},
}

// layout picks the columns for a terminal. Spare room goes to the names, and then
// to the sparkline.
func layout(width int, rows []*row) []column {
	shown := slices.DeleteFunc(slices.Clone(columns), func(c column) bool { return width < c.from || c.below > 0 && width >= c.below })
	spare, longest := width+1, 0
	for _, c := range shown {
		spare -= c.width + 1
	}
	for _, r := range rows {
		longest = max(longest, runewidth.StringWidth(r.label))
	}
	for i := range shown {
		c := &shown[i]
		want := map[string]int{diskTitle: longest, trendTitle: history}[c.title]
		grow := max(min(want-c.width, spare), 0)
		c.width, spare = c.width+grow, spare-grow
		if c.title == trendTitle {
			c.cell = func(r *row) string { return sparkline(r.trend, c.width) }
		}
	}
	return shown
}

// fit pads text to the column, or cuts it. Names tend to differ at their ends, so
// the cut is at the start.
func (c column) fit(text string) string {
	text = control.Printable(text)
	if over := runewidth.StringWidth(text) - c.width; over > 0 {
		text = runewidth.TruncateLeft(text, over+1, "…")
	}
	if c.left {
		return runewidth.FillRight(text, c.width)
	}
	return runewidth.FillLeft(text, c.width)
}

func answered(cell func(*row) string) func(*row) string {
	return func(r *row) string {
		if !r.Answered() {
			return "-"
		}
		return cell(r)
	}
}

func measured(cell func(*row) string) func(*row) string {
	return func(r *row) string {
		if !r.measured {
			return "-"
		}
		return cell(r)
	}
}

var compact = strings.NewReplacer(" B", "", "iB", "", " ", "")

func size(bytes float64) string { return compact.Replace(units.FormatSize(uint64(bytes))) }

func latency(d time.Duration) string {
	if d == 0 {
		return "-"
	}
	return compact.Replace(units.FormatDuration(d))
}

func depth(r *row) string {
	if r.depth > 0 && r.depth < 9.95 {
		return fmt.Sprintf("%.1f", r.depth)
	}
	return fmt.Sprintf("%.0f", min(r.depth, 9999))
}

// sparkline draws the newest values, scaled from zero to their greatest. An
// interval with no request is blank.
func sparkline(values []time.Duration, width int) string {
	bars := []rune(" ▁▂▃▄▅▆▇█")
	values = values[max(len(values)-width, 0):]
	greatest := slices.Max(append([]time.Duration{1}, values...))
	line := []rune(strings.Repeat(" ", width-len(values)))
	for _, v := range values {
		line = append(line, bars[(v*8+greatest-1)/greatest])
	}
	return string(line)
}
