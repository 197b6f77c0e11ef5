package main

import (
	"math"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// The area inside a plot's axes. page.html leaves margins around it.
const plotWidth, plotHeight = 400, 220

// plot is latency against throughput for one job file, in the page's pixels.
type plot struct {
	Title          string
	XTicks, YTicks []tick
	Points         []point
}

type tick struct {
	At    int
	Label string
}

type point struct {
	X, Median, Tail int
	Label           string
	Cells           []string
}

func plots(rows []row) (all []plot) {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.Error != "" || r.Latency.P50 == 0 })
	for len(rows) > 0 {
		n := 1
		for n < len(rows) && rows[n].File == rows[0].File {
			n++
		}
		all, rows = append(all, newPlot(rows[:n])), rows[n:]
	}
	return all
}

// newPlot has IOPS from 0 along x, and whole decades of latency along y.
func newPlot(rows []row) plot {
	most, low, high := 0.0, math.Inf(1), math.Inf(-1)
	for _, r := range rows {
		most = max(most, r.IOPS)
		low, high = min(low, math.Floor(math.Log10(r.Latency.P50))), max(high, math.Floor(math.Log10(r.Latency.P99))+1)
	}
	step := roundStep(most / 5)
	steps := math.Floor(most/step) + 1
	x := func(iops float64) int { return int(math.Round(iops / (steps * step) * plotWidth)) }
	y := func(us float64) int { return int(math.Round((high - math.Log10(us)) / (high - low) * plotHeight)) }

	p := plot{Title: rows[0].File}
	for i := 0.0; i <= steps; i++ {
		p.XTicks = append(p.XTicks, tick{x(i * step), units.FormatCount(i * step)})
	}
	for decade := low; decade <= high; decade++ {
		us := math.Pow(10, decade)
		p.YTicks = append(p.YTicks, tick{y(us), formatMicros(us)})
	}
	for _, r := range rows {
		p.Points = append(p.Points, point{x(r.IOPS), y(r.Latency.P50), y(r.Latency.P99), r.Job, r.Cells()})
	}
	return p
}

// roundStep is the least of 1, 2, 5, 10, 20... that is not below v.
func roundStep(v float64) float64 {
	decade := math.Pow(10, math.Floor(math.Log10(v)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*decade >= v {
			return factor * decade
		}
	}
	return 10 * decade
}
