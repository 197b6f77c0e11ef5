package qualify

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// The values of [Case.Result].
const (
	Passed     = "passed"
	Failed     = "failed"
	RuledOut   = "ruled out"
	Unfinished = "unfinished"
)

// Report is the outcome of a run.
type Report struct {
	OK           bool    `json:"ok" doc:"The run reached its end, and no case or finding failed"`
	Error        string  `json:"error" doc:"Why not; empty if it is ok"`
	Version      string  `json:"version" doc:"Of this program"`
	Started      string  `json:"started" doc:"In RFC 3339 form"`
	Seconds      float64 `json:"seconds" doc:"How long the run took"`
	Target       string  `json:"target" doc:"The volume's URL"`
	Overwrite    bool    `json:"overwrite" doc:"The run was allowed to write"`
	LeftReserved bool    `json:"left_reserved" doc:"The target went away or stalled, and the volume may need volume release"`

	Kernel       string          `json:"kernel" doc:"This host's release of Linux"`
	Architecture string          `json:"architecture" doc:"Such as amd64"`
	CPUs         int             `json:"cpus" doc:"That the run could use"`
	Device       json.RawMessage `json:"device" doc:"The RDMA device that reached the target: its name, firmware, port and limits, and the self-test's verdicts. Null over TCP"`
	Port         int             `json:"port" doc:"The number of that port"`
	PathMTU      int             `json:"path_mtu" doc:"The RDMA MTU of the connection"`
	TrafficClass uint8           `json:"tos" doc:"The value of --tos"`

	Findings        []doctor.Finding  `json:"findings" doc:"What doctor says of this host, that device and the target"`
	Cases           []Case            `json:"cases" doc:"One for each choice of settings to verify. The first is that of the default settings"`
	Measurements    []Measurement     `json:"measurements" doc:"One for each load under each choice of settings, on one queue and one worker"`
	Counters        map[string]uint64 `json:"counters" doc:"By how much the port's hw_counters rose during the measurements, other programs' traffic included"`
	LeftOut         []string          `json:"left_out" doc:"What this run did not test, and why"`
	Recommendations []string          `json:"recommendations" doc:"In words"`
}

// Case is the verification of one choice of settings.
type Case struct {
	Settings string `json:"settings" doc:"As flags of serve; empty for the default settings"`
	Result   string `json:"result" doc:"passed; failed; ruled out, if the sidecar would not use these settings here; or unfinished, if the run had to end"`
	Detail   string `json:"detail" doc:"The reason, or a remark"`

	RegMode    string `json:"reg_mode" doc:"The registration mode that was in use"`
	Protection string `json:"protection" doc:"window or region"`
	ListKeys   bool   `json:"list_keys" doc:"Scattered pages could go under one key"`

	Requests       uint64            `json:"requests" doc:"That completed"`
	BytesWritten   uint64            `json:"bytes_written" doc:"By those"`
	BytesChecked   uint64            `json:"bytes_checked" doc:"Read by those, and compared"`
	BytesZeroCopy  uint64            `json:"bytes_zero_copy" doc:"Moved in place"`
	CopiedByReason map[string]uint64 `json:"copied_by_reason" doc:"Bytes that were copied, as in status"`
	Discards       uint64            `json:"memory_discards" doc:"How often a request's pages were discarded before it, as by a balloon"`
	StalePins      uint64            `json:"stale_pins" doc:"Pins that were dropped for that"`
	Evictions      uint64            `json:"evictions" doc:"Pins that the cache mode dropped for room"`
	Reconnects     uint64            `json:"reconnects" doc:"The case causes one, and a drain another"`
	LongestPause   float64           `json:"longest_pause_seconds" doc:"Between two completions"`
	Log            []string          `json:"log" doc:"The sidecar's first warnings and errors"`

	settings   settings
	wholePages bool // the mode moves nothing else in place
}

