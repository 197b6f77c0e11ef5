package threads

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/prometheus/procfs"
)

func TestTheTightestCgroupCounts(t *testing.T) {
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		"slice/pids.max": "100", "slice/pids.current": "90",
		"slice/a/pids.max": "50", "slice/a/pids.current": "5",
		"slice/a/b/pids.max": "max", "slice/a/b/pids.current": "5",
		"pids/old/pids.max": "30", "pids/old/pids.current": "7",
	} {
		files[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	mount := t.TempDir()
	if err := os.CopyFS(mount, files); err != nil {
		t.Fatal(err)
	}
	for want, groups := range map[int][]procfs.Cgroup{
		10:        {{Path: "/slice/a/b"}},
		23:        {{HierarchyID: 2, Controllers: []string{"cpu"}, Path: "/slice"}, {HierarchyID: 3, Controllers: []string{"pids"}, Path: "/old"}},
		unlimited: {{Path: "/"}},
	} {
		if got := freeInCgroups(mount, groups); got != want {
			t.Errorf("%v: got %d, want %d", groups, got, want)
		}
	}
}

func TestSecuredThreadsStay(t *testing.T) {
	Secure(40)
	if tasks, err := os.ReadDir("/proc/self/task"); err != nil || len(tasks) < 40 {
		t.Errorf("%d threads, %v", len(tasks), err)
	}
}
