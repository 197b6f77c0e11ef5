package main

import (
	"bytes"
	"fmt"
	"math"
	"regexp"
	"strings"
)

// The area inside the plot's axes.
const plotWidth, plotHeight = 560, 280

// axis spans whole decades.
type axis struct{ low, high float64 }

func (a *axis) include(v float64) {
	a.low, a.high = min(a.low, math.Floor(math.Log10(v))), max(a.high, math.Floor(math.Log10(v))+1)
}

func (a axis) share(v float64) float64 { return (math.Log10(v) - a.low) / (a.high - a.low) }

// plot draws median latency against throughput on the native null disk, as SVG.
func plot(all samples) []byte {
	depths := all.part("native").where(func(s sample) bool {
		return s.Backend != bare && regexp.MustCompile(`^depth \d+$`).MatchString(s.Row)
	})
	x := axis{math.Inf(1), math.Inf(-1)}
	y := x
	for _, s := range depths {
		x.include(s.Values["iops"])
		y.include(s.Values["p50_us"])
	}
	var svg bytes.Buffer
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="-70 -45 680 380" font-family="sans-serif" font-size="12">`)
	add(`<rect x="-70" y="-45" width="680" height="380" fill="white"/>`)
	add(`<text y="-22" font-size="14">Native null disk, 4 KiB random reads; each point is labelled with its depth</text>`)
	add(`<text x="%d" y="%d" text-anchor="middle">IOPS</text>`, plotWidth/2, plotHeight+40)
	add(`<text transform="rotate(-90)" x="%d" y="-50" text-anchor="middle">Median latency, µs</text>`, -plotHeight/2)
	for decade := x.low; decade <= x.high; decade++ {
		v := math.Pow(10, decade)
		add(`<path d="M%.0[1]f 0v%[2]d" stroke="#ddd"/><text x="%.0[1]f" y="%[3]d" text-anchor="middle">%[4]s</text>`,
			x.share(v)*plotWidth, plotHeight, plotHeight+18, figure(v))
	}
	for decade := y.low; decade <= y.high; decade++ {
		v := math.Pow(10, decade)
		add(`<path d="M0 %.0[1]fh%[2]d" stroke="#ddd"/><text x="-8" y="%.0[1]f" dy="4" text-anchor="end">%[3]g</text>`, (1-y.share(v))*plotHeight, plotWidth, v)
	}
	fastest := depths.bestDaemon("iops")
	for i, line := range []struct{ backend, label, colour string }{{ours, product, "#0072b2"}, {fastest, fastest, "#d55e00"}, {spdk, spdk, "#009e73"}} {
		var points []string
		for _, row := range depths.where(func(s sample) bool { return s.Backend == line.backend }).rows() {
			atX, atY := x.share(row.of(line.backend, "iops").median())*plotWidth, (1-y.share(row.of(line.backend, "p50_us").median()))*plotHeight
			points = append(points, fmt.Sprintf("%.0f,%.0f", atX, atY))
			add(`<g fill="%s" transform="translate(%.0f %.0f)"><circle r="3.5"/><text x="%d" y="4" text-anchor="middle">%s</text></g>`,
				line.colour, atX, atY, 16-32*min(i, 1), strings.TrimPrefix(row[0].Row, "depth "))
		}
		if len(points) > 0 {
			add(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(points, " "), line.colour)
			add(`<text x="10" y="%d" fill="%s" font-weight="bold">%s</text>`, 20+16*i, line.colour, line.label)
		}
	}
	add(`</svg>`)
	return svg.Bytes()
}