// Measurement is the speed of one load under one choice of settings.
type Measurement struct {
	Settings      string       `json:"settings" doc:"As flags of serve; empty for the default settings"`
	Load          string       `json:"load" doc:"In words"`
	Result        bench.Result `json:"result" doc:"As bench --json prints it"`
	BytesZeroCopy uint64       `json:"bytes_zero_copy" doc:"Moved in place"`
	BytesCopied   uint64       `json:"bytes_copied" doc:"Moved through a copy"`

	settings settings
}

func settingsName(flags string) string { return cmp.Or(flags, "the default settings") }

// failure names the first case or finding that failed.
func (r Report) failure() error {
	for _, c := range r.Cases {
		if c.Result == Failed {
			return fmt.Errorf("verification failed with %s: %s", settingsName(c.Settings), c.Detail)
		}
	}
	for _, f := range r.Findings {
		if f.Level == doctor.Failure {
			return fmt.Errorf("%s, %s: %s", f.Subject, f.Name, f.Detail)
		}
	}
	return nil
}

// String is the report for people.
func (r Report) String() string {
	var b strings.Builder
	b.WriteString(doctor.FormatFindings(r.Findings))
	r.writeCases(&b)
	r.writeMeasurements(&b)
	writeList(&b, "Left out", r.LeftOut)
	writeList(&b, "Recommendations", r.Recommendations)
	switch {
	case !r.OK:
		b.WriteString("Not passed.\n")
	case r.Overwrite:
		b.WriteString("Passed.\n")
	default:
		b.WriteString("Passed, for reads only.\n")
	}
	return b.String()
}

func (r Report) writeCases(b *strings.Builder) {
	if len(r.Cases) == 0 {
		return
	}
	b.WriteString("Verification\n")
	const indent = "  %-10s  %s\n"
	for _, c := range r.Cases {
		fmt.Fprintf(b, indent, strings.Replace(c.Result, Failed, "FAILED", 1), settingsName(c.Settings))
		if c.Result == Passed {
			moved := c.BytesZeroCopy
			for _, n := range c.CopiedByReason {
				moved += n
			}
			fmt.Fprintf(b, indent, "", fmt.Sprintf("%s requests, %s compared, %s zero-copy, %d discards of memory, longest pause %s",
				units.FormatCount(float64(c.Requests)), units.FormatSize(c.BytesChecked), control.Share(c.BytesZeroCopy, moved), c.Discards, formatSeconds(c.LongestPause)))
		}
		if c.Detail != "" {
			fmt.Fprintf(b, indent, "", control.Printable(c.Detail))
		}
	}
	b.WriteByte('\n')
}

func (r Report) writeMeasurements(b *strings.Builder) {
	if len(r.Measurements) == 0 {
		return
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "Speed on one queue\tIOPS\tData\tMedian\tp99\tCPU a request\tZero-copy")
	for i, m := range r.Measurements {
		if i == 0 || m.Settings != r.Measurements[i-1].Settings {
			fmt.Fprintf(table, "  %s\t\t\t\t\t\t\n", settingsName(m.Settings))
		}
		x := m.Result
		fmt.Fprintf(table, "    %s\t%s\t%s\t%s\t%s\t%s\t%s\n", m.Load, units.FormatCount(x.IOPS), units.FormatRate(x.BytesPerSecond),
			formatSeconds(x.Latency.P50/1e6), formatSeconds(x.Latency.P99/1e6), formatSeconds(x.BackendPerRequest/1e6),
			control.Share(m.BytesZeroCopy, m.BytesZeroCopy+m.BytesCopied))
	}
	_ = table.Flush()
	for line := range strings.Lines(text.String()) {
		b.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	b.WriteByte('\n')
}

func formatSeconds(s float64) string {
	return units.FormatDuration(time.Duration(s * float64(time.Second)))
}

func writeList(b *strings.Builder, title string, items []string) {
	if len(items) == 0 {
		return
	}
	b.WriteString(title + "\n")
	for _, item := range items {
		fmt.Fprintf(b, "  - %s\n", control.Printable(item))
	}
	b.WriteByte('\n')
}
