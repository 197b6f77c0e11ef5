package top

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mattn/go-runewidth"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
)

// busy is a disk that has done iops reads of 4 KiB in each second, at 1 ms each.
func busy(name string, seconds, iops uint64) control.Status {
	n := seconds * iops
	s := control.Status{
		Name: name, Socket: name, State: control.StateLive, PID: 1, UptimeSeconds: float64(seconds),
		BytesZeroCopy: 3 * n << 10, BytesCopied: n << 10, PinnedBytes: 1 << 30, Paths: []control.Path{{State: "live"}},
	}
	h := meter.Histogram{Ticks: n * 15625}
	h.Counts[51] = n
	s.SetOperation(block.OpRead, n, n<<12, 0, &h)
	return s
}

func modelOf(readings ...[]control.Status) *model {
	m := new(model)
	for _, disks := range readings {
		m.update(disks, time.Time{})
	}
	return m
}

func TestFrameAt80Columns(t *testing.T) {
	hung := busy("hung", 5, 0)
	hung.State, hung.InFlight, hung.Problems, hung.Paths[0].State = control.StateWaiting, 7, []string{strings.Repeat("no path; ", 9) + "refused"}, "connecting"
	later := hung
	later.UptimeSeconds++
	m := modelOf(
		[]control.Status{hung, busy("restarted", 100, 10), busy("vm1", 10, 32000)},
		[]control.Status{later, busy("restarted", 1, 10), busy("vm1", 12, 32000)})
	got := strings.Join(m.frame(screen{width: 80, height: 9}), "\n")
	const want = `00:00:00   3 disks, 1 unhealthy   32k IOPS   125 MiB/s
DISK      STATE       IOPS   B/S    P50    P99 P99 TREND    QD ZCOPY   PIN PATHS
hung      waiting        0     0      -      -             7.0     -    1G   0/1
restarted live           -     -      -      -               -     -    1G   1/1
vm1       live         32k  125M  983µs 1.05ms          █   32 75.0%    1G   1/1

hung: no path; no path; no path; no path; no path; no path; no path; no path; no
  path; refused
q quit   s order: name`
	if got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}

func TestFrameFitsEveryTerminal(t *testing.T) {
	var readings [2][]control.Status
	for i, name := range []string{"a", "磁盘磁盘磁盘磁盘磁盘", "a\x1b[2J\nb", strings.Repeat("long", 50)} {
		for n := range readings {
			s := busy(name, uint64(n+1), 1<<(9*i))
			s.Problems = []string{name}
			readings[n] = append(readings[n], s)
		}
	}
	m := modelOf(readings[:]...)
	for width := 40; width < 220; width++ {
		height := 1 + width%12
		lines := m.frame(screen{width: width, height: height})
		if len(lines) != height {
			t.Fatalf("%d lines on a screen of %d", len(lines), height)
		}
		for _, line := range lines {
			if runewidth.StringWidth(line) > width || strings.ContainsAny(line, "\x1b\n") {
				t.Fatalf("at %d columns: %q", width, line)
			}
		}
	}
}

func TestKeysSortAndScroll(t *testing.T) {
	var readings [2][]control.Status
	for i := range uint64(30) {
		readings[0] = append(readings[0], busy(fmt.Sprint("vm", i), 1, i))
		readings[1] = append(readings[1], busy(fmt.Sprint("vm", i), 2, i))
	}
	m := modelOf(readings[:]...)
	for _, step := range [][2]string{{"k", "vm0"}, {"\x1b[B\x1b[B", "vm2"}, {"\x1b[6~\x1b[6~\x1b[6~", "vm20"}, {"s", "vm29"}} {
		if m.press(step[0]) {
			t.Fatalf("%q quits", step[0])
		}
		if first := strings.Fields(m.frame(screen{width: 80, height: 13})[2])[0]; first != step[1] {
			t.Errorf("after %q the first disk is %s, want %s", step[0], first, step[1])
		}
	}
	if !m.press("q") || !m.press("\x03") {
		t.Error("q or Ctrl-C does not quit")
	}
}

func TestTrendKeepsTheNewest(t *testing.T) {
	m := new(model)
	for second := range uint64(3 * history) {
		m.update([]control.Status{busy("a", second, 1)}, time.Time{})
	}
	if trend := m.rows[0].trend; len(trend) != history || slices.Min(trend) == 0 {
		t.Errorf("trend: %v", trend)
	}
	if got := sparkline([]time.Duration{900, 0, 1, 40, 80}, 4); got != " ▁▄█" {
		t.Errorf("sparkline %q", got)
	}
}

func TestJSONHasALineForEachInterval(t *testing.T) {
	out, err := os.Create(t.TempDir() + "/out")
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	var seconds uint64
	survey := func(context.Context) ([]control.Status, error) {
		seconds++
		return []control.Status{busy("a", seconds, 100)}, nil
	}
	if err := Run(t.Context(), nil, out, Options{Survey: survey, Interval: time.Millisecond, Count: 2, JSON: true}); err != nil {
		t.Fatal(err)
	}
	const want = `[{"disk":"a","socket":"a","state":"live","measured":true,"read_iops":100,"write_iops":0,"read_bytes_per_second":409600,`
	if text, _ := os.ReadFile(out.Name()); strings.Count(string(text), want) != 2 || strings.Count(string(text), "\n") != 2 {
		t.Errorf("got %s", text)
	}
}

func TestARunningJobShows(t *testing.T) {
	s := busy("vm1", 1, 1)
	s.Jobs = []control.Job{{Kind: control.KindMove, State: control.JobRunning, Phase: control.PhaseCopying, Target: "/b", DoneBytes: 1 << 20, TotalBytes: 1 << 30}}
	if got := strings.Join(modelOf([]control.Status{s}).frame(screen{width: 80, height: 9}), "\n"); !strings.Contains(got, "vm1: move to /b: copying, 1 MiB of 1 GiB") {
		t.Error(got)
	}
}
