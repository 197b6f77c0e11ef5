//go:build e2e

package host

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// editable returns a file with the given lines, and a function that replaces them.
func editable(t *testing.T, lines ...string) (path string, edit func(lines ...string)) {
	path = filepath.Join(rig.Dir(t), "file")
	edit = func(lines ...string) {
		if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	edit(lines...)
	return path, edit
}

func TestSIGHUPAppliesEditsAndNamesThoseThatNeedARestart(t *testing.T) {
	config, edit := editable(t, "target = null:1G", "iops = 1000", "read-iops = 2000", "write-iops = 3000", "serial = a")
	disk := faultrig.Start(t, "--config", config, "--bandwidth", "1G")
	steer(t, disk, 0, "", "set", "--write-iops", "3500")

	edit("target = null:2G", "iops = 1500", "write-iops = 3000", "serial = b", "log-level = debug", "bandwidth = 1M")
	disk.Signal(syscall.SIGHUP)
	disk.WaitLog("reloaded the settings")
	disk.WaitLog("only at a restart settings=serial,target")
	s := disk.Now()
	if got := strings.Join(s.DescribeLimits(), "; "); len(s.Limits) != 3 || s.Limits["iops"].Rate != 1500 ||
		s.Limits["write-iops"].Rate != 3500 || s.Limits["bandwidth"].Rate != 1<<30 {
		t.Errorf("limits: %s", got)
	}
	if s.LogLevel != "debug" || s.Disk.Serial != "a" || !slices.Equal(s.RestartNeeded, []string{"serial", "target"}) {
		t.Errorf("log level %s, serial %s, restart needed for %q", s.LogLevel, s.Disk.Serial, s.RestartNeeded)
	}
	steer(t, disk, 0, "restart: serial, target\n$", "set", "--reload")

	edit("target = null:1G", "iops = 1000", "serial = a")
	steer(t, disk, 0, "^$", "set", "--reload")
	if s := disk.Now(); len(s.Limits) != 2 || s.Limits["iops"].Rate != 1000 || s.LogLevel != "info" {
		t.Errorf("after undoing the edits: limits %v, log level %s", s.Limits, s.LogLevel)
	}
	disk.Write(0, 1)
}

func TestAReloadOfBadFilesChangesNothing(t *testing.T) {
	const goodKey = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	target := "target = " + newFakeStorage(t, 1, nil).ports[0].URL()
	key, editKey := editable(t, goodKey)
	config, edit := editable(t, target, "iops = 1000")
	disk := faultrig.Start(t, "--config", config, "--dhchap-secret-file", key)
	for line, want := range map[string]string{
		"ipos = 1":                          "unknown key",
		"workers = 65":                      "1 to 64",
		"queue-size = 4096":                 "2 to 1024",
		"target = storage":                  "unknown kind of URL",
		"target = nvme+tcp://127.0.0.1:1/b": "another disk",
	} {
		edit(target, "iops = 5", line)
		steer(t, disk, 1, want, "set", "--reload")
	}
	edit(target, "iops = 5")
	editKey("half a key")
	steer(t, disk, 1, "dhchap-secret-file", "set", "--reload")
	disk.Must(os.Remove(key))
	disk.Must(syscall.Mkfifo(key, 0o600))
	steer(t, disk, 1, "no longer a regular file", "set", "--reload")
	disk.Must(os.Remove(key))
	editKey(goodKey)

	disk.Must(os.Remove(config))
	disk.Must(syscall.Mkfifo(config, 0o600))
	disk.Signal(syscall.SIGHUP)
	disk.WaitLog("not a regular file")
	if s := disk.Now(); s.Limits["iops"].Rate != 1000 || len(s.Paths) != 1 {
		t.Errorf("limits %v, paths %v", s.Limits, s.Paths)
	}
	disk.Write(0, 1)

	disk.Must(os.Remove(config))
	edit(target)
	steer(t, disk, 0, "^$", "set", "--reload")
	disk.WaitLog(`keys="valid`)
}

func TestAReloadMovesADiskToAnotherPathUnderLoad(t *testing.T) {
	storage := newFakeStorage(t, 2, nil)
	first, second := storage.ports[0], storage.ports[1]
	config, edit := editable(t, "target = "+first.URL())
	disk := faultrig.Start(t, "--config", config, "--reconnect-delay", "50ms", "--fence-time", "100ms")
	load := disk.StartLoad(loadtest.Load{Seed: 1})

	edit("target = " + second.URL() + "/7")
	steer(t, disk, 0, "restart: target", "set", "--reload")
	second.Down()
	edit("target = "+second.URL(), "iops = 1m")
	steer(t, disk, 1, "last path that works.*reload again", "set", "--reload")
	second.Up()
	if s := disk.UntilLive(2); s.Limits["iops"].Rate != 1e6 {
		t.Errorf("limits: %v", s.Limits)
	}
	steer(t, disk, 0, "^$", "set", "--reload")
	disk.Until("the old path to go", func(s control.Status) bool { return len(s.Paths) == 1 && s.Paths[0].Address == second.Address() })
	load.Advance(200)
	load.Finish(storage)
}
