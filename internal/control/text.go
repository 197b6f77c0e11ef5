package control

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// Printable keeps a target's or a user's text from steering the terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) && !unicode.Is(unicode.Join_Control, r) {
			return '?'
		}
		return r
	}, text)
}

// Share prints part of a whole. It says 100% and 0% only where they are exact.
func Share(part, whole uint64) string {
	switch {
	case whole == 0:
		return "-"
	case part == 0:
		return "0%"
	case part == whole:
		return "100%"
	}
	return fmt.Sprintf("%.1f%%", min(max(100*float64(part)/float64(whole), 0.1), 99.9))
}

// Count prints a number with its noun.
func Count[N int | uint64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return units.FormatCount(float64(n)) + " " + many
}

func seconds(s float64) string {
	return units.FormatDuration(time.Duration(s * float64(time.Second)))
}

// Table aligns rows of untrusted cells.
type Table struct{ *tabwriter.Writer }

// NewTable writes to w at each Flush.
func NewTable(w io.Writer) Table { return Table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t Table) row(cells ...string) {
	for i := range cells {
		cells[i] = Printable(cells[i])
	}
	fmt.Fprintln(t, strings.Join(cells, "\t"))
}

// List puts a label before the first of its lines.
func (t Table) List(label string, lines ...string) {
	for _, line := range lines {
		if line != "" {
			t.row(label, line)
			label = ""
		}
	}
}

// Describe writes one disk's status for a person.
func Describe(w io.Writer, s *Status) {
	fmt.Fprintf(w, "%s: %s\n", Printable(s.fullName()), Printable(s.State))
	t := NewTable(w)
	t.List("  Problem", s.Problems...)
	t.List("  Socket", s.Socket)
	if !s.Answered() {
		_ = t.Flush()
		return
	}
	t.List("  Process", fmt.Sprintf("%d, up %s, version %s, log level %s", s.PID, seconds(s.UptimeSeconds), s.Version, s.LogLevel))
	t.List("  Target", s.Target)
	t.List("  Disk", s.Disk.describe())
	t.List("  Volume", s.Volume)
	t.List("  VM", s.FrontEnd.describe())
	t.List("  Writer", s.Writer.describe()...)
	if !s.Disk.ReadOnly {
		t.List("  Writes", DescribeDurability(s.Durability), DescribeLateWrites(s.LateWrites))
	}
	t.List("  Paths", s.DescribePaths()...)
	t.List("  Fences", s.describeFences()...)
	t.List("  Data", s.describeData()...)
	t.List("  Limits", s.DescribeLimits()...)
	t.List("  Jobs", s.describeJobs()...)
	t.List("  Checkpoints", s.DescribeCheckpoints()...)
	t.List("  Requests", s.describeRequests())
	t.List("  Slow", s.describeIncidents(time.Now())...)
	t.List("  Last error", s.LastError.Describe(time.Now()))
	t.List("  Fabric", s.describeFabric()...)
	_ = t.Flush()
	if s.Requests == 0 {
		return
	}
	fmt.Fprintln(w)
	t.row("", "OPERATION", "REQUESTS", "BYTES", "ERRORS", "MEAN", "P50", "P99", "P99.9")
	for op := range block.Op(meter.Ops) {
		if o := s.Operations[op.String()]; o.Requests > 0 {
			t.row("", op.String(), units.FormatCount(float64(o.Requests)), units.FormatSize(o.Bytes), fmt.Sprint(o.Errors),
				seconds(o.Latency.Mean), seconds(o.Latency.P50), seconds(o.Latency.P99), seconds(o.Latency.P999))
		}
	}
	_ = t.Flush()
}

// List writes a line for each disk, and then their problems and running jobs.
func List(w io.Writer, disks []Status) {
	t := NewTable(w)
	t.row("DISK", "STATE", "VM", "SIZE", "PATHS", "REQUESTS", "ERRORS", "ZERO-COPY", "TARGET")
	labels := Labels(disks)
	for i, s := range disks {
		if !s.Answered() {
			t.row(labels[i], s.State, "-", "-", "-", "-", "-", "-", "-")
			continue
		}
		t.row(labels[i], s.State, s.FrontEnd.Word(), s.Disk.size(), s.PathCount(), units.FormatCount(float64(s.Requests)),
			fmt.Sprint(s.Errors), Share(s.BytesZeroCopy, s.BytesZeroCopy+s.BytesCopied), s.Target)
	}
	_ = t.Flush()
	gap := "\n"
	for i, s := range disks {
		for _, problem := range s.Problems {
			fmt.Fprintf(w, "%s%s: %s\n", gap, Printable(labels[i]), Printable(problem))
			gap = ""
		}
		if job, _ := s.LastJob(""); job.State == JobRunning {
			fmt.Fprintf(w, "%s%s: %s\n", gap, Printable(labels[i]), Printable(job.String()))
			gap = ""
		}
	}
}

// Labels calls disks by their names, and by their sockets where names repeat.
func Labels(disks []Status) []string {
	uses := map[string]int{}
	for _, s := range disks {
		uses[s.fullName()]++
	}
	labels := make([]string, len(disks))
	for i, s := range disks {
		if labels[i] = s.fullName(); uses[s.fullName()] > 1 {
			labels[i] = s.Socket
		}
	}
	return labels
}

// PathCount is "live/all", or a dash for a disk that has no fabric.
func (s *Status) PathCount() string {
	if len(s.Paths) == 0 {
		return "-"
	}
	return fmt.Sprintf("%d/%d", s.LivePaths(), len(s.Paths))
}

