//go:build e2e

package host

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// steer runs a command on the disk, and checks its exit code and its output.
func steer(t *testing.T, disk *faultrig.Disk, code int, output, command string, args ...string) {
	t.Helper()
	got := rig.Try(t, rig.Binary(t), append([]string{command, "--socket-path", disk.Socket}, args...)...)
	if got.Code != code || !regexp.MustCompile(output).MatchString(got.Stdout+got.Stderr) {
		t.Fatalf("%s %q: exit code %d, want %d and %s:\n%s%s", command, args, got.Code, code, output, got.Stdout, got.Stderr)
	}
}

func TestLimitsChangeUnderAVM(t *testing.T) {
	disk := faultrig.Start(t, "--blk-file", rig.File(t, 16<<20), "--write-bandwidth", "4K")
	// hold leaves two minutes' worth of writes waiting.
	hold := func(fill byte) (open []*faultrig.Pending) {
		for block := range uint64(120) {
			open = append(open, disk.Begin(0, frontend.TypeWrite, block, fill))
		}
		disk.Until("writes to wait", func(s control.Status) bool { return s.ThrottledNow > 0 })
		return open
	}
	finish := func(open []*faultrig.Pending, fill byte) {
		for _, p := range open {
			disk.Must(p.Wait())
		}
		disk.Expect(119, fill)
	}

	open := hold(1)
	steer(t, disk, 0, "^limits: none\n$", "set", "--write-bandwidth", "off")
	finish(open, 1)

	steer(t, disk, 0, "write-iops 1\n", "set", "--write-iops", "1")
	open = hold(2)
	steer(t, disk, 1, "no paths", "set", "--write-iops", "off", "--remove-path", "a")
	steer(t, disk, 0, `Limits +write-iops 1\n`, "status")
	// Left to the limit, the stop would time out and cancel them.
	disk.Must(disk.VM.Stop())
	if s := disk.Now(); s.Operations["write"].Requests != 240 || s.ThrottledNow != 0 {
		t.Errorf("after a pause: %d writes done, %d wait", s.Operations["write"].Requests, s.ThrottledNow)
	}
	disk.Must(disk.VM.Start())
	finish(open, 2)
}

func TestADeepQueueDoesNotStarveAnotherOfItsWorker(t *testing.T) {
	disk := faultrig.Start(t, "--target", "null:1G", "--workers", "1", "--iops", "10")
	for block := range uint64(100) {
		disk.Begin(0, frontend.TypeWrite, block, 1)
	}
	disk.Until("writes to wait", func(s control.Status) bool { return s.ThrottledNow > 0 })
	disk.Must(disk.Begin(1, frontend.TypeWrite, 200, 1).Wait())
	if disk.Now().ThrottledNow == 0 {
		t.Error("the write waited for all those of the other queue")
	}
}

func TestANewVMDoesNotPayForTheLastOne(t *testing.T) {
	last := faultrig.Start(t, "--target", "null:1G", "--iops", "1")
	for block := range uint64(100) {
		last.Begin(0, frontend.TypeWrite, block, 1)
	}
	last.Until("writes to wait", func(s control.Status) bool { return s.ThrottledNow > 0 })
	last.Must(last.VM.Stop())
	last.VM.Close()
	before := last.Until("the VM to go", func(s control.Status) bool { return !s.FrontEnd.Attached })

	next := faultrig.Attach(t, last.Sidecar)
	if next.Write(0, 1); next.Now().Throttled != before.Throttled {
		t.Error("the first write of the new VM was delayed")
	}
}

func TestPathsChangeUnderLoad(t *testing.T) {
	storage := newFakeStorage(t, 1, nil)
	disk := storage.start("--fence-time", "100ms")
	first, second := storage.ports[0], storage.Listen()
	load := disk.StartLoad(loadtest.Load{Seed: 1})

	second.Down()
	steer(t, disk, 1, "last path that works", "set", "--add-path", second.URL(), "--remove-path", first.Address())
	steer(t, disk, 0, second.Address()+": connecting", "set", "--add-path", second.URL())
	steer(t, disk, 3, "path tcp "+second.Address()+" is down", "status")
	second.Up()
	disk.UntilLive(2)
	steer(t, disk, 0, "^path tcp "+second.Address()+": live.*\n$", "set", "--remove-path", first.Address())
	first.Down()
	load.Advance(500)
	steer(t, disk, 0, `disk +live +running +\d.* 1/1`, "top", "--count", "1", "--interval", "2s")
	load.Finish(storage)

	second.Down()
	disk.UntilLive(0)
	steer(t, disk, 1, `"state": "waiting"`, "status", "--json")
	disk.Kill()
	steer(t, disk, 1, "crashed or was killed", "status")
}

func TestSettingsMetricsAndLogs(t *testing.T) {
	config, port := filepath.Join(rig.Dir(t), "disk.conf"), rig.FreePort(t)
	text := fmt.Sprintf("\ufeff# A disk\r\ntarget = null:1G \r\nserial = \"a, <b>\" # why\r\nlog_format=JSON\r\nmetrics = %d\r\niops = 5\r\n", port)
	if err := os.WriteFile(config, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	sidecar := rig.NewSidecar(t, "--config", config, "--socket-mode", "666")
	sidecar.Env = []string{"VHOST_BLK_RDMA_IOPS=1m"}
	sidecar.Start()
	disk := faultrig.Attach(t, sidecar)
	if s := disk.Now(); s.Disk.Serial != "a, <b>" || s.Disk.Size != 1<<30 || s.Limits["iops"].Rate != 1e6 {
		t.Errorf("disk %+v, limits %+v", s.Disk, s.Limits)
	}
	if info, err := os.Stat(disk.Socket + control.Suffix); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the control socket: %v, %v", info, err)
	}

	steer(t, disk, 0, "log level: debug", "set", "--log-level", "DEBUG")
	disk.WaitLog("log level changed")
	disk.Write(0, 1)
	// The log is written in the background, and in order.
	steer(t, disk, 0, "iops 2000000", "set", "--iops", "2m")
	disk.WaitLog(`"iops":"2000000"`)
	before := disk.Log()
	for block := range uint64(99) {
		disk.Write(block, 1)
	}
	if after := disk.Log(); after != before {
		t.Errorf("requests were logged:\n%s", after[len(before):])
	}
	for line := range strings.Lines(before) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}

	url := fmt.Sprintf("http://127.0.0.1:%d/metrics", port)
	disk.WaitLog(url)
	response, err := http.Get(url)
	disk.Must(err)
	defer response.Body.Close()
	metrics, err := io.ReadAll(response.Body)
	disk.Must(err)
	for name, value := range map[string]int{"requests_total": 100, "request_duration_seconds_count": 100, "bytes_total": 100 * faultrig.Block} {
		if want := fmt.Sprintf("vhost_blk_rdma_%s{disk=\"disk\",op=\"write\"} %d\n", name, value); !strings.Contains(string(metrics), want) {
			t.Errorf("missing: %s", want)
		}
	}
}
