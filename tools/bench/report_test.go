package main

import (
	"bytes"
	"encoding/xml"
	"slices"
	"strings"
	"testing"
)

func runs(part, row, backend, kind string, numbers ...float64) (all samples) {
	for _, v := range numbers {
		all = append(all, sample{Part: part, Row: row, Backend: backend, Values: values{"p50_us": 2, "generator_busy": v / 1e6, kind: v}})
	}
	return all
}

func TestReport(t *testing.T) {
	all := slices.Concat(
		runs("native", "depth 32", ours, "iops", 1e6, 2e6, 3e6),
		runs("native", "depth 32", daemon+" 10.0", "iops", 4e5, 2e5, 7e5), runs("native", "depth 32", daemon+" 7.2", "iops", 5e5, 2e5, 6e5),
		runs("native", "depth 1, polled", ours, "iops", 95), runs("native", "depth 1, polled", daemon, "iops", 85),
		runs("native", "depth 1, polled", bare, "iops", 100),
		runs("cost", "reads", nullName, "ns", 20, 20), runs("cost", "reads", "model", "ns", 30, 50),
		samples{{Part: "modes", Backend: "implicit-odp, window", Text: "refused"}},
		runs("modes", "reads", "direct, window", "iops", 4000), runs("modes", "reads", "bounce, window", "iops", 3000),
	)
	var text bytes.Buffer
	report(&text, all)
	for _, want := range []string{
		// Of the rounds' ratios 2, 10 and 5, where that of the medians is 4.
		"| depth 32 | 2,000,000 ±50% † | 500,000 ±40% (7.2) | **5.00×** (2.00–10.00) |  |  |\n",
		"| depth 1, polled | 95.0 † | 85.0 | **1.12×** | 100 | **0.95×** |\n",
		"| reads: model | 40.0 ±25% | **2.00×** (1.50–2.50) |\n",
		"| direct, window | 4,000 |  |\n| bounce, window | 3,000 | **0.75×** |\n| implicit-odp, window | refused |  |\n",
	} {
		if !strings.Contains(text.String(), want) {
			t.Errorf("no %q in\n%s", want, &text)
		}
	}
	if strings.Contains(text.String(), spdk) {
		t.Errorf("a peer that did not run has a column:\n%s", &text)
	}

	var svg struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	// From 1e5 to 1e7 IOPS, and from 1 to 10 µs.
	if err := xml.Unmarshal(plot(all), &svg); err != nil || len(svg.Lines) != 2 || svg.Lines[0].Points != "364,196" {
		t.Errorf("the plot has %+v: %v", svg, err)
	}
}

func TestFigure(t *testing.T) {
	for v, want := range map[float64]string{0: "0", 0.01234: "0.012", 1.234: "1.23", 99.96: "100", 999.6: "1,000", 12345678: "12,300,000"} {
		if got := figure(v); got != want {
			t.Errorf("figure(%v) is %s, want %s", v, got, want)
		}
	}
}

func TestParse(t *testing.T) {
	o, err := parse([]string{"lab", "--rows", "tcp", "native", "--", "--poll", "never"})
	if err != nil || len(o.chosen(true)) != 1 || len(o.chosen(false)) != 1 || !o.rows.MatchString("TCP reads") || len(o.sidecarFlags) != 2 {
		t.Errorf("parsed as %+v: %v", o, err)
	}
	for _, bad := range []string{"natve", "--runs=0", "--rows=(", "--fast"} {
		if _, err := parse([]string{bad}); err == nil {
			t.Errorf("%s was accepted", bad)
		}
	}
}
