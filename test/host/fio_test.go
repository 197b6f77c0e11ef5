//go:build e2e

package host

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

type fioRow struct {
	Job, Error string
	Requests   int
	CPU        float64 `json:"backend_cpu_us_per_request"`
	ZeroCopy   float64 `json:"zero_copy_share"`
}

// fioJobs names another disk, as a user's own file would.
const fioJobs = `[global]
ioengine=psync
filename=%s
size=1m
iodepth=4
stonewall
[look]
rw=randread
[change]
rw=randwrite
verify=crc32c
`

func fioBench(t *testing.T, args ...string) []fioRow {
	t.Helper()
	dir := rig.Dir(t)
	jobs, other, output := filepath.Join(dir, "my jobs.fio"), filepath.Join(dir, "other"), filepath.Join(dir, "out")
	if err := os.WriteFile(jobs, fmt.Appendf(nil, fioJobs, other), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("VBR_BINARY", rig.Binary(t))
	rig.Run(t, filepath.Join(rig.Checkout(), "scripts/fio-bench"), append(args, jobs, "--output", output)...)
	if _, err := os.Stat(other); err == nil {
		t.Error("fio used the disk that the job file names")
	}
	var report struct{ Rows []fioRow }
	text, _ := os.ReadFile(output + ".json")
	if err := json.Unmarshal(text, &report); err != nil {
		t.Fatal(err)
	}
	for _, row := range report.Rows {
		if row.Requests < 256 || row.CPU <= 0 {
			t.Errorf("got %+v", row)
		}
	}
	if page, _ := os.ReadFile(output + ".html"); !strings.Contains(string(page), "<polyline") {
		t.Error("the page has no plot")
	}
	return report.Rows
}

func TestFioBenchWritesOnlyWhenTold(t *testing.T) {
	file := rig.File(t, 1<<20)
	check := func(rows []fioRow, want int, wantChange bool) {
		t.Helper()
		data, err := os.ReadFile(file)
		if changed := !bytes.Equal(data, make([]byte, 1<<20)); err != nil || changed != wantChange || len(rows) != want {
			t.Fatalf("the disk has changed: %v, %v, in %+v", changed, err, rows)
		}
	}
	check(fioBench(t, file), 1, false)
	daemon, socket := startStorageDaemon(t, file)
	check(fioBench(t, socket), 1, false)
	daemon.Stop()
	check(fioBench(t, file, "--destroy-data"), 2, true)
}

func TestFioBenchInVMs(t *testing.T) {
	rig.OnlyInSoak(t)
	if rows := fioBench(t, "--guest", "--destroy-data", rig.File(t, 1<<20)); len(rows) != 2 {
		t.Errorf("in a guest: %+v", rows)
	}
	if rows := fioBench(t, "--lab"); len(rows) != 2 || rows[0].ZeroCopy == 0 {
		t.Errorf("in the lab: %+v", rows)
	}
}