// size is unknown until the target has been reached.
func (d Disk) size() string {
	if d.BlockSize == 0 {
		return "-"
	}
	return units.FormatSize(d.Size)
}

func (d Disk) describe() string {
	if d.BlockSize == 0 {
		return ""
	}
	text := fmt.Sprintf("%s in blocks of %d bytes", d.size(), d.BlockSize)
	if d.ReadOnly {
		text += ", read-only"
	}
	if d.Serial != "" {
		text += ", serial " + d.Serial
	}
	return text
}

// Word is the state of the VM in one word.
func (f FrontEnd) Word() string {
	switch {
	case !f.Attached:
		return "none"
	case f.Migrating:
		return "migrating"
	}
	return f.State
}

func (f FrontEnd) describeProblem() string {
	text := "the VM is not served: " + f.Problem
	if f.ProblemSeconds >= 1 {
		text += " (for " + seconds(f.ProblemSeconds) + ")"
	}
	return text
}

func (f FrontEnd) describe() string {
	if !f.Attached {
		return "none attached"
	}
	text := f.Word()
	if f.PID > 0 {
		text += fmt.Sprintf(", process %d", f.PID)
	}
	if f.Problem != "" {
		return text
	}
	if f.Rings == 0 {
		return text + "; paused, or not using the disk yet"
	}
	return fmt.Sprintf("%s, %s on %s, %s of memory", text,
		Count(f.Rings, "queue", "queues"), Count(f.Workers, "worker", "workers"), units.FormatSize(f.MemoryBytes))
}

// DescribePaths has a line for each path.
func (s *Status) DescribePaths() (lines []string) {
	for _, p := range s.Paths {
		text := fmt.Sprintf("%s %s: %s", p.Transport, p.Address, p.State)
		if p.State == StateLive && p.ANA != "" {
			text += ", " + p.ANA
		}
		if p.Active {
			text += ", in use"
		}
		if p.Reconnects > 0 {
			text += ", " + Count(p.Reconnects, "reconnect", "reconnects")
		}
		lines = append(lines, text)
	}
	return lines
}

func (s *Status) describeFences() (lines []string) {
	const most = 5
	for _, f := range s.Fences[:min(len(s.Fences), most)] {
		what := fmt.Sprintf("%s at byte %d", units.FormatSize(f.Length), f.Offset)
		if f.Offset == 0 && f.Length >= s.Disk.Size {
			what = "the whole disk"
		}
		wait := seconds(f.RemainingSeconds) + " more"
		if f.Unconfirmed {
			wait = "until the target's disk answers"
		}
		lines = append(lines, fmt.Sprintf("writes to %s wait %s", what, wait))
	}
	if len(s.Fences) > most {
		lines = append(lines, fmt.Sprintf("and %d more", len(s.Fences)-most))
	}
	return lines
}

func (s *Status) describeData() (lines []string) {
	if moved := s.BytesZeroCopy + s.BytesCopied; moved > 0 {
		lines = append(lines, fmt.Sprintf("%s zero-copy: %s direct, %s copied",
			Share(s.BytesZeroCopy, moved), units.FormatSize(s.BytesZeroCopy), units.FormatSize(s.BytesCopied)))
	}
	var reasons []string
	for _, reason := range slices.Sorted(maps.Keys(s.CopiedByReason)) {
		if n := s.CopiedByReason[reason]; n > 0 {
			reasons = append(reasons, reason+" "+units.FormatSize(n))
		}
	}
	if reasons != nil {
		lines = append(lines, "reasons to copy: "+strings.Join(reasons, ", "))
	}
	if s.RegMode != "none" || s.PinnedBytes > 0 {
		lines = append(lines, fmt.Sprintf("registration mode %s, %s pinned", s.RegMode, units.FormatSize(s.PinnedBytes)))
	}
	return lines
}

// DescribeLimits has a line for each limit that is set, as its flag would take it.
func (s *Status) DescribeLimits() (lines []string) {
	for kind := range throttle.Kinds {
		if l, ok := s.Limits[kind.String()]; ok {
			lines = append(lines, kind.String()+" "+kind.Format(l))
		}
	}
	return lines
}

func (s *Status) describeRequests() string {
	text := fmt.Sprintf("%s done, %d in flight, %s", units.FormatCount(float64(s.Requests)), s.InFlight, Count(s.Errors, "error", "errors"))
	for _, extra := range []struct {
		n    uint64
		what string
	}{{s.Invalid, "invalid"}, {s.Replayed, "replayed"}, {s.Throttled, "throttled"}} {
		if extra.n > 0 {
			text += ", " + Count(extra.n, extra.what, extra.what)
		}
	}
	return text
}

func (s *Status) describeFabric() []string {
	if len(s.Paths) == 0 {
		return nil
	}
	stalls := Count(s.Stalls, "stall", "stalls")
	if s.Stalls > 0 {
		stalls += " (" + seconds(s.StallSeconds) + ")"
	}
	lines := []string{strings.Join([]string{stalls, Count(s.Retries, "retry", "retries"), Count(s.Timeouts, "timeout", "timeouts"),
		Count(s.Reconnects, "reconnect", "reconnects"), Count(s.FencesRaised, "fence", "fences")}, ", ")}
	if s.UnflushedLosses > 0 {
		lines = append(lines, Count(s.UnflushedLosses, "controller", "controllers")+" lost with writes unflushed")
	}
	return lines
}

// fullName is the disk's name, after that of its sidecar if it has one.
func (s *Status) fullName() string { return strings.TrimPrefix(s.Sidecar+"/"+s.Name, "/") }
