package main

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func groupsOf(t *testing.T, text string) ([]group, error) {
	path := filepath.Join(t.TempDir(), "mine.fio")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return readJobs(path)
}

func TestJobFileIsCutAtStonewallsAndLosesItsDisk(t *testing.T) {
	groups, err := groupsOf(t, "; mine\r\n[global]\r\nioengine=libaio\r\n  Filename = /elsewhere # old\r\nruntime=60\r\n"+
		"[a]\nrw=randread:8\n[b]\nreadwrite=rw\ndirectory=/elsewhere\n[global]\nbs=8k\n[c]\nstonewall\nlibblkio_vectored\nverify=0\n")
	if err != nil || len(groups) != 2 || groups[0].name() != "a+b" || groups[1].file != "mine" {
		t.Fatalf("got %+v, %v", groups, err)
	}
	if text := groups[0].text(0, false); strings.Contains(text, "elsewhere") || strings.Contains(text, "libaio") || strings.Contains(text, "bs=") || !strings.Contains(text, "runtime=60") {
		t.Errorf("got:\n%s", text)
	}
	if got, want := groups[1].text(2, true), "[c]\nruntime=2\nbs=8k\nstonewall\nverify=0\n"; !strings.HasPrefix(got, want) {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
	protected := backend{null: true}
	if groups[0].jobs[0].writes() || protected.refuses(groups[0]) == "" || protected.refuses(groups[1]) != "" {
		t.Error("only the first group writes, and only in its second job")
	}
	for _, text := range []string{"", "[global]\nbs=4k", "bs=4k\n[a]", "[a]\ninclude other.fio", "[a]\nread_iolog=x"} {
		if _, err := groupsOf(t, text); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func TestRowJoinsJobsAndDirections(t *testing.T) {
	var r row
	err := r.read([]byte(`{"jobs": [
		{"job_runtime": 2000, "read": {"io_bytes": 4000, "total_ios": 40, "lat_ns": {"bins": {"10000": 40}}},
			"write": {"io_bytes": 2000, "total_ios": 20, "lat_ns": {"bins": {"9000": 5, "200000": 15}}}},
		{"job_runtime": 1000, "read": {"io_bytes": 4000, "total_ios": 40, "lat_ns": {"bins": {"30000": 39, "5000000": 1}}}}]}`))
	if want := (row{Requests: 100, IOPS: 70, BytesPerSecond: 7000, Latency: latency{30, 200, 5000}}); err != nil || r != want {
		t.Errorf("got %+v, %v", r, err)
	}
	for _, output := range []string{"{", `{"jobs": [{}]}`, `{"jobs": [{"error": 5, "read": {"total_ios": 1}}]}`} {
		if new(row).read([]byte(output)) == nil {
			t.Errorf("%s gave a row", output)
		}
	}
}

func TestPage(t *testing.T) {
	r := report{Target: "<script>", Rows: []row{
		{File: "f", Job: "<b>", IOPS: 1000, Latency: latency{10, 100, 200}, ZeroCopy: new(0.999)},
		{File: "f", Job: "deep", IOPS: 450000, Latency: latency{math.Sqrt(10) * 100, 900, 2000}},
		{File: "g", Job: "broken", Error: "no"},
	}}
	all := plots(r.Rows)
	if len(all) != 1 {
		t.Fatalf("%d plots, want none of a failed job", len(all))
	}
	if p := all[0].Points; p[0].Median != plotHeight || p[0].Tail != plotHeight/2 || p[1].Median != plotHeight/4 || p[1].X != plotWidth*9/10 {
		t.Errorf("on axes to 500k and from 10 µs to 1 ms, got %+v", p)
	}
	if !slices.Contains(r.Rows[0].Cells(), "99%") {
		t.Errorf("got %q", r.Rows[0].Cells())
	}
	dir := t.TempDir()
	err := r.save(dir)
	html, _ := os.ReadFile(filepath.Join(dir, "results.html"))
	if text := string(html); err != nil || !strings.Contains(text, "FAILED") || strings.Contains(text, "<script") || strings.Contains(text, "<b>") {
		t.Errorf("%v:\n%s", err, html)
	}
}
