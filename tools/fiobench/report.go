package main

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// report is the JSON file, and all that the page shows.
type report struct {
	Version      int       `json:"version"`
	Target       string    `json:"target"`
	SidecarFlags []string  `json:"sidecar_flags,omitempty"`
	Guest        bool      `json:"guest"`
	Host         string    `json:"host"`
	Note         string    `json:"note,omitempty"`
	Started      time.Time `json:"started"`
	Rows         []row     `json:"rows"`
	Skipped      []string  `json:"skipped,omitempty"`
}

func (r *report) describeHost() {
	r.Host = fmt.Sprintf("%d CPUs", runtime.NumCPU())
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); model != nil {
		r.Host += ", " + string(model[1])
	}
	if kernel, err := os.ReadFile("/proc/sys/kernel/osrelease"); err == nil {
		r.Host += ", Linux " + string(bytes.TrimSpace(kernel))
	}
}

var headings = []string{"Job", "IOPS", "Bandwidth", "Median", "p99", "p99.9", "CPU/request", "Zero-copy"}

// Cells are the row's texts, under the headings.
func (r row) Cells() []string {
	cells := []string{r.File + " " + r.Job, "FAILED", "-", "-", "-", "-", "-", "-"}
	if r.Error == "" {
		copy(cells[1:], []string{
			units.FormatCount(r.IOPS), units.FormatRate(r.BytesPerSecond),
			formatMicros(r.Latency.P50), formatMicros(r.Latency.P99), formatMicros(r.Latency.P999),
		})
	}
	if r.CPU != nil {
		cells[6] = formatMicros(*r.CPU)
	}
	if r.ZeroCopy != nil {
		// Rounded down, so that 100% means all of it.
		cells[7] = fmt.Sprintf("%d%%", int(100**r.ZeroCopy))
	}
	return cells
}

func formatMicros(us float64) string {
	if us == 0 {
		return "-"
	}
	return units.FormatDuration(time.Duration(us * float64(time.Microsecond)))
}

func printCells(c []string) {
	fmt.Printf("%-28s %7s %11s %8s %8s %8s %12s %10s\n", c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
}

//go:embed page.html
var pageText string

var page = template.Must(template.New("page").Parse(pageText))

func (r *report) save(dir string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	var html bytes.Buffer
	if err := page.Execute(&html, map[string]any{"Report": r, "Headings": headings, "Plots": plots(r.Rows)}); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "results.json"), append(text, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "results.html"), html.Bytes(), 0o644),
	)
}
